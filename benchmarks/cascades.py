"""A cascade's test accuracy against its measured latency, beside each of its tiers alone.

    python benchmarks/cascades.py RUN [OTHER_RUN...] [--peers resnet8.tflite] [--plot=FILE]

Give the same cascade with --variant=slim as another run, for the unrouted networks. The peers are
MLPerf Tiny's CIFAR-10 files (mlcommons/tiny, Apache-2.0), which are not part of this project.
"""

import argparse
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.ndimage
from common import describe_machine, format_markdown
from matplotlib.figure import Figure
from peers import score_resnet

import cigt_tf
from cigt_tf.data.dataset import Split
from cigt_tf.inference.timing import Timing, read_timing_images, time_models
from cigt_tf.metrics.curve import select_efficient_points
from cigt_tf.runs import Run
from cigt_tf.runs.data import load_run_dataset
from cigt_tf.startup import load_tensorflow

POINT_COUNT = 8
HEADER = ["Model", "Accuracy, %", "Mean", "Worst case", "Exits, %", "File"]
STYLES = {"curve": "-", "default": "*", "alone": "s", "peer": "^"}


class Entry(NamedTuple):
    series: str
    kind: str  # a key of STYLES
    name: str
    path: Path
    accuracy: float


def write_points(run: Run, test: Split, quantization: str, directory: Path) -> Iterator[Entry]:
    """Write the default point, each tier alone, and points that are spread over the curve."""
    load_tensorflow()
    from cigt_tf.export.layouts import TfliteWriter
    from cigt_tf.runs.networks import load_cascade

    cascade, curve = load_cascade(run), run.read_curve()
    writer = TfliteWriter(cascade, run.read_samples())
    series = "unrouted" if run.read_config().variant == "slim" else "trellis"
    efficient = select_efficient_points(curve, lambda point: point.mean_macs)
    macs = [point.mean_macs for point in efficient]
    indices = np.unique(np.searchsorted(macs, np.geomspace(macs[0], macs[-1] - 1, POINT_COUNT)))
    points = [("default", "cascade", cascade.point)]
    points += [("alone", f"tier {p.tiers[0]} alone", p) for p in curve if len(p.tiers) == 1]
    points += [("curve", "", efficient[index]) for index in indices]
    for index, (kind, name, point) in enumerate(points):
        path = writer.write_layout(
            point, directory / f"{run.path.name}-{index}", "branch", quantization
        )
        yield Entry(
            series, kind, f"{series}, {name}", path, cigt_tf.load(path).score(test).accuracy
        )


def format_row(name: str, accuracy: float, timing: Timing) -> list[str]:
    return [
        name,
        f"{100 * accuracy:.2f}",
        f"{timing.mean_us:,.1f} us",
        f"{timing.worst_case_us:,.1f} us",
        " / ".join(f"{100 * fraction:.0f}" for fraction in timing.exit_fractions),
        f"{timing.size_bytes / 1000:,.0f} kB",
    ]


def time_degraded_images(path: Path, test: Split) -> Iterator[list[str]]:
    """Yield the mean latency as a ratio to that on the clean images, which are timed beside it."""
    sample = test.sample_randomly(len(read_timing_images(test)))
    images, rng = sample.read_images(), np.random.default_rng(0)
    radius = max(images.shape[1:3]) / 32
    variants = {
        "clean": images,
        "blurred by 1/32 of the side": scipy.ndimage.gaussian_filter(images, radius, axes=(1, 2)),
        "with noise of 20 levels": np.uint8(
            (images + rng.normal(0, 20, images.shape)).clip(0, 255)
        ),
    }
    sources = iter(variants.values())
    timings = time_models([path] * len(variants), 3, lambda _: next(sources))
    for (name, pixels), timing in zip(variants.items(), timings, strict=True):
        accuracy = cigt_tf.load(path).score(Split.from_arrays(pixels, sample.labels)).accuracy
        ratio, passed = timing.mean_us / timings[0].mean_us, 1 - timing.exit_fractions[0]
        yield [name, f"{100 * accuracy:.2f}", f"{100 * passed:.0f}", f"{ratio:.2f}"]


def plot_entries(points: list[tuple[Entry, Timing]], title: str) -> Figure:
    figure = Figure((7.5, 3.6), layout="constrained")
    axes, series = figure.subplots(), list(dict.fromkeys(entry.series for entry, _ in points))
    labels = {"curve": "cascade", "default": "cascade, default point", "alone": "single networks"}
    for (name, kind), group in itertools.groupby(points, lambda point: point[0][:2]):
        latencies, percents = zip(*((t.mean_us, 100 * e.accuracy) for e, t in group), strict=True)
        label, color = f"{name} {labels.get(kind, '')}", f"C{series.index(name)}"
        axes.plot(
            latencies,
            percents,
            STYLES[kind],
            color=color,
            label=label,
            markersize=12 if kind == "default" else 6,
        )
    axes.set(title=title, xlabel="Mean microseconds for one image", ylabel="Test accuracy, %")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize="small", frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--peers", nargs="+", type=Path, default=[])
    parser.add_argument("--quantize", default="float32")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    runs = list(map(Run.open, options.runs))
    config = runs[0].read_config()
    test = load_run_dataset(runs[0], config).test
    with tempfile.TemporaryDirectory() as directory:
        entries = [
            e for run in runs for e in write_points(run, test, options.quantize, Path(directory))
        ]
        entries += [Entry(p.stem, "peer", p.stem, p, score_resnet(p, test)) for p in options.peers]
        timings = time_models([entry.path for entry in entries], 3, read_timing_images(test))
        degraded = list(time_degraded_images(entries[0].path, test))
    points = list(zip(entries, timings, strict=True))
    if options.plot:
        title = f"{Path(config.dataset).name}, TFLite {options.quantize} on one thread"
        plot_entries(points, title).savefig(options.plot, dpi=100)
    rows = [format_row(e.name, e.accuracy, timing) for e, timing in points if e.kind != "curve"]
    header = ["Test images", "Accuracy, %", "Passed on, %", "Mean latency, against clean"]
    print(
        describe_machine(),
        format_markdown(HEADER, rows),
        format_markdown(header, degraded),
        sep="\n\n",
    )


if __name__ == "__main__":
    main()
