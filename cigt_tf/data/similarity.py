"""Distances between images that tolerate re-encoding, resizing and small camera motion."""

import math

import numpy as np
import scipy  # it imports a subpackage on first use
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

_SIZE = 24
THUMBNAIL_BYTES = _SIZE**2 + 3  # grayscale pixels, then the mean RGB color

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_LAPLACIAN = np.array([[[0, 1, 0], [1, -4, 1], [0, 1, 0]]], np.float32)
_MAX_SHIFT = 4  # in thumbnail pixels
_DESCRIPTOR_SIZE = 8
_COLOR_WEIGHT = 1.5 / 255
_MIN_CONTRAST = 1.0  # in 8-bit levels; keeps the normalization from amplifying rounding noise
_NEIGHBOR_COUNT = 3
_CELLS_PER_IMAGE = 3
_MIN_CELL_SIZE = 2_000
_CHUNK_SIZE = 512


def compute_thumbnails(images: np.ndarray) -> np.ndarray:
    """Reduce uint8 `images` [N, height, width, channels] to uint8 [N, THUMBNAIL_BYTES]."""
    count, height, width, channels = images.shape
    rows = _build_resize_matrix(height, _SIZE) @ images.reshape(count, height, -1)
    pixels = rows.reshape(count, _SIZE * width, channels)
    gray = pixels[..., 0] if channels == 1 else pixels @ _LUMA
    gray = gray.reshape(-1, width) @ _build_resize_matrix(width, _SIZE).T
    color = np.full(_SIZE * width, 1 / (_SIZE * width), np.float32) @ pixels
    values = np.c_[gray.reshape(count, -1), color.repeat(3 // channels, 1)]
    return np.asarray(np.rint(values), np.uint8)


def find_neighbors(thumbnails: np.ndarray) -> np.ndarray:
    """Return index pairs [M, 2] that link each image to its most similar predecessors.

    Unlike nearest neighbors, these links also lead out of a large cluster of identical frames.
    The search is approximate: only images that share a cell of an inverted index are compared.
    """
    descriptors = np.concatenate([_compute_descriptors(chunk) for chunk in _chunk(thumbnails)])
    count = len(descriptors)
    cell_count = max(1, min(count // _MIN_CELL_SIZE * _CELLS_PER_IMAGE, math.isqrt(count)))
    centers = descriptors[:: math.ceil(count / cell_count)]
    cells = np.concatenate(
        [np.argsort(_rank(chunk, centers))[:, :_CELLS_PER_IMAGE] for chunk in _chunk(descriptors)]
    )
    neighbors = np.zeros((count, cells.shape[1], _NEIGHBOR_COUNT), np.int64)
    ranks = np.full(neighbors.shape, np.inf, np.float32)
    for cell in range(len(centers)):
        members, slots = np.nonzero(cells == cell)
        candidates = descriptors[members]
        for start in range(0, len(members), _CHUNK_SIZE):
            end = min(start + _CHUNK_SIZE, len(members))
            block, rows = _rank(candidates[start:end], candidates[:end]), np.arange(end - start)
            block[:, start:][rows[:, None] <= rows] = np.inf
            for order in range(_NEIGHBOR_COUNT):
                nearest, target = block.argmin(1), (members[start:end], slots[start:end], order)
                neighbors[target], ranks[target] = members[nearest], block[rows, nearest]
                block[rows, nearest] = np.inf
    return _select_best_pairs(neighbors.reshape(count, -1), ranks.reshape(count, -1))


def measure_distances(thumbnails: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return a distance for each of `pairs`: 0 for identical images, about 0.8 for unrelated."""
    return np.concatenate([_measure_chunk(*thumbnails[chunk.T]) for chunk in _chunk(pairs)])


def _select_best_pairs(neighbors: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Merge the results of each image's cells, which repeat a neighbor that shares several."""
    rows, pairs = np.arange(len(neighbors)), []
    for _ in range(_NEIGHBOR_COUNT):
        best = ranks.argmin(1)
        pairs.append(np.c_[rows, neighbors[rows, best]][np.isfinite(ranks[rows, best])])
        ranks[neighbors == neighbors[rows, best][:, None]] = np.inf
    return np.concatenate(pairs)


def _measure_chunk(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The relative residual of the two images' detail after alignment, plus a color term."""
    count, fixed, moving = len(first), _extract_detail(first), _extract_detail(second)
    y, x = np.divmod(_correlate(fixed, moving).reshape(count, -1).argmax(1), 2 * _MAX_SHIFT + 1)
    padding = [(_MAX_SHIFT, _MAX_SHIFT)] * 2
    windows = sliding_window_view(np.pad(moving, [(0, 0), *padding]), (_SIZE, _SIZE), (1, 2))
    masks = sliding_window_view(np.pad(np.ones_like(fixed[0]), padding), (_SIZE, _SIZE))
    mask = masks[y, x]
    fixed, moving = _normalize(fixed * mask), _normalize(windows[np.arange(count), y, x])

    # One Lucas-Kanade step removes what subpixel shift, zoom, rotation and blur can explain.
    dy, dx = (gradient * mask for gradient in np.gradient(fixed + moving, axis=(1, 2)))
    ramp = np.linspace(-1, 1, _SIZE, dtype=np.float32)
    zoom, rotation = ramp[:, None] * dy + ramp * dx, ramp * dy - ramp[:, None] * dx
    blur = scipy.ndimage.convolve(fixed + moving, _LAPLACIAN) * mask
    columns = np.stack([dy, dx, zoom, rotation, blur, fixed - moving], 1).reshape(count, 6, -1)
    products = columns @ columns.mT
    motion, gain = products[:, :-1, :-1] + 1e-3 * np.eye(5), products[:, :-1, -1:]
    residual = products[:, -1, -1] - (gain * np.linalg.solve(motion, gain)).sum((1, 2))
    color = np.square(_extract_color(first) - _extract_color(second)).mean(1)
    return np.asarray(np.sqrt(residual.clip(0) / 2 + color))


def _correlate(fixed: np.ndarray, moving: np.ndarray) -> np.ndarray:
    """The cross-correlation [N, y, x] at each shift of up to `_MAX_SHIFT` pixels."""
    shape, fft = (_SIZE + _MAX_SHIFT,) * 2, scipy.fft
    correlation = fft.irfft2(fft.rfft2(fixed, shape).conj() * fft.rfft2(moving, shape), shape)
    shifts = np.arange(-_MAX_SHIFT, _MAX_SHIFT + 1)
    return np.asarray(correlation[:, shifts[:, None], shifts])


def _compute_descriptors(thumbnails: np.ndarray) -> np.ndarray:
    """Vectors of such low resolution that a small shift changes them little."""
    matrix = _build_resize_matrix(_SIZE, _DESCRIPTOR_SIZE)
    coarse = matrix @ _extract_gray(thumbnails) @ matrix.T
    coarse = _normalize(coarse - coarse.mean((1, 2), keepdims=True))
    return np.asarray(np.c_[coarse.reshape(len(coarse), -1), _extract_color(thumbnails)])


def _extract_gray(thumbnails: np.ndarray) -> np.ndarray:
    return thumbnails[:, :-3].reshape(-1, _SIZE, _SIZE).astype(np.float32)


def _extract_color(thumbnails: np.ndarray) -> np.ndarray:
    return np.asarray(thumbnails[:, -3:] * np.float32(_COLOR_WEIGHT))


def _extract_detail(thumbnails: np.ndarray) -> np.ndarray:
    """A high-pass filter. Unrelated photos often share their low frequencies."""
    offsets = np.arange(_SIZE, dtype=np.float32)
    blur = np.exp(-np.square((offsets[:, None] - offsets) / 4))
    blur /= blur.sum(1, keepdims=True)
    gray = _extract_gray(thumbnails)
    return np.asarray(gray - blur @ gray @ blur.T)


def _normalize(planes: np.ndarray) -> np.ndarray:
    energy = np.einsum("nyx,nyx->n", planes, planes) + _MIN_CONTRAST**2 * planes[0].size
    return np.asarray(planes / np.sqrt(energy)[:, None, None])


def _rank(queries: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """The squared Euclidean distances, minus a constant for each query."""
    ranks = (-2 * queries) @ candidates.T
    ranks += np.einsum("nd,nd->n", candidates, candidates)
    return np.asarray(ranks)


def _build_resize_matrix(source_size: int, target_size: int) -> np.ndarray:
    identity = Image.fromarray(np.eye(source_size, dtype=np.float32))
    return np.asarray(identity.resize((source_size, target_size), Image.Resampling.BILINEAR))


def _chunk(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(_CHUNK_SIZE, len(rows), _CHUNK_SIZE))
