"""A cascade's curve of accuracy against cost, from its tiers' logits on held-out images."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import scipy  # it imports a subpackage on first use

from cigt_tf.metadata.operating_point import OperatingPoint
from cigt_tf.metrics.calibration import find_precision_thresholds, fit_logit_weights

_MAX_GRID_POINTS = 4_000  # combinations of thresholds, for one sequence of tiers
_MAX_THRESHOLDS = 100  # for one tier
# The expected accuracy favors the blend that it is computed from. A point equals the last tier on
# new images only if it has some of the blend's expected gain over that tier.
_GAIN_FRACTION = 2 / 3
_MIN_LOSS = 0.001  # against the blend: without it, a weak first tier could never return an image
_LABEL_NOISE = 0.0025  # about the standard error of a difference, on a few thousand images

type Cost = Callable[[OperatingPoint], float]
type _Weights = tuple[float, float]


def fit_curve(
    logits: Sequence[np.ndarray], labels: np.ndarray, macs: Sequence[int]
) -> list[OperatingPoint]:
    """Return the efficient points of every subsequence of the tiers, by ascending mean MACs.

    Args:
        logits: For each tier, [N, classes].
        labels: Class indices [N].
        macs: For each tier.
    """
    indices = range(len(logits))
    *_, (_, blended) = _blend_tiers(logits, labels)
    posterior, points = scipy.special.softmax(blended, 1), []
    for count in indices:
        for tiers in itertools.combinations(indices, count + 1):
            path_macs = tuple(itertools.accumulate(macs[index] for index in tiers))
            selected = [logits[index] for index in tiers]
            candidates = _list_points(tiers, path_macs, selected, labels, posterior)
            points += select_efficient_points(list(candidates), lambda point: point.mean_macs)
    return sorted(points, key=lambda point: point.mean_macs)


def select_efficient_points(points: Sequence[OperatingPoint], cost: Cost) -> list[OperatingPoint]:
    """Return, by ascending `cost`, those that are more accurate than every cheaper one."""
    efficient: list[OperatingPoint] = []
    for point in sorted(points, key=lambda point: (cost(point), -point.expected_accuracy)):
        if not efficient or point.expected_accuracy > efficient[-1].expected_accuracy:
            efficient.append(point)
    return efficient


def choose_default_point(curve: Sequence[OperatingPoint]) -> OperatingPoint:
    """Return the cheapest point that is as accurate as the last tier, within the labels' noise."""
    last = max((point for point in curve if len(point.tiers) == 1), key=lambda point: point.tiers)
    best = max(curve, key=lambda point: point.expected_accuracy)
    gain = best.expected_accuracy - last.expected_accuracy
    expected = min(
        last.expected_accuracy + _GAIN_FRACTION * gain, best.expected_accuracy - _MIN_LOSS
    )
    # The blend includes the last tier, so where it scores less, that is the labels' noise.
    accuracy = min(last.accuracy, best.accuracy) - _LABEL_NOISE
    accurate = [p for p in curve if p.accuracy >= accuracy and p.expected_accuracy >= expected]
    return min([last, *accurate], key=lambda point: point.mean_macs)


def _blend_tiers(
    logits: Sequence[np.ndarray], labels: np.ndarray
) -> Iterator[tuple[_Weights, np.ndarray]]:
    """Yield each tier's weights and blended logits. Maximum likelihood also calibrates them."""
    (scale,) = fit_logit_weights(logits[0][..., None], labels)
    yield (0.0, scale), (blended := scale * logits[0])
    for own in logits[1:]:
        previous_weight, own_weight = fit_logit_weights(np.stack([blended, own], -1), labels)
        blended = previous_weight * blended + own_weight * own
        yield (previous_weight, own_weight), blended


def _list_points(
    tiers: tuple[int, ...],
    path_macs: tuple[int, ...],
    logits: Sequence[np.ndarray],
    labels: np.ndarray,
    posterior: np.ndarray,
) -> Iterator[OperatingPoint]:
    """Yield a point for each combination of thresholds at which every tier returns an image."""
    # A tier alone is exported as it is.
    blends = _blend_tiers(logits, labels) if len(tiers) > 1 else [((0.0, 1.0), logits[0])]
    weights, blended = zip(*blends, strict=True)
    rows, predicted = np.arange(len(labels)), np.argmax(blended, 2)
    is_correct, expected = predicted == labels, posterior[rows, predicted]
    confidences = scipy.special.softmax(blended, 2).max(2)
    count = min(_MAX_THRESHOLDS, int(_MAX_GRID_POINTS ** (1 / max(len(tiers) - 1, 1))))
    levels = (np.arange(1, count) / count) ** 2  # most points of interest pass few images on
    grids = [
        np.unique(np.quantile(values, levels).round(6)).tolist() for values in confidences[:-1]
    ]
    for thresholds in itertools.product(*grids):
        exits = np.zeros(len(labels), int)
        for position, threshold in enumerate(thresholds):
            exits += (exits == position) & (confidences[position] < threshold)
        fractions = np.bincount(exits, minlength=len(tiers)) / len(labels)
        if fractions.all():
            yield OperatingPoint(
                tiers,
                thresholds,
                weights,
                path_macs,
                tuple(fractions.tolist()),
                float(is_correct[exits, rows].mean()),
                float(expected[exits, rows].mean()),
                find_precision_thresholds(confidences[exits, rows], is_correct[exits, rows]),
            )
