"""A list of weights with its Keras optimizer."""

import functools
from collections.abc import Sequence

import keras
import tensorflow as tf

from cigt_tf.config.schema import TrainingSettings
from cigt_tf.layers.replicas import count_replicas, sum_over_replicas
from cigt_tf.training import fused
from cigt_tf.training.schedules import LearningRate

# These decay the weights directly. The others get L2 in the gradient, as in PyTorch.
_DECOUPLED = ("adamw", "lion", "muon")


class WeightGroup:
    """The trainable weights of `layers`, and the optimizer that updates them.

    Args:
        name: The optimizer's name, which is part of its checkpoint keys.
        layers: The layers to train.
        matrices: The hidden matrices, which Muon orthogonalizes. It uses AdamW for the rest.
        settings: The optimizer and its hyperparameters.
        steps: The length of the whole training.
        precision: "float16" adds loss scaling, for its small range.
    """

    def __init__(
        self,
        name: str,
        layers: Sequence[keras.layers.Layer],
        matrices: Sequence[keras.Variable],
        settings: TrainingSettings,
        steps: int,
        precision: str,
    ) -> None:
        momentum, decay, library = settings.momentum, settings.weight_decay, keras.optimizers
        constructors = {
            "sgd": functools.partial(fused.SGD, momentum=momentum, nesterov=settings.nesterov),
            "adam": functools.partial(library.Adam, beta_1=momentum),
            "adamw": functools.partial(library.AdamW, beta_1=momentum, weight_decay=decay),
            "rmsprop": functools.partial(library.RMSprop, momentum=momentum),
            "lion": functools.partial(library.Lion, beta_1=momentum, weight_decay=decay),
            "muon": functools.partial(fused.Muon, matrices, momentum=momentum, weight_decay=decay),
        }
        self.optimizer = constructors[settings.optimizer](
            learning_rate=LearningRate(settings, steps),
            name=name,
            use_ema=settings.averaging > 0,
            ema_momentum=1 - 1 / max(settings.averaging * steps, 1),
        )
        if precision == "float16":
            self.optimizer = library.LossScaleOptimizer(self.optimizer, name=f"scaled_{name}")
        self.weights = [weight for layer in layers for weight in layer.trainable_weights]
        self._l2 = 0.0 if settings.optimizer in _DECOUPLED else decay
        self.optimizer.build(self.weights)

    def apply_gradients(self, gradients: list[tf.Tensor], loss_scale: tf.Tensor) -> None:
        """`gradients` are this replica's, of the loss times `loss_scale`."""
        replica_scale = self.optimizer.scale_loss(1.0) / count_replicas()
        if isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer):
            # It checks one replica's gradients for overflow, so each replica gets their mean.
            gradients = [g * (replica_scale / loss_scale) for g in sum_over_replicas(gradients)]
        if self._l2:
            factor = self._l2 * replica_scale
            gradients = [g + factor * w for g, w in zip(gradients, self.weights, strict=True)]
        self.optimizer.apply(gradients, self.weights)
