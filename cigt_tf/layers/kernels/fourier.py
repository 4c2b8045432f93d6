"""Convolution for training on a CPU, through the Fourier transform where that is cheaper.

Direct convolution already runs near the processor's peak, so the only way to go faster is to
multiply less. On a small feature map the transform is itself a small matrix product, and the
whole convolution becomes three products that together need a quarter to a half of the work.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from cigt_tf.layers.kernels.cpu import has_gpu

# The transforms are thin products, limited by memory. Measured against a direct multiply:
_TRANSFORM_COST = 1.6
# The kernel is transformed once for each call. A unit sees about this many samples in one.
_TYPICAL_BATCH = 32
# Past this size the transformed kernel no longer stays in the processor's cache.
_MAX_KERNEL_VALUES = 2_000_000

# Vectors x, w and y, for a term of a correlation: the real part of y * (x @ signal) * (w @ kernel).
type _Term = tuple[np.ndarray, np.ndarray, np.ndarray]


class _Transform(NamedTuple):
    """A vertical transform to pairs of rows, then a horizontal one for each pair."""

    vertical: np.ndarray  # [2 * pairs, height]
    horizontal: np.ndarray  # [pairs, products, 2 * width]


def _build_dft_terms(length: int, kernel_size: int) -> list[_Term]:
    """Return a term for each frequency."""
    padding = kernel_size // 2
    period = length + padding  # long enough that what wraps around is only padding
    phases = 2j * np.pi * np.arange(period)[:, None] / period
    x, w = np.exp(-phases * np.arange(length)), np.exp(phases * (np.arange(kernel_size) - padding))
    return list(zip(x, w, x.conj() / period, strict=True))


def _split_conjugates(terms: list[_Term]) -> tuple[list[_Term], list[_Term]]:
    """Return the real terms, and one complex term for each conjugate pair."""
    middle, odd = divmod(len(terms), 2)
    real = [(x.real, w.real, y.real) for x, w, y in (terms[:1] if odd else terms[::middle])]
    return real, [(x, w, 2 * y) for x, w, y in terms[1 : middle + odd]]


def _expand_complex_products(terms: list[_Term]) -> Iterator[_Term]:
    """Replace each complex product with three real ones, by Gauss's method."""
    for x, w, y in terms:
        yield x.real + x.imag, w.real, y.real - y.imag
        yield x.real, w.imag - w.real, -y.imag
        yield x.imag, w.real + w.imag, -y.real


@functools.cache
def _build_transforms(height: int, width: int, kernel_size: int) -> list[_Transform]:
    """Return the transforms of the signal and the kernel, and the transposed inverse."""
    real, complex_ = _split_conjugates(_build_dft_terms(height, kernel_size))
    terms = _build_dft_terms(width, kernel_size)
    # The one or two real rows make the first pair. Each other pair is one complex row.
    vertical = [*real, *(tuple(0 * vector for vector in real[0]),) * (2 - len(real))]
    for x, w, y in complex_:
        vertical += [(x.real, w.real, y.real), (x.imag, w.imag, -y.imag)]

    single, conjugate = _split_conjugates(terms)
    row_terms = [*single, *_expand_complex_products(conjugate)]
    real_pair_terms = [[np.kron(row, v) for v in term] for row in np.eye(2) for term in row_terms]
    paired = [(np.r_[x, 1j * x], np.r_[w, 1j * w], np.r_[y, -1j * y]) for x, w, y in terms]
    complex_pair_terms = list(_expand_complex_products(paired))

    def build_transform(operand: int) -> _Transform:
        first, others = (
            [term[operand] for term in terms] for terms in (real_pair_terms, complex_pair_terms)
        )
        padded = np.pad(first, [(0, len(others) - len(first)), (0, 0)])
        horizontal = np.array([padded, *[others] * len(complex_)], np.float32)
        return _Transform(np.array([term[operand] for term in vertical], np.float32), horizontal)

    return [build_transform(operand) for operand in range(3)]


def _apply_transform(planes: tf.Tensor, transform: _Transform) -> tf.Tensor:
    """From [height, width, a, b] to [pairs, products, a, b]."""
    vertical, horizontal = (tf.constant(matrix, planes.dtype) for matrix in transform)
    pairs, products, rows = horizontal.shape
    flat = vertical @ tf.reshape(planes, [planes.shape[0], -1])
    flat = horizontal @ tf.reshape(flat, [pairs, rows, -1])
    return tf.reshape(flat, [pairs, products, -1, planes.shape[-1]])


def _apply_inverse(spectrum: tf.Tensor, transform: _Transform) -> tf.Tensor:
    """Apply the inverse `transform` to `spectrum`. Returns [height, width, batch, filters]."""
    vertical, horizontal = (tf.constant(matrix.mT, spectrum.dtype) for matrix in transform)
    pairs, rows, products = horizontal.shape
    flat = horizontal @ tf.reshape(spectrum, [pairs, products, -1])
    flat = vertical @ tf.reshape(flat, [2 * pairs, -1])
    return tf.reshape(flat, [vertical.shape[0], rows // 2, -1, spectrum.shape[-1]])


def convolve_fourier(images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """`tf.nn.conv2d(images, kernel, 1, "SAME")` for a square kernel of odd size."""
    signal_transform, kernel_transform, inverse = _build_transforms(
        *images.shape[1:3], kernel.shape[0]
    )
    signal = _apply_transform(tf.transpose(images, [1, 2, 0, 3]), signal_transform)
    return tf.transpose(
        _apply_inverse(signal @ _apply_transform(kernel, kernel_transform), inverse), [2, 0, 1, 3]
    )


def is_fourier_cheaper(images: tf.Tensor, kernel_shape: tuple[int, ...]) -> bool:
    """Never on a GPU, which chooses among such methods itself, nor in float16's small range."""
    kernel_size, _, inputs, filters = kernel_shape
    if images.dtype == tf.float16 or kernel_size % 2 == 0 or has_gpu():
        return False
    _, height, width, _ = images.shape
    pairs = (height + kernel_size // 2 + 1) // 2
    planes = pairs * 3 * (width + kernel_size // 2)
    products = planes * inputs * filters
    transforms = 2 * width * (pairs * height + planes) * (inputs + filters)
    transforms += products * 2 * kernel_size / _TYPICAL_BATCH
    direct = height * width * kernel_size**2 * inputs * filters
    return bool(products <= _MAX_KERNEL_VALUES and products + _TRANSFORM_COST * transforms < direct)
