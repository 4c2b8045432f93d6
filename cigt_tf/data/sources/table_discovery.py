"""Label tables that lie in a data set's directory: which to use, and for which split."""

import collections
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from cigt_tf.data.class_names import fold_name
from cigt_tf.data.images.reading import has_image_suffix
from cigt_tf.data.sources.listing import Listing
from cigt_tf.data.sources.locator import FileLocator
from cigt_tf.data.sources.split_names import parse_split_name
from cigt_tf.data.sources.table_parsing import parse_table
from cigt_tf.data.sources.tables import TABLE_SUFFIXES, add_table, has_label_header
from cigt_tf.errors import CigtError
from cigt_tf.files import scan_directory, walk_files

_SHARD_NAME = re.compile(r"(.*[ _-])?(images?|imgs?|part|shard|batch|chunk)[ _-]?(\d+|[a-z])", re.I)


def find_label_tables(directory: Path) -> list[Path]:
    """Return the tables in `directory` that may label images, and unreadable CSV files."""
    paths, locator = list(map(Path, scan_directory(directory))), FileLocator(directory)
    image_stems = {path.stem for path in paths if has_image_suffix(path)}  # of sidecar files
    return [
        path
        for path in paths
        if path.suffix.lower() in TABLE_SUFFIXES
        and path.stem not in image_stems
        and "submission" not in path.stem.lower()
        and _may_have_labels(path, locator)
    ]


def assign_splits(tables: Sequence[Path], default_split: str) -> dict[str, Path]:
    """Return the table of each split. Among several tables, each must name its split."""
    by_split = {parse_split_name(table.stem).split: table for table in tables}
    if len(tables) > 1 and (None in by_split or len(by_split) < len(tables)):
        names = ", ".join(table.name for table in tables[:5])
        raise CigtError(
            f"{tables[0].parent} has several label tables: {names}. Give one as --dataset."
        )
    return {split or default_split: table for split, table in by_split.items()}


def add_tables(listing: Listing, tables: Mapping[str, Path], directory: Path) -> None:
    """Add the table of each split, and exclude the images in `directory` that none lists."""
    label_headers = set[str]()
    for split, path in sorted(tables.items(), key=lambda item: item[0] != "train"):
        table = parse_table(path) if label_headers else None
        if table and table.header.cells and not label_headers & set(table.header.cells):
            listing.exclude(path, f"unlabeled: it has no column '{min(label_headers)}'")
        else:
            label_headers |= add_table(listing, path, split)
    listed = {entry.path for entry in listing.entries}
    for path in walk_files(directory):
        if path not in listed and has_image_suffix(path):
            listing.exclude(path, "no class directory or table gives it a label")


def overrides_directories(listing: Listing, path: Path, directories: Sequence[Path]) -> bool:
    """Return whether the table at `path` has labels or splits that `directories` do not."""
    if all(_SHARD_NAME.fullmatch(directory.name) for directory in directories):
        return True
    probe, labels = Listing(""), collections.defaultdict(set)
    try:
        table = parse_table(path)
        if not (table and has_label_header(table)):
            raise CigtError(f"{path} has no column named 'label'.")
        add_table(probe, path, "train")
    except CigtError as error:
        listing.exclude(path, f"the class directories are used instead. {error}")
        return False
    for entry in probe.entries:
        labels[entry.path.parent].add(fold_name(entry.label))
    if all(len(names) == 1 for names in labels.values()):
        return len({entry.split for entry in probe.entries}) > 1
    if {fold_name(directory.name) for directory in directories} >= set().union(*labels.values()):
        raise CigtError(
            f"The labels in {path} disagree with the class directories. "
            "Give the table as --dataset, or move it away."
        )
    return True


def _may_have_labels(path: Path, locator: FileLocator) -> bool:
    """A column of labels repeats its values. Most .txt files are not tables."""
    try:
        table = parse_table(path, locator)
    except CigtError:
        return path.suffix.lower() != ".txt"
    if table is None or len(table.rows) <= len(table.other_rows):
        return False
    cells = [(column, cell) for row in table.rows for column, cell in enumerate(row.cells) if cell]
    return has_label_header(table) or len(set(cells)) < len(cells)
