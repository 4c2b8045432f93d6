"""A directory for each class, or label tables, with or without split directories above them."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path

from cigt_tf.data.class_names import find_case_conflicts, find_unlabeled_markers, fold_name
from cigt_tf.data.images.reading import has_image_suffix
from cigt_tf.data.sources.listing import Entry, Listing
from cigt_tf.data.sources.split_names import get_split, parse_split_name
from cigt_tf.data.sources.table_discovery import (
    add_tables,
    assign_splits,
    find_label_tables,
    overrides_directories,
)
from cigt_tf.errors import CigtError, translate_read_errors
from cigt_tf.files import check_encoding, scan_directory, walk_files

_CONTAINER = re.compile(r"(jpeg)?images?|imgs?|data|files", re.IGNORECASE)
_MASK_WORDS = r"(?:\w+[ _-])?masks?|labels|annotations?|gt|ground[ _-]?truths?|segmentations?"
_MASK_DIRECTORY = re.compile(_MASK_WORDS, re.IGNORECASE)
_MASK_SUFFIX = re.compile(r"[ _-](mask|gt|seg|segmentation)([ _-]?\d+)?$", re.IGNORECASE)
_UNLABELED = re.compile(r"(seg_)?pred(ict(ions?)?)?|unlabell?ed|unsorted", re.IGNORECASE)
_CLASS_NAMES = ("train", "valid", "dev")  # the other split names are never classes
_FOLD = re.compile(r"(k?folds?|cv|splits?|part(ition)?|batch|shard)[ _-]*\w?\d*", re.IGNORECASE)


def list_directory(root: Path) -> Listing:
    listing = Listing(str(root))
    with translate_read_errors(root, "a directory of images"):
        _add_root(listing, _unwrap(listing, root))
    if not listing.entries:
        raise CigtError(
            f"{root} has no labeled images. Put each class's images in a directory of its name, "
            "or give a CSV file of paths and labels."
        )
    return listing


def _add_root(listing: Listing, root: Path) -> None:
    subdirectories = _list_subdirectories(root)
    splits = _find_split_directories(subdirectories)
    if not splits:
        _add_split(listing, root, subdirectories, "train")
        return
    tables = {parse_split_name(table.stem).split: table for table in find_label_tables(root)}
    others = [path for path in subdirectories if path not in splits and _contains_images(path)]
    splits |= {
        path: split for path in others if (split := get_split(path.name)) and split in tables
    }
    others = [path for path in others if path not in splits]
    split_classes = {name for path in splits for name in _list_class_names(path)}
    if "train" not in splits.values() and split_classes & {fold_name(p.name) for p in others}:
        _add_split(listing, root, others, "train")  # a test split beside the training classes
    elif len(set(splits.values())) == 1 and not all(map(_is_unlabeled, others)):
        raise CigtError(
            f"{next(iter(splits))} could be a split or a class, beside {others[0].name}. Give it "
            "as --dataset if it contains the classes, or else move its images out of its "
            "subdirectories."
        )
    else:
        _exclude_loose_images(listing, root)
        for path in others:
            listing.exclude(path, "not a train, val or test directory of labeled images")
    for path, split in splits.items():
        directory = _unwrap(listing, path, split)
        table = tables.get(split) or (tables.get(None) if len(splits) == 1 else None)
        _add_split(listing, directory, _list_subdirectories(directory), split, table)
    _exclude_placeholder_classes(listing)


def _find_split_directories(directories: Sequence[Path]) -> dict[Path, str]:
    """Return those that contain a split's classes or table. A class may be named "train" too."""
    names = {path: parse_split_name(path.name) for path in directories}
    candidates = {
        path: name.split
        for path, name in names.items()
        if name.split and (_list_class_names(path) or find_label_tables(path))
    }

    def is_counterpart(path: Path, other: Path) -> bool:
        has_same_classes = bool(_list_class_names(path) & _list_class_names(other))
        return candidates[path] != candidates[other] and (
            names[path].other_words == names[other].other_words
            or (has_same_classes and all(name.split for name in names.values()))
        )

    return {
        path: split
        for path, split in candidates.items()
        if not names[path].other_words or any(is_counterpart(path, other) for other in candidates)
    }


