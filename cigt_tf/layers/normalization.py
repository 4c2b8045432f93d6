"""Batch normalization for batches that routing has made small, empty or uneven."""

from typing import Any, override

import tensorflow as tf

from cigt_tf.layers.base import BaseLayer, Shape, WeightRole, serializable
from cigt_tf.layers.kernels.cpu import align_channel_count, resize_channels
from cigt_tf.layers.replicas import count_replicas, sum_over_replicas
from cigt_tf.layers.weight_sharing import DEFAULT_CONTEXT, CallContext, WeightSource

# PyTorch's values, which the paper used. Keras's are 0.99 and 1e-3.
MOMENTUM = 0.9
EPSILON = 1e-5


@serializable
class BatchNorm(BaseLayer):
    """Normalizes the last axis.

    Training uses the statistics of the samples that reach this layer, over all replicas. They
    update the moving statistics if there are at least two samples. Inference uses the moving ones.

    Args:
        positive: Use the absolute value of the scale, so that the layer commutes with max pooling.

    Input shape:
        [N, ..., channels], where the channels may be padded to `align_channel_count`.

    Output shape:
        [N, ..., channels], without padding.
    """

    def __init__(self, positive: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.positive = positive

    @override
    def build(self, input_shape: Shape) -> None:
        self.channels, shape = input_shape[-1], input_shape[-1:]
        self.scale = self.declare_weight("scale", WeightRole.VECTOR, shape, "ones")
        self.offset = self.declare_weight("offset", WeightRole.VECTOR, shape, "zeros")
        self.mean = self.declare_weight("mean", WeightRole.STATISTIC, shape, "zeros")
        self.variance = self.declare_weight("variance", WeightRole.STATISTIC, shape, "ones")

    def compute_affine(
        self, weights: WeightSource, moments: tuple[tf.Tensor, tf.Tensor] | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the multiplier and the addend for a mean and a variance, by default the moving."""
        mean, variance = moments or (weights.read(self, "mean"), weights.read(self, "variance"))
        multiplier = self._read_scale(weights) * tf.math.rsqrt(variance + EPSILON)
        return multiplier, weights.read(self, "offset") - mean * multiplier

    @override
    def call(
        self, inputs: tf.Tensor, training: bool = False, context: CallContext = DEFAULT_CONTEXT
    ) -> tf.Tensor:
        if inputs.shape[-1] not in (
            self.channels,
            align_channel_count(self.channels, inputs.dtype),
        ):
            raise ValueError(
                f"BatchNorm '{self.name}' expected `inputs.shape[-1]` = {self.channels}. "
                f"Received: `inputs.shape` = {inputs.shape}."
            )
        if not (training and self.trainable):
            affine = context.evaluate_weights(self.compute_affine)
            return _apply_affine(resize_channels(inputs, self.channels), *affine)
        normalize = self._normalize_fused if count_replicas() == 1 else self._normalize_replicas
        outputs, mean, variance, sample_count = normalize(inputs, context)
        state = context.weights.get_state_owner(self)
        for moving, statistic in ((state.mean, mean), (state.variance, variance)):
            updated = MOMENTUM * moving.value + (1 - MOMENTUM) * statistic
            moving.assign(tf.where(sample_count > 1, updated, moving.value))
        return outputs

    def _normalize_fused(self, inputs: tf.Tensor, context: CallContext) -> tuple[tf.Tensor, ...]:
        """Return the outputs, the mean, the unbiased variance and the sample count."""
        channels, weights = align_channel_count(self.channels, inputs.dtype), context.weights
        padded, scale, offset = (
            resize_channels(values, channels)
            for values in (inputs, self._read_scale(weights), weights.read(self, "offset"))
        )
        is_4d = inputs.shape.rank == 4
        padded = padded if is_4d else tf.reshape(padded, [-1, 1, 1, channels])
        outputs, *moments = tf.compat.v1.nn.fused_batch_norm(padded, scale, offset, epsilon=EPSILON)
        results = (outputs if is_4d else tf.reshape(outputs, [-1, channels]), *moments)
        return *(resize_channels(values, self.channels) for values in results), tf.shape(inputs)[0]

    def _normalize_replicas(self, inputs: tf.Tensor, context: CallContext) -> tuple[tf.Tensor, ...]:
        inputs, mask = resize_channels(inputs, self.channels), context.sample_mask
        values = tf.reshape(tf.cast(inputs, tf.float32), [-1, inputs.shape[-1]])
        counts = tf.cast([tf.shape(inputs)[0], tf.shape(values)[0]], tf.float32)
        totals = sum_over_replicas(mask * tf.concat([counts, tf.reduce_sum(values, 0)], 0))
        count = tf.maximum(tf.stop_gradient(totals[1]), 1.0)
        mean = totals[2:] / count
        squares = sum_over_replicas(mask * tf.reduce_sum(tf.square(values - mean), 0))
        affine = self.compute_affine(context.weights, (mean, squares / count))
        return _apply_affine(inputs, *affine), mean, squares / tf.maximum(count - 1, 1.0), totals[0]

    def _read_scale(self, weights: WeightSource) -> tf.Tensor:
        scale = weights.read(self, "scale")
        return tf.abs(scale) if self.positive else scale


def _apply_affine(inputs: tf.Tensor, multiplier: tf.Tensor, addend: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.cast(inputs, tf.float32) * multiplier + addend, inputs.dtype)
