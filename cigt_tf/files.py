"""File access. Writes are atomic: a crash or a full disk leaves the old file or the new one."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cigt_tf.errors import CigtError, translate_read_errors

type PathLike = str | os.PathLike[str]
TEMPORARY_PREFIX = ".cigt-draft-"

_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


def check_encoding(path: PathLike) -> None:
    """TensorFlow, YAML and JSON cannot represent a path that is not UTF-8."""
    try:
        os.path.abspath(path).encode()
    except UnicodeEncodeError:
        raise CigtError(f"The path {os.path.abspath(path)!a} is not UTF-8. Rename it.") from None


@contextlib.contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise CigtError(f"Cannot write {path}: {reason}. Existing files are intact.") from error


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` unless the block raises."""
    temporary_path = path.with_name(f"{TEMPORARY_PREFIX}{os.getpid()}-{path.name}")
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            with temporary_path.open("rb+") as stream:
                os.fsync(stream.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


@contextlib.contextmanager
def lock_directory(directory: Path, error_message: str) -> Iterator[None]:
    """Acquire the exclusive write lock. The system releases it when the process exits."""
    import filelock  # imports asyncio, which is slow for commands that only read

    lock = filelock.FileLock(directory / ".cigt-lock", blocking=False)
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise CigtError(error_message) from None
    try:
        remove_temporary_files(directory)
        yield
    finally:
        lock.release()


def remove_temporary_files(directory: Path) -> None:
    """Clean up after a killed process. The caller must have the write lock."""
    for path in directory.glob(f"{TEMPORARY_PREFIX}*"):
        remove_path(path)


def remove_path(path: Path) -> None:
    if path.is_dir(follow_symlinks=False):
        shutil.rmtree(path)
    else:
        path.unlink()


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    with translate_read_errors(path, "JSON"):
        return dict(json.loads(path.read_bytes()))


def scan_directory(directory: Path) -> list[os.DirEntry[str]]:
    """Return the entries of `directory` by name, without hidden and system files."""
    with os.scandir(directory) as entries:
        visible = (e for e in entries if e.name[0] != "." and e.name.lower() not in _SYSTEM_FILES)
        return sorted(visible, key=lambda entry: entry.name)


def walk_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Follow symlinks, but not around a cycle. A broken one is yielded, to be reported."""
    if directory.resolve() in ancestors:
        return
    for entry in scan_directory(directory):
        if entry.is_dir():
            yield from walk_files(Path(entry), ancestors | {directory.resolve()})
        elif entry.is_file() or entry.is_symlink():
            yield Path(entry)
