"""Data that comes as arrays of images and labels, such as an .npz file."""

import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from cigt_tf.data.class_names import (
    Classes,
    clean_name,
    find_missing_labels,
    find_unlabeled_markers,
    index_classes,
    match_classes,
)
from cigt_tf.data.dataset import SPLITS, Exclusion, Source, Split
from cigt_tf.data.sources.known import identify_dataset
from cigt_tf.data.sources.split_names import parse_split_name
from cigt_tf.errors import CigtError, translate_read_errors

MAX_NPZ_BYTES = 16 * 2**30  # uncompressed; an .npz is loaded into memory

type Arrays = Mapping[str, tuple[np.ndarray, np.ndarray]]  # split: (images, labels)


def read_npz(path: Path) -> Source:
    with translate_read_errors(path, "an .npz file"):
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_NPZ_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_NPZ_BYTES >> 30} GB")
        with np.load(path, allow_pickle=False) as stored:
            unused = {_normalize_key(key): key for key in stored.files}
            if len(unused) < len(stored.files):
                raise ValueError(f"two of its keys mean the same: {', '.join(stored.files)}")

            def take_array(key: str) -> np.ndarray:
                if key not in unused:
                    raise ValueError(f"it has no '{key}', only {', '.join(stored.files)}")
                try:
                    return np.asarray(stored[unused.pop(key)])
                except ValueError as error:
                    raise ValueError(f"{key}: {error}. Save text as `.astype(str)`") from error

            splits = [s for s in SPLITS if {f"x_{s}", f"y_{s}"} & {*unused}] or ["train"]
            arrays = {name: (take_array(f"x_{name}"), take_array(f"y_{name}")) for name in splits}
            names = _to_names(take_array("class_names")) if "class_names" in unused else None
    exclusions = [Exclusion(key, "an array with an unknown key") for key in unused.values()]
    return build_source(str(path), arrays, names, exclusions)


def build_source(
    origin: str,
    arrays: Arrays,
    names: Sequence[str] | None = None,
    exclusions: Sequence[Exclusion] = (),
) -> Source:
    """Convert images to uint8 NHWC, and labels to class indices that all splits share."""
    try:
        images = {split: _to_pixels(split, x) for split, (x, _) in arrays.items()}
        labels = {split: _to_labels(split, y, len(x)) for split, (x, y) in arrays.items()}
        if len({pixels.shape[1:] for pixels in images.values()}) > 1:
            shapes = (f"{split} {pixels.shape[1:]}" for split, pixels in images.items())
            raise ValueError(f"its splits have images of different shapes: {', '.join(shapes)}")
        classes = _index_labels(np.concatenate(list(labels.values())).tolist(), names, origin)
    except ValueError as error:
        raise CigtError(f"{origin}: {error}.") from error
    splits, exclusions = {}, list(exclusions)
    for name, column in labels.items():
        indices = np.array([classes.indices.get(label, -1) for label in column.tolist()])
        reason = "its label marks it as unlabeled"
        exclusions += [Exclusion(f"{name}[{row}]", reason) for row in np.flatnonzero(indices < 0)]
        if split := Split.from_arrays(images[name], indices).select(indices >= 0):
            splits[name] = split
    known = identify_dataset(splits.values()) if len(classes.names) == 10 else None
    has_names = names is not None or classes.names != tuple("0123456789")
    return Source(
        origin,
        known.class_names if known and not has_names else classes.names,
        splits,
        exclusions,
        classes.notes,
        is_official=bool(known) and "test" in splits,
        preset=known.name if known else None,
    )


def _normalize_key(key: str) -> str:
    """Turn keys such as X_test, train_images, valY or labels into x_test, x_train and so on."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", "_", key).lower()
    words = re.sub("images?|imgs?|data", "x", re.sub("labels?|targets?", "y", spaced))
    split, other_words = parse_split_name(words)
    return f"{other_words[0]}_{split or 'train'}" if other_words in (("x",), ("y",)) else spaced


def _to_names(values: np.ndarray) -> list[str]:
    items = values.ravel().tolist()
    return [clean_name(item.decode() if isinstance(item, bytes) else str(item)) for item in items]


def _to_pixels(split: str, images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        images = images[..., None]
    if images.ndim != 4 or images.shape[-1] not in (1, 3) or not images.size:
        raise ValueError(
            f"x_{split} has the shape {images.shape}, and should be (images, height, width) "
            "or (images, height, width, 1 or 3)"
        )
    if images.dtype == np.uint8:
        return images
    if images.dtype.kind not in "biuf":
        raise ValueError(f"x_{split} contains {images.dtype}, not numbers")
    low, high = images.min(), images.max()
    if not (low >= 0 and high <= 255):
        raise ValueError(
            f"x_{split} ranges from {low:g} to {high:g}, and pixels should be 0-255 or 0-1"
        )
    if 1.001 < high < 16 and not np.array_equal(images, images.round()):
        raise ValueError(f"x_{split} reaches {high:g}, which fits neither 0-1 nor 0-255")
    scale = np.float32(255 if high <= 1.001 else 1)
    pixels = np.empty(images.shape, np.uint8)
    for start in range(0, len(images), 256):  # in chunks, to avoid a second float copy
        pixels[start : start + 256] = np.rint(images[start : start + 256] * scale)
    return pixels


def _to_labels(split: str, labels: np.ndarray, count: int) -> np.ndarray:
    """Return one label for each image, as text."""
    if labels.shape[:1] != (count,) or labels.ndim > 2:
        raise ValueError(f"y_{split} has the shape {labels.shape}, for {count} images")
    if labels.ndim == 2 and labels.shape[1] != 1:
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
            raise ValueError(f"the rows of y_{split} are not one-hot. Is the data multi-label?")
        labels = labels.argmax(1)
    if labels.dtype.kind in "SU":
        names = np.char.strip(
            labels.ravel() if labels.dtype.kind == "U" else np.char.decode(labels)
        )
        if (is_missing := np.isin(names, list(find_missing_labels(names.ravel().tolist())))).any():
            raise ValueError(f"y_{split}[{is_missing.argmax()}] has no label")
        return np.asarray(names.ravel())
    if labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == labels.round())).all():
        raise ValueError(f"y_{split} should contain integers or names")
    return labels.ravel().astype(np.int64).astype(str)


def _index_labels(labels: list[str], names: Sequence[str] | None, origin: str) -> Classes:
    """With `names`, an integer label is an index into them. Otherwise it is itself a name."""
    if names is None:
        markers = find_unlabeled_markers(labels, origin)
        return index_classes(label for label in labels if label not in markers)
    if len(set(names)) < len(names):
        raise ValueError("class_names contains a name twice")
    present = sorted(set(labels) - {"-1"})
    if all(re.fullmatch(r"-?\d+", label) for label in present):
        indices = list(map(int, present))
    else:
        indices = match_classes(present, names, "class_names")
    if invalid := [index for index in indices if not 0 <= index < len(names)]:
        raise ValueError(f"the label {invalid[0]} is outside 0 to {len(names) - 1} of class_names")
    used = {index: position for position, index in enumerate(sorted(set(indices)))}
    unused = [name for index, name in enumerate(names) if index not in used]
    return Classes(
        tuple(names[index] for index in used),
        {label: used[index] for label, index in zip(present, indices, strict=True)},
        [f"No image has the declared class(es) {', '.join(unused)}."] * bool(unused),
    )
