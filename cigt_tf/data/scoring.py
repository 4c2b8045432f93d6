"""Running a classifier over a split, and counting its results."""

from collections.abc import Sequence

import numpy as np

from cigt_tf.data.dataset import Split
from cigt_tf.metrics.predictions import Classifier
from cigt_tf.metrics.results import ImageResults
from cigt_tf.metrics.scores import Score


def score_split(
    classify: Classifier,
    split: Split,
    class_names: Sequence[str],
    unit_counts: Sequence[int],
    tier_count: int = 1,
) -> Score:
    """Count every image of `split` once. `unit_counts` has an item for each router."""

    def tabulate(columns: np.ndarray, column_count: int) -> np.ndarray:
        """An image whose column is -1 is not counted."""
        cells = (split.labels.astype(np.int64) * column_count + columns)[columns >= 0]
        counts = np.bincount(cells, minlength=len(class_names) * column_count)
        return counts.reshape(-1, column_count)

    batches = (
        (batch.probabilities.argmax(1), batch.probabilities.max(1), batch.tiers, batch.routes)
        for batch in map(classify, split.iterate_batches())
    )
    results = ImageResults(
        split.names, split.labels, *map(np.concatenate, zip(*batches, strict=True))
    )
    group_sizes = np.unique_counts(split.groups).counts
    return Score(
        class_names,
        tabulate(results.predicted, len(class_names)),
        list(map(tabulate, results.routes.T, unit_counts, strict=True)),
        design_effect=float(np.square(group_sizes).sum() / len(split)),  # Kish's, for clusters
        leaked_images=int(split.leaked.sum()),
        leaked_correct=int(np.sum(split.leaked & results.is_correct)),
        exit_fractions=(np.bincount(results.tiers, minlength=tier_count) / len(split)).tolist(),
        image_results=results,
    )
