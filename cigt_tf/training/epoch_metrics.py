"""The metrics of the current epoch, accumulated on the device."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from cigt_tf.layers.replicas import sum_over_replicas
from cigt_tf.model import information_gain
from cigt_tf.model.trellis import ForwardOutput


class EpochMetrics(keras.layers.Layer):
    """One vector of totals, which a step updates once, however many units there are."""

    def __init__(self, unit_counts: Sequence[int]) -> None:
        super().__init__(name="tally")  # part of a checkpoint key
        self.unit_counts, self.columns = unit_counts, ["loss", "accuracy"]
        for router, units in enumerate(unit_counts, 1):
            self.columns += [f"ig_{router}", *(f"load_{router}_{unit}" for unit in range(units))]
        self.totals = self.add_weight(
            shape=(1 + len(self.columns),),
            initializer="zeros",
            dtype="float64",
            trainable=False,
            aggregation="none",  # every replica adds the same values
            name="totals",
        )

    def add_step(
        self, loss: tf.Tensor, labels: tf.Tensor, router_labels: tf.Tensor, output: ForwardOutput
    ) -> None:
        is_correct = tf.cast(tf.argmax(output.logits, 1) == tf.argmax(labels, 1), tf.float32)
        values = [[1.0, sum_over_replicas(loss)], _compute_mean(is_correct[:, None])]
        for routing, routes in zip(output.routing, output.routes, strict=True):
            gain = information_gain(router_labels, routing)  # Eq. 7, without the balance term
            values += [[gain], _compute_mean(tf.one_hot(routes, routing.shape[-1]))]
        self.totals.assign_add(tf.cast(tf.concat(values, 0), tf.float64))

    def pop_means(self) -> dict[str, float]:
        """Return the means since the previous call."""
        steps, *totals = self.totals.numpy().tolist()
        self.totals.assign(tf.zeros_like(self.totals))
        return {name: total / steps for name, total in zip(self.columns, totals, strict=True)}


def _compute_mean(rows: tf.Tensor) -> tf.Tensor:
    count = tf.cast(tf.shape(rows)[:1], tf.float32)
    totals = sum_over_replicas(tf.concat([count, tf.reduce_sum(rows, 0)], 0))
    return totals[1:] / totals[0]
