"""A table of image paths and labels: which columns have the labels and the splits."""

import collections
import re
from collections.abc import Callable
from pathlib import Path

from cigt_tf.data.class_names import (
    clean_name,
    find_missing_labels,
    find_unlabeled_markers,
    fold_name,
)
from cigt_tf.data.dataset import SPLITS
from cigt_tf.data.sources.listing import Entry, Listing
from cigt_tf.data.sources.split_names import get_split, parse_split_name
from cigt_tf.data.sources.table_parsing import Row, Table, parse_table
from cigt_tf.errors import CigtError, suggest_choices

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")

# In order of priority. Headers are compared in lowercase, without separators.
_LABEL_HEADERS = (
    "label",
    "(label|class|classe|category|target|choice)s?(name)?",
    "(label|class|category|target)(id|idx|index)",
)
_SPLIT_HEADER = "split|set|subset|partition|usage"
_FLAG_HEADER = "(is)?(train|training|val|valid|validation|test)(image|set)?"
_BOOLEANS = {
    "true": True,
    "yes": True,
    "1": True,
    "false": False,
    "no": False,
    "0": False,
    "": False,
}
_MAX_RELABELED_FRACTION = 0.1

type _Getter = Callable[[Row], str]


def list_table(path: Path) -> Listing:
    listing = Listing(str(path))
    add_table(listing, path, "train")
    return listing


def has_label_header(table: Table) -> bool:
    return bool(_match_columns(table, "|".join(_LABEL_HEADERS)))


def add_table(listing: Listing, path: Path, default_split: str) -> set[str]:
    """Add the rows of the table at `path`. Returns the headers of its label columns."""
    table = parse_table(path)
    if table is None:
        raise CigtError(
            f"No column of {path} names files that exist. Paths are relative to {path.parent}, and "
            "columns are separated by commas, semicolons, tabs or spaces."
        )
    split_column, get_row_split = _find_splits(table, default_split)
    columns = _find_label_columns(table, _list_columns(table) - {split_column})
    labels = [_read_label(table, row, columns) for row in table.rows]
    missing, unlabeled = find_missing_labels(labels), find_unlabeled_markers(labels, path)
    entries = {}
    for row, label in zip(table.rows, labels, strict=True):
        split = get_row_split(row)
        if label in missing:
            description = repr(label) if clean_name(label) else "empty"
            raise CigtError(f"{_format_line(table, row)}: the label is {description}.")
        if label in unlabeled:
            listing.exclude(_format_line(table, row), f"the label {label} marks it as unlabeled")
        else:
            entries[row.line] = Entry(_locate_file(table, row, label, split), label, split)
    _check_single_label(path, entries)
    listing.entries += entries.values()
    for row in table.other_rows:
        item = f"{_format_line(table, row)}: {' '.join(row.cells):.60}"
        listing.exclude(item, "the row names no image file")
    return {table.header.get(column) for column in columns} - {""}


def _format_line(table: Table, row: Row) -> str:
    return f"{table.path}, line {row.line}"


def _list_columns(table: Table) -> set[int]:
    """Return the columns that have values, other than that of the paths."""
    columns = {column for row in table.rows for column, cell in enumerate(row.cells) if cell}
    return columns - {table.path_column}


def _match_columns(table: Table, pattern: str) -> list[int]:
    headers = (re.sub(r"[\W_]", "", cell).lower() for cell in table.header.cells)
    return [
        column
        for column, header in enumerate(headers)
        if column != table.path_column and re.fullmatch(pattern, header)
    ]


def _find_splits(table: Table, default_split: str) -> tuple[int | None, _Getter]:
    """Return the column of the splits, if any, and a function that gives a row's split."""
    columns = _list_columns(table)
    flags = columns.intersection(_match_columns(table, _FLAG_HEADER))
    # Without "is", it could be the one-hot column of a class named "train".
    is_one_hot = sum(_is_binary(table, column) for column in columns) > len(flags)
    for column in (c for c in flags if table.header.get(c).lower()[:2] == "is" or not is_one_hot):
        flagged = parse_split_name(re.sub("(?i)^is", "", table.header.get(column))).split
        splits = ("test", "train") if flagged == "train" else (default_split, flagged or "")

        def get_flagged_split(
            row: Row, column: int = column, splits: tuple[str, str] = splits
        ) -> str:
            if (cell := row.get(column).lower()) not in _BOOLEANS:
                raise CigtError(f"{_format_line(table, row)}: '{cell}' should be true or false.")
            return splits[_BOOLEANS[cell]]

        return column, get_flagged_split

    def is_split_column(column: int) -> bool:
        count = sum(bool(get_split(row.get(column))) for row in table.rows)
        return len(columns) > 1 and count > len(table.rows) / 2

    named = columns.intersection(_match_columns(table, _SPLIT_HEADER))
    labeled = _match_columns(table, "|".join(_LABEL_HEADERS))
    candidates = sorted(named) or sorted(filter(is_split_column, columns - set(labeled)))
    if not candidates:
        return None, lambda _: default_split

    def get_named_split(row: Row) -> str:
        cell = row.get(candidates[0])
        if split := get_split(cell):
            return split
        hint = suggest_choices(cell, SPLITS)
        raise CigtError(f"{_format_line(table, row)}: '{cell}' is not a split. {hint}")

    return candidates[0], get_named_split