def _add_split(
    listing: Listing,
    directory: Path,
    subdirectories: list[Path],
    split: str,
    outer_table: Path | None = None,
) -> None:
    tables = find_label_tables(directory) or ([outer_table] if outer_table else [])
    has_images = any(_CONTAINER.fullmatch(path.name) for path in subdirectories)
    others = [p for p in subdirectories if not (has_images and _MASK_DIRECTORY.fullmatch(p.name))]
    others = [path for path in others if not _is_container(path)]
    if not others or any(overrides_directories(listing, table, others) for table in tables):
        add_tables(listing, assign_splits(tables, split), directory)
        return
    classes = _select_class_directories(listing, subdirectories)
    _check_not_folds(listing, classes)
    _exclude_loose_images(listing, directory)
    listing.case_sensitive |= find_case_conflicts(path.name for path in classes)
    for path in classes:
        _add_class(listing, path, split)


def _select_class_directories(listing: Listing, directories: list[Path]) -> list[Path]:
    names, classes = {fold_name(path.name) for path in directories}, []
    markers = find_unlabeled_markers((path.name for path in directories), directories[0].parent)
    for path in directories:
        if len(_list_class_names(path) & names) >= 2 or _is_copy_of_parent(path):
            listing.exclude(path, "a nested copy of the class directories beside it")
        elif _is_unlabeled(path) or path.name in markers:
            listing.exclude(path, "its name marks it as unlabeled; rename it if it is a class")
        else:
            classes.append(path)
    return classes


def _is_copy_of_parent(directory: Path) -> bool:
    return directory.name == directory.parent.name and len(_list_class_names(directory)) >= 2


def _check_not_folds(listing: Listing, classes: list[Path]) -> None:
    """Directories that all have the same subdirectories may be folds or sites, not classes."""
    parsed = [parse_split_name(path.name) for path in classes]
    if all(name.split for name in parsed) and len({name.other_words for name in parsed}) < len(
        parsed
    ):
        raise CigtError(
            f"{classes[0]} and its siblings each name a class and a split. "
            "Arrange them as train/CLASS and test/CLASS."
        )
    inner_names = [_list_class_names(path) for path in classes]
    shared = sorted(set.intersection(*inner_names)) if len(classes) > 1 else []
    if len(shared) < 2:
        return
    outer, inner = (", ".join(names[:3]) for names in ([p.name for p in classes], shared))
    if all(_FOLD.fullmatch(path.name) for path in classes):
        raise CigtError(
            f"{outer} in {classes[0].parent} look like folds, each with {inner}. "
            "Merge them, or arrange them as train and test directories."
        )
    if not all(map(get_split, shared)):
        listing.notes.append(f"The classes are {outer}, and not their subdirectories {inner}.")


def _add_class(listing: Listing, directory: Path, split: str) -> None:
    check_encoding(directory)
    subdirectories = _list_subdirectories(directory)
    inner_splits = {path.name: get_split(path.name) for path in subdirectories}
    has_splits = split == "train" and "train" in inner_splits.values()
    paths = list(walk_files(directory))
    if not paths and split == "train":
        raise CigtError(f"The class directory {directory} is empty. Fill it or remove it.")
    masks, depth = _find_masks(directory, paths), len(directory.parts)
    for path in paths:
        if path in masks:
            listing.exclude(path, "a mask or an annotation of another image")
        else:
            inner_split = inner_splits.get(path.parts[depth]) if has_splits else None
            listing.entries.append(Entry(path, directory.name, inner_split or split))


