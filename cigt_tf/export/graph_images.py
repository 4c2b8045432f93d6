"""The image loader of `data/images`, in operators that a model server has.

Tests compare the two.
"""

import functools

import tensorflow as tf

from cigt_tf.data.images.reading import DRAFT_MARGIN, MAX_JPEG_PIXELS, MAX_PIXELS
from cigt_tf.export.graph_orientation import (
    FileBytes,
    find_png_chunk,
    read_jpeg_orientation,
    read_png_orientation,
)
from cigt_tf.metadata.description import Preprocessing

STATUS_OK = "ok"


def decode_batch(contents: tf.Tensor, preprocessing: Preprocessing) -> tuple[tf.Tensor, tf.Tensor]:
    """Decode files [N]. Returns the images, black where decoding failed, and a status for each."""
    count = tf.shape(contents, tf.int64)[0]
    images = tf.zeros([count, *preprocessing.shape], tf.uint8)
    statuses = tf.fill([count], "corrupt")

    def decode_item(index: tf.Tensor, content: tf.Tensor) -> tuple[tf.Tensor, ...]:
        status, blank = _check_header(content), tf.zeros(preprocessing.shape, tf.uint8)
        image = tf.cond(
            status == STATUS_OK, lambda: decode_image(content, preprocessing), lambda: blank
        )
        return [index], image, status

    # tf.data has the only operator that catches an error inside a graph.
    items = tf.data.Dataset.from_tensor_slices(contents).enumerate().map(decode_item)
    batches = items.ignore_errors().batch(tf.maximum(count, 1))
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_optimization.apply_default_optimizations = False

    def scatter_items(
        state: tuple[tf.Tensor, ...], batch: tuple[tf.Tensor, ...]
    ) -> tuple[tf.Tensor, ...]:
        indices, *updates = batch
        pairs = zip(state, updates, strict=True)
        return tuple(tf.tensor_scatter_nd_update(old, indices, new) for old, new in pairs)

    images, statuses = batches.with_options(options).reduce((images, statuses), scatter_items)
    return images, statuses


def decode_image(content: tf.Tensor, preprocessing: Preprocessing) -> tf.Tensor:
    """Convert an encoded JPEG or PNG to the model's input."""
    image, orientation = tf.cond(
        tf.io.is_jpeg(content),
        lambda: (_decode_jpeg(content, preprocessing), read_jpeg_orientation(FileBytes(content))),
        lambda: (_decode_png(content, preprocessing), read_png_orientation(FileBytes(content))),
    )
    upright = _rotate_upright(tf.ensure_shape(image, [None, None, 3]), orientation)
    return _fit_image(upright, preprocessing)


def _check_header(content: tf.Tensor) -> tf.Tensor:
    def check_size(size: tf.Tensor, max_pixels: int) -> tf.Tensor:
        is_allowed = tf.reduce_prod(tf.cast(size, tf.float64)) <= max_pixels
        return tf.where(is_allowed, STATUS_OK, f"more than {max_pixels:,} pixels")

    def check_png() -> tf.Tensor:
        size = FileBytes(content).read_integer(tf.constant([16, 20], tf.int64), 4)
        is_png = tf.strings.substr(content, 0, 4) == b"\x89PNG"
        return tf.where(is_png, check_size(size, MAX_PIXELS), "not a JPEG or PNG")

    return tf.cond(
        tf.io.is_jpeg(content),
        lambda: check_size(tf.io.extract_jpeg_shape(content)[:2], MAX_JPEG_PIXELS),
        check_png,
    )


def _decode_jpeg(content: tf.Tensor, preprocessing: Preprocessing) -> tf.Tensor:
    """Decode at the fraction of its size that Pillow's `draft` would choose."""
    min_size = DRAFT_MARGIN * max(preprocessing.height, preprocessing.width)
    max_ratio = tf.reduce_min(tf.io.extract_jpeg_shape(content)[:2]) // min_size
    decode = functools.partial(tf.io.decode_jpeg, content, 3, dct_method="INTEGER_ACCURATE")
    reduced = [(max_ratio >= ratio, functools.partial(decode, ratio=ratio)) for ratio in (8, 4, 2)]
    return tf.case(reduced, default=decode)


def _decode_png(content: tf.Tensor, preprocessing: Preprocessing) -> tf.Tensor:
    def decode_16_bit_grayscale() -> tf.Tensor:
        low, high = preprocessing.levels or (0, 65535)
        values = tf.cast(tf.io.decode_png(content, 1, tf.uint16), tf.float32)
        scaled = tf.saturate_cast(tf.round((values - low) * (255 / (high - low))), tf.uint8)
        return tf.image.grayscale_to_rgb(scaled)

    def decode_transparent() -> tf.Tensor:
        rgba, background = (
            tf.cast(tf.io.decode_png(content, 4), tf.float32),
            preprocessing.background,
        )
        blended = background + (rgba[..., :3] - background) * (rgba[..., 3:] / 255)
        return tf.cast(tf.round(blended), tf.uint8)

    file = FileBytes(content)
    depth, color_type = tf.unstack(file.read_integer(tf.constant([24, 25], tf.int64), 1))
    # If a file of under 8 bits has no alpha channel, TensorFlow adds one that is nearly zero.
    has_alpha = (color_type >= 4) | (find_png_chunk(file, b"tRNS") < file.size)
    return tf.case(
        [
            ((depth == 16) & (color_type == 0), decode_16_bit_grayscale),
            (has_alpha, decode_transparent),
        ],
        default=lambda: tf.io.decode_png(content, 3),
    )


def _rotate_upright(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    def is_any(*values: int) -> tf.Tensor:
        return tf.reduce_any(orientation == tf.constant(values, tf.int64))

    image = tf.cond(is_any(5, 6, 7, 8), lambda: tf.transpose(image, [1, 0, 2]), lambda: image)
    return tf.reverse(image, tf.where([is_any(3, 4, 7, 8), is_any(2, 3, 6, 7)])[:, 0])


def _fit_size(aspect: tf.Tensor, bounds: tf.Tensor) -> tf.Tensor:
    scaled = tf.reverse(bounds, [0]) * aspect // tf.reverse(aspect, [0])
    return tf.maximum(tf.minimum(bounds, scaled), 1)


def _fit_image(image: tf.Tensor, preprocessing: Preprocessing) -> tf.Tensor:
    height, width, channels = preprocessing.shape
    size, image_size = tf.constant([height, width]), tf.shape(image)[:2]
    if preprocessing.resize == "crop":
        crop_size = _fit_size(size, image_size)
        top, left = tf.unstack((image_size - crop_size) // 2)
        image = image[top : top + crop_size[0], left : left + crop_size[1]]
    content_size = _fit_size(image_size, size) if preprocessing.resize == "pad" else size
    image = tf.image.resize(image, content_size, antialias=True)
    before = (size - content_size) // 2
    padding = tf.stack([before, size - content_size - before], 1)
    image = tf.pad(image, tf.concat([padding, [[0, 0]]], 0))
    if channels == 1:
        image = tf.reduce_sum(image * [0.299, 0.587, 0.114], 2, keepdims=True)
    return tf.ensure_shape(tf.saturate_cast(tf.round(image), tf.uint8), preprocessing.shape)
