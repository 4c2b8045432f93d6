"""From the layer specs of a config to Keras layers."""

from collections.abc import Iterator, Sequence

from cigt_tf.config.network import (
    BottleneckSpec,
    ConvSpec,
    DenseSpec,
    LayerSpec,
    PoolSpec,
    ResidualSpec,
    SeparableSpec,
)
from cigt_tf.layers.base import BaseLayer
from cigt_tf.layers.composite import Bottleneck, Residual
from cigt_tf.layers.pooling import Pool
from cigt_tf.layers.projection import Conv, Dense, Depthwise


def build_layers(specs: Sequence[LayerSpec]) -> list[BaseLayer]:
    """Names depend only on the index, because checkpoints find weights by name."""
    return [
        layer
        for index, spec in enumerate(specs)
        for layer in _expand_spec(spec, f"{spec.type}_{index}")
    ]


def _expand_spec(spec: LayerSpec, name: str) -> Iterator[BaseLayer]:
    match spec:
        case ConvSpec():
            yield Conv(**spec.model_dump(exclude={"type"}), name=name)
        case SeparableSpec():
            yield Depthwise(spec.size, spec.stride, name=f"{name}_depthwise")
            yield Conv(spec.filters, 1, norm=True, name=f"{name}_pointwise")
        case ResidualSpec():
            for index in range(spec.repeat):
                stride = 1 if index else spec.stride
                yield Residual(spec.filters, spec.size, stride, spec.cbam, name=f"{name}_{index}")
        case BottleneckSpec():
            yield Bottleneck(**spec.model_dump(exclude={"type"}), name=name)
        case DenseSpec():
            yield Dense(spec.width, spec.norm, spec.relu, spec.dropout, name=name)
        case PoolSpec():
            yield Pool(spec.size, maximum=spec.type == "max_pool", name=name)
