"""Reading an image's orientation inside a graph. TensorFlow's decoders ignore it."""

from collections.abc import Callable

import tensorflow as tf

_ORIENTATION_TAG = 0x0112
_ABSENT = 0
_XMP_HEADER = b"http://ns.adobe.com/xap/1.0/\0"
_XMP_KEYWORD = b"XML:com.adobe.xmp\0"

type _OffsetFunction = Callable[[tf.Tensor], tf.Tensor]


class FileBytes:
    """Reading past the end gives zeros, so a corrupt header has no tag and raises no error."""

    def __init__(self, content: tf.Tensor) -> None:
        self._content, self._bytes = content, tf.pad(tf.io.decode_raw(content, tf.uint8), [[0, 1]])
        self.size = tf.size(self._bytes, tf.int64) - 1

    def read_integer(
        self, offset: tf.Tensor, length: int, little_endian: tf.Tensor = False
    ) -> tf.Tensor:
        indices = tf.minimum(offset[..., None] + tf.range(length, dtype=tf.int64), self.size)
        weights = tf.constant([256**power for power in range(length)], tf.int64)
        weights = tf.where(little_endian, weights, weights[::-1])
        return tf.reduce_sum(tf.cast(tf.gather(self._bytes, indices), tf.int64) * weights, -1)

    def read_string(self, offset: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        return tf.strings.substr(self._content, tf.minimum(offset, self.size), length)

    def matches(self, offset: tf.Tensor, text: bytes) -> tf.Tensor:
        return self.read_string(offset, tf.constant(len(text), tf.int64)) == text


def read_jpeg_orientation(file: FileBytes) -> tf.Tensor:
    """A segment is a marker of two bytes, its length in two more, and its content."""

    def find_app1_segment(header: bytes) -> tuple[tf.Tensor, tf.Tensor]:
        def is_match(offset: tf.Tensor) -> tf.Tensor:
            return file.matches(offset, b"\xff\xe1") & file.matches(offset + 4, header)

        def has_next(offset: tf.Tensor) -> tf.Tensor:
            starts_scan = file.matches(offset, b"\xff\xda")
            return file.matches(offset, b"\xff") & ~starts_scan & ~is_match(offset)

        offset = _scan(2, has_next, lambda offset: 2 + file.read_integer(offset + 2, 2))
        return tf.where(is_match(offset), offset + 4, file.size), file.read_integer(offset + 2, 2)

    exif_offset, _ = find_app1_segment(b"Exif\0\0")
    return _read_orientation(file, exif_offset + 6, *find_app1_segment(_XMP_HEADER))


def read_png_orientation(file: FileBytes) -> tf.Tensor:
    xmp_offset = find_png_chunk(file, b"iTXt" + _XMP_KEYWORD)
    exif_offset, xmp_length = find_png_chunk(file, b"eXIf"), file.read_integer(xmp_offset, 4)
    return _read_orientation(file, exif_offset + 8, xmp_offset + 8, xmp_length)


def find_png_chunk(file: FileBytes, prefix: bytes) -> tf.Tensor:
    """Return its offset, or at least `file.size`. A chunk is a length, a type, data and a CRC."""
    return _scan(
        8,
        lambda offset: (offset < file.size) & ~file.matches(offset + 4, prefix),
        lambda offset: 12 + file.read_integer(offset, 4),
    )


def _scan(start: int, has_next: _OffsetFunction, get_length: _OffsetFunction) -> tf.Tensor:
    initial = [tf.constant(start, tf.int64)]
    return tf.while_loop(has_next, lambda offset: [offset + get_length(offset)], initial)[0]


def _read_orientation(
    file: FileBytes, exif_offset: tf.Tensor, xmp_offset: tf.Tensor, xmp_length: tf.Tensor
) -> tf.Tensor:
    """EXIF takes precedence over XMP, as in Pillow."""
    # \C matches any byte, also one that is not UTF-8.
    xmp = tf.strings.join([file.read_string(xmp_offset, xmp_length), f"tiff:Orientation>{_ABSENT}"])
    digit = tf.strings.regex_replace(xmp, r'^\C*?tiff:Orientation(?:="|>)([0-9])\C*', r"\1")
    from_exif = _read_exif_orientation(file, exif_offset)
    return tf.where(from_exif != _ABSENT, from_exif, tf.strings.to_number(digit, tf.int64))


def _read_exif_orientation(file: FileBytes, start: tf.Tensor) -> tf.Tensor:
    """The first directory is a count, then entries of 12 bytes: tag, type, count and value."""
    little_endian = file.matches(start, b"II")
    directory = start + file.read_integer(start + 4, 4, little_endian)
    entries = directory + 2 + 12 * tf.range(file.read_integer(directory, 2, little_endian))
    is_orientation = file.read_integer(entries, 2, little_endian) == _ORIENTATION_TAG
    values = tf.where(is_orientation, file.read_integer(entries + 8, 2, little_endian), _ABSENT)
    return tf.maximum(tf.reduce_max(values), _ABSENT)
