"""Convolutions and dense layers, with their norms folded in for inference."""

import math
from typing import Any, override

import keras
import tensorflow as tf

from cigt_tf.layers.base import BaseLayer, Shape, WeightRole, serializable
from cigt_tf.layers.kernels.cpu import align_channel_count, apply_in_halves, resize_channels
from cigt_tf.layers.kernels.fourier import convolve_fourier, is_fourier_cheaper
from cigt_tf.layers.normalization import BatchNorm
from cigt_tf.layers.pooling import compute_output_size
from cigt_tf.layers.replicas import sample_uniform
from cigt_tf.layers.weight_sharing import DEFAULT_CONTEXT, CallContext, WeightSource


class Projection(BaseLayer):
    """A linear map, then optionally max pooling, batch norm and ReLU.

    The kernel is stored as a matrix of inputs by outputs, which is what folding and Muon need.

    Attributes:
        kernel_shape: The shape that the linear map needs its kernel in.
        padded: Training pads the output channels for the norm, which is faster and removes them.
        macs: The multiply-accumulates for one sample.
    """

    kernel_shape: Shape
    padded = False

    def __init__(self, norm: BatchNorm | None, relu: bool, pool: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.norm, self.relu, self.pool = norm, relu, pool

    def _build_weights(
        self, matrix_shape: Shape, positions: int, role: WeightRole, bias_role: WeightRole | None
    ) -> None:
        fan_in, output_count = matrix_shape

        def create_initializer() -> keras.Initializer:  # PyTorch's default, which the paper used
            return keras.initializers.RandomUniform(-(fan_in**-0.5), fan_in**-0.5)

        self.kernel = self.declare_weight("kernel", role, matrix_shape, create_initializer())
        if bias_role:
            self.bias = self.declare_weight(
                "bias", bias_role, (output_count,), create_initializer()
            )
        if self.norm:
            self.norm.build((None, output_count))
        self.macs = fan_in * output_count * positions

    @override
    def list_sublayers(self) -> list[BaseLayer]:
        return [self.norm] if self.norm else []

    def fold_weights(self, weights: WeightSource) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the kernel and the bias for inference, which include the norm."""
        kernel = weights.read(self, "kernel")
        bias = weights.read(self, "bias") if "bias" in self.weight_roles else 0.0
        if self.norm:
            multiplier, addend = self.norm.compute_affine(weights)
            kernel, bias = kernel * multiplier, bias * multiplier + addend
        return tf.reshape(kernel, self.kernel_shape), bias

    @override
    def call(
        self, inputs: tf.Tensor, training: bool = False, context: CallContext = DEFAULT_CONTEXT
    ) -> tf.Tensor:
        # A frozen norm uses its moving statistics, so it folds in training too.
        if not training or (self.norm and not self.norm.trainable and not context.sub_batches):
            kernel, bias = (
                tf.cast(w, inputs.dtype) for w in context.evaluate_weights(self.fold_weights)
            )
            outputs = tf.nn.bias_add(self._project(inputs, kernel, training), bias)
            return self._apply_pooling(self._apply_activation(outputs))
        outputs = context.apply_per_unit(self._project_and_pool, inputs)
        outputs = self.norm(outputs, training=True, context=context) if self.norm else outputs
        return self._apply_activation(outputs)

    def _project_and_pool(self, inputs: tf.Tensor, context: CallContext) -> tf.Tensor:
        """Max pooling commutes with the norm and ReLU, which then have fewer values to process."""
        kernel = tf.cast(context.weights.read(self, "kernel"), inputs.dtype)
        if self.padded:
            kernel = resize_channels(kernel, align_channel_count(kernel.shape[-1], kernel.dtype))
        kernel = tf.reshape(kernel, self.kernel_shape)

        def project_batch(batch: tf.Tensor) -> tf.Tensor:
            outputs = self._project(batch, kernel, training=True)
            if "bias" in self.weight_roles:
                bias = context.weights.read(self, "bias")
                outputs = tf.nn.bias_add(outputs, tf.cast(bias, batch.dtype))
            return self._apply_pooling(outputs)

        return apply_in_halves(project_batch, inputs) if self.pool > 1 else project_batch(inputs)

    def _project(self, inputs: tf.Tensor, kernel: tf.Tensor, training: bool) -> tf.Tensor:
        raise NotImplementedError

    def _apply_pooling(self, outputs: tf.Tensor) -> tf.Tensor:
        return (
            tf.nn.max_pool2d(outputs, self.pool, self.pool, "VALID") if self.pool > 1 else outputs
        )

    def _apply_activation(self, outputs: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(outputs) if self.relu else outputs


@serializable
class Conv(Projection):
    """A convolution with `same` padding, then max pooling, batch norm and ReLU.

    Args:
        filters: The number of output channels.
        size: The kernel's height and width.
        stride: The convolution's stride.
        norm: Use batch norm instead of a bias.
        relu: Apply ReLU.
        pool: The window and the stride of the max pooling. 1 is none.
        symmetric: With a stride, pad both sides as PyTorch does, and not only the far side.

    Input shape:
        [N, height, width, channels]

    Output shape:
        [N, ceil(height / stride) // pool, ceil(width / stride) // pool, filters]
    """

    def __init__(
        self,
        filters: int,
        size: int = 3,
        stride: int = 1,
        norm: bool = False,
        relu: bool = True,
        pool: int = 1,
        symmetric: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(BatchNorm(pool > 1, name="norm") if norm else None, relu, pool, **kwargs)
        self.filters, self.size, self.stride, self.symmetric = filters, size, stride, symmetric

    @override
    def build(self, input_shape: Shape) -> None:
        positions = math.prod(compute_output_size(input_shape, self.stride))
        self.kernel_shape, self.padded = (
            (self.size, self.size, input_shape[-1], -1),
            bool(self.norm),
        )
        self._build_weights(
            (self.size**2 * input_shape[-1], self.filters),
            positions,
            WeightRole.MATRIX,
            None if self.norm else WeightRole.VECTOR,
        )

    @override
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (
            input_shape[0],
            *compute_output_size(input_shape, self.stride, self.pool),
            self.filters,
        )

    @override
    def _project(self, inputs: tf.Tensor, kernel: tf.Tensor, training: bool) -> tf.Tensor:
        if training and self.stride == 1 and is_fourier_cheaper(inputs, kernel.shape):
            return convolve_fourier(inputs, kernel)
        if training and self.stride > 1 and self.size == 1:
            # Below 16 channels, oneDNN's gradient of a strided 1x1 writes out of bounds
            # (TensorFlow 2.22; uxlfoundation/oneDNN#6035).
            return tf.nn.conv2d(tf.nn.avg_pool2d(inputs, 1, self.stride, "SAME"), kernel, 1, "SAME")
        inputs, padding = _pad_inputs(inputs, self.size, self.symmetric and self.stride > 1)
        return tf.nn.conv2d(inputs, kernel, self.stride, padding)


@serializable
class Depthwise(Projection):
    """A convolution with one filter for each channel, then batch norm and ReLU.

    Args:
        size: The kernel's height and width.
        stride: The convolution's stride.
        relu: Apply ReLU.
        symmetric: With a stride, pad both sides as PyTorch does, and not only the far side.

    Input shape:
        [N, height, width, channels]

    Output shape:
        [N, ceil(height / stride), ceil(width / stride), channels]
    """

    def __init__(
        self,
        size: int = 3,
        stride: int = 1,
        relu: bool = True,
        symmetric: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(BatchNorm(name="norm"), relu, **kwargs)
        self.size, self.stride, self.symmetric = size, stride, symmetric

    @override
    def build(self, input_shape: Shape) -> None:
        positions = math.prod(compute_output_size(input_shape, self.stride))
        self.kernel_shape = (self.size, self.size, -1, 1)
        self._build_weights((self.size**2, input_shape[-1]), positions, WeightRole.DEPTHWISE, None)

    @override
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], *compute_output_size(input_shape, self.stride), input_shape[-1])

    @override
    def _project(self, inputs: tf.Tensor, kernel: tf.Tensor, training: bool) -> tf.Tensor:
        inputs, padding = _pad_inputs(inputs, self.size, self.symmetric and self.stride > 1)
        return tf.nn.depthwise_conv2d(inputs, kernel, [1, self.stride, self.stride, 1], padding)


@serializable
class Dense(Projection):
    """Flattening and a dense layer with a bias, then batch norm, ReLU and dropout.

    Args:
        width: The number of outputs.
        norm: Apply batch norm.
        relu: Apply ReLU.
        dropout: The fraction of outputs that training sets to zero.
        is_head: The outputs are class logits. This sets the role of the weights.

    Input shape:
        [N, ...]

    Output shape:
        [N, width]
    """

    def __init__(
        self,
        width: int,
        norm: bool = False,
        relu: bool = True,
        dropout: float = 0.0,
        is_head: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(BatchNorm(name="norm") if norm else None, relu, **kwargs)
        self.width, self.dropout, self.is_head = width, dropout, is_head

    @override
    def build(self, input_shape: Shape) -> None:
        roles = [WeightRole.HEAD] * 2 if self.is_head else [WeightRole.MATRIX, WeightRole.VECTOR]
        self.kernel_shape = (math.prod(input_shape[1:]), self.width)
        self._build_weights(self.kernel_shape, 1, *roles)
        if self.dropout:
            self.seeds = keras.random.SeedGenerator(name="seeds")

    @override
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.width)

    @override
    def call(
        self, inputs: tf.Tensor, training: bool = False, context: CallContext = DEFAULT_CONTEXT
    ) -> tf.Tensor:
        outputs = super().call(inputs, training, context)
        if not (training and self.dropout):
            return outputs
        uniforms = sample_uniform(tf.shape(outputs), context.weights.get_state_owner(self).seeds)
        mask = tf.where(uniforms < self.dropout, 0.0, 1 / (1 - self.dropout))
        return outputs * tf.cast(mask, outputs.dtype)

    @override
    def _project(self, inputs: tf.Tensor, kernel: tf.Tensor, training: bool) -> tf.Tensor:
        rows = inputs if len(inputs.shape) == 2 else tf.reshape(inputs, [-1, kernel.shape[0]])
        return rows @ kernel


def _pad_inputs(inputs: tf.Tensor, size: int, symmetric: bool) -> tuple[tf.Tensor, str]:
    """Return the inputs and the `padding` of a convolution.

    Explicit padding on a depthwise convolution crashes TensorFlow 2.22's graph optimizer.
    """
    if not symmetric:
        return inputs, "SAME"
    return tf.pad(inputs, [[0, 0], [size // 2] * 2, [size // 2] * 2, [0, 0]]), "VALID"
