"""Comparing a reloaded export with the trained model."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from cigt_tf.errors import CigtError
from cigt_tf.export.reference import Reference
from cigt_tf.inference import Predictor

_FLOAT_TOLERANCE = 1e-3
_NEAR_TIE_MARGIN = 1e-3  # below this, rounding may change a route
# Quantization changes a few predictions. It should not change many of the confident ones.
_CONFIDENT_MARGIN = 0.2
_MAX_CHANGED_FRACTION = 0.15
_MAX_MEAN_ERROR = 0.2


class Agreement(NamedTuple):
    routes: float | None
    labels: float


def verify_export(model: Predictor, reference: Reference, name: Path) -> Agreement:
    expected, actual = reference.prediction, model.predict(reference.images)
    same_label = actual.probabilities.argmax(1) == expected.probabilities.argmax(1)
    same_route = None
    if model.unit_counts or model.card.tier_count > 1:
        same_route = (actual.routes == expected.routes).all(1) & (actual.tiers == expected.tiers)
    errors = np.abs(actual.probabilities - expected.probabilities).max(1)

    if not np.isfinite(errors).all():
        mismatch = "its probabilities are not finite"
    elif model.card.quantization == "float32":
        is_clear = reference.compute_margins() > _NEAR_TIE_MARGIN
        mismatch = _find_float_mismatch(is_clear, same_route, errors)
    else:
        mismatch = _find_quantized_mismatch(expected.probabilities, same_label, errors)
    if mismatch:
        raise CigtError(
            f"{name} disagrees with the trained model: {mismatch}. Nothing was exported."
        )
    route_agreement = None if same_route is None else float(same_route.mean())
    return Agreement(route_agreement, float(same_label.mean()))


def _find_float_mismatch(
    is_clear: np.ndarray, same_route: np.ndarray | None, errors: np.ndarray
) -> str:
    if same_route is not None and not same_route[is_clear].all():
        return f"{np.sum(~same_route[is_clear])} of {len(is_clear)} images take another route"
    max_error = errors[is_clear if same_route is None else same_route].max(initial=0)
    return f"a probability differs by {max_error:.2g}" if max_error > _FLOAT_TOLERANCE else ""


def _find_quantized_mismatch(
    expected: np.ndarray, same_label: np.ndarray, errors: np.ndarray
) -> str:
    second, first = np.sort(expected, 1)[:, -2:].T
    is_confident = first - second > _CONFIDENT_MARGIN
    changed_count = np.sum(is_confident & ~same_label)
    if changed_count > max(2, _MAX_CHANGED_FRACTION * is_confident.sum()):
        return f"it changes {changed_count} of {is_confident.sum()} confident predictions"
    if errors.mean() > _MAX_MEAN_ERROR:
        return f"probabilities differ by {errors.mean():.2f} on average"
    return ""
