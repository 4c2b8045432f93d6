"""Image classification data sets from tensorflow-datasets."""

import contextlib
import dataclasses
import io
import logging
import re
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np

from cigt_tf import files
from cigt_tf.console import create_progress_bar, logger
from cigt_tf.data.dataset import Exclusion, Source
from cigt_tf.data.images.cache import get_cache_directory
from cigt_tf.data.sources.arrays import build_source
from cigt_tf.data.sources.known import KNOWN_DATASETS
from cigt_tf.data.sources.listing import Entry, Listing
from cigt_tf.data.sources.split_names import get_split
from cigt_tf.errors import CigtError, suggest_match
from cigt_tf.startup import load_tensorflow

_MAX_IN_MEMORY_SIZE = 96
_TIMEOUT_SECONDS = 5


def read_tfds(name: str, data_dir: Path | None, download: bool) -> Source | Listing:
    import tensorflow_datasets as tfds  # slow to import, although it defers TensorFlow

    # Otherwise a builder first queries Google's servers, for minutes if offline.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    logging.getLogger("absl").setLevel(logging.ERROR)
    catalog = tfds.list_builders(with_community_datasets=False)
    if re.split("[/:]", name)[0] not in catalog:
        hint = suggest_match(name, catalog) or "Give a name from tensorflow-datasets, or a path."
        raise CigtError(f"There is no data set, file or directory '{name}'. {hint}")
    try:
        builder = tfds.builder(name, data_dir=data_dir)
        image_key, label_key = _get_supervised_keys(builder, tfds)
        if not builder.is_prepared():
            if not download:
                raise CigtError(f"{name} is not on disk.")
            _download_dataset(builder)
    except CigtError:
        raise
    except Exception as error:  # each builder, and the network below it, has its own error types
        raise CigtError(_explain_failure(name, error)) from error

    _load_tensorflow()
    features = builder.info.features
    shape, names = features[image_key].shape, features[label_key].names
    in_memory = None not in shape and max(shape) <= _MAX_IN_MEMORY_SIZE and shape[2] in (1, 3)
    decoders = None if in_memory else {image_key: tfds.decode.SkipDecoding()}
    splits = {get_split(split): split for split in sorted(builder.info.splits, key=len)[::-1]}
    examples = {
        split: builder.as_dataset(split=tfds_split, decoders=decoders).map(
            lambda example: (example[image_key], example[label_key])
        )
        for split, tfds_split in splits.items()
        if split
    }
    exclusions = [
        Exclusion(tfds_split, "not a train, validation or test split")
        for tfds_split in builder.info.splits
        if tfds_split not in map(splits.get, examples)
    ]
    origin = f"tensorflow-datasets, {builder.info.full_name}"
    if not in_memory:
        return _unpack_files(builder, examples, names, Listing(origin, exclusions=exclusions))
    arrays = {}
    for split, data in examples.items():
        if batches := list(data.batch(1024).as_numpy_iterator()):
            images, labels = zip(*batches, strict=True)
            arrays[split] = (np.concatenate(images), np.concatenate(labels))
    source = build_source(origin, arrays, names, exclusions)
    return dataclasses.replace(source, is_official="test" in source.splits)


def _get_supervised_keys(builder: Any, tfds: Any) -> tuple[str, str]:
    features, keys = builder.info.features, builder.info.supervised_keys or ("image", "label")
    types = (tfds.features.Image, tfds.features.ClassLabel)
    for key, expected in zip(keys, types, strict=False):
        if not (isinstance(key, str) and key in features and isinstance(features[key], expected)):
            raise CigtError(f"{builder.name} is not a data set of images with one label each.")
    return keys[0], keys[1]


def _download_dataset(builder: Any) -> None:
    # The downloader retries for minutes, so first check that its server responds.
    for url in list(builder.url_infos or ())[:1]:
        with contextlib.suppress(urllib.error.HTTPError):
            request = urllib.request.Request(url, method="HEAD")
            urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS).close()
    _load_tensorflow()
    logger.info(f"Downloading {builder.name} to {builder.data_dir}.")
    with contextlib.redirect_stdout(io.StringIO()):
        builder.download_and_prepare()


def _explain_failure(name: str, error: Exception) -> str:
    reason = " ".join(str(error).split())[:160]
    if isinstance(error, ImportError):
        return f"{name} needs a package that is not installed ({reason}). Install it with pip."
    if "manual_dir" in str(error).lower().replace(" directory", "_dir"):
        return f"{name} must be downloaded manually: {reason}"
    remedies = ["connect to the network"]
    if name in KNOWN_DATASETS:
        remedies.append("give the directory of its standard files as --data_dir")
    if name == "fashion_mnist":
        remedies += ["apt-get install dataset-fashion-mnist", "try --dataset=fashion_mnist_sample"]
    return (
        f"{name} is not on disk and could not be fetched ({reason}).\n"
        f"To get it: {'; '.join(remedies)}; or give an .npz file of it as --dataset."
    )


def _unpack_files(
    builder: Any, examples: dict[str, Any], names: list[str], listing: Listing
) -> Listing:
    """Write large or variable-size images to files, so that they load as a user's own do."""
    directory = get_cache_directory() / builder.info.full_name
    total = builder.info.splits.total_num_examples
    with (
        files.translate_write_errors(directory),
        create_progress_bar("Unpacking", total, "file") as bar,
    ):
        directory.mkdir(parents=True, exist_ok=True)
        for split, data in examples.items():
            for index, (content, label) in enumerate(data.as_numpy_iterator()):
                path = directory / f"{split}-{index}"
                bar.update()
                if label < 0:
                    listing.exclude(f"{split}[{index}]", "the label -1 marks it as unlabeled")
                    continue
                if not (path.exists() and path.read_bytes() == content):
                    path.write_bytes(content)
                listing.entries.append(Entry(path, names[label], split))
    listing.is_official = any(entry.split == "test" for entry in listing.entries)
    return listing


def _load_tensorflow() -> None:
    """Reading fixes the thread count before any batch size is known. Every preset's is small."""
    load_tensorflow(small_batches=True)
