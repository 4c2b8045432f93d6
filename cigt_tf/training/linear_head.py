"""Multinomial logistic regression, as the classifier head on fixed features."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy  # it imports a subpackage on first use

_MAX_ITERATIONS = 40


class LinearHead(NamedTuple):
    kernel: np.ndarray  # [features, classes]
    bias: np.ndarray  # [classes]

    def compute_logits(self, features: np.ndarray) -> np.ndarray:
        return np.asarray(features @ self.kernel + self.bias)


def fit_linear_heads(
    features: np.ndarray, labels: np.ndarray, class_weights: np.ndarray, penalties: Sequence[float]
) -> Iterator[LinearHead]:
    """Yield a head for each of the L2 `penalties`. Each fit starts from the previous one.

    Args:
        features: float32 [N, features]. The penalty applies after scaling them to unit variance.
        labels: Class indices [N].
        class_weights: The factor of each class's loss, [classes].
        penalties: In descending order.
    """
    mean = features.mean(0)
    scale = float(np.sqrt(features.var(0).mean())) + 1e-6
    # The bias is the weight of a constant feature, which is large so that its penalty is small.
    inputs = np.c_[(features - mean) / scale, np.full(len(features), 10, np.float32)]
    rows, sample_weights = (
        np.arange(len(labels)),
        (class_weights[labels] / len(labels)).astype(np.float32),
    )
    shape = (inputs.shape[1], len(class_weights))

    def compute_loss(flat: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
        log_probabilities = scipy.special.log_softmax(
            inputs @ flat.reshape(shape).astype(np.float32), 1
        )
        errors = np.exp(log_probabilities)
        errors[rows, labels] -= 1
        loss = -float(sample_weights @ log_probabilities[rows, labels]) + penalty / 2 * flat @ flat
        return loss, (inputs.T @ (errors * sample_weights[:, None])).ravel() + penalty * flat

    flat, options = np.zeros(shape).ravel(), {"maxiter": _MAX_ITERATIONS, "ftol": 1e-5}
    for penalty in penalties:
        flat = scipy.optimize.minimize(
            compute_loss, flat, penalty, "L-BFGS-B", True, options=options
        ).x
        weights = flat.reshape(shape).astype(np.float32)
        kernel = weights[:-1] / scale
        yield LinearHead(kernel, inputs[0, -1] * weights[-1] - mean @ kernel)
