"""Augmentation of a batch. Each image gets its own random values, from the seed alone."""

import numpy as np
import tensorflow as tf
from numpy.lib.stride_tricks import sliding_window_view

from cigt_tf.config.schema import AugmentSettings


def augment_batch(
    images: tf.Tensor,
    labels: tf.Tensor,
    settings: AugmentSettings,
    fill_value: float,
    seed: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Take uint8 `images` and one-hot `labels`. Return float pixels of 0-255, and soft labels."""
    seeds = iter(tf.unstack(tf.random.split(seed, 5)))
    if settings.shift or settings.flip:
        images = shift_and_flip(images, settings.shift, settings.flip, next(seeds))
    images = tf.cast(images, tf.float32)
    if settings.zoom:
        images = apply_zoom(images, settings.zoom, next(seeds))
    if settings.color:
        images = jitter_color(images, settings.color, next(seeds))
    if settings.cutout:
        images = apply_cutout(images, settings.cutout, fill_value, next(seeds))
    if settings.mixup:
        images, labels = apply_mixup(images, labels, settings.mixup, next(seeds))
    return images, labels


def _sample_uniform(images: tf.Tensor, count: int, seed: tf.Tensor) -> list[tf.Tensor]:
    """Return `count` tensors [N, 1] of values in [0, 1)."""
    return list(tf.unstack(tf.random.stateless_uniform([count, images.shape[0], 1], seed)))


def shift_and_flip(images: tf.Tensor, max_shift: int, flip: bool, seed: tf.Tensor) -> tf.Tensor:
    """Pad with black, crop at random, and mirror half of the images."""
    count, height, width, channels = images.shape
    mirrored_order = np.arange(width * channels).reshape(width, channels)[::-1].ravel()

    # NumPy copies whole rows, and is six times as fast as `tf.gather`, which copies pixels.
    def crop_rows(rows: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        top, left = (uniforms[:2, :, 0] * (2 * max_shift + 1)).astype(int)
        padded = np.pad(rows, [(0, 0), (max_shift,) * 2, (max_shift * channels,) * 2])
        windows = sliding_window_view(padded, rows.shape[1:], axis=(1, 2))
        crops = windows[np.arange(count), top, left * channels]
        if flip:
            is_flipped = uniforms[2, :, 0] < 0.5
            crops[is_flipped] = crops[is_flipped].take(mirrored_order, axis=2)
        return np.asarray(crops)

    inputs = [tf.reshape(images, [count, height, -1]), tf.stack(_sample_uniform(images, 3, seed))]
    crops = tf.numpy_function(crop_rows, inputs, images.dtype, stateful=False)
    return tf.reshape(crops, images.shape)


def apply_zoom(images: tf.Tensor, max_cropped_area: float, seed: tf.Tensor) -> tf.Tensor:
    """Enlarge a random region, which omits up to `max_cropped_area` of the image."""
    cropped, skew, y, x = _sample_uniform(images, 4, seed)
    size, aspect = tf.sqrt(1 - max_cropped_area * cropped), (4 / 3) ** (skew - 0.5)
    # Just inside the edge, past which rounding would make crop_and_resize fill in black.
    height, width = tf.minimum(size * aspect, 0.9999), tf.minimum(size / aspect, 0.9999)
    top, left = y * (0.9999 - height), x * (0.9999 - width)
    boxes = tf.concat([top, left, top + height, left + width], 1)
    return tf.image.crop_and_resize(images, boxes, tf.range(images.shape[0]), images.shape[1:3])


def jitter_color(images: tf.Tensor, strength: float, seed: tf.Tensor) -> tf.Tensor:
    """Scale brightness, contrast and saturation, each by up to 1 +- `strength`."""
    count, _, _, channels = images.shape
    brightness, contrast, saturation = (
        1 + strength * (2 * uniform[:, None] - 1) for uniform in _sample_uniform(images, 3, seed)
    )
    pixels = tf.reshape(images, [count, -1, channels])
    color_matrix = saturation * tf.eye(channels) + (1 - saturation) / channels
    mean = tf.reduce_mean(pixels, [1, 2], keepdims=True)
    pixels = pixels @ (brightness * contrast * color_matrix) + brightness * (1 - contrast) * mean
    return tf.reshape(tf.clip_by_value(pixels, 0, 255), images.shape)


def apply_cutout(images: tf.Tensor, size: float, fill_value: float, seed: tf.Tensor) -> tf.Tensor:
    """Fill a box of `size` times the image's height and width. It may extend past the edge."""
    count, height, width, channels = images.shape
    rows, columns = (
        tf.abs((tf.range(length, dtype=tf.float32) + 0.5) / length - center) < size / 2
        for length, center in zip((height, width), _sample_uniform(images, 2, seed), strict=True)
    )
    # Masking whole rows of values is several times faster than broadcasting over the channels.
    mask = rows[:, :, None] & tf.repeat(columns, channels, 1)[:, None]
    flat_rows = tf.reshape(images, [count, height, -1])
    return tf.reshape(tf.where(mask, fill_value, flat_rows), images.shape)


def apply_mixup(
    images: tf.Tensor, labels: tf.Tensor, alpha: float, seed: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Blend each image and label with the previous one, by a weight from Beta(alpha, alpha)."""
    gammas = tf.random.stateless_gamma([2, images.shape[0], 1], seed, alpha)
    weight = tf.math.divide_no_nan(tf.reduce_min(gammas, 0), tf.reduce_sum(gammas, 0))

    def blend_rows(values: tf.Tensor) -> tf.Tensor:
        rows = tf.reshape(values, [values.shape[0], -1])
        return tf.reshape(rows + weight * (tf.roll(rows, 1, 0) - rows), values.shape)

    return blend_rows(images), blend_rows(labels)
