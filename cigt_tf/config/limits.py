"""The size limits of a network, checked without TensorFlow and before any decoding."""

import math
from collections.abc import Sequence

from cigt_tf.config.network import (
    BlockSpec,
    BottleneckSpec,
    ConvSpec,
    DenseSpec,
    LayerSpec,
    PoolSpec,
    ResidualSpec,
    SeparableSpec,
)
from cigt_tf.config.schema import Config
from cigt_tf.errors import CigtError
from cigt_tf.memory import check_memory

MAX_PARAMETERS = 250_000_000  # in float32, half of the 2 GB that a TFLite file can contain

# Estimates for a float32 training step, with gradients and optimizer state.
_BYTES_PER_PARAMETER = 32
_BYTES_PER_ACTIVATION = 14

type _Shape = tuple[int, int, int]


def check_network_size(config: Config, input_shape: _Shape, image_count: int) -> None:
    networks = {"network": config.network.as_variant(config.variant).blocks}
    if config.has_builtin_teacher:
        networks["teacher"] = [BlockSpec(layers=config.teacher.layers)]
    batch_size = min(config.training.batch_size, image_count)
    for name, blocks in networks.items():
        shape = (*config.network.compute_input_size(*input_shape[:2]), input_shape[2])
        parameters, activations = 0, math.prod(input_shape)
        for block in blocks:
            router_parameters, router_activations, _ = _estimate_layers(block.router, shape)
            unit_parameters, unit_activations, shape = _estimate_layers(block.layers, shape)
            parameters += router_parameters + block.units * unit_parameters
            activations += router_activations + unit_activations
        size = f"{input_shape[0]}x{input_shape[1]}"
        if parameters > MAX_PARAMETERS:
            raise CigtError(
                f"On images of {size}, the {name} has about {parameters:,} parameters. The limit "
                f"is {MAX_PARAMETERS:,}. Use narrower layers, or lower data.image_size."
            )
        check_memory(
            _BYTES_PER_PARAMETER * parameters + _BYTES_PER_ACTIVATION * activations * batch_size,
            f"Training the {name} on batches of {batch_size:,} images of {size}",
            "Lower data.image_size or training.batch_size, or use narrower layers.",
        )


def _estimate_layers(specs: Sequence[LayerSpec], shape: _Shape) -> tuple[int, int, _Shape]:
    """Return the kernels' parameters, their outputs for one image, and the final shape."""
    parameters = activations = 0
    for spec in specs:
        height, width, channels = shape
        match spec:
            case PoolSpec(size=size):
                shape = (height // size, width // size, channels) if size else (1, 1, channels)
            case DenseSpec():
                parameters, shape = parameters + math.prod(shape) * spec.width, (1, 1, spec.width)
            case BottleneckSpec():
                shape = (
                    math.ceil(height / spec.stride),
                    math.ceil(width / spec.stride),
                    spec.filters,
                )
                parameters += spec.width * (channels + spec.filters)
                activations += 2 * height * width * spec.width
            case _:
                height, width = math.ceil(height / spec.stride), math.ceil(width / spec.stride)
                depth = 2 * spec.repeat if isinstance(spec, ResidualSpec) else 1
                area = 1 if isinstance(spec, SeparableSpec) else spec.size**2
                parameters += area * spec.filters * (channels + (depth - 1) * spec.filters)
                activations += depth * height * width * spec.filters
                pool = spec.pool if isinstance(spec, ConvSpec) else 1
                shape = (height // pool, width // pool, spec.filters)
    return parameters, activations, shape
