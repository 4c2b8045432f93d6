"""Schedules. Each is a function of the fraction of training done, so it fits any length."""

import math
from typing import override

import tensorflow as tf
from keras.optimizers import schedules

from cigt_tf.config.schema import RoutingSettings, TrainingSettings


def compute_temperature(settings: RoutingSettings, progress: tf.Tensor) -> tf.Tensor:
    decayed = schedules.ExponentialDecay(settings.temperature, 1, settings.temperature_decay)
    return tf.maximum(decayed(progress), min(settings.min_temperature, settings.temperature))


def compute_random_share(settings: RoutingSettings, progress: tf.Tensor) -> tf.Tensor:
    return tf.where(progress < settings.warmup, 1.0, settings.random_share)


class LearningRate(schedules.LearningRateSchedule):
    """A linear warm-up, then step drops, cosine decay or linear decay to zero."""

    def __init__(self, settings: TrainingSettings, steps: int) -> None:
        self.settings, self.steps = settings, steps

    @override
    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        settings, step = self.settings, tf.cast(step, tf.float32)
        progress = step / self.steps
        # Keras's warm-up wastes the first step on a rate of zero, and its drops are a step late.
        warmup = tf.minimum((step + 1) / max(settings.warmup * self.steps, 1), 1.0)
        if settings.schedule == "steps":
            decay = math.prod(tf.where(progress < at, 1.0, factor) for at, factor in settings.drops)
        else:
            is_cosine = settings.schedule == "cosine"
            schedule = (schedules.CosineDecay if is_cosine else schedules.PolynomialDecay)(
                1.0, 1, 0.0
            )
            decay = schedule(tf.maximum(progress - settings.warmup, 0.0) / (1 - settings.warmup))
        return settings.learning_rate * warmup * decay
