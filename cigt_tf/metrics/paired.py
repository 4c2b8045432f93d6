"""Testing whether two classifiers differ in accuracy, on the same images."""

import numpy as np

_RESAMPLE_COUNT = 100_000


def compute_paired_p_value(is_correct: np.ndarray, other: np.ndarray, groups: np.ndarray) -> float:
    """Return the two-sided p-value of a sign-flip test, in which near duplicates flip together.

    Where each group is one image, it estimates McNemar's exact test.
    """
    differences = np.bincount(np.unique(groups, return_inverse=True)[1], 1.0 * is_correct - other)
    sizes, counts = np.unique_counts(np.abs(differences))
    positives = np.random.default_rng(0).binomial(counts, 0.5, (_RESAMPLE_COUNT, len(counts)))
    extreme_count = np.sum(np.abs((2 * positives - counts) @ sizes) >= abs(differences.sum()))
    return float((extreme_count + 1) / (_RESAMPLE_COUNT + 1))
