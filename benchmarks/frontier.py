"""Accuracy against TFLite latency, as benchmarks/frontier.md and frontier.png.

    python benchmarks/frontier.py resnet8.tflite

The accuracies are those of accuracy.csv. For each of its presets and variants, the run of seed 0 is
exported and timed. Missing runs are trained first, which takes four hours. The ResNet-8 file is
that of mlcommons/tiny (Apache-2.0), and is not part of this project.
"""

import argparse
import collections
import statistics
from pathlib import Path
from typing import NamedTuple

import tables
from common import describe_machine, format_markdown, run_cigt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from peers import score_resnet

from cigt_tf.inference.timing import Timing, time_models
from cigt_tf.runs import Run
from cigt_tf.runs.data import load_run_dataset

PAGE = Path(__file__).with_name("frontier.md")
MARKERS = {"cigt": "o", "slim": "s", "thick": "D", "unrouted": "^"}
_HEADER = ["Data", "Model", "Variant", "Accuracy, %", "Latency", "File", "Training"]


class Entry(NamedTuple):
    dataset: str
    name: str
    variant: str
    percents: list[float]  # one for each seed
    file: Path
    train_seconds: float | None = None


def collect_entries(runs: Path, data_dir: str | None) -> list[Entry]:
    percents = collections.defaultdict(list)
    for (preset, variant, _), (accuracy, *_) in sorted(
        tables.read_records(tables.PUBLISHED).items()
    ):
        if variant != "random":  # the control cannot be exported
            percents[preset, variant].append(100 * float(accuracy))
    entries = []
    for (preset, variant), seeds in percents.items():
        run = tables.finish_run((preset, variant, "0"), runs, data_dir)
        file, seconds = run.path / "export" / "model.tflite", run.metrics()["train_seconds"]
        if not file.exists():
            run_cigt("export", f"--run_dir={run.path}")
        entries.append(Entry(run.read_config().dataset, preset, variant, seeds, file, seconds))
    return entries


def build_resnet_entry(file: Path, cifar_run: Run) -> Entry:
    accuracy = score_resnet(file, load_run_dataset(cifar_run, cifar_run.read_config()).test)
    return Entry("cifar10", "ResNet-8", "unrouted", [100 * accuracy], file)


def format_row(entry: Entry, timing: Timing) -> list[str]:
    return [
        entry.dataset,
        entry.name,
        entry.variant,
        tables.format_mean(entry.percents),
        f"{timing.median_us:.0f} us",
        f"{timing.size_bytes / 1000:,.0f} kB",
        f"{entry.train_seconds / 60:.1f} min" if entry.train_seconds else "",
    ]


def plot_panel(axes: Axes, points: list[tuple[Entry, Timing]]) -> None:
    names = list(dict.fromkeys(entry.name for entry, _ in points))
    for entry, timing in points:
        axes.errorbar(
            timing.median_us,
            statistics.mean(entry.percents),
            statistics.stdev(entry.percents) if len(entry.percents) > 1 else None,
            fmt=MARKERS[entry.variant],
            color=f"C{names.index(entry.name)}",
            fillstyle="full" if entry.variant == "cigt" else "none",
            label=f"{entry.name}, {entry.variant}",
        )
    axes.set(xlabel="Microseconds for one image", xlim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), fontsize="small", frameon=False)


def plot_frontier(points: list[tuple[Entry, Timing]]) -> Figure:
    figure = Figure((11, 5), layout="constrained")
    datasets = sorted({entry.dataset for entry, _ in points})
    for axes, dataset in zip(figure.subplots(1, len(datasets)), datasets, strict=True):
        plot_panel(axes, [point for point in points if point[0].dataset == dataset])
        axes.set(title=dataset, ylabel="Test accuracy, %")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("resnet8", type=Path)
    parser.add_argument("--runs", type=Path, default=tables.RUNS)
    parser.add_argument("--data_dir")
    options = parser.parse_args()
    tables.use_one_thread()
    entries = collect_entries(options.runs, options.data_dir)
    entries.append(build_resnet_entry(options.resnet8, Run.open(options.runs / "cifar10-cigt-0")))
    entries.sort(key=lambda entry: entry.dataset)
    timings = time_models([entry.file for entry in entries], seconds_each=2)
    points = list(zip(entries, timings, strict=True))
    plot_frontier(points).savefig(PAGE.with_suffix(".png"), dpi=100)
    sections = [
        "# Accuracy against latency",
        f"Written by `frontier.py` on {describe_machine()}.",
        "Latency is the float32 TFLite file's median on one thread. Training time is seed 0's.",
        "![Test accuracy against latency, with a panel for each data set](frontier.png)",
        format_markdown(_HEADER, [format_row(*point) for point in points]),
    ]
    PAGE.write_text("\n\n".join(sections) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
