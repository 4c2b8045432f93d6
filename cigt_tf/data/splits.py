"""Creating the splits that a source lacks, without separating near duplicates."""

import collections
import dataclasses

import numpy as np

from cigt_tf.data.dataset import SPLITS, Exclusion, Source, Split, compute_digest
from cigt_tf.errors import CigtError


def hold_out(split: Split, fraction: float, seed: int) -> tuple[Split, Split]:
    """Divide `split` into the remainder and about `fraction` of each class.

    Groups stay whole, and every class retains an image. The result depends on the groups' IDs
    and on `seed`, not on names or order. Identical files count as one image.
    """
    distinct = split.select(np.unique(split.digests, return_index=True)[1])
    group_labels = collections.defaultdict(list)
    for group, label in zip(distinct.groups.tolist(), distinct.labels.tolist(), strict=True):
        group_labels[group].append(label)
    sizes = np.bincount(distinct.labels).tolist()
    targets = [max(round(fraction * size), 1) for size in sizes]
    held_counts, held_groups = [0] * len(sizes), set[int]()

    def try_holding(group: int, is_required: bool) -> None:
        counts = collections.Counter(group_labels[group])
        error_change = sum(
            abs(held_counts[label] + count - targets[label])
            - abs(held_counts[label] - targets[label])
            for label, count in counts.items()
        )
        leaves_images = all(held_counts[label] + n < sizes[label] for label, n in counts.items())
        if leaves_images and (is_required or error_change < 0):
            held_groups.add(group)
            for label, count in counts.items():
                held_counts[label] += count

    groups = sorted(group_labels, key=lambda group: compute_digest(b"%d %d" % (seed, group)))
    for group in groups:
        try_holding(group, is_required=False)
    # A class whose groups are all far above its target contributes the smallest one.
    for group in sorted(groups, key=lambda group: len(group_labels[group])):
        if not held_counts[group_labels[group][0]]:
            try_holding(group, is_required=True)
    is_held = np.isin(split.groups, np.fromiter(held_groups, np.uint64))
    return split.select(~is_held), split.select(is_held)


def assign_folds(split: Split, fold_count: int) -> np.ndarray:
    """Return each image's fold. Groups stay whole, and each class's groups rotate through folds."""
    _, first_indices, inverse = np.unique(split.groups, return_index=True, return_inverse=True)
    ranks = np.argsort(np.argsort(split.labels[first_indices], kind="stable"))
    return np.asarray(ranks[inverse] % fold_count)


def exclude_images(source: Source, name: str, is_excluded: np.ndarray, reason: str) -> Source:
    """Move images from the split `name` to the source's exclusions."""
    split = source.splits[name]
    exclusions = [Exclusion(item, reason) for item in format_names(name, split.select(is_excluded))]
    return dataclasses.replace(
        source,
        splits={**source.splits, name: split.select(~is_excluded)},
        exclusions=[*source.exclusions, *exclusions],
    )


def format_names(split_name: str, split: Split) -> list[str]:
    return [n if isinstance(n, str) else f"{split_name}[{n}]" for n in split.names.tolist()]


def remove_overlap(source: Source) -> Source:
    """Of identical images in two splits, retain the one in the later of `SPLITS`."""
    held_digests = np.empty(0, np.uint64)
    for name in filter(source.splits.__contains__, reversed(SPLITS)):
        digests = source.splits[name].digests
        reason = "a held-out split has an identical image"
        source = exclude_images(source, name, np.isin(digests, held_digests), reason)
        held_digests = np.concatenate([held_digests, digests])
    return dataclasses.replace(source, splits={n: s for n, s in source.splits.items() if s})


def complete_splits(
    source: Source, test_fraction: float, validation_fraction: float, seed: int
) -> Source:
    """Hold out each missing split from the training images."""
    splits = dict(source.splits)
    for name, fraction in (("test", test_fraction), ("validation", validation_fraction)):
        if fraction and name not in splits and "train" in splits:
            splits["train"], splits[name] = hold_out(splits["train"], fraction, seed)
    return dataclasses.replace(source, splits={n: splits[n] for n in SPLITS if splits.get(n)})


def mark_leaked_images(source: Source) -> Source:
    """Mark the held-out images whose group also has training images."""
    splits = dict(source.splits)
    for name in splits.keys() - {"train"}:
        leaked = np.isin(splits[name].groups, splits["train"].groups)
        splits[name] = dataclasses.replace(splits[name], leaked=leaked)
    return dataclasses.replace(source, splits=splits)


def check_trainable(source: Source) -> None:
    origin, names = source.origin, source.class_names
    hint = f" Excluded: {': '.join(source.exclusions[0])}." if source.exclusions else ""
    if "train" not in source.splits:
        raise CigtError(f"{origin} has no images for training.{hint}")
    if len(names) < 2:
        raise CigtError(f"{origin} has one class, '{names[0]}', and needs two.{hint}")
    counts = np.bincount(source.splits["train"].labels, minlength=len(names))
    if not counts.all():
        name = names[counts.argmin()]
        raise CigtError(f"{origin} has no training image of the class '{name}'.{hint}")
    if "test" not in source.splits:
        raise CigtError(f"{origin} has too few different images to hold out a test split.")
