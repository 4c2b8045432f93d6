"""Finding the augmentations that erase the difference between two classes.

A quick probe, linear discriminant analysis on fixed convolutional features, is cross-validated on
a sample of the training images, once as they are and once after each augmentation.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from cigt_tf.config.schema import AugmentSettings
from cigt_tf.console import logger
from cigt_tf.data.batches.augmentation import augment_batch
from cigt_tf.data.dataset import Split, TrainingData
from cigt_tf.data.splits import assign_folds

_IMAGES_PER_CLASS = 150
_MAX_IMAGES = 6_000
_MIN_IMAGES_PER_CLASS = 25  # takes precedence over `_MAX_IMAGES`
_INPUT_SIZE = 32
_PATCH_SIZE = 7
_FILTER_COUNT = 192
_RIDGE = 0.1  # relative to the variance of a feature
_FOLD_COUNT = 5
_MIN_ACCURACY_DROP = 0.15
_MAX_MIRRORED_ACCURACY = 0.42  # below chance: mirror images look like the other class
_FALSE_ALARM_RATE = 0.1

type _Transform = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]  # of images and a seed


class Conflict(NamedTuple):
    """The pair of classes that `augmentation` confuses most, and the probe's accuracy on it."""

    augmentation: str
    classes: tuple[int, int]
    clean_accuracy: float
    augmented_accuracy: float


def choose_disabled_augmentations(data: TrainingData, settings: AugmentSettings) -> list[str]:
    """Return those of `settings.optional` that must be off for `data`, and log the decision."""
    conflicts = list(find_conflicts(data.train, settings)) if settings.optional else []
    for name, classes, clean_accuracy, augmented_accuracy in conflicts:
        first, second = (data.description.class_names[index] for index in classes)
        logger.info(
            f"Augmentation: {name} is off, as it confuses '{first}' with '{second}'. A probe "
            f"scores {clean_accuracy:.0%} on them without it, and {augmented_accuracy:.0%} with it."
        )
    disabled = [conflict.augmentation for conflict in conflicts]
    if retained := [name for name in settings.optional if name not in disabled]:
        logger.info(f"Augmentation: {', '.join(retained)} on, as no two classes depend on it.")
    return disabled


