"""A classifier's result for each image of a split."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

COLUMNS = ("path", "label", "prediction", "probability", "tier", "routes")


@dataclasses.dataclass(frozen=True)
class ImageResults:
    """Each array has an item for each image. `names` are paths, or indices into an array."""

    names: np.ndarray
    labels: np.ndarray
    predicted: np.ndarray
    probabilities: np.ndarray  # of the predicted class
    tiers: np.ndarray
    routes: np.ndarray

    @property
    def is_correct(self) -> np.ndarray:
        return np.asarray(self.predicted == self.labels)

    def select(self, indices: np.ndarray) -> ImageResults:
        return ImageResults(*(array[indices] for array in vars(self).values()))

    def find_confident_errors(self, count: int) -> np.ndarray:
        """Return the indices of up to `count` errors, by descending probability."""
        order = np.argsort(-self.probabilities, kind="stable")
        return np.asarray(order[~self.is_correct[order]][:count])

    def iterate_rows(self, class_names: Sequence[str]) -> Iterator[tuple[object, ...]]:
        """Yield the values of `COLUMNS`."""
        columns = (array.tolist() for array in vars(self).values())
        for name, label, predicted, probability, tier, routes in zip(*columns, strict=True):
            yield (
                name,
                class_names[label],
                class_names[predicted],
                round(probability, 6),
                tier,
                routes,
            )
