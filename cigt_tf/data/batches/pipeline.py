"""Training batches. Each is a function of the seed and its step, so that a resume is exact."""

import dataclasses
import functools
import os
from typing import Self

import numpy as np
import tensorflow as tf

from cigt_tf.config import Config
from cigt_tf.data.batches.augmentation import augment_batch
from cigt_tf.data.batches.features import FeatureCache
from cigt_tf.data.batches.rand_augment import apply_rand_augment, build_operations
from cigt_tf.data.dataset import Split
from cigt_tf.metadata.description import Description


@dataclasses.dataclass(frozen=True)
class StepCounts:
    """Batches are always full. The remainder that is dropped differs between epochs."""

    batch_size: int
    steps_per_epoch: int
    epochs: int

    @classmethod
    def from_config(cls, config: Config, image_count: int) -> Self:
        batch_size = min(config.training.batch_size, image_count)
        epochs, max_images = config.training.epochs, config.training.max_images
        epochs = min(epochs, max(max_images // image_count, 1)) if max_images else epochs
        return cls(batch_size, image_count // batch_size, epochs)

    @property
    def steps(self) -> int:
        return self.steps_per_epoch * self.epochs


def build_batches(
    split: Split,
    config: Config,
    description: Description,
    split_batch: bool,
    first_step: int = 0,
    features: FeatureCache | None = None,
) -> tf.data.Dataset:
    """Return batches of "images" and "labels".

    With `split_batch`, half of each batch is in "router_images" and "router_labels" instead.
    With `features`, "features" replaces "images", and each epoch has the next view of an image.
    """
    counts = StepCounts.from_config(config, len(split))
    fill_value = float(np.mean(description.pixel_mean))
    if split_batch:
        build_operations()

    @functools.lru_cache(maxsize=2)
    def shuffle_epoch(epoch: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng([config.seed, epoch])
        return rng.permutation(len(split)), rng.random(len(split)) < config.augment.aliasing

    def read_batch(step: np.int64) -> tuple[np.ndarray, np.ndarray]:
        epoch, batch = divmod(int(step), counts.steps_per_epoch)
        start = batch * counts.batch_size
        indices, aliased = (
            values[start : start + counts.batch_size] for values in shuffle_epoch(epoch)
        )
        if features:
            return features.read_features(split.rows[indices], indices + epoch), split.labels[
                indices
            ]
        return split.read_images(indices, aliased), split.labels[indices]

    def prepare_batch(step: tf.Tensor) -> dict[str, tf.Tensor]:
        images, indices = tf.numpy_function(
            read_batch, [step], [tf.float16 if features else tf.uint8, tf.int32], stateful=False
        )
        images.set_shape([counts.batch_size, *(features or description.preprocessing).shape])
        indices.set_shape([counts.batch_size])
        labels = tf.one_hot(indices, len(description.class_names))
        if features:
            return {"features": images, "labels": labels}
        batch, seed = {}, tf.stack([tf.constant(config.seed, tf.int64), step])
        if split_batch:
            half = counts.batch_size // 2
            router_images = apply_rand_augment(images[:half], tf.random.fold_in(seed, 1))
            batch = {"router_images": router_images, "router_labels": labels[:half]}
            images, labels = images[half:], labels[half:]
        images, labels = augment_batch(images, labels, config.augment, fill_value, seed)
        return {**batch, "images": images, "labels": labels}

    options = tf.data.Options()
    options.autotune.enabled = False  # its thread can delay the end of a run by a minute
    steps = tf.data.Dataset.range(first_step, counts.steps).with_options(options)
    return steps.map(prepare_batch, num_parallel_calls=min(os.cpu_count() or 1, 8)).prefetch(2)
