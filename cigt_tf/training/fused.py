"""Keras's SGD and Muon, with the same updates in far fewer operations.

A trellis has many small variables, so launch overhead dominates an update, and Keras spends up to
ninety operations on each variable. These use TensorFlow's fused kernels, evaluate the schedule
once for a step, and orthogonalize the matrices of a block's units together.
"""

import collections
from collections.abc import Sequence
from typing import Any, override

import keras
import tensorflow as tf

from cigt_tf.layers.replicas import sum_over_replicas

type Tensors = list[tf.Tensor]
type Variables = list[keras.Variable]


class SGD(keras.optimizers.SGD):
    @override
    def _backend_update_step(self, gradients: Tensors, weights: Variables, rate: tf.Tensor) -> None:
        """Each replica updates its own copy of the weights."""
        if not self.momentum:
            super()._backend_update_step(gradients, weights, rate)
            return
        momentum = tf.constant(self.momentum)
        for gradient, weight in zip(sum_over_replicas(gradients), weights, strict=True):
            tf.raw_ops.ResourceApplyKerasMomentum(
                var=weight.handle,
                accum=self.momentums[self._get_variable_index(weight)].handle,
                lr=rate,
                grad=gradient,
                momentum=momentum,
                use_nesterov=self.nesterov,
            )


class Muon(keras.optimizers.Muon):
    """Muon for `matrices`, with Nesterov momentum, and AdamW for the other weights. All decay."""

    def __init__(self, matrices: Sequence[keras.Variable], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._matrix_paths = frozenset(matrix.path for matrix in matrices)

    @override
    def _should_use_adamw(self, variable: keras.Variable) -> bool:
        return variable.path not in self._matrix_paths

    @override
    def _apply_weight_decay(self, weights: Variables) -> None:
        rate = self.learning_rate
        matrix_decay, adam_decay = rate * self.weight_decay, rate * self.adam_weight_decay
        for weight in weights:
            decay = adam_decay if self._should_use_adamw(weight) else matrix_decay
            weight.assign_sub(decay * weight.value)

    @override
    def _backend_update_step(self, gradients: Tensors, weights: Variables, rate: tf.Tensor) -> None:
        """Each replica updates its own copy of the weights."""
        step = tf.cast(self.iterations.value + 1, tf.float32)
        beta_1, beta_2 = tf.constant(self.adam_beta_1), tf.constant(self.adam_beta_2)
        adam = {
            "lr": rate * self.adam_lr_ratio,
            "beta1": beta_1,
            "beta2": beta_2,
            "beta1_power": beta_1**step,
            "beta2_power": beta_2**step,
            "epsilon": tf.constant(self.epsilon),
        }
        by_shape = collections.defaultdict(list)
        for gradient, weight in zip(sum_over_replicas(gradients), weights, strict=True):
            index = self._get_variable_index(weight)
            momentum, velocity = self.momentums[index], self.adam_velocities[index]
            if velocity is None:
                by_shape[weight.shape].append((gradient, momentum, weight))
            else:
                tf.raw_ops.ResourceApplyAdam(
                    var=weight.handle, m=momentum.handle, v=velocity.handle, grad=gradient, **adam
                )
        for group in by_shape.values():
            self._update_matrices(group, rate)

    def _update_matrices(
        self, group: list[tuple[tf.Tensor, keras.Variable, keras.Variable]], rate: tf.Tensor
    ) -> None:
        gradients, momentums, weights = zip(*group, strict=True)
        stacked = tf.stack(gradients)
        updated = stacked + self.momentum * tf.stack([momentum.value for momentum in momentums])
        directions = self.zeropower_via_newtonschulz5(
            stacked + self.momentum * updated, self.ns_steps
        )
        updates = directions * (rate * self.rms_rate * max(weights[0].shape) ** 0.5)
        for momentum, value in zip(momentums, tf.unstack(updated), strict=True):
            momentum.assign(value)
        for weight, update in zip(weights, tf.unstack(updates), strict=True):
            weight.assign_sub(update)
