"""Sections of speed.py: training steps, and whole runs."""

import dataclasses
import json
import multiprocessing
import statistics
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from common import run_cigt, run_python
from speed_inputs import generate_split
from workbench import CASES, ROOT, USUAL, Case, Row, Workbench

from cigt_tf.config import load_config
from cigt_tf.startup import load_tensorflow

GRAY, COLOR = (28, 28, 1), (32, 32, 3)
PRESETS = {
    "fashion_mnist_paper": GRAY,
    "mnist_paper": GRAY,
    "fashion_mnist": GRAY,
    "fashion_mnist_tiny": GRAY,
    "mnist": GRAY,
    "cifar10": COLOR,
    "photos": (48, 48, 3),
}
EIGHT_UNITS = {"network.blocks.1.units": 4, "network.blocks.2.units": 8}
# The baseline has no split batch: every image passes through every block.
LIKE_THE_BASELINE = {"training.batch_size": 256, "augment.split_batch": False}
ROUNDS = 5
MATRIX_PRODUCT = """
from cigt_tf.startup import load_tensorflow
load_tensorflow()
import sys, timeit, tensorflow as tf
matrix = tf.cast(tf.random.normal((2048, 2048)), sys.argv[1])
print(min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=8)))
"""


class Steps:
    """A preset's training step and input pipeline, on synthetic images."""

    def __init__(
        self, preset: str, shape: tuple[int, int, int], settings: Mapping[str, object]
    ) -> None:
        load_tensorflow(small_batches=True)
        import tensorflow as tf

        from cigt_tf.data.batches.pipeline import StepCounts, build_batches
        from cigt_tf.model import Trellis
        from cigt_tf.training.hardware import choose_precision
        from cigt_tf.training.train_step import Batch, Trainer

        config = load_config(preset, {"training.epochs": 1000, **settings})
        split, description = generate_split(shape, 4096)
        network = Trellis(config.network.as_variant(config.variant), description)
        precision = choose_precision(config.training.precision)
        trainer = Trainer(network, config, StepCounts.from_config(config, 4096).steps, precision)
        self._batches = iter(build_batches(split, config, description, config.augment.split_batch))

        def step(batches: Iterator[Batch]) -> tf.Tensor:
            with tf.control_dependencies([asked := tf.timestamp()]):
                batch = next(batches)
            with tf.control_dependencies([batch["images"]]):
                received = tf.timestamp()
            with tf.control_dependencies([received]):
                trainer.train_step(batch)
            return received - asked

        self._step = tf.function(step, autograph=False)
        self._step(self._batches)

    def run(self, seconds: float) -> tuple[float, float]:
        """The mean seconds of a step, input included, and of its wait for that input."""
        start, waited, count = time.perf_counter(), 0.0, 0
        while (now := time.perf_counter()) < start + seconds:
            waited += float(self._step(self._batches))
            count += 1
        return (now - start) / count, waited / count


def _measure_gigaflops(precision: str) -> float:
    """In a process of its own, where one operation gets every core."""
    return 2 * 2048**3 / float(run_python("-c", MATRIX_PRODUCT, precision).output) / 1e9


def time_baseline(bench: Workbench) -> Iterator[Row]:
    """The rate of `cigt train` includes its input. PyTorch's is of the step alone."""

    def time_pytorch(network: str) -> float:
        if not bench.torch_python:
            return 0
        script = Path(__file__).with_name("torch_trellis.py")
        result = json.loads(run_python(script, network, interpreter=bench.torch_python).output)
        return float(result["train_images_per_second"])

    for network, case, precisions, rounds in (
        ("fashion_mnist", Case(40_000), ("auto", "float32"), 3),
        ("cifar10", Case(2_560, COLOR, settings=LIKE_THE_BASELINE), ("auto",), 1),
    ):
        expected, actual = [], {precision: list[dict[str, Any]]() for precision in precisions}
        for _ in range(rounds):
            expected.append(time_pytorch(network))
            for precision, results in actual.items():
                settings = {**case.settings, "training.precision": precision}
                varied = dataclasses.replace(case, settings=settings)
                results.append(bench.train(varied, f"{network}_paper", epochs=2)[0].metrics())
        for results in actual.values():
            rate = statistics.median(result["train_images_per_second"] for result in results)
            precision, macs = results[0]["precision"], results[0]["macs_per_image"]
            what = f"`{network}_paper` in {precision}"
            yield Row(what, rate, "images/s", "PyTorch in float32", statistics.median(expected))
            # A multiply and an add, forwards and for each of two gradients.
            useful, peak = 6 * macs * rate / 1e9, _measure_gigaflops(precision)
            yield Row("The same, by its MACs", useful, "GFLOPS", "a large matrix product", peak)


def time_steps(_: Workbench) -> Iterator[Row]:
    """Each in a new process, as in training: thread settings and oneDNN's caches last as long."""
    cases: list[tuple[str, str, dict[str, int]]] = [(f"`{name}`", name, {}) for name in PRESETS]
    cases.append(("`fashion_mnist_paper` as [1,4,8]", "fashion_mnist_paper", EIGHT_UNITS))
    for what, preset, settings in cases:
        with multiprocessing.get_context("spawn").Pool(1) as process:
            step, wait, slim = process.apply(_time_steps, (preset, settings))
        yield Row(f"A step of {what}", step, "ms", "its slim twin", slim)
        yield Row("Its wait for input", wait, "ms", "the step", step)


def _time_steps(preset: str, settings: dict[str, int]) -> list[float]:
    """Of a trellis's step, of its wait for input, and of its twin's step."""
    trellis, twin = (
        Steps(preset, PRESETS[preset], {**settings, "variant": variant})
        for variant in ("cigt", "slim")
    )
    trellis.run(4.0)  # oneDNN compiles its kernels for each sub-batch size that it meets
    # They take turns, so that a busy moment slows both.
    durations = [[*trellis.run(0.4), twin.run(0.4)[0]] for _ in range(ROUNDS)]
    return [1000 * statistics.median(column) for column in zip(*durations, strict=True)]


def time_whole_runs(bench: Workbench) -> Iterator[Row]:
    """From the command to its end, with the test and the report."""
    sample = [f"--run_dir={bench.directory}/sample-{way}" for way in ("script", "command")]
    script = run_python(ROOT / "train.py", "--epochs=2", sample[0])
    yield Row.from_process("`python train.py --epochs=2`", script)
    yield Row.from_process(
        "`cigt train`", run_cigt("train", "--epochs=2", sample[1]), "it", script.seconds
    )
    call = f"import cigt_tf; cigt_tf.train(epochs=2, run_dir={str(bench.directory / 'sample')!r})"
    yield Row.from_process("`cigt_tf.train`", run_python("-c", call), "it", script.seconds)

    usual = bench.get_trained(USUAL)[1]
    yield Row.from_process(f"The usual: `cigt train --config=mnist --epochs=1`, {USUAL}", usual)
    for name in list(CASES)[1:]:
        yield Row.from_process(
            f"With {name}", bench.get_trained(name)[1], "the usual", usual.seconds
        )
