"""Layers made of other layers: a unit, residual blocks and CBAM."""

import functools
from collections.abc import Sequence
from typing import Any, Self, override

import keras
import tensorflow as tf

from cigt_tf.layers.base import BaseLayer, Shape, serializable
from cigt_tf.layers.pooling import Pool
from cigt_tf.layers.projection import Conv, Depthwise
from cigt_tf.layers.weight_sharing import DEFAULT_CONTEXT, CallContext


def serialize_layers(layers: Sequence[keras.layers.Layer]) -> list[dict[str, Any]]:
    """Omit Keras's shared-object IDs, so that each deserialization makes new, unbuilt layers."""
    keys = ("module", "class_name", "registered_name", "config")
    serialized = map(keras.saving.serialize_keras_object, layers)
    return [{key: layer[key] for key in keys} for layer in serialized]


class LayerList(BaseLayer):
    """A layer whose config has a list of `layers`."""

    @classmethod
    @override
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{**config, "layers": keras.saving.deserialize_keras_object(config["layers"])})


@serializable
class Unit(LayerList):
    """A sequence of layers: the expert that a `TrellisBlock` copies.

    Args:
        layers: Applied in order. Those with weights or statistics should be from this package.
    """

    def __init__(self, layers: Sequence[keras.layers.Layer], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.steps = list(layers)

    @override
    def list_sublayers(self) -> Sequence[keras.layers.Layer]:
        return self.steps

    @override
    def build(self, input_shape: Shape) -> None:
        for layer in self.steps:
            layer.build(input_shape)
            input_shape = layer.compute_output_shape(input_shape)

    @override
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return functools.reduce(
            lambda shape, layer: layer.compute_output_shape(shape), self.steps, input_shape
        )

    @override
    def call(
        self, inputs: tf.Tensor, training: bool = False, context: CallContext = DEFAULT_CONTEXT
    ) -> tf.Tensor:
        for layer in self.steps:
            arguments = {"context": context} if isinstance(layer, BaseLayer) else {}
            inputs = layer(inputs, training=training, **arguments)
        return inputs

    @override
    def get_config(self) -> dict[str, Any]:
        return self.build_config(layers=serialize_layers(self.steps))


@serializable
class Cbam(BaseLayer):
    """Channel attention, then spatial attention (Woo et al., 2018).

    Args:
        reduction: The ratio of the input's channels to the channel gate's hidden width.

    Input and output shape:
        [N, height, width, channels]
    """

    def __init__(self, reduction: int = 4, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.reduction = reduction

    @override
    def list_sublayers(self) -> list[BaseLayer]:
        return [self.channel_gate, self.spatial_gate]

    @override
    def build(self, input_shape: Shape) -> None:
        batch, height, width, channels = input_shape
        hidden = Conv(max(channels // self.reduction, 1), 1, name="squeeze")
        # The mean and the maximum pass through one MLP together, as a 1x2 feature map.
        self.channel_gate = Unit(
            [hidden, Conv(channels, 1, relu=False, name="expand")], name="channel_gate"
        )
        self.channel_gate.build((batch, 1, 2, channels))
        self.spatial_gate = Conv(1, 7, norm=True, relu=False, name="spatial_gate")
        self.spatial_gate.build((batch, height, width, 2))
        self.pools = [Pool(name="mean"), Pool(maximum=True, name="maximum")]

    @override
    def call(
        self, inputs: tf.Tensor, training: bool = False, context: CallContext = DEFAULT_CONTEXT
    ) -> tf.Tensor:
        arguments = {"training": training, "context": context}
        pooled = tf.concat([pool(inputs) for pool in self.pools], 2)
        from_mean, from_maximum = tf.split(self.channel_gate(pooled, **arguments), 2, 2)
        gated = inputs * tf.sigmoid(from_mean + from_maximum)
        planes = [reduce(gated, 3, keepdims=True) for reduce in (tf.reduce_max, tf.reduce_mean)]
        return gated * tf.sigmoid(self.spatial_gate(tf.concat(planes, 3), **arguments))


@serializable
class Residual(BaseLayer):
    """ResNet's basic block.

    Args:
        filters: The number of output channels.
        size: The height and width of both kernels.
        stride: The stride of the first convolution.
        cbam: Apply `Cbam` before the addition.

    Input shape:
        [N, height, width, channels]

    Output shape:
        [N, ceil(height / stride), ceil(width / stride), filters]
    """

    def __init__(
        self, filters: int, size: int = 3, stride: int = 1, cbam: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.filters, self.size, self.stride, self.cbam = filters, size, stride, cbam
        first = Conv(filters, size, stride, norm=True, name="first")
        second = Conv(filters, size, norm=True, relu=False, name="second")
        self.body = Unit([first, second, *([Cbam(name="cbam")] if cbam else [])], name="body")

    @override
    def list_sublayers(self) -> list[BaseLayer]:
        return [self.body, self.shortcut] if self.shortcut else [self.body]

    @override
    def build(self, input_shape: Shape) -> None:
        self.shortcut = (
            Conv(self.filters, 1, self.stride, norm=True, relu=False, name="shortcut")
            if self.stride > 1 or input_shape[-1] != self.filters
            else None
        )
        for sublayer in self.list_sublayers():
            sublayer.build(input_shape)

    @override
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return self.body.compute_output_shape(input_shape)

    @override
    def call(
        self, inputs: tf.Tensor, training: bool = False, context: CallContext = DEFAULT_CONTEXT
    ) -> tf.Tensor:
        skip = (
            self.shortcut(inputs, training=training, context=context) if self.shortcut else inputs
        )
        return tf.nn.relu(self.body(inputs, training=training, context=context) + skip)


@serializable
class Bottleneck(BaseLayer):
    """MobileNetV4's universal inverted bottleneck, which includes MobileNetV2's block.

    It adds its input if the shapes match. Every convolution has batch norm.

    Args:
        filters: The number of output channels.
        width: The number of channels between the two 1x1 convolutions.
        start: The size of a depthwise convolution before them. 0 is none.
        middle: The size of a depthwise convolution between them. 0 is none.
        stride: The stride of the middle convolution, with symmetric padding.

    Input shape:
        [N, height, width, channels]

    Output shape:
        [N, ceil(height / stride), ceil(width / stride), filters]
    """

    def __init__(
        self,
        filters: int,
        width: int,
        start: int = 0,
        middle: int = 0,
        stride: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.filters, self.width, self.stride = filters, width, stride
        self.start, self.middle = start, middle
        layers = [
            start and Depthwise(start, relu=False, name="start"),
            Conv(width, 1, norm=True, name="expand"),
            middle and Depthwise(middle, stride, symmetric=True, name="middle"),
            Conv(filters, 1, norm=True, relu=False, name="project"),
        ]
        self.body = Unit(list(filter(None, layers)), name="body")

    @override
    def list_sublayers(self) -> list[BaseLayer]:
        return [self.body]

    @override
    def build(self, input_shape: Shape) -> None:
        self.body.build(input_shape)

    @override
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return self.body.compute_output_shape(input_shape)

    @override
    def call(
        self, inputs: tf.Tensor, training: bool = False, context: CallContext = DEFAULT_CONTEXT
    ) -> tf.Tensor:
        outputs = self.body(inputs, training=training, context=context)
        return outputs + inputs if self.has_skip(inputs.shape) else outputs

    def has_skip(self, input_shape: Shape) -> bool:
        return bool(self.stride == 1 and input_shape[-1] == self.filters)
