"""One step of approximate training (section 3.1.1 of the paper)."""

import functools
from collections.abc import Callable, Iterator
from typing import override

import keras
import numpy as np
import tensorflow as tf

from cigt_tf.config import Config
from cigt_tf.layers.base import WeightRole, list_weights
from cigt_tf.layers.replicas import count_replicas, sum_over_replicas
from cigt_tf.model import Trellis, information_gain
from cigt_tf.model.trellis import ForwardOutput
from cigt_tf.training import schedules
from cigt_tf.training.epoch_metrics import EpochMetrics
from cigt_tf.training.optimizers import WeightGroup

type Batch = dict[str, tf.Tensor]
type TeacherFunction = Callable[[tf.Tensor], tf.Tensor]  # from pixels of 0-255 to logits


class Trainer(keras.Model):
    """Trains `network` with one optimizer for its units and another for its routers.

    Args:
        network: The network to train.
        config: The recipe.
        steps: The length of the whole training, which the schedules are fitted to.
        precision: The dtype of the activations.
        teacher: The model to distill.
        class_weights: The factor of each class's loss, [classes].
    """

    def __init__(
        self,
        network: Trellis,
        config: Config,
        steps: int,
        precision: str = "float32",
        teacher: TeacherFunction | None = None,
        class_weights: np.ndarray | None = None,
    ) -> None:
        super().__init__(name="trainer")
        self.network, self.config, self.steps = network, config, steps
        self.precision, self.teacher, self.class_weights = precision, teacher, class_weights
        self.epoch_metrics = EpochMetrics([router.units for router in network.routers])
        self.trains_routers = bool(network.routers) and not (
            network.random or network.spec.head_only
        )

        blocks = [stage.block for stage in network.stages]
        declared = (weight for block in blocks for weight in list_weights(block))
        matrices = [
            getattr(layer, name) for layer, name, role in declared if role is WeightRole.MATRIX
        ]
        layers = {"units": blocks} | ({"routers": network.routers} if self.trains_routers else {})
        self.groups = [
            WeightGroup(name, group, matrices, config.training, steps, precision)
            for name, group in layers.items()
        ]

    @functools.cached_property
    def run_step(self) -> Callable[[Iterator[Batch]], tf.Tensor]:
        """A traced function that trains on the iterator's next batch, and returns the loss."""
        return tf.function(self._distribute_step, autograph=False)  # type: ignore[no-any-return]

    def _distribute_step(self, iterator: Iterator[Batch]) -> tf.Tensor:
        strategy, batch = self.distribute_strategy, next(iterator)

        def get_shard(replica: tf.distribute.experimental.ValueContext) -> Batch:
            first, stride = replica.replica_id_in_sync_group, replica.num_replicas_in_sync
            return {name: values[first::stride] for name, values in batch.items()}

        is_distributed = strategy.num_replicas_in_sync > 1
        shards = (
            strategy.experimental_distribute_values_from_function(get_shard)
            if is_distributed
            else batch
        )
        logs = strategy.run(self.train_step, args=(shards,))
        return strategy.experimental_local_results(logs["loss"])[0]

    def list_state_variables(self) -> list[keras.Variable]:
        """Return everything that a step changes: weights, random state, optimizers and metrics."""
        slots = [variable for group in self.groups for variable in group.optimizer.variables]
        return [*self.network.variables, *slots, self.epoch_metrics.totals]

    @override
    def train_step(self, batch: Batch) -> dict[str, tf.Tensor]:
        teacher_logits = self.teacher(batch["images"]) if self.teacher else None
        router_labels = self._compute_router_labels(batch, teacher_logits)
        settings, optimizer = self.config.routing, self.groups[0].optimizer
        with tf.GradientTape() as tape:
            output = self._run_forward(batch)
            class_loss = self._compute_classification_loss(
                batch["labels"], output.logits, teacher_logits
            )
            gains = [information_gain(router_labels, p, settings.balance) for p in output.routing]
            # Every replica computes the whole batch's gain, and their gradients are summed.
            reward = settings.weight * sum(gains) / count_replicas() if self.trains_routers else 0.0
            loss = class_loss - reward
            scaled_loss = optimizer.scale_loss(loss)
        # Routes have no gradient, so routers get only that of the information gain.
        all_gradients = tape.gradient(scaled_loss, [group.weights for group in self.groups])
        loss_scale = optimizer.scale_loss(1.0)
        for group, gradients in zip(self.groups, all_gradients, strict=True):
            group.apply_gradients(gradients, loss_scale)
        self.epoch_metrics.add_step(class_loss, batch["labels"], router_labels, output)
        return {"loss": sum_over_replicas(loss)}

    def _run_forward(self, batch: Batch) -> ForwardOutput:
        progress = tf.cast(self.groups[0].optimizer.iterations, tf.float32) / self.steps
        images, count = batch.get("images"), None
        if "router_images" in batch:
            images, count = tf.concat([images, batch["router_images"]], 0), tf.shape(images)[0]
        is_cached = images is None
        output = self.network.forward(
            tf.cast(
                batch["features"] if is_cached else self.network.normalize(images), self.precision
            ),
            training=True,
            first_stage=self.network.frozen_stage_count if is_cached else 0,
            classified_count=count,
            temperature=schedules.compute_temperature(self.config.routing, progress),
            random_share=schedules.compute_random_share(self.config.routing, progress),
            exploration=self.config.routing.exploration,
        )
        return (
            output
            if count is None
            else output._replace(routing=[p[count:] for p in output.routing])
        )

    def _compute_router_labels(self, batch: Batch, teacher_logits: tf.Tensor | None) -> tf.Tensor:
        if "router_labels" in batch or teacher_logits is None:
            return batch.get("router_labels", batch["labels"])
        weight = self.config.teacher.weight
        return (1 - weight) * batch["labels"] + weight * tf.nn.softmax(teacher_logits)

    def _compute_classification_loss(
        self, labels: tf.Tensor, logits: tf.Tensor, teacher_logits: tf.Tensor | None
    ) -> tf.Tensor:
        """Return this replica's contribution to the mean over the whole batch."""
        smoothing = self.config.training.label_smoothing
        # Keras's cross-entropy adds twenty operations to the step, for moving the class axis.
        targets = (1 - smoothing) * labels + smoothing / labels.shape[-1]
        losses = -tf.reduce_sum(targets * tf.nn.log_softmax(logits), 1)
        if teacher_logits is not None:
            weight, temperature = self.config.teacher.weight, self.config.teacher.temperature
            divergence = _compute_kl_divergence(teacher_logits / temperature, logits / temperature)
            losses = (1 - weight) * losses + weight * temperature**2 * divergence
        if self.class_weights is not None:
            losses *= tf.linalg.matvec(labels, self.class_weights)
        return tf.reduce_sum(losses) / sum_over_replicas(tf.cast(tf.size(losses), tf.float32))

    def apply_weight_averages(self) -> None:
        for group in self.groups:
            group.optimizer.finalize_variable_values(group.weights)


def _compute_kl_divergence(target_logits: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Keras's takes probabilities and clips them, which loses the gradient of confident errors."""
    log_ratios = tf.nn.log_softmax(target_logits) - tf.nn.log_softmax(logits)
    return tf.reduce_sum(tf.nn.softmax(target_logits) * log_ratios, 1)
