"""Keeping a CPU's vector registers and cores busy in training."""

from collections.abc import Callable

import tensorflow as tf


def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def align_channel_count(channels: int, dtype: tf.DType) -> int:
    """Round `channels` up to whole vector registers.

    oneDNN's fast kernels for batch norm and pooling require that. With 12 channels instead of 16,
    batch norm is up to seventeen times slower.
    """
    lanes = 1 if has_gpu() else 8 if dtype == tf.float32 else 16
    return channels + -channels % lanes


def resize_channels(values: tf.Tensor, channels: int) -> tf.Tensor:
    """Pad the last axis with zeros, or truncate it, to `channels`."""
    current, leading_axes = values.shape[-1], values.shape.rank - 1
    if current == channels:
        return values
    if leading_axes == 3:  # a convolution is several times faster than slicing or padding
        identity = tf.eye(current, channels, batch_shape=[1, 1], dtype=values.dtype)
        return tf.nn.conv2d(values, identity, 1, "SAME")
    if current > channels:
        return tf.slice(values, [0] * (leading_axes + 1), [-1] * leading_axes + [channels])
    return tf.pad(values, [[0, 0]] * leading_axes + [[0, channels - current]])


def apply_in_halves(compute: Callable[[tf.Tensor], tf.Tensor], batch: tf.Tensor) -> tf.Tensor:
    """If operations have one thread each, give each of two cores half of `batch`.

    A batch of unknown size is one unit's, and the other units already run concurrently.
    """
    count = batch.shape[0] or 0
    if count < 2 or tf.config.threading.get_intra_op_parallelism_threads() != 1:
        return compute(batch)
    return tf.concat([compute(half) for half in tf.split(batch, [count // 2, -1])], 0)
