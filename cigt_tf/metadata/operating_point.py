"""One way to run a cascade: which tiers, and when each returns its prediction."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self


@dataclasses.dataclass(frozen=True)
class PrecisionThreshold:
    """On held-out images, predictions of at least `min_probability` have this `precision`."""

    precision: float
    min_probability: float
    kept_fraction: float


@dataclasses.dataclass(frozen=True)
class OperatingPoint:
    """The accuracies and the fractions are of images that no tier was trained on.

    Attributes:
        tiers: The indices, in the run, of the tiers that are used. Each other tuple follows it.
        thresholds: For each but the last: it returns if its top probability is at least this.
        weights: A tier's blended logits are weights[0] times the previous tier's blended logits,
            plus weights[1] times its own.
        path_macs: The MACs of an image that exits at the tier.
        exit_fractions: The fraction of images that exit at the tier.
        accuracy: By the labels.
        expected_accuracy: By the calibrated probabilities of all tiers, which has less variance.
    """

    tiers: tuple[int, ...]
    thresholds: tuple[float, ...]
    weights: tuple[tuple[float, float], ...]
    path_macs: tuple[int, ...]
    exit_fractions: tuple[float, ...]
    accuracy: float = 0.0
    expected_accuracy: float = 0.0
    precision_thresholds: tuple[PrecisionThreshold, ...] = ()

    @classmethod
    def for_single_tier(
        cls, index: int, macs: int, thresholds: Sequence[PrecisionThreshold] = ()
    ) -> Self:
        return cls(
            (index,), (), ((0.0, 1.0),), (macs,), (1.0,), precision_thresholds=tuple(thresholds)
        )

    @property
    def mean_macs(self) -> int:
        return round(compute_mean_cost(self.path_macs, self.exit_fractions))

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        def freeze(value: Any) -> Any:
            return tuple(map(freeze, value)) if isinstance(value, list | tuple) else value

        fields = {key: freeze(value) for key, value in values.items()}
        fields["precision_thresholds"] = parse_precision_thresholds(values)
        return cls(**fields)


def parse_precision_thresholds(values: dict[str, Any]) -> tuple[PrecisionThreshold, ...]:
    return tuple(PrecisionThreshold(**item) for item in values["precision_thresholds"])


def compute_mean_cost(path_costs: Sequence[float], exit_fractions: Sequence[float]) -> float:
    return sum(cost * fraction for cost, fraction in zip(path_costs, exit_fractions, strict=True))
