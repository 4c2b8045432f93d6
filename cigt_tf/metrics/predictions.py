"""The outputs of a classifier for a batch of images."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np


@dataclasses.dataclass(frozen=True)
class Prediction:
    """It unpacks as `probabilities, routes`."""

    probabilities: np.ndarray  # [N, classes]
    routes: np.ndarray  # [N, routers], with -1 for a router that did not run
    tiers: np.ndarray  # [N]: the tier that returned, which is 0 for a single network
    unknown_scores: np.ndarray  # [N], or zeros if the model has no such output

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.probabilities, self.routes))

    @classmethod
    def from_outputs(cls, outputs: Mapping[str, Any]) -> Self:
        count = len(probabilities := np.asarray(outputs["probabilities"]))
        routes = np.asarray(outputs.get("routes", np.zeros((count, 0), np.int32)))
        tiers = np.asarray(outputs.get("tier", np.zeros(count, np.int32)))
        return cls(
            probabilities, routes, tiers, np.asarray(outputs.get("unknown_score", np.zeros(count)))
        )

    @classmethod
    def concatenate(cls, batches: Iterable[Self]) -> Self:
        columns = zip(*(vars(batch).values() for batch in batches), strict=True)
        return cls(*map(np.concatenate, columns))


type Classifier = Callable[[np.ndarray], Prediction]
