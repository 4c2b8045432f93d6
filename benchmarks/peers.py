"""An exported CIFAR-10 run beside MLPerf Tiny's ResNet-8, in float32 and in int8.

    cigt export --run_dir=RUN --quantize=int8
    cigt export --run_dir=RUN --quantize=int8 --layout=staged
    python benchmarks/peers.py RUN resnet8.tflite resnet8_int8.tflite

The ResNet-8 files are those of mlcommons/tiny (Apache-2.0), and are not part of this project.
"""

import argparse
from pathlib import Path

import numpy as np
from common import describe_machine, format_markdown

import cigt_tf
from cigt_tf.data.dataset import Split
from cigt_tf.inference.lite import open_interpreter
from cigt_tf.inference.timing import time_models
from cigt_tf.runs import Run
from cigt_tf.runs.data import load_run_dataset

EXPORT_NAMES = {"float32": ("model.tflite", "staged"), "int8": ("model_int8.tflite", "staged/int8")}


def score_resnet(path: Path, test: Split) -> float:
    """It takes raw pixels as float32, or pixels minus 128 as int8."""
    interpreter = open_interpreter(path)
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    offset, predictions = 128 if source["dtype"] == np.int8 else 0, []
    for image in test.read_images().astype(np.int16):
        interpreter.set_tensor(source["index"], (image[None] - offset).astype(source["dtype"]))
        interpreter.invoke()
        predictions.append(interpreter.get_tensor(result["index"]).argmax())
    return float(np.mean(predictions == test.labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("run", *EXPORT_NAMES):
        parser.add_argument(name, type=Path)
    paths = vars(parser.parse_args())
    run = Run.open(paths["run"])
    test, rows = load_run_dataset(run, run.read_config()).test, []
    for quantization, names in EXPORT_NAMES.items():
        exports = [run.path / "export" / name for name in names]
        accuracies = [score_resnet(paths[quantization], test)]
        accuracies += [cigt_tf.load(path).score(test).accuracy for path in exports]
        timings = time_models([paths[quantization], *exports], seconds_each=3)
        titles = ("ResNet-8", "`cifar10`, branch", "`cifar10`, staged")
        for title, accuracy, timing in zip(titles, accuracies, timings, strict=True):
            size, ratio = timing.size_bytes / 1000, timing.median_us / timings[0].median_us
            metrics = [f"{accuracy:.2%}", f"{size:,.0f} kB", f"{timing.median_us:.0f} us"]
            rows.append([title, quantization, *metrics, f"{ratio:.2f}"])
    header = ["Model", "Type", "Test accuracy", "Size", "Latency", "Against ResNet-8"]
    print(describe_machine(), format_markdown(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
