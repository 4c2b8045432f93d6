"""Recovering the data split of a format 1 run, which stored only a hash of it."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from cigt_tf.data.dataset import Dataset, Source
from cigt_tf.data.images.decoding import decode_source
from cigt_tf.data.leakage import Signatures, assign_groups
from cigt_tf.data.preparation import relabel_source
from cigt_tf.data.sources.listing import Listing
from cigt_tf.data.splits import complete_splits, mark_leaked_images, remove_overlap
from cigt_tf.errors import CigtError, translate_read_errors
from cigt_tf.runs.directory import Run

_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "HEIF")


def read_data_index(run: Run) -> dict[str, np.ndarray]:
    """Return those arrays of the data index that seen.npy determines."""
    with translate_read_errors(run.path / "seen.npy", "a list of digests"):
        seen_digests = np.load(run.path / "seen.npy", allow_pickle=False)
    signatures = {f"signature_{name}": array for name, array in Signatures()._asdict().items()}
    return {"seen_digests": seen_digests, **signatures}


def restore_dataset(run: Run, raw: Source | Listing) -> Dataset | None:
    """Split `raw` by exact content alone. Returns None if it is not the run's data."""
    description, settings = run.read_description(), run.read_initial_config().data
    seen_digests = read_data_index(run)["seen_digests"]
    for reading in _list_readings(raw):
        with contextlib.suppress(CigtError, KeyError):  # another class, or a missing split
            source = decode_source(reading, description.preprocessing)
            source = remove_overlap(relabel_source(source, description.class_names))
            source = complete_splits(
                source, settings.test, settings.validation, settings.split_seed
            )
            test = source.splits["test"]
            source.splits["test"] = test.select(~np.isin(test.digests, seen_digests))
            data = Dataset(source, description.preprocessing, description.provenance)
            if data.compute_fingerprint() == run.read_record()["data"]:
                return dataclasses.replace(data, source=mark_leaked_images(assign_groups(source)))
    return None


def _list_readings(raw: Source | Listing) -> Iterator[Source | Listing]:
    """Format 1 read fewer image files, and recognized fewer ways to mark a split."""
    yield raw
    if isinstance(raw, Listing):
        entries = [entry for entry in raw.entries if _was_readable(entry.path)]
        replace_entries = functools.partial(dataclasses.replace, raw)
        yield replace_entries(entries=entries)
        yield replace_entries(entries=[entry._replace(split="train") for entry in entries])


def _was_readable(path: Path) -> bool:
    try:
        with Image.open(path, formats=_IMAGE_FORMATS) as image:
            if image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
                image.getexif().tobytes()  # fails on a malformed tag
    except Image.DecompressionBombError:
        return True
    except Exception:
        return False
    return True
