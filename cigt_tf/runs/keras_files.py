"""Reading the metadata of a .keras file, without TensorFlow."""

import json
import zipfile
from pathlib import Path
from typing import Any

from cigt_tf.errors import translate_read_errors
from cigt_tf.metadata.description import Description
from cigt_tf.metadata.migrations import migrate_document
from cigt_tf.runs.directory import Run


def read_model_config(path: Path) -> dict[str, Any] | None:
    """Return the Keras config of a `Trellis` or a `Cascade`, or None for any other model."""
    with translate_read_errors(path, "a Keras model"), zipfile.ZipFile(path) as archive:
        stored = json.loads(archive.read("config.json"))
        is_ours = stored.get("registered_name") in ("cigt_tf>Trellis", "cigt_tf>Cascade")
        return dict(stored["config"]) if is_ours else None


def read_model_description(path: Path) -> Description | None:
    """`path` is a run directory or a .keras file. Returns None for a third-party model."""
    if path.is_dir():
        return Run.open(path).read_description()
    config = read_model_config(path)
    return Description.from_json(migrate_document(config, path)["description"]) if config else None
