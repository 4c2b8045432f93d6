"""Checkpoints: arrays by name and a JSON state, in an .npz whose checksums show corruption."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from cigt_tf import files
from cigt_tf.console import logger
from cigt_tf.errors import CigtError, translate_read_errors

MAX_CHECKPOINTS = 3


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Path
    arrays: dict[str, np.ndarray]
    state: dict[str, Any]

    def restore_variables(self, variables: Iterable[Any]) -> None:
        with translate_read_errors(self.path, "a checkpoint of this run"):
            for variable in variables:
                variable.assign(self.arrays[variable.path])


def save_checkpoint(directory: Path, step: int, variables: Iterable[Any], state: Any) -> None:
    arrays = {variable.path: variable.numpy() for variable in variables}
    path = directory / f"step-{step:010}.npz"
    with files.write_atomically(path) as temporary_path:
        np.savez(
            temporary_path, state=np.frombuffer(json.dumps(state).encode(), np.uint8), **arrays
        )
    # One with a later step is corrupt, or it would have been resumed. It must not count.
    retained = [other for other in _list_newest_first(directory) if other <= path][:MAX_CHECKPOINTS]
    for other in set(_list_newest_first(directory)) - set(retained):
        other.unlink()


def load_newest_checkpoint(directory: Path) -> Checkpoint | None:
    """Return the newest one that is intact, or None if none was ever written."""
    paths = _list_newest_first(directory)
    for path in paths:
        try:
            with (
                translate_read_errors(path, "a checkpoint"),
                np.load(path, allow_pickle=False) as stored,
            ):
                arrays = dict(stored)
                return Checkpoint(path, arrays, json.loads(arrays["state"].tobytes()))
        except CigtError:
            logger.warning(f"The checkpoint {path} is corrupt. Falling back to the one before.")
    if paths:
        raise CigtError(f"Every checkpoint in {directory} is corrupt. Delete them to start again.")
    return None


def _list_newest_first(directory: Path) -> list[Path]:
    return sorted(directory.glob("step-*.npz"), reverse=True)
