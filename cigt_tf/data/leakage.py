"""Recognizing the images that a model was trained on, also after re-encoding or resizing."""

import dataclasses
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from cigt_tf.data.dataset import Source, Split
from cigt_tf.data.duplicates import group_near_duplicates
from cigt_tf.data.similarity import THUMBNAIL_BYTES, compute_thumbnails


class Signatures(NamedTuple):
    """What near-duplicate detection needs. Each array has an item for each image."""

    thumbnails: np.ndarray = np.empty((0, THUMBNAIL_BYTES), np.uint8)
    digests: np.ndarray = np.empty(0, np.uint64)
    labels: np.ndarray = np.empty(0, np.int32)

    @classmethod
    def from_splits(cls, splits: Iterable[Split]) -> Self:
        def read_thumbnails(split: Split) -> np.ndarray:
            return np.concatenate(list(map(compute_thumbnails, split.iterate_batches())))

        return cls.concatenate(cls(read_thumbnails(s), s.digests, s.labels) for s in splits)

    @classmethod
    def concatenate(cls, items: Iterable[Self]) -> Self:
        return cls(*(np.concatenate(arrays) for arrays in zip(cls(), *items, strict=True)))

    def select(self, indices: np.ndarray) -> Self:
        return type(self)(*(array[indices] for array in self))


@dataclasses.dataclass(frozen=True)
class SeenImages:
    """The images that a model, or any model that it derives from, was trained or tuned on.

    Attributes:
        digests: Of all these images.
        signatures: Of those whose pixels are known.
    """

    digests: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, np.uint64))
    signatures: Signatures = dataclasses.field(default_factory=Signatures)

    @classmethod
    def merge(cls, items: Sequence[Self]) -> Self:
        digests = np.unique(np.concatenate([cls().digests, *(item.digests for item in items)]))
        signatures = Signatures.concatenate(item.signatures for item in items)
        return cls(digests, signatures.select(np.unique(signatures.digests, return_index=True)[1]))

    def exclude_digests(self, digests: np.ndarray) -> Self:
        is_retained = ~np.isin(self.signatures.digests, digests)
        return type(self)(np.setdiff1d(self.digests, digests), self.signatures.select(is_retained))

    def match(self, split: Split, exact: bool) -> np.ndarray:
        """Return whether each image was seen or, unless `exact`, is a near duplicate of one."""
        is_seen, count = np.isin(split.digests, self.digests), len(self.signatures.digests)
        if exact or not count:
            return is_seen
        # Unique labels leave it to the seen images whether the data looks alike.
        queries = Signatures.from_splits([split])._replace(labels=-1 - np.arange(len(split)))
        groups, _ = group_near_duplicates(*Signatures.concatenate([self.signatures, queries]))
        return np.asarray(is_seen | np.isin(groups[count:], groups[:count]))


def assign_groups(source: Source) -> Source:
    """Group near duplicates across all splits of `source`."""
    splits = source.splits
    if source.is_official or not splits:
        return source
    groups, uniform_labels = group_near_duplicates(*Signatures.from_splits(splits.values()))
    by_split = np.split(groups, np.cumsum([len(split) for split in splits.values()])[:-1])
    splits = {
        name: dataclasses.replace(split, groups=split_groups)
        for (name, split), split_groups in zip(splits.items(), by_split, strict=True)
    }
    names = ", ".join(repr(source.class_names[label]) for label in sorted(uniform_labels))
    note = (
        f"Nearly all images of {textwrap.shorten(names, 80, placeholder=' ...')} look alike. If a "
        "class is one scene or one object, its test accuracy says nothing about others."
    )
    return dataclasses.replace(source, splits=splits, notes=[*source.notes, *[note] * bool(names)])
