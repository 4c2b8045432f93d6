"""The run directory, and what is stored in it."""

from cigt_tf.runs.directory import Run

__all__ = ["Run"]
