"""Which weights a layer computes with, and on which samples.

Layers have no modes: a block passes all of that down in a `CallContext`. A tied convolution with a
shared norm trains as follows.

1. `call_with_shared_norms` sorts the batch by route, and calls the block's base unit once.
2. The base's convolution hands its linear map to `CallContext.apply_per_unit`, which splits the
   batch and applies the map to each unit's samples, with that unit's `TiedWeights`.
3. The map gets its kernel from `TiedWeights.read`: the base's, plus the unit's scaled delta.
4. The sub-batches are concatenated, so the base's norm sees the whole batch.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import override

import tensorflow as tf

from cigt_tf.layers.base import BaseLayer, WeightRole, find_layers
from cigt_tf.layers.dispatch import Dispatch, partition


class WeightSource:
    """Gives each layer its own variables."""

    def get_state_owner[T: BaseLayer](self, layer: T) -> T:
        """Return the layer whose moving statistics and random state `layer` uses."""
        return layer

    def read(self, layer: BaseLayer, name: str) -> tf.Tensor:
        """Return the value that `layer` computes with for its weight `name`."""
        return tf.convert_to_tensor(getattr(self.get_state_owner(layer), name))


class TiedWeights(WeightSource):
    """Gives the layers of `base` the weights of one unit: base + `delta_scale` * delta.

    Args:
        base: The unit that is called.
        deltas: A unit of the same structure, which has the deltas and its own statistics.
        delta_scale: The factor of the deltas.
        shared_types: Layers of these types use the variables of `base` alone.
    """

    def __init__(
        self, base: BaseLayer, deltas: BaseLayer, delta_scale: float, shared_types: tuple[type, ...]
    ) -> None:
        pairs = zip(find_layers(BaseLayer, base), find_layers(BaseLayer, deltas), strict=True)
        self._owners = {layer: own for layer, own in pairs if not isinstance(layer, shared_types)}
        self._delta_scale = delta_scale

    @override
    def get_state_owner[T: BaseLayer](self, layer: T) -> T:
        return self._owners.get(layer, layer)

    @override
    def read(self, layer: BaseLayer, name: str) -> tf.Tensor:
        is_delta = layer in self._owners and layer.weight_roles[name] is not WeightRole.STATISTIC
        value = super().read(layer, name)
        return getattr(layer, name) + self._delta_scale * value if is_delta else value


type LayerCall = Callable[[tf.Tensor, CallContext], tf.Tensor]


@dataclasses.dataclass(frozen=True)
class CallContext:
    """The `context` argument of every layer's `call`.

    Attributes:
        dispatch: How a block sends samples to its units in inference.
        constant: Fold the weights while tracing inference, so that the graph reads no variable.
        weights: Where layers read their weights.
        sample_mask: 0 if the batch is only a padding sample, and otherwise 1.
        sub_batches: For a batch that is sorted by route, each unit's sample count and weights.
    """

    dispatch: Dispatch = partition
    constant: bool = False
    weights: WeightSource = dataclasses.field(default_factory=WeightSource)
    sample_mask: float | tf.Tensor = 1.0
    sub_batches: tuple[tf.Tensor, Sequence[WeightSource]] | None = None

    def evaluate_weights(
        self, compute: Callable[[WeightSource], Sequence[tf.Tensor]]
    ) -> Sequence[tf.Tensor]:
        """Return `compute(self.weights)`, as graph constants if `self.constant`."""
        if not self.constant:
            return compute(self.weights)
        with tf.init_scope():
            arrays = [tensor.numpy() for tensor in compute(self.weights)]
        return list(map(tf.constant, arrays))

    def apply_per_unit(self, call: LayerCall, inputs: tf.Tensor) -> tf.Tensor:
        """Apply `call` to each sub-batch with its unit's weights, or to all of `inputs` at once."""
        if self.sub_batches is None:
            return call(inputs, self)
        sizes, sources = self.sub_batches
        contexts = (dataclasses.replace(self, weights=s, sub_batches=None) for s in sources)
        pairs = zip(contexts, tf.split(inputs, sizes, num=len(sources)), strict=True)
        return tf.concat([context.call_nonempty(call, batch) for context, batch in pairs], 0)

    def call_nonempty(self, call: LayerCall, inputs: tf.Tensor) -> tf.Tensor:
        """Apply `call`, after padding empty `inputs` with one masked sample of zeros.

        On an empty batch, oneDNN's convolutions return the wrong shape and its pooling gradient
        aborts the process. Nor can the call be skipped: its norms must join the other replicas'.
        """
        count = tf.shape(inputs)[0]
        padding = tf.cast(count == 0, tf.int32)
        # Padding by zero and slicing everything copy no data.
        padded = tf.pad(inputs, [[0, padding]] + [[0, 0]] * (inputs.shape.rank - 1))
        mask = self.sample_mask * tf.cast(1 - padding, tf.float32)
        padded = tf.ensure_shape(padded, [None, *inputs.shape[1:]])
        outputs = call(padded, dataclasses.replace(self, sample_mask=mask))
        return tf.slice(outputs, [0] * outputs.shape.rank, [count, *outputs.shape[1:]])


DEFAULT_CONTEXT = CallContext()
CONSTANT_CONTEXT = CallContext(constant=True)


def call_with_shared_norms(
    base: BaseLayer,
    sources: Sequence[WeightSource],
    features: tf.Tensor,
    routes: tf.Tensor,
    context: CallContext,
) -> tf.Tensor:
    """Train all units of a block in one call of `base`, and restore the order of the samples."""
    split = functools.partial(tf.dynamic_partition, partitions=routes, num_partitions=len(sources))
    indices = split(tf.range(tf.shape(routes)[0]))
    sizes = tf.stack([tf.size(unit_indices) for unit_indices in indices])
    context = dataclasses.replace(context, sub_batches=(sizes, sources))
    outputs = base(tf.concat(split(features), 0), training=True, context=context)
    ordered = tf.dynamic_stitch(indices, tf.split(outputs, sizes, num=len(sources)))
    return tf.ensure_shape(ordered, outputs.shape)
