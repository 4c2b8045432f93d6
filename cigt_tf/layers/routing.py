"""A router chooses a unit for each sample, and a trellis block runs that unit."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self, override

import keras
import tensorflow as tf

from cigt_tf.layers.base import (
    BaseLayer,
    Shape,
    WeightRole,
    find_layers,
    list_weights,
    serializable,
)
from cigt_tf.layers.composite import LayerList, Unit, serialize_layers
from cigt_tf.layers.dispatch import partition_all
from cigt_tf.layers.normalization import BatchNorm
from cigt_tf.layers.projection import Dense
from cigt_tf.layers.replicas import sample_uniform
from cigt_tf.layers.weight_sharing import (
    DEFAULT_CONTEXT,
    CallContext,
    TiedWeights,
    WeightSource,
    call_with_shared_norms,
)


@serializable
class Router(LayerList):
    """Computes p(z|x) of Eq. 6, and one route for each sample.

    Training samples the route from p(z|x), and inference takes the most probable. No gradient
    flows through a route, so a router learns only from a loss on its probabilities.

    Args:
        units: The number of units in the next block, at least 2.
        layers: The layers before the final dense layer, which is added here.
        random: Make p(z|x) uniform, and sample from it in inference too: the paper's control.

    Call arguments:
        features: [N, ...]
        temperature: Divides the logits in training.
        random_share: The fraction of training routes that are uniformly random.
        exploration: The other training routes are sampled at this multiple of `temperature`.
            Above 1, a unit also trains on images that could be misrouted to it.

    Returns:
        Probabilities [N, units] in float32, and routes [N] in int32.
    """

    def __init__(
        self,
        units: int,
        layers: Sequence[keras.layers.Layer] = (),
        random: bool = False,
        **kwargs: Any,
    ) -> None:
        if units < 2:
            raise ValueError(f"`units` must be at least 2. Received: units={units}")
        super().__init__(**kwargs)
        self.units, self.random = units, random
        self.scorer = Unit([*layers, Dense(units, relu=False, name="scores")], name="scorer")

    @override
    def list_sublayers(self) -> list[BaseLayer]:
        return [self.scorer]

    @override
    def build(self, input_shape: Shape) -> None:
        self.scorer.build(input_shape)
        self.seeds = keras.random.SeedGenerator(name="seeds")

    @override
    def compute_output_spec(self, features: Any, **_: Any) -> tuple[Any, Any]:
        batch = features.shape[0]
        return keras.KerasTensor((batch, self.units)), keras.KerasTensor((batch,), "int32")

    @override
    def call(
        self,
        features: tf.Tensor,
        temperature: float | tf.Tensor = 1.0,
        random_share: float | tf.Tensor = 0.0,
        training: bool = False,
        exploration: float = 1.0,
        context: CallContext = DEFAULT_CONTEXT,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        if self.random:
            logits = tf.zeros((tf.shape(features)[0], self.units))
        else:
            logits = tf.cast(self.scorer(features, training=training, context=context), tf.float32)
        probabilities = tf.nn.softmax(logits / temperature if training else logits)
        if not (training or self.random):
            return probabilities, tf.argmax(logits, 1, tf.int32)
        tempered = tf.nn.softmax(tf.stop_gradient(logits) / (temperature * exploration))
        mixture = (1 - random_share) * tempered + random_share / self.units
        uniforms = sample_uniform(tf.shape(logits)[:1], self.seeds)
        is_below = tf.cumsum(mixture[:, :-1], 1) <= uniforms[:, None]
        return probabilities, tf.reduce_sum(tf.cast(is_below, tf.int32), 1)

    @override
    def get_config(self) -> dict[str, Any]:
        return self.build_config("units", "random", layers=serialize_layers(self.scorer.steps[:-1]))


@serializable
class TrellisBlock(BaseLayer):
    """Copies of one unit, of which each sample passes through exactly one.

    In training and in inference, a unit computes only the samples routed to it, and only those
    update its normalization statistics. A unit that gets none has a gradient of zero.

    Args:
        unit: The architecture of each copy.
        count: The number of copies, at least 1.
        tied: Make each copy's weights a shared base plus a delta, which starts at zero.
        delta_scale: The factor of the deltas. Below 1, they learn more slowly.
        shared_norms: Give tied copies the base's batch norms, which then see every sample.

    Call arguments:
        features: [N, ...]
        routes: [N] in int32, from a `Router`. Not needed if `count` is 1.

    Returns:
        For each sample, the output of its unit.
    """

    def __init__(
        self,
        unit: Unit,
        count: int,
        tied: bool = False,
        delta_scale: float = 1.0,
        shared_norms: bool = False,
        **kwargs: Any,
    ) -> None:
        if count < 1:
            raise ValueError(f"`count` must be at least 1. Received: count={count}")
        super().__init__(**kwargs)
        self.tied, self.delta_scale, self.shared_norms = tied, delta_scale, shared_norms

        def copy_unit(name: str) -> Unit:
            return Unit.from_config({**unit.get_config(), "name": name})

        self.units = [copy_unit(f"unit_{index}") for index in range(count)]
        self.base = copy_unit("base") if tied and count > 1 else None

    @property
    def pattern(self) -> Unit:
        """A unit with a complete set of weights. Keras saves it under this name."""
        return self.base or self.units[0]

    @override
    def list_sublayers(self) -> list[Unit]:
        return [*self.units, self.base] if self.base else self.units

    @override
    def build(self, features_shape: Shape) -> None:
        for unit in self.list_sublayers():
            unit.build(features_shape)
        for deltas in self.units if self.base else ():
            self._initialize_deltas(deltas)

    def _initialize_deltas(self, deltas: Unit) -> None:
        for owner, name, role in list_weights(deltas):
            if role is not WeightRole.STATISTIC:
                getattr(owner, name).assign(tf.zeros_like(getattr(owner, name)))
        for layer in find_layers(keras.layers.Layer, deltas):
            if layer.trainable_weights and not isinstance(layer, BaseLayer):
                raise ValueError(f"`tied` needs layers of cigt_tf.model. Received: {layer.name}")
            if self.shared_norms and isinstance(layer, BatchNorm):
                layer.trainable = False  # its weights are unused

    def resolve_unit(self, index: int) -> tuple[Unit, WeightSource]:
        """Return the layers that compute unit `index`, and the weights that they read."""
        if self.base is None:
            return self.units[index], WeightSource()
        shared_types = (BatchNorm,) if self.shared_norms else ()
        return self.base, TiedWeights(self.base, self.units[index], self.delta_scale, shared_types)

    def call_unit(
        self,
        index: int,
        features: tf.Tensor,
        context: CallContext = DEFAULT_CONTEXT,
        training: bool = False,
    ) -> tf.Tensor:
        """Run unit `index` on all of `features`."""
        unit, weights = self.resolve_unit(index)
        return unit(
            features, training=training, context=dataclasses.replace(context, weights=weights)
        )

    @override
    def compute_output_shape(self, features_shape: Shape) -> Shape:
        return self.pattern.compute_output_shape(features_shape)

    @override
    def call(
        self,
        features: tf.Tensor,
        routes: tf.Tensor | None = None,
        context: CallContext = DEFAULT_CONTEXT,
        training: bool = False,
    ) -> tf.Tensor:
        indices = range(len(self.units))
        if len(indices) == 1:
            return self.call_unit(0, features, context, training)
        if training and self.base and self.shared_norms:
            sources = [self.resolve_unit(index)[1] for index in indices]
            return call_with_shared_norms(self.base, sources, features, routes, context)
        shape = self.compute_output_shape(tuple(features.shape))[1:]
        if training:
            units = (functools.partial(self.call_unit, index, training=True) for index in indices)
            padded = [functools.partial(context.call_nonempty, unit) for unit in units]
            return partition_all(padded, features, routes, shape)
        calls = [functools.partial(self.call_unit, index, context=context) for index in indices]
        return context.dispatch(calls, features, routes, shape)

    @override
    def get_config(self) -> dict[str, Any]:
        copies = {"count": len(self.units), "unit": self.units[0].get_config()}
        return self.build_config("tied", "delta_scale", "shared_norms", **copies)

    @classmethod
    @override
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{**config, "unit": Unit.from_config(config["unit"])})
