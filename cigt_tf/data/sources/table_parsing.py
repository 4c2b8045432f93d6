"""Parsing delimited text, as spreadsheets and labeling tools save it, into a header and rows."""

import csv
import functools
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from cigt_tf.data.images.reading import has_image_suffix
from cigt_tf.data.sources.locator import FileLocator
from cigt_tf.errors import CigtError, translate_read_errors

MAX_TABLE_BYTES = 2**30

_DELIMITERS = ",;\t| "
_SAMPLE_ROW_COUNT = 200


class Row(NamedTuple):
    line: int
    cells: list[str]

    def get(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def count_values(self) -> int:
        return sum(map(bool, self.cells))


class Table(NamedTuple):
    path: Path
    locator: FileLocator
    path_column: int
    header: Row  # has no cells if the table has no header
    rows: list[Row]  # those that refer to an image
    other_rows: list[Row]  # titles, notes and totals


def parse_table(path: Path, locator: FileLocator | None = None) -> Table | None:
    """Return None if no column refers to image files."""
    locator = locator or FileLocator(path.parent)
    with translate_read_errors(path, "a table in UTF-8 (a spreadsheet calls that 'CSV UTF-8')"):
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise CigtError(f"{path} is larger than {MAX_TABLE_BYTES >> 30} GB.")
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))  # follows a byte order mark
        layout = _find_layout(text, locator.find_exact) or _find_layout(text, locator.find_files)
        if layout is None:
            return None
        delimiter, column = layout
        rows = list(_parse_rows(text, delimiter))
    if delimiter == " " and column == 0 and not any(row.get(1).isdecimal() for row in rows):
        rows = [Row(line, [cells[0], " ".join(cells[1:]).strip()]) for line, cells in rows]

    @functools.cache
    def names_image(cell: str) -> bool:
        return bool(cell) and bool(has_image_suffix(Path(cell)) or locator.find_files(cell))

    for row in rows:
        _check_quotes(path, row, delimiter, column, names_image)
    first = next(index for index, row in enumerate(rows) if names_image(row.get(column)))
    values = {
        (index, cell)
        for row in rows[first:]
        if names_image(row.get(column))
        for index, cell in enumerate(row.cells)
    }
    # A title may precede the header. A note, or a data row whose file is missing, may follow it.
    candidates = [
        row
        for row in reversed(rows[:first])
        if not {item for item in enumerate(row.cells) if item[0] != column} <= values
    ]
    header = max(candidates, key=Row.count_values, default=Row(0, []))
    table = Table(path, locator, column, header, [], [])
    for row in rows:
        if row.cells != header.cells:
            cell = row.get(column)
            is_path = names_image(cell) or re.search(r"[^\d\s][/\\]\S+$", cell)
            is_data = is_path if cell else row.count_values() > 1 and row.line > rows[first].line
            (table.rows if is_data else table.other_rows).append(row)
    return table


def _parse_rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, None), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield Row(line, stripped)
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} may have an unclosed quote ({error})") from error


def _check_quotes(
    path: Path, row: Row, delimiter: str, column: int, names_image: Callable[[str], bool]
) -> None:
    """A cell may span lines, unless those lines are rows that an unclosed quote has absorbed."""
    for line in (line for cell in row.cells for line in cell.split("\n")[1:]):
        cells = line.split(delimiter)
        if len(cells) > max(column, 1) and names_image(cells[column].strip(' "')):
            raise CigtError(f"{path}, line {row.line}: a quote is not closed.")


def _find_layout(text: str, find_files: Callable[[str], list[Path]]) -> tuple[str, int] | None:
    """Return the delimiter and the column that refer to the most distinct files."""
    sample = "".join(
        itertools.islice(filter(str.strip, io.StringIO(text, None)), _SAMPLE_ROW_COUNT)
    )
    scores = {}
    for delimiter in _DELIMITERS:
        rows = [row.cells for row in _parse_rows(sample, delimiter)]
        for column, cells in enumerate(itertools.zip_longest(*rows, fillvalue="")):
            matches = {cell for cell in set(cells) - {""} if find_files(cell)}
            # A row index can match file stems too, so file names and other IDs take precedence.
            score = len(matches) + sum(has_image_suffix(Path(cell)) for cell in matches)
            numbers = [int(cell) for cell in cells if cell.isdecimal()]
            is_index = len(numbers) > 2 and numbers == list(
                range(numbers[0], numbers[0] + len(numbers))
            )
            has_labels = max(map(len, rows)) > 1
            # A column without a header, such as that of pandas, is not the IDs either.
            is_index |= not cells[0]
            if matches and not any(other in cell for cell in matches for other in ";\t|"):
                scores[delimiter, column] = (has_labels, score * (0.9 if is_index else 1))
    return max(scores, key=scores.__getitem__, default=None)
