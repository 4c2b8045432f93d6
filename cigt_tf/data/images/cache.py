"""Images decoded once, into a file that is read a batch at a time.

The file contains the raw RGB pixels, then a JSON index, then the index's offset in eight bytes.
Each image has two consecutive rows: resized with antialiasing, and without.
"""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import shutil
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs
from PIL import Image

from cigt_tf import files
from cigt_tf.console import create_progress_bar
from cigt_tf.data.dataset import compute_digest
from cigt_tf.data.images.reading import NotAnImageError, decode_image, fit_image
from cigt_tf.errors import CigtError
from cigt_tf.metadata.description import Preprocessing

_LOADER_VERSION = 2  # increment when the decoded pixels or the records change
_MAX_PENDING_FILES = 256
_MAX_AGE_SECONDS = 30 * 24 * 3600


class Record(NamedTuple):
    """The result of decoding one file. A file that is no image has neither a row nor an error."""

    stamp: str
    row: int | None = None
    digest: int = 0
    is_grayscale: bool = True
    error: str = ""
    page_count: int = 1
    statistics: Sequence[Sequence[float]] = ()  # the fields of `PixelStatistics`


class PixelFile:
    """Reads rows on demand, so that memory does not grow with the data."""

    def __init__(self, path: Path, image_shape: tuple[int, int, int]) -> None:
        self._stream, self._lock = path.open("rb", buffering=0), threading.Lock()
        weakref.finalize(self, self._stream.close)
        self._stored_shape = (*image_shape[:2], 3)
        self._row_bytes = math.prod(self._stored_shape)
        self._stream.seek(-8, os.SEEK_END)
        pixel_bytes = int.from_bytes(self._stream.read())
        self._stream.seek(pixel_bytes)
        self.records = [Record(*fields) for fields in json.loads(self._stream.read()[:-8])]
        self.shape = (pixel_bytes // self._row_bytes, *image_shape)

    def read_rgb(self, rows: Sequence[int]) -> np.ndarray:
        images = np.empty((len(rows), *self._stored_shape), np.uint8)
        with self._lock:
            for image, row in zip(images, rows, strict=True):
                self._stream.seek(row * self._row_bytes)
                self._stream.readinto(image.data)
        return images

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        images = self.read_rgb(rows.tolist())
        if self.shape[3] == 3:
            return images
        grayscale = Image.fromarray(images.reshape(-1, self.shape[2], 3)).convert("L")
        return np.array(grayscale).reshape(len(rows), *self.shape[1:])


def get_cache_directory() -> Path:
    directory = platformdirs.user_cache_path("cigt-tf")
    with files.translate_write_errors(directory):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # it contains users' images
    return directory


def decode_files(origin: str, paths: Sequence[Path], preprocessing: Preprocessing) -> PixelFile:
    """Return a record for each of `paths`. Only files that changed are decoded again."""
    rgb = dataclasses.replace(preprocessing, channels=3)
    key = ascii((_LOADER_VERSION, origin, dataclasses.astuple(rgb)))
    cache_path = get_cache_directory() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.pixels"
    stamps, cached = [_read_stamp(path) for path in paths], None
    with contextlib.suppress(OSError, ValueError, TypeError, OverflowError):  # absent or corrupt
        cached = PixelFile(cache_path, preprocessing.shape)
    if cached and [record.stamp for record in cached.records] == stamps:
        cache_path.touch()
        return cached
    _remove_expired_files(cache_path.parent)
    _check_free_space(cache_path.parent, len(paths), rgb)
    cached_records = {record.stamp: record for record in cached.records} if cached else {}

    def decode(path: Path, stamp: str) -> tuple[Record, bytes]:
        record = cached_records.get(stamp)
        if cached and record and record.row is not None:
            return record, cached.read_rgb([record.row, record.row + 1]).tobytes()
        return _decode_file(path, stamp, rgb)

    records, row_bytes = [], math.prod(rgb.shape)
    with (
        files.write_atomically(cache_path) as temporary_path,
        temporary_path.open("wb") as stream,
        ThreadPoolExecutor(os.process_cpu_count()) as pool,
        create_progress_bar("Reading images", len(paths), "file") as bar,
    ):
        for record, pixels in pool.map(decode, paths, stamps, buffersize=_MAX_PENDING_FILES):
            records.append(record._replace(row=stream.tell() // row_bytes) if pixels else record)
            stream.write(pixels)
            bar.update()
        stream.write(json.dumps(records).encode() + stream.tell().to_bytes(8))
    return PixelFile(cache_path, preprocessing.shape)


def _check_free_space(directory: Path, image_count: int, preprocessing: Preprocessing) -> None:
    required, free = 2 * image_count * math.prod(preprocessing.shape), shutil.disk_usage(directory)
    if required > free.free:
        raise CigtError(
            f"Caching {image_count:,} images needs {required / 1e9:,.1f} GB, and {directory} has "
            f"{free.free / 1e9:,.1f} GB free. Lower data.image_size, or free some space."
        )


def _remove_expired_files(directory: Path) -> None:
    for path in directory.glob("*.pixels"):  # includes temporary files of killed processes
        with contextlib.suppress(OSError):
            if path.stat().st_mtime < time.time() - _MAX_AGE_SECONDS:
                path.unlink()


def _read_stamp(path: Path) -> str:
    """The change time detects an edit that preserved the size and the modification time."""
    try:
        status = path.stat()
    except OSError:
        return str(path)
    return f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _decode_file(path: Path, stamp: str, preprocessing: Preprocessing) -> tuple[Record, bytes]:
    try:
        image, statistics, page_count = decode_image(path, preprocessing)
    except NotAnImageError:
        return Record(stamp), b""
    except CigtError as error:
        return Record(stamp, error=str(error).removeprefix(f"{path} ").rstrip(".")), b""
    pixels, aliased = (fit_image(image, preprocessing, antialias) for antialias in (True, False))
    record = Record(
        stamp,
        digest=compute_digest(path.read_bytes()),
        is_grayscale=image.mode == "L" or bool((pixels == pixels[..., :1]).all()),
        page_count=page_count,
        statistics=statistics if any(statistics) else (),
    )
    return record, pixels.tobytes() + aliased.tobytes()
