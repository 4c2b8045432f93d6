"""Writing CSV files that a spreadsheet opens correctly."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from cigt_tf import files
from cigt_tf.errors import CigtError


def escape_formula(text: str) -> str:
    """A spreadsheet would evaluate a cell that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _check_replaceable(path: Path, header: Sequence[str]) -> None:
    """Reject an existing file, unless it is empty or its first columns are those of `header`."""
    prefix = ("\ufeff" + ",".join(header[:4])).encode()
    with files.translate_write_errors(path):
        if path.is_file() and path.stat().st_size and not path.read_bytes().startswith(prefix):
            raise CigtError(f"{path} exists and is not from this command. Choose another name.")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> int:
    """Return the row count. Without a row, nothing is written.

    A list is written as its items, with spaces between. The byte order mark declares UTF-8.
    """

    def format_cell(value: object) -> object:
        text = " ".join(map(str, value)) if isinstance(value, list) else value
        return escape_formula(text) if isinstance(text, str) else text

    _check_replaceable(path, header)
    count = 0
    with (
        files.write_atomically(path) as temporary_path,
        temporary_path.open(
            "w", encoding="utf-8-sig", errors="backslashreplace", newline=""
        ) as stream,
    ):
        writer = csv.writer(stream)
        writer.writerow(header)
        for row in rows:
            writer.writerow(map(format_cell, row))
            count += 1
        if not count:
            raise CigtError(f"No image could be classified, so {path} was not written.")
    return count
