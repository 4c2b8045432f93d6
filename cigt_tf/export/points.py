"""Choosing the point of a run's curve that a budget allows."""

import math
from collections.abc import Sequence

from cigt_tf.config.budget import Budget
from cigt_tf.errors import CigtError
from cigt_tf.metadata.operating_point import OperatingPoint
from cigt_tf.metrics.curve import Cost


def choose_point(
    curve: Sequence[OperatingPoint], budget: Budget, measure_latency: Cost
) -> OperatingPoint:
    """Return the most accurate point within `budget`. Only a latency budget measures anything."""
    points = list(curve)
    if budget.macs:
        minimum = min(point.mean_macs for point in points)
        if minimum > budget.macs:
            raise CigtError(
                f"This run cannot meet --macs={budget.macs:.0f}. Its minimum is {minimum}."
            )
        points = [point for point in points if point.mean_macs <= budget.macs]
    if budget.microseconds:
        fastest = min(map(measure_latency, points))
        if fastest > budget.microseconds:
            raise CigtError(
                f"This run cannot meet --latency={budget.microseconds:g}us on this machine. "
                f"Its minimum is {math.ceil(fastest)}us."
            )
        points = [point for point in points if measure_latency(point) <= budget.microseconds]
    return max(points, key=lambda point: point.expected_accuracy)
