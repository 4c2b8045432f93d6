"""Progress output. It goes to standard error, which leaves standard output to results."""

import contextlib
import logging
import sys
from collections.abc import Iterator, Sequence
from typing import Any, override

from tqdm import tqdm


class _ProgressHandler(logging.Handler):
    """Writes above any progress bar, to the current `sys.stderr`."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


logger = logging.getLogger("cigt_tf")
logger.addHandler(_ProgressHandler())
logger.setLevel(logging.INFO)
logger.propagate = False


@contextlib.contextmanager
def silence_progress() -> Iterator[None]:
    """Log only warnings within the block."""
    level = logger.level
    logger.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(level)


def create_progress_bar(description: str, total: int, unit: str, initial: int = 0) -> tqdm[Any]:
    """The bar is disabled when standard error is not a terminal."""
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        initial=initial,
        disable=None,
        leave=False,
        dynamic_ncols=True,
        smoothing=0.05,
    )


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Align the first column to the left, and the others to the right."""
    first_width, *widths = (max(map(len, column)) for column in zip(header, *rows, strict=True))
    return "\n".join(
        "  ".join([first.ljust(first_width), *map(str.rjust, cells, widths, strict=True)])
        for first, *cells in (header, *rows)
    )
