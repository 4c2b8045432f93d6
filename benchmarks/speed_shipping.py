"""Sections of speed.py: starting up, and all that follows training."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from common import ProcessResult, run_cigt, run_python
from speed_inputs import write_photos
from workbench import ROOT, USUAL, Case, Row, Workbench, build_blocks

import cigt_tf
from cigt_tf.config import load_config
from cigt_tf.inference import Predictor
from cigt_tf.inference.timing import generate_synthetic_images, time_models

UNUSUAL = ("6,000 color images of 96x96", "200 classes", "a [1,4,8,16] trellis")
FORMATS = {
    "the run": ".",
    "the SavedModel": "export/saved_model",
    "TFLite": "export/model.tflite",
}


def _run_median(*arguments: object, status: int = 0) -> ProcessResult:
    runs = (run_python(*arguments, status=status) for _ in range(3))
    return sorted(runs, key=lambda done: done.seconds)[1]


def time_startup(_: Workbench) -> Iterator[Row]:
    importing = "`import tensorflow`", _run_median("-c", "import tensorflow").seconds
    for script in ("train.py", "export.py"):
        yield Row.from_process(
            f"`python {script} --help`", _run_median(ROOT / script, "--help"), *importing
        )
    yield Row.from_process(
        "`cigt train --help`", _run_median("-m", "cigt_tf", "train", "--help"), *importing
    )
    error = _run_median(ROOT / "train.py", "--set=training.epoch=3", status=1)
    yield Row.from_process("A config error", error, *importing)
    yield Row.from_process("`import cigt_tf`", _run_median("-c", "import cigt_tf"), *importing)


def time_shipping(bench: Workbench) -> Iterator[Row]:
    run = bench.get_trained(USUAL)[0]
    script = run_python(ROOT / "export.py", run.flag)
    yield Row.from_process("`python export.py`, of the usual run", script)
    call = f"import cigt_tf; cigt_tf.export_run({str(run.path)!r})"
    yield Row.from_process("`cigt_tf.export_run`", run_python("-c", call), "it", script.seconds)
    for flag in ("--quantize=float16,dynamic,int8", "--layout=staged", "--layout=flat"):
        yield Row.from_process(
            f"`cigt export {flag}`", run_cigt("export", run.flag, flag), "it", script.seconds
        )

    for model_format, index in FORMATS.items():
        yield Row.from_process(
            f"`cigt evaluate` of {model_format}, 10,000 images",
            run_cigt("evaluate", run.path / index),
        )
    photos = write_photos(bench.directory / "to-predict", 1000, (320, 240))
    photo = write_photos(bench.directory / "one-to-predict", 1, (4000, 3000))
    model = run.path / FORMATS["TFLite"]
    yield Row.from_process(
        "`cigt predict`, TFLite, a photo of 12 megapixels", run_cigt("predict", model, photo)
    )
    yield Row.from_process("The same, 1,000 photos of 320x240", run_cigt("predict", model, photos))
    report = run_cigt("report", run.path)
    yield Row.from_process("`cigt report`", report)

    for name in UNUSUAL:
        other = bench.get_trained(name)[0]
        yield Row.from_process(
            f"Export with {name}", run_cigt("export", other.flag), "the usual", script.seconds
        )
        yield Row.from_process(
            "Its report", run_cigt("report", other.path), "the usual", report.seconds
        )


def _time_prediction(model: Predictor, images: np.ndarray) -> float:
    durations, end = list[float](), time.perf_counter() + 0.5
    while len(durations) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        model.predict(images)
        durations.append(time.perf_counter() - start)
    return 1e6 * statistics.median(durations) / len(images)


def time_latency(bench: Workbench) -> Iterator[Row]:
    def export_case(name: str, **settings: object) -> Path:
        run = bench.train(Case(1_200, settings=settings))[0]
        run_cigt("export", run.flag, *(["--quantize=int8"] if name == "cigt" else []))
        return run.path / "export"

    paper = {"network": load_config("fashion_mnist_paper").network.model_dump()}
    directories = {v: export_case(v, **paper, variant=v) for v in ("cigt", "slim", "thick")}
    for units in (2, 16):
        counts = {f"network.blocks.{block}.units": units for block in (1, 2)}
        directories[f"paper {units}"] = export_case(f"paper {units}", **paper, **counts)
        small = {"network.blocks": build_blocks(units, units)}
        directories[f"small {units}"] = export_case(f"small {units}", **small)
    files = {name: directory / "model.tflite" for name, directory in directories.items()}
    files["int8"] = directories["cigt"] / "model_int8.tflite"
    timings = time_models(list(files.values()))
    us = {name: timing.median_us for name, timing in zip(files, timings, strict=True)}
    for name, what in (("paper", "`fashion_mnist_paper`"), ("small", "a network of 1.5M MACs")):
        sixteen, two = us[f"{name} 16"], us[f"{name} 2"]
        yield Row(f"TFLite, {what} as [1,16,16]", sixteen, "us", "[1,2,2]", two)
    yield Row("TFLite, `fashion_mnist_paper`", us["cigt"], "us", "slim", us["slim"])
    yield Row("The same", us["cigt"], "us", "thick", us["thick"])
    yield Row("The same in int8", us["int8"], "us", "float32", us["cigt"])

    for model_format, index in (("TFLite", "model.tflite"), ("the SavedModel", "saved_model")):
        models = [cigt_tf.load(directories[variant] / index) for variant in ("cigt", "thick")]
        for count in (1, 4096):
            images = generate_synthetic_images(count, (28, 28, 1))
            actual, thick = (_time_prediction(model, images) for model in models)
            yield Row(
                f"`predict` of {count:,} through {model_format}", actual, "us each", "thick", thick
            )
