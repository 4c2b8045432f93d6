"""Labeled images, in the form that every source produces."""

import dataclasses
import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from cigt_tf.metadata.description import Description, Preprocessing, Provenance

SPLITS = ("train", "validation", "test")

_MAX_BATCH_VALUES = 1_000_000  # bounds a batch's activations, whatever the image size
_STATISTICS_IMAGE_COUNT = 2_000
_COLUMNS = ("rows", "labels", "digests", "names", "groups", "leaked")

type Indices = np.ndarray | slice


class Pixels(Protocol):
    """uint8 images in NHWC order: a NumPy array, or a file that is read on demand."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class Split:
    """A table of images. Each array has an item for each image.

    Attributes:
        rows: Indices into `pixels`.
        labels: Class indices.
        digests: Hashes of the original content.
        names: File paths, or indices into the source's array.
        groups: IDs that near duplicates have in common.
        leaked: Whether the image cannot be held out, because the starting weights have seen it or,
            outside the training split, that split has a near duplicate of it.
        alias_offset: Added to a row, gives the same image resized without antialiasing.
    """

    pixels: Pixels
    rows: np.ndarray
    labels: np.ndarray
    digests: np.ndarray
    names: np.ndarray
    groups: np.ndarray
    leaked: np.ndarray
    alias_offset: int = 0

    @classmethod
    def from_arrays(cls, images: np.ndarray, labels: np.ndarray) -> Self:
        images, rows = np.ascontiguousarray(images), np.arange(len(images))
        digests = np.array([compute_digest(image.data) for image in images], np.uint64)
        leaked = np.zeros(len(images), bool)
        return cls(images, rows, labels.astype(np.int32), digests, rows, digests, leaked)

    @classmethod
    def concatenate(cls, splits: Sequence[Self]) -> Self:
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(s, name) for s in splits]) for name in _COLUMNS
        }
        joined = dataclasses.replace(splits[0], **columns)
        if all(split.pixels is joined.pixels for split in splits):
            return joined
        pixels = np.concatenate([split.read_images() for split in splits])
        return dataclasses.replace(
            joined, pixels=pixels, rows=np.arange(len(pixels)), alias_offset=0
        )

    def __len__(self) -> int:
        return len(self.rows)

    def read_images(
        self, indices: Indices = slice(None), aliased: np.ndarray | bool = False
    ) -> np.ndarray:
        return self.pixels[self.rows[indices] + aliased * self.alias_offset]

    def select(self, indices: Indices) -> Self:
        return dataclasses.replace(
            self, **{name: getattr(self, name)[indices] for name in _COLUMNS}
        )

    def sample_randomly(self, count: int) -> Self:
        """Return up to `count` images, in their order."""
        return self.select(np.sort(np.random.default_rng(0).permutation(len(self))[:count]))

    def sample_by_class(self, count: int) -> Self:
        """Return up to `count` random images, taken from the classes in rotation."""
        shuffled = np.random.default_rng(0).permutation(len(self))
        by_class = shuffled[np.argsort(self.labels[shuffled], kind="stable")]
        labels = self.labels[by_class]
        rank_in_class = np.arange(len(self)) - np.searchsorted(labels, labels)
        return self.select(by_class[np.argsort(rank_in_class, kind="stable")[:count]])

    def iterate_batches(self) -> Iterator[np.ndarray]:
        """Yield every image once, in order."""
        size = choose_batch_size(self.pixels.shape[1:])
        for start in range(0, len(self), size):
            yield self.read_images(slice(start, start + size))


class Exclusion(NamedTuple):
    """An input that is not used: a file, a directory, a table row or an array slice."""

    item: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Source:
    """Decoded data, with whichever of `SPLITS` it defines.

    Attributes:
        notes: Each decision about the data that the user should be able to check.
        is_official: It is a published data set, whose test split and score must stay as they are.
        preset: The name of the preset that was tuned for exactly this data.
    """

    origin: str
    class_names: tuple[str, ...]
    splits: dict[str, Split]
    exclusions: Sequence[Exclusion] = ()
    notes: Sequence[str] = ()
    is_official: bool = False
    preset: str | None = None


class TrainingData(NamedTuple):
    """All that training may see: no test split."""

    description: Description
    train: Split
    validation: Split | None = None


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A source whose splits are complete, and whose images have the model's input shape."""

    source: Source
    preprocessing: Preprocessing
    provenance: Provenance

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.source.class_names

    @property
    def train(self) -> Split:
        return self.source.splits["train"]

    @property
    def validation(self) -> Split | None:
        return self.source.splits.get("validation")

    @property
    def test(self) -> Split:
        return self.source.splits["test"]

    def build_description(self) -> Description:
        step = max(1, len(self.train) // _STATISTICS_IMAGE_COUNT)
        batches = self.train.select(slice(None, None, step)).iterate_batches()
        counts = np.sum([np.bincount(batch.ravel(), minlength=256) for batch in batches], axis=0)
        frequencies, levels = counts / counts.sum(), np.arange(256)
        mean = float(frequencies @ levels)
        deviation = max(float(frequencies @ (levels - mean) ** 2), 1.0) ** 0.5
        statistics = round(mean, 2), round(deviation, 2)
        return Description(self.class_names, self.preprocessing, *statistics, self.provenance)

    def compute_fingerprint(self) -> str:
        """Return a hash that changes with any image, label, class name, or the order."""
        fingerprint = hashlib.sha256(repr(self.class_names).encode())
        for split in filter(None, (self.train, self.validation, self.test)):
            fingerprint.update(split.digests.tobytes() + split.labels.tobytes())
        return fingerprint.hexdigest()


def choose_batch_size(image_shape: tuple[int, ...]) -> int:
    return max(1, min(256, _MAX_BATCH_VALUES // math.prod(image_shape)))


def compute_digest(content: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def compute_set_digest(splits: Iterable[Split]) -> str:
    """Return one hash of all the images in `splits`, whatever their order."""
    digests = np.concatenate([split.digests for split in splits])
    return f"{compute_digest(np.sort(digests).tobytes()):x}"
