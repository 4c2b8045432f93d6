"""Fitting a config on loaded data. It needs no directory, and has no access to a test split."""

import contextlib
import math
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from cigt_tf.config import Config
from cigt_tf.config.network import BlockSpec, NetworkSpec
from cigt_tf.config.schema import TeacherSettings
from cigt_tf.console import logger
from cigt_tf.data.batches.pipeline import StepCounts
from cigt_tf.data.batches.probe import choose_disabled_augmentations
from cigt_tf.data.dataset import TrainingData
from cigt_tf.errors import CigtError
from cigt_tf.model import Trellis
from cigt_tf.training import hardware
from cigt_tf.training.calibration import Calibration, predict_logits
from cigt_tf.training.distillation import adapt_teacher
from cigt_tf.training.fine_tuning import fine_tune
from cigt_tf.training.loop import Callback, TrainingLoop
from cigt_tf.training.pretrained import describe_backbone, load_backbone_weights
from cigt_tf.training.train_step import TeacherFunction, Trainer

# Below this, the teacher's moving statistics have not converged, so its logits are inaccurate.
_MIN_TEACHER_STEPS = 100
_MIN_CALIBRATION_IMAGES = 100


def fit_network(
    config: Config,
    data: TrainingData,
    network: Trellis | None = None,
    teacher: TeacherFunction | None = None,
    callbacks: Sequence[Callback] = (),
) -> Trellis:
    """Train a network on all available devices.

    Args:
        config: The recipe. Its paths are not read.
        data: The training and validation images.
        network: The network to train, from `build_network`. By default, a new one.
        teacher: The model to distill. By default, `config.teacher.layers` is fitted first.
        callbacks: They can restore and save the state of training.

    Returns:
        The trained network. It is calibrated if there are held-out images.

    Raises:
        CigtError: The config does not suit the data, or training diverged.
        Interrupted: SIGINT or SIGTERM stopped training, after the callbacks saved its state.
    """
    config = config.disable_augmentations(choose_disabled_augmentations(data, config.augment))
    network = network or build_network(config, data)
    if teacher is None and config.has_builtin_teacher:
        teacher = adapt_teacher(
            fit_network(derive_teacher_config(config, data), data), config, data
        )
    counts, class_weights = np.bincount(data.train.labels), None
    if config.training.class_weights == "balanced":
        class_weights = np.asarray(counts.mean() / counts, np.float32)
    precision = hardware.choose_precision(config.training.precision)

    def create_trainer(steps: int) -> Trainer:
        with _enter_strategy():
            return Trainer(network, config, steps, precision, teacher, class_weights)

    trainer = create_trainer(StepCounts.from_config(config, len(data.train)).steps)
    logger.info(
        f"Network: {config.variant} {[block.units for block in network.spec.blocks]}, "
        f"{network.count_parameters():,} parameters, {network.count_macs():,} MACs an image. "
        f"Training in {precision} on {trainer.distribute_strategy.num_replicas_in_sync} device(s)."
    )
    loop = TrainingLoop(trainer, data, callbacks)
    if config.network.backbone:
        fine_tune(loop, create_trainer)
    else:
        loop.run_epochs()
    held_out = data.validation and data.validation.select(~data.validation.leaked)
    if held_out and len(held_out) >= _MIN_CALIBRATION_IMAGES and not network.random:
        Calibration.fit(predict_logits(network, held_out), held_out.labels).apply(network)
    elif loop.progress.calibration:
        Calibration.from_json(loop.progress.calibration).apply(network)
    return network


def build_network(config: Config, data: TrainingData, load_backbone: bool = True) -> Trellis:
    """Return the network of `config`, with initial weights from its seed and its backbone."""
    batch_size = StepCounts.from_config(config, len(data.train)).batch_size
    minimum = hardware.choose_strategy().num_replicas_in_sync * (1 + config.augment.split_batch)
    if batch_size < minimum:
        raise CigtError(f"training.batch_size must be at least {minimum}. Received: {batch_size}.")
    keras.utils.set_random_seed(config.seed)
    with _enter_strategy():
        spec = config.network.as_variant(config.variant)
        description = describe_backbone(data.description, backbone := config.network.backbone)
        network = Trellis(spec, description, random=config.variant == "random")
    if backbone and load_backbone:
        load_backbone_weights(network, backbone)
    return network


def derive_teacher_config(student: Config, data: TrainingData) -> Config:
    """Return the config of the built-in teacher: `teacher.layers`, with the student's recipe."""
    steps_per_epoch = StepCounts.from_config(student, len(data.train)).steps_per_epoch
    epochs = round(student.teacher.duration * student.training.epochs)
    epochs = max(epochs, math.ceil(_MIN_TEACHER_STEPS / steps_per_epoch))
    changes = {
        "variant": "slim",
        "network": NetworkSpec(
            blocks=[BlockSpec(layers=student.teacher.layers)], input_size=student.network.input_size
        ),
        "teacher": TeacherSettings(),
        "training": student.training.model_copy(update={"epochs": epochs}),
        "augment": student.augment.model_copy(update={"mixup": 0.0}),
    }
    return student.model_copy(update=changes)


def _enter_strategy() -> contextlib.AbstractContextManager[object]:
    is_entered = tf.distribute.has_strategy()
    return contextlib.nullcontext() if is_entered else hardware.choose_strategy().scope()
