"""From the value of --dataset to the source that it names."""

import dataclasses
import re
from pathlib import Path

from cigt_tf.data.dataset import Source
from cigt_tf.data.sources.arrays import read_npz
from cigt_tf.data.sources.directories import list_directory
from cigt_tf.data.sources.known import KNOWN_DATASETS
from cigt_tf.data.sources.listing import Listing
from cigt_tf.data.sources.standard_files import (
    find_idx_files,
    find_standard_files,
    read_idx_directory,
)
from cigt_tf.data.sources.tables import TABLE_SUFFIXES, list_table
from cigt_tf.data.sources.tfds import read_tfds
from cigt_tf.errors import CigtError, suggest_match, suggest_path
from cigt_tf.files import check_encoding

SAMPLE = "fashion_mnist_sample"
SAMPLE_FILE = Path(__file__).parents[1] / "bundled" / f"{SAMPLE}.npz"
BUILTIN_NAMES = (SAMPLE, *KNOWN_DATASETS)

_TFDS_NAME = re.compile(r"\w+(/[\w-]+)?(:[\d.*]+)?", re.ASCII)


def is_path(dataset: str) -> bool:
    """A built-in name takes precedence over a directory of that name. Write ./mnist for that."""
    if dataset in BUILTIN_NAMES:
        return False
    return not _TFDS_NAME.fullmatch(dataset) or Path(dataset.split("/")[0]).exists()


def open_source(
    dataset: str, data_dir: str | None = None, download: bool = True
) -> Source | Listing:
    if not dataset.strip():
        raise CigtError("--dataset is empty.")
    if is_path(dataset):
        return _open_path(Path(dataset).expanduser().absolute())
    if dataset == SAMPLE:
        sample = read_npz(SAMPLE_FILE)
        return dataclasses.replace(sample, origin=SAMPLE, is_official=True, preset=SAMPLE)
    directory = Path(data_dir).expanduser() if data_dir else None
    if directory and not directory.is_dir():
        raise CigtError(f"--data_dir: there is no directory {directory}. {suggest_path(directory)}")
    standard = find_standard_files(dataset, directory) if dataset in KNOWN_DATASETS else None
    return standard or read_tfds(dataset, directory, download)


def _open_path(path: Path) -> Source | Listing:
    check_encoding(path)
    if path.is_dir():
        return read_idx_directory(path) if find_idx_files(path) else list_directory(path)
    if not path.exists():
        hint = suggest_path(path) or suggest_match(path.name, BUILTIN_NAMES)
        raise CigtError(f"There is no data set, file or directory {path}. {hint}")
    if path.suffix.lower() == ".npz":
        return read_npz(path)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return list_table(path)
    raise CigtError(f"{path} should be a directory of images, or a .csv, .tsv or .npz file.")
