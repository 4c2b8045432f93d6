"""Converting transparent and high-depth images to 8 bits, on one scale for the data set."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from cigt_tf.metadata.description import Preprocessing

_BACKGROUNDS = (255, 0, 128)  # in order of preference
_MIN_CONTRAST = 48  # root mean square, in 8-bit levels
_STATISTICS_SIZE = 256
_OUTLIER_FRACTION = 0.001
_MAX_RANGE_RATIO = 7
_MIN_TYPICAL_FRACTION = 0.8
_STANDARD_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)


class PixelStatistics(NamedTuple):
    """What the choice of `Preprocessing.levels` and `Preprocessing.background` needs."""

    value_range: Sequence[float] = ()  # of a high-depth image, without outliers
    contrasts: Sequence[float] = ()  # of a transparent image, against each of `_BACKGROUNDS`


def convert_to_8_bits(
    image: Image.Image, preprocessing: Preprocessing
) -> tuple[Image.Image, PixelStatistics]:
    """Return `image` in the mode "RGB" or "L"."""
    if image.mode.startswith(("I", "F")):  # `convert` would clip these to white
        values = np.array(image, np.float32)
        value_range = _measure_range(values)
        low, high = preprocessing.levels or (0, _guess_white_level(image.mode, value_range[1]))
        values -= low
        np.nan_to_num(values, copy=False).clip(0, high - low, out=values)
        values *= 255 / (high - low)
        return Image.fromarray(np.rint(values).astype(np.uint8)), PixelStatistics(value_range)
    statistics = PixelStatistics()
    if image.has_transparency_data:
        rgba = image if image.mode == "RGBA" else image.convert("RGBA")
        statistics = PixelStatistics(contrasts=_measure_contrasts(rgba))
        image = Image.new("RGBA", rgba.size, (preprocessing.background,) * 3)
        image.alpha_composite(rgba)
    return image if image.mode in ("L", "RGB") else image.convert("RGB"), statistics


def choose_levels(statistics: Sequence[PixelStatistics]) -> tuple[float, float] | None:
    """Return a standard range if the data fills half of one, or else the data's own range."""
    ranges = np.array([item.value_range for item in statistics if item.value_range])
    if not len(ranges):
        return None
    # A saturated frame or a no-data value must not set the scale of all the other images.
    median_low, median_high = np.median(ranges, 0)
    margin = _MAX_RANGE_RATIO * (median_high - median_low)
    is_typical = (ranges[:, 0] >= median_low - margin) & (ranges[:, 1] <= median_high + margin)
    ranges = ranges[is_typical] if is_typical.mean() >= _MIN_TYPICAL_FRACTION else ranges
    low, high = float(ranges.min()), float(ranges.max())
    for white in _STANDARD_WHITE_LEVELS:
        if low >= 0 and high <= white and high - low >= white / 2:
            return (0.0, float(white))
    return (low, high if high > low else low + 1)


def choose_background(statistics: Sequence[PixelStatistics]) -> int:
    """Return the gray level on which the fewest transparent images are hard to see."""
    contrasts = np.array([item.contrasts for item in statistics if item.contrasts])
    deficits = (_MIN_CONTRAST - contrasts.reshape(-1, len(_BACKGROUNDS))).clip(0)
    return _BACKGROUNDS[int(np.square(deficits).sum(0).argmin())]


def _measure_range(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    if not finite.size:
        return (0.0, 0.0)
    outlier_count = min(1 + int(_OUTLIER_FRACTION * finite.size), (finite.size - 1) // 2)
    finite.partition([outlier_count, -1 - outlier_count])
    low, high = finite[[outlier_count, -1 - outlier_count]].tolist()
    return (low, high) if low < high else (float(finite.min()), float(finite.max()))


def _guess_white_level(mode: str, max_value: float) -> int:
    """For a model that has no `levels`. A 32-bit image does not declare its range."""
    candidates = () if mode.startswith("I;16") else (1, 255)
    return next((level for level in candidates if max_value <= level), 65535)


def _measure_contrasts(rgba: Image.Image) -> list[float]:
    size = (min(rgba.width, _STATISTICS_SIZE), min(rgba.height, _STATISTICS_SIZE))
    pixels = np.asarray(rgba.resize(size, Image.Resampling.NEAREST), np.float32).reshape(-1, 4)
    colors, alpha = pixels[:, :3], pixels[:, 3]
    if alpha.min() == 255 or not alpha.any():
        return []
    mean, mean_square = (alpha @ values / alpha.sum() for values in (colors, np.square(colors)))
    return [float(np.sqrt(abs(mean_square - 2 * mean * b + b**2).mean())) for b in _BACKGROUNDS]
