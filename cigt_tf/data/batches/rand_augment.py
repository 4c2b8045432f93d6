"""RandAugment from keras-cv's operations, with parameters that depend on the seed alone.

keras-cv's own layer samples from stateful generators, so its output changes between runs.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from cigt_tf.startup import suppress_native_logs

_OPERATIONS_PER_IMAGE = 2
_MAGNITUDE = 0.3  # 9 of 30, the default of the implementation that the paper's authors used

# A layer, and a function from uniform values [N, 1] in [-1, 1) to its `transformations`.
type _Operation = tuple[Any, Callable[[tf.Tensor], Any]]


def apply_rand_augment(images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Apply two random operations to each of the uint8 `images`. Returns floats of 0-255."""
    operations, count = build_operations(), images.shape[0]
    is_grayscale = images.shape[-1] == 1
    pixels = tf.cast(tf.image.grayscale_to_rgb(images) if is_grayscale else images, tf.float32)
    uniforms = tf.random.stateless_uniform([_OPERATIONS_PER_IMAGE, 2, count], seed)
    for choice, strength in map(tf.unstack, tf.unstack(uniforms)):
        choices = tf.cast(choice * len(operations), tf.int32)
        indices, subsets, strengths = (
            tf.dynamic_partition(values, choices, len(operations))
            for values in (tf.range(count), pixels, 2 * strength[:, None] - 1)
        )
        results = [
            _apply_operation(*item) for item in zip(operations, subsets, strengths, strict=True)
        ]
        pixels = tf.ensure_shape(tf.dynamic_stitch(indices, results), pixels.shape)
    return pixels[..., :1] if is_grayscale else pixels


def _apply_operation(operation: _Operation, images: tf.Tensor, strengths: tf.Tensor) -> tf.Tensor:
    layer, get_transformations = operation
    return tf.cond(
        tf.size(images) > 0,
        lambda: layer.augment_images(images, get_transformations(strengths)),
        lambda: images,
    )


@functools.cache
def build_operations() -> list[_Operation]:
    """Return keras-cv's standard policy. Call this once outside any `tf.function`."""
    policy = _import_keras_cv().layers.RandAugment.get_standard_policy((0, 255), _MAGNITUDE, 0)
    parameters: list[Callable[[tf.Tensor], Any]] = [
        lambda _: None,  # auto-contrast
        lambda _: None,  # equalization
        lambda _: {"additions": 110 * _MAGNITUDE, "thresholds": 255 * (1 - _MAGNITUDE)},
        lambda _: _MAGNITUDE,  # desaturation
        lambda u: 1 + _MAGNITUDE * u[:, None, None],  # contrast
        lambda u: 255 * _MAGNITUDE * u[:, None, None],  # brightness
        lambda u: {"shear_x": _MAGNITUDE * tf.sign(u), "shear_y": None},
        lambda u: {"shear_x": None, "shear_y": _MAGNITUDE * tf.sign(u)},
        lambda u: {"width_translations": _MAGNITUDE * u, "height_translations": 0 * u},
        lambda u: {"width_translations": 0 * u, "height_translations": _MAGNITUDE * u},
    ]
    return list(zip(policy, parameters, strict=True))


def _import_keras_cv() -> Any:
    """keras-cv 0.9 imports private modules that Keras 3.16 has moved into `ops`."""
    backend = importlib.import_module("keras.src.backend.tensorflow")
    for name in ("core", "math", "nn", "numpy"):
        moved = importlib.import_module(f"{backend.__name__}.ops.{name}")
        sys.modules.setdefault(f"{backend.__name__}.{name}", moved)
    vars(backend).setdefault("convert_to_numpy", backend.ops.core.convert_to_numpy)
    with suppress_native_logs():
        return importlib.import_module("keras_cv")