def _find_masks(directory: Path, paths: list[Path]) -> set[Path]:
    """A mask has the stem of an image, and a mask's directory name or suffix."""
    depth = len(directory.parts)
    candidates = {
        path
        for path in paths
        if _MASK_SUFFIX.search(path.stem)
        or any(map(_MASK_DIRECTORY.fullmatch, path.parts[depth:-1]))
    }
    stems = {path.stem for path in paths if path not in candidates} if candidates else set()
    masks = {path for path in candidates if _MASK_SUFFIX.sub("", path.stem) in stems}
    has_container = bool(candidates) and any(map(_is_container, _list_subdirectories(directory)))
    return candidates if has_container and stems else masks


def _exclude_placeholder_classes(listing: Listing) -> None:
    """A held-out split such as test/unknown has one directory, which is no training class."""
    names = collections.defaultdict(set)
    for label, split in {(entry.label, entry.split) for entry in listing.entries}:
        names[split].add(fold_name(label))
    for split in {"validation", "test"} & names.keys():
        if len(names[split]) == 1 and names.get("train") and not names[split] & names["train"]:
            for directory in {e.path.parent for e in listing.entries if e.split == split}:
                listing.exclude(directory, "unlabeled: it is not one of the training classes")
            listing.entries = [entry for entry in listing.entries if entry.split != split]


def _unwrap(listing: Listing, directory: Path, split: str | None = None) -> Path:
    """Descend through the wrappers that archives add, and into images/ beside masks/."""
    subdirectories = _list_subdirectories(directory)
    wrappers = [path for path in subdirectories if not _MASK_DIRECTORY.fullmatch(path.name)]
    if any(_CONTAINER.fullmatch(path.name) for path in wrappers):
        wrappers = list(filter(_contains_images, wrappers))
    if len(wrappers) != 1 or (len(subdirectories) > 1 and not _is_container(wrappers[0])):
        return directory
    (inner,) = wrappers
    has_content = _list_subdirectories(inner) or find_label_tables(inner)
    is_other_split = get_split(inner.name) not in (None, split)
    is_class = split and not (parse_split_name(inner.name).split or _is_container(inner))
    if not has_content or is_other_split or is_class or find_label_tables(directory):
        return directory
    _exclude_loose_images(listing, directory)
    for path in filter(_contains_images, set(subdirectories) - {inner}):
        listing.exclude(path, "masks or annotations of the images beside them")
    return _unwrap(listing, inner, split)


def _exclude_loose_images(listing: Listing, directory: Path) -> None:
    for entry in scan_directory(directory):
        if entry.is_file() and has_image_suffix(Path(entry)):
            listing.exclude(entry.path, "it is in no class directory")


def _is_container(directory: Path) -> bool:
    """Return whether the name says that `directory` contains images, and not of which class."""
    return bool(_CONTAINER.fullmatch(directory.name) or get_split(directory.name))


def _is_unlabeled(directory: Path) -> bool:
    is_split = get_split(directory.name) and directory.name.lower() not in _CLASS_NAMES
    return bool(is_split or _UNLABELED.fullmatch(directory.name))


def _contains_images(directory: Path) -> bool:
    return any(map(has_image_suffix, walk_files(directory)))


def _list_class_names(directory: Path) -> set[str]:
    """Return the folded names of the subdirectories that could be classes."""
    names = set[str]()
    for path in _list_subdirectories(directory):
        if _CONTAINER.fullmatch(path.name):
            names |= _list_class_names(path)
        elif not (_MASK_DIRECTORY.fullmatch(path.name) and (directory / "images").is_dir()):
            names.add(fold_name(path.name))
    return names


def _list_subdirectories(directory: Path) -> list[Path]:
    """Skip run directories, whose reports contain images, and symlinks to an ancestor."""
    paths = (Path(entry) for entry in scan_directory(directory) if entry.is_dir())
    return [
        path
        for path in paths
        if not ((path / "run.json").exists() or any(path.glob("*/run.json")))
        and not directory.resolve().is_relative_to(path.resolve())
    ]
