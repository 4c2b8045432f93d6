"""The training loop: running steps on each device, timing them, and ending epochs."""

import dataclasses
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf
from tqdm import tqdm

from cigt_tf.console import create_progress_bar, logger
from cigt_tf.data.batches.features import FeatureCache
from cigt_tf.data.batches.pipeline import StepCounts, build_batches
from cigt_tf.data.dataset import TrainingData
from cigt_tf.data.scoring import score_split
from cigt_tf.errors import CigtError, Interrupted
from cigt_tf.model.network import build_classifier
from cigt_tf.training.hardware import is_chief
from cigt_tf.training.interruption import defer_signals
from cigt_tf.training.train_step import Trainer


@dataclasses.dataclass
class Progress:
    """The state of training that is not in variables."""

    step: int = 0
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    seconds: float = 0.0
    timed_steps: int = 0
    timed_seconds: float = 0.0
    calibration: dict[str, Any] | None = None  # from cross-validation, as JSON


class Callback(Protocol):
    def on_train_begin(self, loop: TrainingLoop) -> None:
        """May restore the trainer's variables, and replace `loop.progress`."""

    def on_checkpoint(self, loop: TrainingLoop) -> None:
        """Called after each epoch, and after the step that a signal interrupts."""


class TrainingLoop:
    def __init__(self, trainer: Trainer, data: TrainingData, callbacks: Sequence[Callback]) -> None:
        self.trainer, self.data, self.callbacks = trainer, data, callbacks
        self.counts = StepCounts.from_config(trainer.config, len(data.train))
        self.progress, self._untimed_steps = Progress(), 0
        self._classify = build_classifier(trainer.network)
        for callback in callbacks:
            callback.on_train_begin(self)
        self._clock = time.perf_counter()

    def skip_epochs(self) -> None:
        """Finish with the current weights, and an empty history."""
        self.progress.step = self.counts.steps
        self._advance_clock()
        self._checkpoint()

    def run_epochs(self, features: FeatureCache | None = None) -> None:
        """Train to the last step, and leave the final weights in the network."""
        trainer, counts, first_step = self.trainer, self.counts, self.progress.step
        split_batch = trainer.config.augment.split_batch and trainer.trains_routers
        batches = build_batches(
            self.data.train,
            trainer.config,
            self.data.description,
            split_batch,
            first_step,
            features,
        )
        # The first step of a process traces the graph. The first epoch warms the caches.
        self._untimed_steps = max(first_step + 1, counts.steps_per_epoch * (counts.epochs > 1))
        if first_step < counts.steps:
            self._advance_clock()
        with (
            defer_signals() as signals,
            create_progress_bar("Training", counts.steps, "step", first_step) as bar,
        ):
            for loss in run_train_steps(trainer, batches, counts.steps - first_step):
                self._end_step(loss)
                bar.update()
                if signals:
                    self._checkpoint()
                    raise Interrupted(signals[0])
        if self.progress.history:
            trainer.apply_weight_averages()

    def _end_step(self, loss: float) -> None:
        progress, seconds = self.progress, self._advance_clock()
        progress.step += 1
        if progress.step > self._untimed_steps:
            progress.timed_steps += 1
            progress.timed_seconds += seconds
        self._check_finite([loss])
        if progress.step % self.counts.steps_per_epoch == 0:
            self._end_epoch()
            if progress.step < self.counts.steps:  # the last checkpoint has the final time
                self._advance_clock()

    def _advance_clock(self) -> float:
        previous, self._clock = self._clock, time.perf_counter()
        self.progress.seconds += self._clock - previous
        return self._clock - previous

    def _check_finite(self, arrays: Sequence[np.ndarray | float]) -> None:
        if not all(np.isfinite(array).all() for array in arrays):
            epoch = math.ceil(self.progress.step / self.counts.steps_per_epoch)
            raise CigtError(
                f"The loss is NaN or infinite in epoch {epoch}, at step {self.progress.step:,}. "
                "Start a new run with a lower training.learning_rate."
            )

    def _end_epoch(self) -> None:
        metrics, reports = self.trainer.epoch_metrics, is_chief()
        row = {"epoch": len(self.progress.history) + 1, **metrics.pop_means()}
        if self.data.validation and reports:
            names = self.data.description.class_names
            score = score_split(self._classify, self.data.validation, names, metrics.unit_counts)
            row["validation_accuracy"] = score.accuracy
        self.progress.history.append({name: round(value, 6) for name, value in row.items()})
        self._checkpoint()
        if reports:
            logger.info(self._format_epoch(row))

    def _checkpoint(self) -> None:
        # ReLU and max pooling can hide a NaN from the loss.
        self._check_finite(self.trainer.network.get_weights())
        for callback in self.callbacks:
            callback.on_checkpoint(self)

    def _format_epoch(self, row: dict[str, float]) -> str:
        fields = [
            f"Epoch {row['epoch']:>{len(str(self.counts.epochs))}}/{self.counts.epochs}",
            f"loss {row['loss']:.3f}",
            f"accuracy {row['accuracy']:.2%}",
        ]
        if "validation_accuracy" in row:
            fields.append(f"validation {row['validation_accuracy']:.2%}")
        for router, units in enumerate(self.trainer.epoch_metrics.unit_counts, 1):
            loads = "/".join(f"{100 * row[f'load_{router}_{unit}']:.0f}" for unit in range(units))
            fields.append(f"router {router}: IG {row[f'ig_{router}']:z.2f}, load {loads}%")
        progress = self.progress
        step_seconds = (
            progress.timed_seconds / progress.timed_steps
            if progress.timed_steps
            else progress.seconds / progress.step
        )
        remaining_seconds = step_seconds * (self.counts.steps - progress.step)
        return "  ".join([*fields, f"{tqdm.format_interval(remaining_seconds)} left"])


def run_train_steps(trainer: Trainer, batches: tf.data.Dataset, count: int) -> Iterator[float]:
    """Run `train_step` on `count` batches, and yield each loss.

    Keras's `fit` cannot resume within an epoch, and fails under MultiWorkerMirroredStrategy.
    """
    iterator = iter(batches)
    try:
        yield from (float(trainer.run_step(iterator)) for _ in range(count))
    except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError) as error:
        raise CigtError(
            "Another worker has stopped or is unreachable. See its log for the cause, "
            "then start every worker again, with --resume if the run had begun."
        ) from error
    except tf.errors.ResourceExhaustedError as error:
        raise CigtError("Out of memory. Lower training.batch_size or data.image_size.") from error
