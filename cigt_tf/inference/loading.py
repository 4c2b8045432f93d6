"""Detecting the format of a model, and loading it."""

import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cigt_tf.errors import CigtError, check_onnx_extra, suggest_path, translate_read_errors
from cigt_tf.files import check_encoding
from cigt_tf.metadata.card import MANIFEST_NAME, SAVED_MODEL_CARD, Card, read_card
from cigt_tf.metrics.predictions import Classifier, Prediction
from cigt_tf.startup import load_tensorflow


class LoadedModel(NamedTuple):
    classify: Classifier
    card: Card
    files: list[Path]


def load_model(path: Path) -> LoadedModel:
    """Each format imports its own runtime, and no other."""
    check_encoding(path)
    if not path.exists():
        raise CigtError(f"There is no model {path}. {suggest_path(path)}")
    if path.suffix == ".keras" or (path / "run.json").exists():
        return _load_keras(path)
    if path.suffix == ".onnx":
        return _load_onnx(path)
    if path.name in (MANIFEST_NAME, "saved_model.pb"):
        path = path.parent
    if (path / "saved_model.pb").exists():
        return _load_saved_model(path)
    names = (graph.parent.name for graph in path.glob("*/saved_model.pb"))
    if versions := [name for name in names if name.isdecimal()]:
        return _load_saved_model(path / max(versions, key=int))
    if (path / "model.tflite").exists():
        raise CigtError(f"{path} has several models. Name one, such as {path / 'model.tflite'}.")
    if path.is_dir() and not (path / MANIFEST_NAME).exists():
        raise CigtError(
            f"{path} is not a model. Give a run directory, a SavedModel, a .tflite file or a "
            "staged directory."
        )
    from cigt_tf.inference.lite import SingleFileModel, StagedModel

    model = StagedModel(path) if path.is_dir() else SingleFileModel(path)
    return LoadedModel(model, model.card, model.files)


def _load_keras(path: Path) -> LoadedModel:
    from cigt_tf.runs import Run

    run = Run.open(path) if path.is_dir() else None

    from cigt_tf.layers.weight_sharing import CONSTANT_CONTEXT
    from cigt_tf.model.network import build_classifier
    from cigt_tf.runs.networks import load_cascade

    cascade = load_cascade(run or path)
    stored = run.model if run else path
    files = [stored] if stored.exists() else []
    return LoadedModel(
        build_classifier(cascade, CONSTANT_CONTEXT), cascade.build_card("keras"), files
    )


def _load_onnx(path: Path) -> LoadedModel:
    check_onnx_extra("onnxruntime")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    with translate_read_errors(path, "an ONNX model"):
        session = onnxruntime.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])
    if (card := read_card(path)) is None:
        raise CigtError(f"{path} was not exported by cigt-tf.")
    names = [output.name for output in session.get_outputs()]

    def classify(images: np.ndarray) -> Prediction:
        with translate_read_errors(path, "an ONNX model"):
            outputs = session.run(names, {"image": images})
        return Prediction.from_outputs(dict(zip(names, outputs, strict=True)))

    return LoadedModel(classify, card, [path])


def _load_saved_model(directory: Path) -> LoadedModel:
    card = read_card(directory)
    if card is None:
        raise CigtError(f"{directory} was not exported by cigt-tf: it has no {SAVED_MODEL_CARD}.")
    load_tensorflow()
    import tensorflow as tf

    # TensorFlow reads the path as a glob pattern, which fails on a name such as exp[1].
    with translate_read_errors(directory, "a SavedModel"), tempfile.TemporaryDirectory() as copy:
        loaded = tf.saved_model.load(shutil.copytree(directory, copy, dirs_exist_ok=True))

    def classify(images: np.ndarray) -> Prediction:
        return Prediction.from_outputs(loaded.signatures["serving_default"](tf.constant(images)))

    return LoadedModel(classify, card, [path for path in directory.rglob("*") if path.is_file()])