def _is_binary(table: Table, column: int) -> bool:
    return all(re.fullmatch(r"(?i)[01](\.0)?|true|false", row.get(column)) for row in table.rows)


def _find_label_columns(table: Table, columns: set[int]) -> list[int]:
    """Return the one of `columns` that has the labels, or several that are one-hot."""

    def is_numeric(column: int) -> bool:
        return all(re.fullmatch(r"[\d.-]+", row.get(column)) for row in table.rows)

    def is_unique(column: int) -> bool:
        return len({row.get(column) for row in table.rows}) == len(table.rows)

    matches = (columns.intersection(_match_columns(table, pattern)) for pattern in _LABEL_HEADERS)
    candidates = sorted(next(filter(None, matches), columns))
    binary = [column for column in candidates if _is_binary(table, column)]
    if table.header.cells and len(binary) > 1 and all(map(is_unique, {*candidates} - {*binary})):
        return binary
    if not table.header.cells and sum(map(is_numeric, candidates)) == 4:  # a bounding box
        candidates = [column for column in candidates if not is_numeric(column)]
    if len(candidates) != 1:
        raise CigtError(
            f"{table.path} has {len(candidates)} columns that could contain the labels. "
            "Give exactly one the header 'label'."
        )
    return candidates


def _read_label(table: Table, row: Row, columns: list[int]) -> str:
    if len(columns) > 1:
        names = [table.header.get(column) for column in columns if row.get(column)[0] in "1tT"]
        if len(names) > 1:
            raise _build_multi_label_error(_format_line(table, row), " and ".join(names))
        return names[0] if names else ""
    (column,) = columns
    if table.header.cells and not any(table.header.cells[column + 1 :]) and row.get(column + 1):
        raise CigtError(
            f"{_format_line(table, row)} has more cells than the header. "
            "Put a label that contains the separator in quotes."
        )
    return row.get(column)


def _locate_file(table: Table, row: Row, label: str, split: str) -> Path:
    """A missing file is returned too, and is excluded when it fails to decode."""
    cell = row.get(table.path_column)
    if not cell:
        raise CigtError(f"{_format_line(table, row)}: the path is empty.")
    matches = table.locator.find_files(cell, hints=[table.path.stem, split, label, "images"])
    if split == "train" and table.locator.is_shadowed_by_test(cell, matches):
        matches = []
    if len(matches) > 1:
        raise CigtError(
            f"{_format_line(table, row)}: '{cell}' could be {matches[0]} or {matches[1]}. "
            "Give its path."
        )
    return matches[0] if matches else table.locator.resolve_path(cell)


def _check_single_label(path: Path, entries: dict[int, Entry]) -> None:
    """Reject cells that list several classes, and files that have a row for each of several."""
    first_lines = {entry.label: line for line, entry in reversed(entries.items())}
    names = set(map(fold_name, first_lines))
    for label, line in sorted(first_lines.items(), key=lambda item: item[1]):
        is_list = re.search(r"""[;|]|^[\[{].*["'\d]\s*,""", label)
        tokenizations = (set(re.split(pattern, label)) for pattern in (r"\s*[,+/&]\s*", r"\s+"))
        if is_list or any(len(t) > 1 and set(map(fold_name, t)) <= names for t in tokenizations):
            raise _build_multi_label_error(f"{path}, line {line}", repr(label))
    labels = collections.defaultdict(set)
    for entry in entries.values():
        labels[entry.path].add(fold_name(entry.label))
    relabeled = [(line, e.path) for line, e in entries.items() if len(labels[e.path]) > 1]
    if len(relabeled) > max(2, _MAX_RELABELED_FRACTION * len(entries)):
        line, image_path = relabeled[0]
        raise _build_multi_label_error(
            f"{path}, line {line}", " and ".join(sorted(labels[image_path]))
        )


def _build_multi_label_error(location: str, labels: str) -> CigtError:
    return CigtError(
        f"{location}: the data is multi-label ({labels}), and each image needs exactly one class. "
        "If that is one class, join its words with underscores."
    )
