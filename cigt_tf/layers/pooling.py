"""Pooling, and the output sizes of strided and pooled layers."""

import math
from typing import Any, override

import tensorflow as tf

from cigt_tf.layers.base import BaseLayer, Shape, serializable
from cigt_tf.layers.weight_sharing import DEFAULT_CONTEXT, CallContext


@serializable
class Pool(BaseLayer):
    """Average or max pooling, with a stride equal to the window.

    Args:
        size: The window's height and width. None pools the whole feature map.
        maximum: Take the maximum instead of the mean.

    Input shape:
        [N, height, width, channels]

    Output shape:
        [N, height // size, width // size, channels]
    """

    def __init__(self, size: int | None = None, maximum: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.size, self.maximum = size, maximum

    @override
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], *compute_output_size(input_shape, pool=self.size), input_shape[-1])

    @override
    def call(self, inputs: tf.Tensor, context: CallContext = DEFAULT_CONTEXT) -> tf.Tensor:
        window = self.size or inputs.shape[1:3].as_list()
        pool = tf.nn.max_pool2d if self.maximum else tf.nn.avg_pool2d
        return pool(inputs, window, window, "VALID")


def compute_output_size(input_shape: Shape, stride: int = 1, pool: int | None = 1) -> Shape:
    """Return the height and width after a `same` convolution, and pooling. None pools it all."""
    if len(input_shape) != 4:
        raise ValueError(
            "a convolution or pooling cannot follow a dense layer. Expected an input of rank 4. "
            f"Received: shape {input_shape}"
        )
    height, width = (math.ceil(size / stride) for size in input_shape[1:3])
    if pool and min(height, width) < pool:
        raise ValueError(f"a feature map of {height}x{width} is too small to pool by {pool}")
    return (height // pool, width // pool) if pool else (1, 1)
