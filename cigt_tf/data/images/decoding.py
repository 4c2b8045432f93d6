"""From a listing of files, or from arrays of any size, to images of the model's input shape."""

import collections
import contextlib
import dataclasses
import itertools

import numpy as np

from cigt_tf.data.class_names import index_classes
from cigt_tf.data.dataset import Exclusion, Source, Split
from cigt_tf.data.images.cache import PixelFile, Record, decode_files
from cigt_tf.data.images.pixel_range import PixelStatistics, choose_background, choose_levels
from cigt_tf.data.images.reading import fit_array, read_upright_size
from cigt_tf.data.sources.listing import Entry, Listing
from cigt_tf.errors import CigtError
from cigt_tf.memory import check_memory
from cigt_tf.metadata.description import Preprocessing

_MAX_NATIVE_SIZE = 128
_DEFAULT_SIZE = 64


def infer_input_shape(raw: Source | Listing, image_size: int | None) -> tuple[int, int, int]:
    """Without an `image_size`, arrays keep their size, and small files take that of the first."""
    if isinstance(raw, Source):
        _, height, width, channels = next(iter(raw.splits.values())).pixels.shape
        return image_size or height, image_size or width, channels
    for entry in () if image_size else raw.entries:
        with contextlib.suppress(CigtError):
            size = read_upright_size(entry.path)
            if max(size) > _MAX_NATIVE_SIZE:
                break
            return *size, 3
    return image_size or _DEFAULT_SIZE, image_size or _DEFAULT_SIZE, 3


def fit_pixel_range(
    listing: Listing,
    preprocessing: Preprocessing,
    previous: Preprocessing | None,
    previous_digests: np.ndarray,
    keep_channels: bool,
) -> Preprocessing:
    """Choose the channel count, the background and the levels that suit the files.

    If an earlier model was trained on some of the files, its `previous` choice is retained.
    """
    records = _decode_entries(listing, preprocessing).records
    statistics = [PixelStatistics(*record.statistics) for record in records]
    background, levels = choose_background(statistics), choose_levels(statistics)
    digests = np.array([record.digest for record in records if record.statistics], np.uint64)
    if previous and np.isin(digests, previous_digests).any():
        background, levels = previous.background, previous.levels
    is_grayscale = not keep_channels and all(record.is_grayscale for record in records)
    channels = 1 if is_grayscale else preprocessing.channels
    return dataclasses.replace(
        preprocessing, channels=channels, background=background, levels=levels
    )


def decode_source(raw: Source | Listing, preprocessing: Preprocessing) -> Source:
    if isinstance(raw, Listing):
        return _decode_listing(raw, preprocessing)
    splits = {name: _resize_split(split, preprocessing) for name, split in raw.splits.items()}
    return dataclasses.replace(raw, splits=splits)


def _decode_entries(listing: Listing, preprocessing: Preprocessing) -> PixelFile:
    return decode_files(listing.origin, [entry.path for entry in listing.entries], preprocessing)


def _decode_listing(listing: Listing, preprocessing: Preprocessing) -> Source:
    pixels, exclusions = _decode_entries(listing, preprocessing), list(listing.exclusions)
    labels, members = [], collections.defaultdict(list)
    for entry, record in zip(listing.entries, pixels.records, strict=True):
        if record.row is not None or record.error:
            labels.append(entry.label)  # a class of unreadable images is reported as empty
        if record.row is None:
            exclusions.append(Exclusion(str(entry.path), record.error or "not an image"))
        else:
            members[entry.split].append((entry, record))
        if record.page_count > 1:
            item = f"{entry.path}, pages 2 to {record.page_count}"
            exclusions.append(Exclusion(item, "only the first page or frame of a file is read"))
    if not members:
        hint = f" Excluded: {': '.join(exclusions[0])}." if exclusions else ""
        raise CigtError(f"{listing.origin} contains no readable image.{hint}")
    classes = index_classes(labels, listing.case_sensitive)

    def build_split(items: list[tuple[Entry, Record]]) -> Split:
        digests = np.array([record.digest for _, record in items], np.uint64)
        return Split(
            pixels,
            rows=np.array([record.row for _, record in items]),
            labels=np.array([classes.indices[entry.label] for entry, _ in items], np.int32),
            digests=digests,
            names=np.array([str(entry.path) for entry, _ in items], object),
            groups=digests,
            leaked=np.zeros(len(items), bool),
            alias_offset=1,
        )

    splits = {name: build_split(items) for name, items in members.items()}
    notes = [*listing.notes, *classes.notes]
    return Source(listing.origin, classes.names, splits, exclusions, notes, listing.is_official)


def _resize_split(split: Split, preprocessing: Preprocessing) -> Split:
    if split.pixels.shape[1:] == preprocessing.shape:
        return split
    shape = (2 * len(split), *preprocessing.shape)
    check_memory(int(np.prod(shape)), f"Resizing {len(split):,} images", "Lower data.image_size.")
    pixels = np.empty(shape, np.uint8)
    for index, image in enumerate(itertools.chain.from_iterable(split.iterate_batches())):
        pixels[2 * index] = fit_array(image, preprocessing)
        pixels[2 * index + 1] = fit_array(image, preprocessing, antialias=False)
    return dataclasses.replace(split, pixels=pixels, rows=2 * np.arange(len(split)), alias_offset=1)
