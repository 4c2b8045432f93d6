"""The paper's data sets, and how to recognize them by content."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from cigt_tf.data.dataset import Split


@dataclasses.dataclass(frozen=True)
class KnownDataset:
    name: str
    class_names: tuple[str, ...]
    checksums: dict[str, int]  # for each split


KNOWN_DATASETS = {
    known.name: known
    for known in (
        KnownDataset("mnist", tuple("0123456789"), {"train": 8505836182, "test": 1441434027}),
        KnownDataset(
            "fashion_mnist",
            (
                *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
                *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
            ),
            {"train": 18643160444, "test": 3113926560},
        ),
        KnownDataset(
            "cifar10",
            (
                *("airplane", "automobile", "bird", "cat", "deer"),
                *("dog", "frog", "horse", "ship", "truck"),
            ),
            {"train": 101426048445, "test": 20419345557},
        ),
    )
}


def compute_checksum(split: Split) -> int:
    """Depends on pixels and labels, but not on their order, which differs between copies."""
    sums = [
        batch.reshape(len(batch), -1).sum(1, dtype=np.int64) for batch in split.iterate_batches()
    ]
    return int(np.concatenate(sums) @ (split.labels.astype(np.int64) + 1))


def identify_dataset(splits: Iterable[Split]) -> KnownDataset | None:
    """The known set of which one of these is a whole split."""
    checksums = {compute_checksum(split) for split in splits}
    return next(
        (known for known in KNOWN_DATASETS.values() if checksums & {*known.checksums.values()}),
        None,
    )