def find_conflicts(train: Split, settings: AugmentSettings) -> Iterator[Conflict]:
    """Yield a conflict for each of `settings.optional` that makes two classes hard to separate."""
    class_count = int(train.labels.max()) + 1
    per_class = np.clip(_MAX_IMAGES // class_count, _MIN_IMAGES_PER_CLASS, _IMAGES_PER_CLASS)
    sample = train.sample_by_class(per_class * class_count)
    extract_features = functools.partial(_extract_features, sample, _sample_filters(sample))
    features = extract_features(lambda images, _: images)
    clean = _cross_validate(features, features, sample)
    for name in settings.optional:
        if name == "flip":
            # Training on the originals and testing on mirror images doubles the effect.
            mirrored = extract_features(lambda images, _: tf.reverse(images, [2]))
            augmented, max_accuracy = (
                _cross_validate(features, mirrored, sample),
                _MAX_MIRRORED_ACCURACY,
            )
        else:
            alone = AugmentSettings.model_validate({name: getattr(settings, name)})
            altered = extract_features(functools.partial(_augment_images, alone))
            augmented, max_accuracy = _cross_validate(altered, altered, sample), 1.0
        if conflict := _find_worst_pair(name, sample.labels, clean, augmented, max_accuracy):
            yield conflict


def _augment_images(settings: AugmentSettings, images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    return augment_batch(images, None, settings, 128.0, seed)[0]


def _find_worst_pair(
    name: str, labels: np.ndarray, clean: np.ndarray, augmented: np.ndarray, max_accuracy: float
) -> Conflict | None:
    """McNemar's test for each pair of classes, with a correction for the number of pairs."""

    def count_by_pair(is_counted: np.ndarray) -> np.ndarray:
        counts = np.zeros((is_counted.shape[1],) * 2)
        np.add.at(counts, labels, is_counted)
        return counts + counts.T

    totals = np.maximum(count_by_pair(np.ones_like(clean)), 1)
    before, after = count_by_pair(clean) / totals, count_by_pair(augmented) / totals
    z_scores = (before - after) * totals / np.sqrt(np.maximum(count_by_pair(clean != augmented), 1))
    threshold = math.sqrt(2 * math.log(math.comb(len(totals), 2) / _FALSE_ALARM_RATE))
    drops = (before - after) * (z_scores > threshold) * (after <= max_accuracy)
    pair = divmod(int(drops.argmax()), len(drops))
    conflict = Conflict(name, pair, float(before[pair]), float(after[pair]))
    return conflict if drops[pair] >= _MIN_ACCURACY_DROP else None


def _cross_validate(fitted: np.ndarray, tested: np.ndarray, sample: Split) -> np.ndarray:
    """Fit on the features `fitted`, and score the features `tested` of the held-out images.

    Returns:
        Booleans [N, classes]: whether an image's own class outscores each other class.
    """
    mean, deviation = fitted.mean(0), fitted.std(0) + 1e-3
    fitted, tested = (fitted - mean) / deviation, (tested - mean) / deviation
    one_hot = sample.labels[:, None] == np.arange(sample.labels.max() + 1)
    folds = assign_folds(sample, _FOLD_COUNT)
    scores = np.zeros(one_hot.shape)
    for fold in np.unique(folds):
        features, members = fitted[folds != fold], one_hot[folds != fold].astype(np.float32)
        centroids = features.T @ members / np.maximum(members.sum(0), 1)
        covariance = features.T @ features + _RIDGE * len(fitted) * np.eye(len(centroids))
        weights = np.linalg.solve(covariance, centroids)
        scores[folds == fold] = tested[folds == fold] @ weights - (centroids * weights).sum(0) / 2
    return np.asarray(scores[one_hot][:, None] > scores)


def _downscale(images: tf.Tensor) -> tf.Tensor:
    return tf.image.resize(images, (_INPUT_SIZE, _INPUT_SIZE), antialias=True) / 255


def _sample_filters(sample: Split) -> np.ndarray:
    """Return patches of the data itself, preferring those with contrast, as a kernel."""
    images = np.mean(_downscale(sample.read_images(slice(64))), 3)
    patches = np.lib.stride_tricks.sliding_window_view(images, (_PATCH_SIZE,) * 2, (1, 2))
    patches = patches.reshape(-1, _PATCH_SIZE**2).astype(float)
    patches -= patches.mean(1, keepdims=True)
    norms = np.linalg.norm(patches, axis=1) + 1e-6
    chosen = np.random.default_rng(0).choice(len(patches), _FILTER_COUNT, p=norms / norms.sum())
    kernel = (patches[chosen] / norms[chosen, None]).T
    return np.asarray(kernel.reshape(_PATCH_SIZE, _PATCH_SIZE, 1, -1), np.float32)


def _extract_features(sample: Split, kernel: np.ndarray, transform: _Transform) -> np.ndarray:
    """Return filter responses pooled over the image and its quadrants, and a color thumbnail."""
    batches = []
    for index, batch in enumerate(sample.iterate_batches()):
        images = _downscale(transform(tf.constant(batch), tf.constant([0, index])))
        responses = tf.nn.conv2d(tf.reduce_mean(images, 3, keepdims=True), kernel, 1, "VALID")
        quadrant_size = responses.shape[1] // 2
        pooled = [
            tf.reduce_max(responses, (1, 2)),
            tf.reduce_mean(tf.square(tf.nn.relu(responses)), (1, 2)),
            tf.nn.max_pool2d(responses[..., :32], quadrant_size, quadrant_size, "VALID"),
            tf.nn.avg_pool2d(images, 4, 4, "VALID"),
        ]
        batches.append(np.concatenate([np.reshape(p, (len(batch), -1)) for p in pooled], 1))
    return np.concatenate(batches)
