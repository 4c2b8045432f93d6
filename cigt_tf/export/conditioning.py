"""Preparing a pretrained network for int8, whose per-tensor ranges suit it badly as it is.

Channel equalization (Nagel et al., 2019) rescales the channels between layers without changing the
function. Then each kernel is rounded to its int8 grid with error feedback (Frantar et al., 2023),
and its bias is corrected. The converter's own rounding then changes nothing.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from cigt_tf.layers.base import BaseLayer, find_layers
from cigt_tf.layers.composite import Bottleneck
from cigt_tf.layers.normalization import BatchNorm
from cigt_tf.layers.pooling import Pool
from cigt_tf.layers.projection import Conv, Depthwise, Projection
from cigt_tf.model import Trellis

_SUPPORTED = Projection | Bottleneck | Pool
_MAX_IMAGES = 96
_MAX_ROWS = 20_000  # of the matrix that a layer's input covariance is estimated from
_MAX_SCALE = 16.0
_DAMPING = 0.05


@dataclasses.dataclass
class _Stream:
    """Tensors whose channels must share their scales, because additions join them."""

    ranges: np.ndarray  # of each channel
    producers: list[BatchNorm]
    consumers: list[Projection] = dataclasses.field(default_factory=list)
    side_consumers: list[Projection] = dataclasses.field(default_factory=list)  # not for the label


def condition_network(
    network: Trellis, images: np.ndarray, input_size: int | None = None
) -> Trellis:
    """Return a copy of `network` for the int8 converter. Routed stages are left as they are.

    It is conditioned at `input_size`, so that tiers which share weights still do afterwards.
    """
    copy = network.resize_input(input_size)
    unrouted_count = next((i for i, s in enumerate(copy.stages) if s.router), len(copy.stages))
    layers = [
        layer for stage in copy.stages[:unrouted_count] for layer in stage.block.pattern.steps
    ]
    layers = list(itertools.takewhile(lambda layer: isinstance(layer, _SUPPORTED), layers))
    inputs = copy.normalize(images[:_MAX_IMAGES])
    streams = _find_streams(layers, inputs)
    if copy.scorer:  # it reads the first stage's output too
        last_norm = list(find_layers(BatchNorm, copy.stages[0]))[-1]
        for stream in (s for s in streams if last_norm in s.producers):
            stream.side_consumers.append(copy.scorer.whitening)
    for stream in streams:
        _equalize_stream(stream)
    for layer, layer_inputs, _ in _run_projections(layers, inputs):
        if layer.norm:
            layer.norm.mean.assign_add(_round_kernel(layer, layer_inputs))
    return copy.resize_input(network.spec.input_size)


def _run_projections(
    layers: Sequence[BaseLayer], features: tf.Tensor
) -> Iterator[tuple[Projection, tf.Tensor, tf.Tensor | None]]:
    """Yield each projection, its input, and the skip connection that its output is added to."""
    for layer in layers:
        is_block = isinstance(layer, Bottleneck)
        steps = layer.body.steps if is_block else [layer]
        skip = features if is_block and layer.has_skip(features.shape) else None
        for step in steps:
            outputs = step(features)
            if isinstance(step, Projection):
                yield step, features, skip if step is steps[-1] else None
            features = outputs
        features = features if skip is None else features + skip


def _find_streams(layers: Sequence[BaseLayer], inputs: tf.Tensor) -> list[_Stream]:
    """Return those whose consumers are all in `layers`."""
    streams, current = list[_Stream](), None
    by_tensor: dict[object, _Stream] = {}
    for layer, layer_inputs, skip in _run_projections(layers, inputs):
        if current:
            by_tensor[id(layer_inputs)] = current
            current.consumers.append(layer)
            current.ranges = np.maximum(current.ranges, np.abs(layer_inputs).max((0, 1, 2)))
        if skip is None:
            streams.append(current := _Stream(np.zeros(1), []))
        else:
            current = by_tensor[id(skip)]
        current.producers += filter(None, [layer.norm])  # only the head has none
    return [stream for stream in streams if stream.consumers and stream is not current]


def _equalize_stream(stream: _Stream) -> None:
    """A depthwise consumer absorbs any scale. Another shares the imbalance with the activations."""
    exponent = 1.0 if all(isinstance(layer, Depthwise) for layer in stream.consumers) else 0.5
    scales = np.minimum((stream.ranges.max() / (stream.ranges + 1e-6)) ** exponent, _MAX_SCALE)
    for norm in stream.producers:
        for weight in (norm.scale, norm.offset):
            weight.assign(weight.numpy() * scales)
    for layer in stream.consumers + stream.side_consumers:
        kernel = layer.kernel.numpy()
        divisors = scales if isinstance(layer, Depthwise) else np.resize(scales, (len(kernel), 1))
        layer.kernel.assign(kernel / divisors)


def _round_kernel(layer: Projection, inputs: tf.Tensor) -> np.ndarray:
    """Returns the change in the mean of each output channel."""
    kernel = layer.kernel.numpy().astype(float)
    steps = np.abs(kernel).max(0) / 127 + 1e-30
    if isinstance(layer, Conv):
        rows = _sample_patches(inputs, layer.size)
        rounded = _round_with_feedback(kernel / steps, np.cov(rows, rowvar=False)) * steps
        shift = rows.mean(0) @ (rounded - kernel)
    else:
        rounded = np.rint(kernel / steps) * steps
        shift = np.mean(inputs, (0, 1, 2)) * (rounded - kernel).sum(0)
    layer.kernel.assign(rounded)
    return np.asarray(shift)


def _sample_patches(inputs: tf.Tensor, size: int) -> np.ndarray:
    stride = max(1, round((np.prod(inputs.shape[:3]) / _MAX_ROWS) ** 0.5))
    patches = tf.image.extract_patches(
        inputs, [1, size, size, 1], [1, stride, stride, 1], [1] * 4, "SAME"
    )
    return np.reshape(patches, (-1, patches.shape[-1]))


def _round_with_feedback(levels: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Round row by row, and move each error onto the later rows whose inputs correlate with it."""
    damped = covariance + (_DAMPING * covariance.diagonal().mean() + 1e-12) * np.eye(len(levels))
    factor = np.linalg.cholesky(np.linalg.inv(damped), upper=True)
    # Each column's extreme stays, so that the converter derives the same grid.
    extremes, levels = np.where(np.abs(levels) > 126.999, np.rint(levels), 0), levels.copy()
    for index, row in enumerate(levels):
        rounded = np.where(extremes[index], extremes[index], np.rint(row).clip(-127, 127))
        levels[index + 1 :] -= np.outer(
            factor[index, index + 1 :] / factor[index, index], row - rounded
        )
        levels[index] = rounded
    return levels
