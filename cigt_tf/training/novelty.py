"""Fitting the score that rejects images of no class.

It uses frozen features, because fine-tuning moves unrelated images in among the classes.
"""

import numpy as np

from cigt_tf.metadata.card import UNKNOWN_THRESHOLD

_FOLD_COUNT = 10
_KEPT_FRACTION = 0.9
_SHRINKAGE = 0.02


def fit_whitening(features: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the kernel and the bias of an `UnknownScorer`, scaled to `UNKNOWN_THRESHOLD`.

    Args:
        features: Pooled, [views, N, channels]. View 0 is of the images themselves.
        groups: [N]. Near duplicates are held out together, for choosing the scale.
    """
    folds, scores = np.unique(groups, return_inverse=True)[1] % _FOLD_COUNT, []
    for fold in np.unique(folds):
        kernel, bias = _fit_gaussian(features[:, (folds != fold) | (folds.max() == 0)])
        scores.append(np.square(features[0, folds == fold] @ kernel + bias).sum(1))
    limit = np.quantile(np.concatenate(scores), _KEPT_FRACTION) + 1e-12
    kernel, bias = _fit_gaussian(features)
    scale = (UNKNOWN_THRESHOLD / limit) ** 0.5
    return scale * kernel, scale * bias


def _fit_gaussian(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows = features.reshape(-1, features.shape[-1]).astype(float)
    mean, deviations = rows.mean(0), rows.std(0) + 0.05 * rows.std(0).mean() + 1e-6
    standardized = (rows - mean) / deviations
    covariance = standardized.T @ standardized / len(rows) + _SHRINKAGE * np.eye(len(mean))
    kernel = np.linalg.cholesky(np.linalg.inv(covariance)) / deviations[:, None]
    return kernel, -mean @ kernel
