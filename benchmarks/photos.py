"""Accuracy on photos, as training reports it and as an app gets it from the int8 file.

    python benchmarks/photos.py DATA --config=pretrained [--set=KEY=VALUE] [--peer=other.tflite]

It trains each seed that --runs does not have yet. Run it again on an idle machine for the latency.
"""

import argparse
import json
import statistics
from pathlib import Path

import numpy as np
from common import describe_machine, format_markdown, run_cigt, run_python
from PIL import Image, ImageOps
from tables import format_mean

import cigt_tf
from cigt_tf.data.dataset import Split
from cigt_tf.inference.timing import read_timing_images, time_models
from cigt_tf.runs import Run
from cigt_tf.runs.data import load_run_dataset

MEDIAPIPE_EXAMPLE = Path(__file__).parents[1] / "examples" / "mediapipe_classify.py"
HEADER = ["Reported, %", "int8", "int8, bilinear", "int8, MediaPipe", "Command", "Latency"]


def resize_bilinear(path: str, height: int, width: int) -> np.ndarray:
    """Stretch without antialiasing, as most sample code does."""
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    bounds = (0, 0, *image.size)
    return np.asarray(
        image.transform((width, height), Image.Transform.EXTENT, bounds, Image.Resampling.BILINEAR)
    )


def score_exports(run: Run, test: Split) -> list[float]:
    model = cigt_tf.load(run.path / "export" / "model_int8.tflite")
    images = np.stack(
        [resize_bilinear(path, *model.preprocessing.shape[:2]) for path in test.names]
    )
    flat_path = run.path / "export" / "model_flat_int8.tflite"
    lines = run_python(MEDIAPIPE_EXAMPLE, flat_path, *test.names).output.splitlines()
    mediapipe_labels = [model.class_names.index(line.rpartition(" ")[0]) for line in lines]
    return [
        run.metrics()["test_accuracy"],
        model.score(test).accuracy,
        float(np.mean(model.predict(images).probabilities.argmax(1) == test.labels)),
        float(np.mean(mediapipe_labels == test.labels)),
    ]


def finish_run(options: argparse.Namespace, seed: int) -> tuple[Run, float]:
    """Return the exported run, and the seconds that `cigt train` took."""
    name = "-".join([options.data.name, options.config, *options.set, str(seed)])
    run, time_path = Run(options.runs / name), options.runs / f"{name}.seconds"
    if not time_path.exists():
        flags = [f"--dataset={options.data.absolute()}", f"--config={options.config}", run.flag]
        flags += [f"--seed={seed}", *(f"--set={item}" for item in options.set)]
        seconds = run_cigt("train", *flags, *["--resume"] * run.is_initialized).seconds
        for layout in ("branch", "flat"):
            run_cigt("export", run.path, "--quantize=int8", f"--layout={layout}")
        time_path.write_text(str(seconds))
    return run, float(time_path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--config", default="pretrained")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--runs", type=Path, default=Path("runs/photos"))
    parser.add_argument("--peer", type=Path, help="a .tflite file to time in the same run")
    parser.add_argument("--torch_python", help="a Python with timm, to time its step too")
    options = parser.parse_args()
    runs, seconds = zip(*(finish_run(options, seed) for seed in options.seeds), strict=True)
    test = load_run_dataset(runs[0], runs[0].read_config()).test
    columns = zip(*(score_exports(run, test) for run in runs), strict=True)
    cells = [format_mean([100 * accuracy for accuracy in column]) for column in columns]
    paths = [runs[0].path / "export" / "model_int8.tflite", *filter(None, [options.peer])]
    own, *peers = (timing.mean_us for timing in time_models(paths, 3, read_timing_images(test)))
    latency = "".join([f"{own:,.0f} us", *(f", {own / peer:.2f} of the peer's" for peer in peers)])
    print(f"{len(test):,} test images, on {describe_machine()}.\n")
    print(format_markdown(HEADER, [[*cells, f"{statistics.mean(seconds):.0f} s", latency]]))
    if options.torch_python:
        script, rate = (
            Path(__file__).with_name("torch_backbone.py"),
            runs[0].metrics()["train_images_per_second"],
        )
        for name, other in json.loads(
            run_python(script, interpreter=options.torch_python).output
        ).items():
            print(f"{rate:.0f} images/s: {rate / other:.2f} times timm's {other:.0f}, {name}.")


if __name__ == "__main__":
    main()
