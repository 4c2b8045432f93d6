"""What layers need from `tf.distribute`. On one device, none of it adds an operation."""

import keras
import tensorflow as tf


def count_replicas() -> int:
    return int(tf.distribute.get_strategy().num_replicas_in_sync)


def sum_over_replicas(value: tf.Tensor) -> tf.Tensor:
    """A differentiable all-reduce. Every replica must reach it, so keep it out of `tf.cond`."""
    if count_replicas() == 1:
        return value
    return tf.distribute.get_replica_context().all_reduce("SUM", value)


def sample_uniform(shape: tf.Tensor, generator: keras.random.SeedGenerator) -> tf.Tensor:
    """Return values in [0, 1) that are a function of the generator, the step and the replica."""
    seed = tf.cast(generator.next(), tf.int32)
    if count_replicas() > 1:
        seed += tf.stack([tf.distribute.get_replica_context().replica_id_in_sync_group, 0])
    # `tf.random.stateless_uniform` gives the same values, through twenty operations.
    return tf.raw_ops.StatelessRandomUniform(shape=shape, seed=seed)
