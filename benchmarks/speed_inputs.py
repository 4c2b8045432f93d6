"""Sections of speed.py: reading images, and augmenting them."""

import os
import shutil
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from common import run_python
from PIL import Image
from workbench import CASES, USUAL, Case, Row, Workbench, generate_arrays

from cigt_tf.config import load_config
from cigt_tf.data.dataset import Split
from cigt_tf.inference.timing import generate_synthetic_images
from cigt_tf.metadata.description import Description, Preprocessing
from cigt_tf.startup import load_tensorflow

# Each prints the seconds that the reading took, without its imports.
OUR_READER = """
from cigt_tf.config.schema import DataSettings
from cigt_tf.data.preparation import prepare_dataset
from cigt_tf.data.sources import open_source
import sys, time
start = time.perf_counter()
prepare_dataset(open_source(sys.argv[1]), sys.argv[1], DataSettings(image_size=int(sys.argv[2])))
print(time.perf_counter() - start)
"""
KERAS_READER = """
import keras, sys, time
start, size = time.perf_counter(), [int(sys.argv[2])] * 2
list(keras.utils.image_dataset_from_directory(sys.argv[1], image_size=size, verbose=False))
print(time.perf_counter() - start)
"""
AUGMENTATIONS = {
    "shift": 4,
    "flip": True,
    "zoom": 0.5,
    "color": 0.3,
    "cutout": 0.3,
    "mixup": 0.4,
    "split_batch": True,
}


def write_photos(directory: Path, count: int, size: tuple[int, int]) -> Path:
    """With grain, without which a JPEG is far quicker to decode than a camera's."""
    random, scenes = np.random.default_rng(0), generate_synthetic_images(64, (48, 64, 3))
    for index in range(count):
        scene = np.asarray(Image.fromarray(scenes[index % 64]).resize(size))
        grain = random.integers(0, 16, (*scene.shape[:2], 1), np.uint8)
        (directory / str(index % 4)).mkdir(parents=True, exist_ok=True)
        path = directory / str(index % 4) / f"{index}.jpg"
        Image.fromarray(scene.clip(0, 239) + grain).save(path, quality=92)
    return directory


def _time_reading(
    what: str, path: Path, image_size: int, against: str = "", other: float | None = None
) -> Row:
    done = run_python("-c", OUR_READER, path, image_size)
    return Row(what, float(done.output), "s", against, other, done.peak_gigabytes)


def time_reading(bench: Workbench) -> Iterator[Row]:
    usual = _time_reading(f"An .npz of {USUAL}", bench.write_arrays(CASES[USUAL]), 28)
    yield usual
    yield _time_reading(
        "The same of 600,000", bench.write_arrays(Case(600_000)), 28, "60,000", usual.value
    )

    few, many = (write_photos(bench.directory / f"small-{n}", n, (96, 96)) for n in (3_000, 30_000))
    first = _time_reading("A directory of 3,000 JPEGs of 96x96", few, 96)
    yield first
    larger = _time_reading("The same of 30,000 (0.8 GB decoded)", many, 96, "3,000", first.value)
    yield larger
    yield _time_reading("The same again, from the cache", many, 96, "the first time", larger.value)

    shutil.rmtree(os.environ["XDG_CACHE_HOME"])
    large = write_photos(bench.directory / "large", 40, (4000, 3000))
    keras = float(run_python("-c", KERAS_READER, large, 48).output)
    yield _time_reading(
        "40 JPEGs of 12 megapixels", large, 48, "`image_dataset_from_directory`", keras
    )


def generate_split(shape: tuple[int, int, int], count: int) -> tuple[Split, Description]:
    split = Split.from_arrays(*generate_arrays(Case(count, shape)))
    return split, Description(tuple("0123456789"), Preprocessing(*shape), 128.0, 64.0)


def time_augmentation(_: Workbench) -> Iterator[Row]:
    load_tensorflow()
    from cigt_tf.data.batches.pipeline import build_batches

    split, description = generate_split((96, 96, 3), 1024)

    def time_batches(**augment: object) -> float:
        config = load_config("mnist", {"augment": augment})
        batches = iter(build_batches(split, config, description, config.augment.split_batch))
        durations = []
        for _ in range(4):
            start = time.perf_counter()
            for _ in range(8):
                next(batches)
            durations.append((time.perf_counter() - start) / 8)
        return 1000 * statistics.median(durations[1:])

    baseline = time_batches()
    for name, value in AUGMENTATIONS.items():
        what = f"`{name}`, on a batch of 256 color images of 96x96"
        yield Row(what, time_batches(**{name: value}), "ms", "none", baseline)
