"""Teachers, as functions from the student's images to logits in the student's class order."""

from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from cigt_tf.config import Config
from cigt_tf.config.schema import TeacherSettings
from cigt_tf.console import logger
from cigt_tf.data.class_names import clean_name, match_classes
from cigt_tf.data.dataset import TrainingData
from cigt_tf.data.scoring import score_split
from cigt_tf.errors import CigtError, translate_read_errors
from cigt_tf.layers.base import Shape
from cigt_tf.layers.weight_sharing import CONSTANT_CONTEXT
from cigt_tf.metadata.description import PIXEL_SCALES
from cigt_tf.metrics.predictions import Prediction
from cigt_tf.model import Trellis
from cigt_tf.runs import Run
from cigt_tf.runs.keras_files import read_model_description
from cigt_tf.runs.networks import load_network
from cigt_tf.training.hardware import choose_precision
from cigt_tf.training.train_step import TeacherFunction

_SCORED_IMAGE_COUNT = 1_000
_MIN_SKILL = 0.2  # the fraction of the way from chance to 100%


def load_teacher(path: Path, config: Config, data: TrainingData) -> TeacherFunction:
    """Load a run or a .keras file, and reject it if it scores near chance on `data`."""
    if read_model_description(path):
        network = load_network(Run.open(path) if path.is_dir() else path)
        teacher = adapt_teacher(network, config, data)
    else:
        teacher = _load_third_party_teacher(path, config.teacher, data)
    _validate_recall(teacher, path, data)
    return teacher


def adapt_teacher(network: Trellis, config: Config, data: TrainingData) -> TeacherFunction:
    """The teacher computes in the precision of the student's `config`."""
    precision, description = choose_precision(config.training.precision), network.description

    def compute_logits(images: tf.Tensor) -> tf.Tensor:
        return network.forward(
            tf.cast(network.normalize(images), precision), CONSTANT_CONTEXT
        ).logits

    return _adapt(compute_logits, description.preprocessing.shape, description.class_names, data)


def _adapt(
    compute_logits: TeacherFunction, shape: Shape, class_names: Sequence[str], data: TrainingData
) -> TeacherFunction:
    columns = match_classes(data.description.class_names, class_names, "The teacher")
    return lambda images: tf.gather(compute_logits(_fit_images(images, shape)), columns, axis=1)


def _load_third_party_teacher(
    path: Path, settings: TeacherSettings, data: TrainingData
) -> TeacherFunction:
    with translate_read_errors(path, "a Keras classifier"):
        model = keras.saving.load_model(path, compile=False, safe_mode=True)
        shape, (_, output_count) = model.inputs[0].shape[1:], model.outputs[0].shape
        if len(model.inputs) + len(model.outputs) > 2 or shape[2:] not in ((1,), (3,)):
            raise ValueError("it should take one batch of images and return one of scores")
    names = tuple(map(clean_name, settings.class_names or data.description.class_names))
    is_binary = output_count == 1 and len(names) == 2
    if output_count != len(names) and not is_binary:
        raise CigtError(
            f"The teacher {path} has {output_count} outputs, for {len(names)} classes. "
            "List its classes in teacher.class_names."
        )
    scale, offset = PIXEL_SCALES[settings.pixels]

    def compute_scores(images: tf.Tensor) -> tf.Tensor:
        scores = tf.cast(model(images * scale + offset, training=False), tf.float32)
        if not is_binary:
            return scores
        # The one output is for the second class.
        complement = 1 - scores if settings.outputs == "probabilities" else tf.zeros_like(scores)
        return tf.concat([complement, scores], 1)

    scores = compute_scores(
        _fit_images(tf.cast(data.train.read_images(slice(8)), tf.float32), shape)
    )
    is_softmax = np.min(scores) >= 0 and np.allclose(np.sum(scores, 1), 1, atol=0.02)
    if (actual := "probabilities" if is_softmax else "logits") != settings.outputs:
        raise CigtError(f"The teacher {path} outputs {actual}. Add --set=teacher.outputs={actual}")

    def compute_logits(images: tf.Tensor) -> tf.Tensor:
        return tf.math.log(compute_scores(images) + 1e-12) if is_softmax else compute_scores(images)

    return _adapt(compute_logits, shape, names, data)


def _fit_images(images: tf.Tensor, shape: Shape) -> tf.Tensor:
    """Convert the student's `images` to the teacher's input `shape`."""
    *size, channels = shape
    if None not in size and size != list(images.shape[1:3]):
        images = tf.image.resize(images, size, antialias=True)
    if channels == images.shape[-1]:
        return images
    return (tf.image.grayscale_to_rgb if channels == 3 else tf.image.rgb_to_grayscale)(images)


def _validate_recall(teacher: TeacherFunction, path: Path, data: TrainingData) -> None:
    """A wrong class order or pixel scale raises no error, and shows only in the score."""
    infer = tf.function(lambda images: {"probabilities": teacher(tf.cast(images, tf.float32))})
    sample, names = data.train.sample_by_class(_SCORED_IMAGE_COUNT), data.description.class_names
    score = score_split(lambda images: Prediction.from_outputs(infer(images)), sample, names, [])
    recall, chance = score.mean_recall, 1 / len(np.unique(sample.labels))
    logger.info(f"Teacher: {path}, with a mean recall of {recall:.1%} on training images.")
    if recall < chance + _MIN_SKILL * (1 - chance):
        raise CigtError(
            f"The teacher {path} scores {recall:.1%}, near the {chance:.1%} of chance. "
            "Check teacher.class_names and teacher.pixels."
        )
