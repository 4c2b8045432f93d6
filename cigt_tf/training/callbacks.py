"""The callback that stores training's progress in a run directory."""

import dataclasses
from typing import Any

import tensorflow as tf

from cigt_tf.console import logger
from cigt_tf.errors import CigtError
from cigt_tf.runs import Run
from cigt_tf.runs.checkpoints import load_newest_checkpoint, save_checkpoint
from cigt_tf.training.hardware import is_chief
from cigt_tf.training.loop import Progress, TrainingLoop


class RunRecorder:
    """Resumes from the checkpoints of `run`. On the chief, it writes them and the history."""

    def __init__(self, run: Run) -> None:
        self.run, self._summary_writer = run, None

    def on_train_begin(self, loop: TrainingLoop) -> None:
        self._loop = loop
        if checkpoint := load_newest_checkpoint(self.run.checkpoints):
            checkpoint.restore_variables(loop.trainer.list_state_variables())
            loop.progress = Progress(**checkpoint.state["progress"])
            logger.info(f"Resuming at step {loop.progress.step:,} of {loop.counts.steps:,}.")
        if is_chief():
            self._write_history(loop)

    def on_checkpoint(self, loop: TrainingLoop) -> None:
        progress, trainer = loop.progress, loop.trainer
        if is_chief():
            state = {
                "progress": dataclasses.asdict(progress),
                "network": trainer.network.get_config(),
            }
            save_checkpoint(
                self.run.checkpoints, progress.step, trainer.list_state_variables(), state
            )
            self._write_history(loop)
            if progress.history and progress.step % loop.counts.steps_per_epoch == 0:
                self._write_summary(progress.history[-1])

    def summarize_training(self) -> dict[str, Any]:
        """Return the entries of metrics.json that describe the training itself."""
        progress = self._loop.progress
        steps, seconds = progress.timed_steps, progress.timed_seconds
        step_rate = (
            steps / seconds if steps else bool(progress.history) * progress.step / progress.seconds
        )
        return {
            "train_seconds": round(progress.seconds, 1),
            "train_images_per_second": round(step_rate * self._loop.counts.batch_size, 1),
            "precision": self._loop.trainer.precision,
        }

    def _write_history(self, loop: TrainingLoop) -> None:
        validation = ["validation_accuracy"] if loop.data.validation else []
        columns = ["epoch", *loop.trainer.epoch_metrics.columns, *validation]
        self.run.write_history(columns, loop.progress.history)

    def _write_summary(self, row: dict[str, float]) -> None:
        directory = self.run.path / "tensorboard"
        try:
            writer = self._summary_writer or tf.summary.create_file_writer(str(directory))
            self._summary_writer = writer
            with writer.as_default(step=int(row["epoch"])):
                for name in row.keys() - {"epoch"}:
                    tf.summary.scalar(name, row[name])
            writer.flush()
        except tf.errors.OpError as error:
            raise CigtError(f"Cannot write {directory}: {error.message.splitlines()[0]}") from error
