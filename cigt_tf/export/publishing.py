"""Moving a verified export into an output directory that may contain other files.

A file is replaced or removed only if its content shows that an export wrote it.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from cigt_tf import files
from cigt_tf.console import logger
from cigt_tf.errors import CigtError
from cigt_tf.metadata.card import MANIFEST_NAME, Card, read_card

SAVED_MODEL = "saved_model"
LABELS = "labels.txt"
SAMPLES = "sample"
STAGED = "staged"
ONNX = "model.onnx"

_TYPE = "(_(float16|dynamic|int8))?"
_MODEL_NAME = re.compile(rf"model(_flat)?{_TYPE}\.tflite|model\.onnx")
_SAMPLE_KEYS = {"input_shape", "probabilities", "routes"}


def get_sample_name(model_name: Path) -> Path:
    """Return the path of a model's sample, without an extension, relative to the directory."""
    stem = "_".join(model_name.with_suffix("").parts)
    return Path(SAMPLES, "onnx" if model_name.name == ONNX else stem)


def check_output_directory(directory: Path, model_names: list[Path]) -> None:
    """Reject an export whose files, `model_names` and their samples, would replace the user's."""
    samples = [get_sample_name(n).with_suffix(s) for n in model_names for s in (".json", ".bin")]
    names = {Path(name.parts[0]) for name in model_names} - {Path(SAVED_MODEL)}
    targets = [directory / name for name in (*sorted(names), Path(LABELS), *samples)]
    conflicts = [p for p in targets if p.exists(follow_symlinks=False) and not _is_exported(p)]
    conflicts += [path for path in (directory / SAMPLES, directory / SAVED_MODEL) if path.is_file()]
    # A server would switch from the user's own SavedModel to a higher version beside it.
    graphs = (directory / SAVED_MODEL).glob("**/saved_model.pb")
    conflicts += [graph.parent for graph in graphs if not _try_read_card(graph.parent)]
    if conflicts:
        raise CigtError(
            f"{conflicts[0]} is not from an export, or was edited since, and would be lost. "
            "Move it, or choose another --output_dir."
        )


def publish_export(staging: Path, directory: Path, card: Card) -> Path:
    """Move the content of `staging` by renames. Returns the SavedModel's new version."""
    for path in _find_stale_models(directory, card):
        if not (staging / path.name).exists():
            logger.warning(f"Removing {path}, an export of another model, or of another point.")
        _remove_model(directory, path)
    if (staging / STAGED).exists() and (directory / STAGED).exists():
        _remove_model(directory, directory / STAGED)  # the stages of two exports must not mix
    versions = directory / SAVED_MODEL
    for subdirectory in (versions, directory / SAMPLES):
        subdirectory.mkdir(exist_ok=True)
    numbers = [int(path.name) for path in versions.iterdir() if path.name.isdecimal()]
    published = (staging / SAVED_MODEL).rename(versions / str(max(numbers, default=0) + 1))
    for path in sorted({*staging.iterdir(), *staging.glob(f"{SAMPLES}/*")} - {staging / SAMPLES}):
        path.replace(directory / path.relative_to(staging))
    return published


def _find_stale_models(directory: Path, card: Card) -> Iterator[Path]:
    """model.tflite is not among them: it is always replaced, atomically."""
    for path in _list_models(directory):
        previous = _try_read_card(path)
        if previous and path.name != "model.tflite":
            # A flat file has one tier, whatever the point.
            has_other_point = previous.layout != "flat" and previous.cascade != card.cascade
            if has_other_point or previous.weights_digest != card.weights_digest:
                yield path


def _remove_model(directory: Path, path: Path) -> None:
    if not _is_exported(path):
        logger.warning(f"{path} is from another model, and stays because it has other files in it.")
        return
    name = re.escape(get_sample_name(Path(path.name)).name) + (_TYPE if path.name == STAGED else "")
    samples = [p for p in directory.glob(f"{SAMPLES}/*") if re.fullmatch(name, p.stem)]
    for removed in [*filter(_is_exported, samples), path]:
        files.remove_path(removed)


def _list_models(directory: Path) -> list[Path]:
    return [p for p in directory.glob("*") if _MODEL_NAME.fullmatch(p.name) or p.name == STAGED]


def _is_exported(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, TypeError):
        if path.name == LABELS:
            models = [*_list_models(path.parent), *path.parent.glob(f"{SAVED_MODEL}/*")]
            labels = [card.format_labels() for card in map(_try_read_card, models) if card]
            return path.read_text(encoding="utf-8") in labels
        if path.parent.name == SAMPLES and path.suffix in (".json", ".bin"):
            keys = set(json.loads(path.with_suffix(".json").read_bytes()))
            return keys - {"tier"} == _SAMPLE_KEYS
        if path.name == STAGED and path.is_dir():
            return all(map(_is_stage_file, filter(Path.is_file, path.rglob("*"))))
        return _try_read_card(path) is not None
    return False


def _is_stage_file(path: Path) -> bool:
    if path.name == MANIFEST_NAME:
        return _try_read_card(path.parent) is not None
    if path.name == ".DS_Store":
        return True
    return bool(
        re.fullmatch(r"(tier\d+_)?block\d+_unit\d+\.tflite", path.name) and _try_read_card(path)
    )


def _try_read_card(path: Path) -> Card | None:
    with contextlib.suppress(CigtError):
        return read_card(path)
    return None
