"""The files in which MNIST, Fashion-MNIST and CIFAR-10 are published."""

import dataclasses
import gzip
import io
import pickle
import re
import tarfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cigt_tf.data.dataset import Source
from cigt_tf.data.sources.arrays import build_source, read_npz
from cigt_tf.data.sources.known import KNOWN_DATASETS, compute_checksum, identify_dataset
from cigt_tf.errors import CigtError, translate_read_errors

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

_IDX_NAME = re.compile(r"(train|t10k)-(images|labels)[-.]idx[13]-ubyte(\.gz)?", re.IGNORECASE)
_CIFAR_BATCHES = {"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]}


def find_standard_files(name: str, data_dir: Path | None) -> Source | None:
    """A known set from files on disk. Files that contain something else are an error."""
    known, error_message = KNOWN_DATASETS[name], None
    for source in _find_candidates(name, data_dir) if data_dir else ():
        if {
            split: compute_checksum(data) for split, data in source.splits.items()
        } == known.checksums:
            return dataclasses.replace(source, class_names=known.class_names)
        other = identify_dataset(source.splits.values())
        content = other.name if other and other is not known else "other or altered images"
        error_message = (
            f"{source.origin} contains {content}, not {name}. "
            f"Change --data_dir, or train on these files with --dataset={source.origin}."
        )
    if error_message:
        raise CigtError(error_message)
    if name == "fashion_mnist" and data_dir != DEBIAN_FASHION_MNIST:
        return find_standard_files(name, DEBIAN_FASHION_MNIST)
    return None


def find_idx_files(directory: Path) -> dict[str, Path]:
    matches = ((_IDX_NAME.fullmatch(path.name), path) for path in sorted(directory.glob("*")))
    return {f"{m[1]}-{m[2]}".lower(): path for m, path in matches if m and path.is_file()}


def read_idx_directory(directory: Path) -> Source:
    files = find_idx_files(directory)

    def read_array(stem: str, dimensions: int) -> np.ndarray:
        if stem not in files:
            raise CigtError(f"{directory} lacks {stem}-idx{dimensions}-ubyte, gzipped or not.")
        with translate_read_errors(files[stem], "an IDX file"):
            return _parse_idx(files[stem].read_bytes(), dimensions)

    prefixes = {"train": "train", "test": "t10k"}
    arrays = {
        s: (read_array(f"{p}-images", 3), read_array(f"{p}-labels", 1)) for s, p in prefixes.items()
    }
    return build_source(str(directory), arrays)


def _find_candidates(name: str, data_dir: Path) -> Iterator[Source]:
    # Two levels reach where archives unpack and where torchvision and Keras keep their copies.
    for directory in (data_dir, *sorted(data_dir.glob("*/")), *sorted(data_dir.glob("*/*/"))):
        if (directory / f"{name}.npz").is_file():
            yield read_npz(directory / f"{name}.npz")
        if name != "cifar10":
            if find_idx_files(directory):
                yield read_idx_directory(directory)
            continue
        if batches := {path.stem: path.read_bytes for path in directory.glob("*_batch*")}:
            yield _read_cifar(directory, batches)
        for archive in directory.glob("cifar-10-*.tar.gz"):
            yield _read_cifar_archive(archive)


def _parse_idx(content: bytes, dimensions: int) -> np.ndarray:
    if content.startswith(b"\x1f\x8b"):  # browsers unpack a download and keep its name
        content = gzip.decompress(content)
    if content[:4] != bytes([0, 0, 8, dimensions]):
        raise ValueError("its header is wrong")
    shape = np.frombuffer(content, ">u4", dimensions, offset=4)
    values = np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions)
    if len(values) != shape.prod():
        raise ValueError(f"it contains {len(values):,} values of the {shape.prod():,} it declares")
    return values.reshape(shape)


def _read_cifar_archive(path: Path) -> Source:
    with translate_read_errors(path, "a CIFAR-10 archive"), tarfile.open(path) as archive:
        streams = ((Path(member.name).stem, archive.extractfile(member)) for member in archive)
        batches = {stem: io.BytesIO(stream.read()).read for stem, stream in streams if stream}
    return _read_cifar(path, batches)


def _read_cifar(origin: Path, batches: Mapping[str, Callable[[], bytes]]) -> Source:
    def read_array(stem: str) -> np.ndarray:
        if stem not in batches:
            raise CigtError(f"{origin} lacks {stem}.")
        with translate_read_errors(origin / stem, "a CIFAR-10 batch"):
            return _parse_cifar_batch(batches[stem]())

    arrays = {}
    for split, stems in _CIFAR_BATCHES.items():
        records = np.concatenate([read_array(stem) for stem in stems])
        arrays[split] = (records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), records[:, 0])
    return build_source(str(origin), arrays)


def _parse_cifar_batch(content: bytes) -> np.ndarray:
    """Rows of a label and 3,072 pixels, from the binary version or the Python one."""
    if not content.startswith(pickle.PROTO):
        return np.frombuffer(content, np.uint8).reshape(-1, 3073)
    batch = _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
    return np.column_stack([np.array(batch["labels"], np.uint8), batch["data"]])


class _ArrayUnpickler(pickle.Unpickler):
    """Builds NumPy arrays, and calls nothing else that a pickle asks for."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {"ndarray": np.ndarray, "dtype": np.dtype}
        allowed["_reconstruct"] = np.empty(0).__reduce__()[0]  # type: ignore[assignment]
        if module.startswith("numpy") and name in allowed:
            return allowed[name]
        raise ValueError(f"it asks to run {module}.{name}")
