"""Grouping near duplicates by single-linkage clustering. docs/data.md states the rules."""

import collections
import dataclasses
import math
from typing import NamedTuple

import numpy as np

from cigt_tf.data.similarity import find_neighbors, measure_distances

_DUPLICATE_DISTANCE = 0.39
_SIMILAR_DISTANCE = 0.55
# A cluster of similar images with this fraction of a class shows that the data looks alike.
_ALIKE_FRACTION = 0.3
# In such data, a group must be this many times farther from other images than it is wide.
_MIN_ISOLATION = 1.7
_NOISE_DISTANCE = 0.01  # what rounding to 8 bits adds to any distance
# A group with more than this fraction of a class would leave too little of it for a split.
_MAX_GROUP_FRACTION = 0.8
_MIN_CLASS_SIZE = 10  # smaller classes are exempt from both fractions


class Grouping(NamedTuple):
    groups: np.ndarray  # for each image, the smallest digest in its group
    uniform_labels: set[int]  # the classes that would be one group, were there no size limit


@dataclasses.dataclass(eq=False)
class _Cluster:
    """A node of the dendrogram. A leaf is one image."""

    image_index: int
    class_counts: dict[int, int]
    class_fraction: float = 0.0  # the largest over all classes
    distance: float = 0.0  # at which `children` merge
    children: tuple[_Cluster, ...] = ()


def group_near_duplicates(
    thumbnails: np.ndarray, digests: np.ndarray, labels: np.ndarray
) -> Grouping:
    """The result depends on the content of the images, and not on their order."""
    unique_digests, first_indices, inverse = np.unique(
        digests, return_index=True, return_inverse=True
    )
    if len(unique_digests) < 2:
        return Grouping(digests, set())
    thumbnails = thumbnails[first_indices]
    pairs = find_neighbors(thumbnails)
    distances = np.hypot(measure_distances(thumbnails, pairs), _NOISE_DISTANCE)
    roots, uniform_labels = _build_dendrograms(pairs, distances, labels[first_indices])
    return Grouping(
        unique_digests[_cut_dendrograms(roots, len(thumbnails))][inverse], uniform_labels
    )


def _build_dendrograms(
    pairs: np.ndarray, distances: np.ndarray, labels: np.ndarray
) -> tuple[list[_Cluster], set[int]]:
    """Kruskal's algorithm, up to `_SIMILAR_DISTANCE`. Returns the roots and the uniform labels."""
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    class_sizes, uniform_labels = collections.Counter(labels.tolist()), set[int]()
    order = np.argsort(distances, kind="stable")[: np.sum(distances <= _SIMILAR_DISTANCE)]
    linked = np.unique(pairs[order]).tolist()
    sets, roots = DisjointSet(linked), {i: _Cluster(i, {int(labels[i]): 1}) for i in linked}
    for (first, second), distance in zip(
        pairs[order].tolist(), distances[order].tolist(), strict=True
    ):
        if sets.connected(first, second):
            continue
        children = (roots.pop(sets[first]), roots.pop(sets[second]))
        smaller, counts = sorted((child.class_counts for child in children), key=len)
        fraction = max(child.class_fraction for child in children)
        for label, count in smaller.items():
            counts[label] = counts.get(label, 0) + count
            if class_sizes[label] >= _MIN_CLASS_SIZE:
                fraction = max(fraction, counts[label] / class_sizes[label])
                is_uniform = counts[label] > _MAX_GROUP_FRACTION * class_sizes[label]
                if is_uniform and distance <= _DUPLICATE_DISTANCE:
                    uniform_labels.add(label)
        sets.merge(first, second)
        first_index = min(child.image_index for child in children)
        roots[sets[first]] = _Cluster(first_index, counts, fraction, distance, children)
    return list(roots.values()), uniform_labels


def _cut_dendrograms(roots: list[_Cluster], image_count: int) -> np.ndarray:
    """Return, for each image, the first image of the largest cluster that qualifies as a group."""
    groups = np.arange(image_count)
    for root in roots:
        isolation = _MIN_ISOLATION if root.class_fraction > _ALIKE_FRACTION else 1.0
        pending: list[tuple[_Cluster, float, int | None]] = [(root, math.inf, None)]
        while pending:
            cluster, parent_distance, group = pending.pop()
            is_tight = cluster.distance <= min(_DUPLICATE_DISTANCE, parent_distance / isolation)
            if group is None and is_tight and cluster.class_fraction <= _MAX_GROUP_FRACTION:
                group = cluster.image_index
            if group is not None:
                groups[cluster.image_index] = group
            pending += [(child, cluster.distance, group) for child in cluster.children]
    return groups
