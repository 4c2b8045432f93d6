"""The objective that routers learn from."""

from typing import Any, override

import keras
import tensorflow as tf

from cigt_tf.layers.base import serializable
from cigt_tf.layers.replicas import sum_over_replicas


def information_gain(labels: tf.Tensor, routing: tf.Tensor, balance: float = 1.0) -> tf.Tensor:
    """Return the mutual information of route and class, in nats: Eq. 9 of the paper.

        IG = H(class) + balance * H(route) - H(class, route)

    It is a statistic of the whole batch. Under `tf.distribute` the class-by-route table is
    summed over the replicas first, since the mean of their gains would be another objective.
    A probability of zero adds nothing, and its gradient is finite.

    Args:
        labels: [N, classes], one-hot or soft.
        routing: [N, units], p(z|x).
        balance: Above 1, rewards an even load on the units.

    Returns:
        A float32 scalar. Higher is better.

    Two equally common classes, perfectly separated, give ln 2:

    >>> round(float(information_gain(tf.eye(2), tf.eye(2))), 4)
    0.6931
    """
    labels, routing = tf.cast(labels, tf.float32), tf.cast(routing, tf.float32)
    table = sum_over_replicas(tf.matmul(labels, routing, transpose_a=True))
    joint = tf.math.divide_no_nan(table, tf.reduce_sum(table))
    classes, routes = tf.reduce_sum(joint, 1), tf.reduce_sum(joint, 0)
    return _compute_entropy(classes) + balance * _compute_entropy(routes) - _compute_entropy(joint)


def _compute_entropy(probabilities: tf.Tensor) -> tf.Tensor:
    return -tf.reduce_sum(probabilities * tf.math.log(probabilities + 1e-30))


@serializable
class InformationGainLoss(keras.losses.Loss):
    """Minus `information_gain`, for a router's probabilities.

    Args:
        balance: Above 1, rewards an even load on the units.

    Call arguments:
        y_true: Class indices [N], or one-hot or soft labels [N, classes].
        y_pred: Routing probabilities [N, units].
    """

    def __init__(self, balance: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.balance = balance

    @override
    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        if y_true.shape.rank == 1 or y_true.shape[-1] == 1:
            indices = tf.cast(tf.reshape(y_true, [-1]), tf.int32)
            # Replicas need tables of one size. The sum of their own sizes is large enough.
            y_true = tf.one_hot(indices, sum_over_replicas(tf.reduce_max(indices) + 1))
        return -information_gain(y_true, y_pred, self.balance)

    @override
    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "balance": self.balance}
