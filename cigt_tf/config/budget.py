"""Limits on what a model may cost, as users write them."""

import dataclasses
import math
import numbers
import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from cigt_tf.errors import CigtError

type Quantity = str | float | None


class _Limit(NamedTuple):
    flag: str
    units: dict[str, float]  # the first is for output
    example: str


_MICROSECONDS = {"us": 1, "µs": 1, "μs": 1, "ms": 1e3, "s": 1e6}
_LIMITS = (
    _Limit("--latency", _MICROSECONDS, "40us or 1.5ms"),
    _Limit("--macs", {"": 1, "k": 1e3, "m": 1e6, "g": 1e9}, "4M or 500k"),
    _Limit("--max_latency", _MICROSECONDS, "40us or 1.5ms"),
    _Limit("--size", {"kB": 1e3, "B": 1, "MB": 1e6, "KiB": 2**10, "MiB": 2**20}, "2MB or 300kB"),
)


@dataclasses.dataclass(frozen=True)
class Budget:
    """Limits on an image's mean cost, on its slowest path, and on the file. None is no limit."""

    microseconds: float | None = None
    macs: float | None = None
    max_microseconds: float | None = None
    size_bytes: float | None = None

    @classmethod
    def parse(
        cls, latency: Quantity, macs: Quantity, max_latency: Quantity = None, size: Quantity = None
    ) -> Self:
        return cls(*map(_parse_quantity, _LIMITS, (latency, macs, max_latency, size), strict=True))

    def __bool__(self) -> bool:
        return any(dataclasses.astuple(self))

    def __str__(self) -> str:
        """Return the flags, rounded up."""
        return " ".join(
            f"{limit.flag}={math.ceil(value / factor)}{unit}"
            for limit, value in zip(_LIMITS, dataclasses.astuple(self), strict=True)
            for unit, factor in list(limit.units.items())[: bool(value)]
        )

    def allows(self, cost: Budget) -> bool:
        return self._compute_excess(cost) <= 1

    def select_limits(self, cost: Budget) -> Budget:
        """Return those values of `cost` that this budget has a limit for."""
        return Budget(*(limit and value for limit, value in self._pair_values(cost)))

    def find_minimum(self, costs: Sequence[Budget]) -> Budget:
        """Return this budget, with its limits raised to the closest of `costs`."""
        closest = min(costs, key=self._compute_excess)
        return Budget(*(limit and max(limit, value) for limit, value in self._pair_values(closest)))

    def _compute_excess(self, cost: Budget) -> float:
        return max(value / limit for limit, value in self._pair_values(cost) if limit)

    def _pair_values(self, cost: Budget) -> list[tuple[float, float]]:
        return list(zip(dataclasses.astuple(self), dataclasses.astuple(cost), strict=True))


def _parse_quantity(limit: _Limit, value: Quantity) -> float | None:
    """A number from Python is in the unit whose factor is 1."""
    if value is None:
        return None
    amount, units = math.nan, {unit.lower(): factor for unit, factor in limit.units.items()}
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        amount = float(value)
    elif match := re.fullmatch(r"([\d_]*\.?\d+(?:e\d+)?) ?(\D*)", str(value).strip().lower()):
        amount = float(match[1].replace("_", "")) * units.get(match[2], math.nan)
    if not 0 < amount < math.inf:
        raise CigtError(
            f"{limit.flag} should be a positive amount, such as {limit.example}. "
            f"Received: {value!r:.60}"
        )
    return amount
