"""Making probabilities match frequencies, and the thresholds that reach a given precision."""

import numpy as np
import scipy  # it imports a subpackage on first use

from cigt_tf.metadata.operating_point import PrecisionThreshold

_PRECISIONS = (0.95, 0.99)
_PRIOR_STRENGTH = 2.0  # keeps the weights finite if every held-out image is correct
_MIN_WEIGHT = 0.01
_BIN_COUNT = 15


def fit_logit_weights(logits: np.ndarray, labels: np.ndarray) -> list[float]:
    """Return the weights whose sum of `logits` [N, classes, terms] has the highest likelihood.

    With one term, that is the inverse of the temperature (Guo et al., 2017).
    """
    rows, prior = np.arange(len(labels)), np.full(logits.shape[-1], 1 / logits.shape[-1])

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = scipy.special.log_softmax(logits @ weights, 1)
        errors, offsets = np.exp(log_probabilities), weights - prior
        errors[rows, labels] -= 1
        loss = _PRIOR_STRENGTH / 2 * offsets @ offsets - log_probabilities[rows, labels].sum()
        return loss, np.tensordot(errors, logits) + _PRIOR_STRENGTH * offsets

    bounds = [(_MIN_WEIGHT, None)] * len(prior)
    weights = scipy.optimize.minimize(compute_loss, prior, jac=True, bounds=bounds).x
    return list(weights.round(4).tolist())


def find_precision_thresholds(
    confidences: np.ndarray, is_correct: np.ndarray
) -> tuple[PrecisionThreshold, ...]:
    """Return the lowest threshold for each precision that the images can support.

    One error is added to the count, so that a few correct images do not show a precision of 99%.
    """
    values, inverse = np.unique(-confidences, return_inverse=True)
    kept, correct = np.bincount(inverse).cumsum(), np.bincount(inverse, is_correct).cumsum()
    return tuple(
        PrecisionThreshold(
            precision, float(np.floor(-1e6 * values[index]) / 1e6), float(kept[index] / kept[-1])
        )
        for precision in _PRECISIONS
        for index in np.flatnonzero(correct / (kept + 1) >= precision)[-1:]
    )


def compute_calibration_error(confidences: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the expected calibration error, over bins of equal width."""
    bins = np.minimum(confidences * _BIN_COUNT, _BIN_COUNT - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidences - is_correct)).sum() / len(bins))
