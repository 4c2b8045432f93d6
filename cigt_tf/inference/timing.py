"""Latency for one image, measured the same way for every model."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from cigt_tf.data.dataset import Split
from cigt_tf.inference.lite import LiteModel, open_interpreter
from cigt_tf.inference.predictor import Predictor
from cigt_tf.inference.third_party import is_third_party
from cigt_tf.metadata.operating_point import compute_mean_cost

_ROUND_COUNT = 10
_SYNTHETIC_IMAGE_COUNT = 32
_MAX_IMAGES = 10_000
_MAX_IMAGE_BYTES = 150_000_000
_OUTLIER_FACTOR = 5  # of a tier's median: the operating system interrupted such a call


@dataclasses.dataclass(frozen=True)
class Timing:
    """Microseconds for one image.

    Attributes:
        mean_us: The mean of each tier's images, weighted by `exit_fractions`.
        worst_case_us: The mean of the images that run every tier. None if no image did.
        exit_fractions: For each tier, the fraction of the images that it returned.
    """

    model: str
    size_bytes: int
    median_us: float
    p99_us: float
    mean_us: float
    worst_case_us: float | None
    exit_fractions: list[float]


@dataclasses.dataclass
class _Subject:
    """A model to time. `tiers` has the tier that returns each of `inputs`."""

    run: Callable[[np.ndarray], object]
    inputs: np.ndarray
    tiers: np.ndarray
    tier_count: int
    size_bytes: int
    durations: list[float] = dataclasses.field(default_factory=list)

    def measure(self, seconds: float) -> None:
        """Continue through the inputs. The first call refills the caches, and is not timed."""
        start = len(self.durations) % len(self.inputs)
        self.run(self.inputs[start - 1])
        timestamps = [time.perf_counter()]
        for image in itertools.chain(self.inputs[start:], itertools.cycle(self.inputs)):
            self.run(image)
            timestamps.append(time.perf_counter())
            if timestamps[-1] >= timestamps[0] + seconds:
                break
        self.durations += [1e6 * (end - begin) for begin, end in itertools.pairwise(timestamps)]

    @property
    def has_timed_every_tier(self) -> bool:
        return set(self.tiers[: len(self.durations)]) == set(self.tiers)

    def summarize(self, path: Path) -> Timing:
        durations, means = np.array(self.durations), [0.0] * self.tier_count
        for tier in np.unique(self.tiers):
            values = durations[np.resize(self.tiers, len(durations)) == tier]
            means[tier] = float(values[values <= _OUTLIER_FACTOR * np.median(values)].mean())
        fractions = (np.bincount(self.tiers, minlength=self.tier_count) / len(self.tiers)).tolist()
        median, p99 = np.percentile(durations, (50, 99)).round(1).tolist()
        mean, worst_case = (
            round(compute_mean_cost(means, fractions), 1),
            round(means[-1], 1) or None,
        )
        return Timing(str(path), self.size_bytes, median, p99, mean, worst_case, fractions)


def generate_synthetic_images(count: int, shape: Sequence[int]) -> np.ndarray:
    """Return sine waves, which differ enough to take different routes and contain no user data."""
    height, width, channels = shape
    uniforms = np.random.default_rng(0).uniform(-1, 1, (4, count, 1, 1, channels))
    y, x = np.linspace(0, 9, height)[:, None, None], np.linspace(0, 9, width)[:, None]
    waves = np.sin(uniforms[0] * y + uniforms[1] * x + 3 * uniforms[2]) + uniforms[3]
    return np.asarray((128 + 128 * waves).clip(0, 255), np.uint8)


def read_timing_images(split: Split) -> np.ndarray:
    """Return a random sample of `split` that fits in memory, shuffled."""
    count = min(_MAX_IMAGES, _MAX_IMAGE_BYTES // split.read_images(slice(1)).nbytes)
    return split.read_images(np.random.default_rng(0).permutation(len(split))[:count])


def time_models(
    paths: Sequence[Path],
    seconds_each: float = 1.0,
    images: np.ndarray | Callable[[Predictor], np.ndarray | None] | None = None,
) -> list[Timing]:
    """The models are interleaved, so that background load slows them all equally.

    Args:
        paths: Our models in any format, or anyone's .tflite files, which get random inputs.
        seconds_each: How long to time each model.
        images: For our models, or a function that returns each one's. None gives synthetic ones.
    """
    subjects = [_prepare_subject(path, images) for path in paths]
    for _ in range(_ROUND_COUNT):
        for subject in subjects:
            subject.measure(seconds_each / _ROUND_COUNT)
    for subject in subjects:
        while not subject.has_timed_every_tier:
            subject.measure(seconds_each / _ROUND_COUNT)
    return [subject.summarize(path) for subject, path in zip(subjects, paths, strict=True)]


def _prepare_subject(
    path: Path, source: np.ndarray | Callable[[Predictor], np.ndarray | None] | None
) -> _Subject:
    if is_third_party(path):
        return _prepare_third_party_subject(path)
    predictor = Predictor(path)
    model, tier_count = predictor.classify, predictor.card.tier_count
    images = source(predictor) if callable(source) else source
    if images is None:
        images = generate_synthetic_images(_SYNTHETIC_IMAGE_COUNT, predictor.preprocessing.shape)
    tiers = predictor.predict(images).tiers if tier_count > 1 else np.zeros(len(images), int)
    run = model.run_image if isinstance(model, LiteModel) else model
    size_bytes = sum(file.stat().st_size for file in predictor.files)
    return _Subject(run, images[:, None], tiers, tier_count, size_bytes)


def _prepare_third_party_subject(path: Path) -> _Subject:
    interpreter, rng = open_interpreter(path), np.random.default_rng(0)
    inputs = [
        (details["index"], rng.uniform(0, 2, details["shape"]).astype(details["dtype"]))
        for details in interpreter.get_input_details()
    ]
    output_indices = [details["index"] for details in interpreter.get_output_details()]

    def run_inference(_: object) -> object:
        for index, tensor in inputs:
            interpreter.set_tensor(index, tensor)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in output_indices]

    return _Subject(run_inference, np.zeros(1), np.zeros(1, int), 1, path.stat().st_size)
