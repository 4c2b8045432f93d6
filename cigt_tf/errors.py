"""Errors that the user can fix, and helpers for their messages."""

import contextlib
import difflib
import importlib.util
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import UnionType


class CigtError(Exception):
    """Names a cause and its fix. The commands print it without a traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(message.strip())


class Interrupted(KeyboardInterrupt):
    """Training stopped for a signal, after saving a checkpoint."""

    def __init__(self, signal_number: int, run_flag: str = "") -> None:
        resume_flags = f"--resume {run_flag}"
        super().__init__(f"Stopped and saved. Continue with {resume_flags}")
        self.resume_flags, self.signal_number = resume_flags, signal_number


def suggest_match(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the closest of `choices`, or "" if none is close."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lowercase, n=1, cutoff=0.7)
    return f"Did you mean '{by_lowercase[matches[0]]}'?" if matches else ""


def suggest_path(path: Path) -> str:
    return suggest_match(path.name, (sibling.name for sibling in path.parent.glob("*")))


def suggest_choices(word: str, choices: Iterable[str]) -> str:
    """Name the closest of `choices`, or else all of them if there are at most 20."""
    names = sorted(choices)
    listing = f"Choose from: {', '.join(names)}." if len(names) <= 20 else ""
    return suggest_match(word, names) or listing


def check_types(expected: type | UnionType, **arguments: object) -> None:
    """Reject any of the API's `arguments` that is not an instance of `expected`."""
    for name, value in arguments.items():
        if not isinstance(value, expected):
            expected_name = expected.__name__ if isinstance(expected, type) else expected
            raise CigtError(f"`{name}` should be of type {expected_name}. Received: {value!r:.60}")


def check_paths(**arguments: object) -> None:
    """Reject any of the API's `arguments` that is neither a path nor None."""
    check_types(str | os.PathLike | None, **arguments)


def check_onnx_extra(*module_names: str) -> None:
    for name in module_names:
        if importlib.util.find_spec(name) is None:
            raise CigtError(f"ONNX needs {name}. In the clone, run: pip install '.[onnx]'")


@contextlib.contextmanager
def translate_read_errors(name: object, expected_format: str) -> Iterator[None]:
    """Report any failure of a parser as a problem with the file `name`.

    Parsers raise nearly every type of exception on a corrupt file, so all are caught.
    """
    try:
        yield
    except CigtError, MemoryError:
        raise
    except FileNotFoundError as error:
        raise CigtError(f"{name} does not exist.") from error
    except Exception as error:
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        raise CigtError(f"{name} cannot be read as {expected_format}: {reason}") from error
