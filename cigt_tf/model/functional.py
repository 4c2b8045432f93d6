"""A user's functional Keras model, behind the `Network` interface."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from cigt_tf.errors import CigtError
from cigt_tf.layers.base import BaseLayer
from cigt_tf.layers.novelty import UnknownScorer
from cigt_tf.layers.routing import Router
from cigt_tf.layers.weight_sharing import DEFAULT_CONTEXT, CallContext
from cigt_tf.metadata.description import Description
from cigt_tf.metadata.operating_point import PrecisionThreshold
from cigt_tf.model.cost import count_macs
from cigt_tf.model.network import Inference


@dataclasses.dataclass
class FunctionalNetwork:
    """Runs the graph of `model` itself, to pass a `CallContext` to each of our layers.

    Attributes:
        output_key: The output that has the class scores, if `model` returns a dict.
        outputs_logits: Those scores are logits, and not probabilities.
    """

    model: keras.Model
    description: Description
    output_key: str | None
    outputs_logits: bool = False
    precision_thresholds: Sequence[PrecisionThreshold] = ()
    scorer: UnknownScorer | None = None

    def __post_init__(self) -> None:
        for layer in _list_layers(self.model):
            sublayers = layer._flatten_layers(include_self=False)
            if not isinstance(layer, BaseLayer) and any(
                isinstance(s, BaseLayer) for s in sublayers
            ):
                raise CigtError(
                    f"The layer '{layer.name}' calls layers of cigt_tf.model from its own code. "
                    "Only functional models, `keras.Sequential` and `Unit` may contain them."
                )
        if any(router.random for router in self.routers):
            raise CigtError("`model` has a Router with random=True, which cannot be exported.")

    @property
    def routers(self) -> Sequence[Router]:
        return [layer for layer in _list_layers(self.model) if isinstance(layer, Router)]

    def infer(self, images: tf.Tensor, context: CallContext = DEFAULT_CONTEXT) -> Inference:
        router_outputs = {}

        def call_operation(operation: Any, *args: Any, **kwargs: Any) -> Any:
            if graph := get_graph(operation):
                outputs = graph._run_through_graph(args, call_fn=call_operation)
                return outputs[0] if isinstance(outputs, list) and len(outputs) == 1 else outputs
            # Augmentation layers default to training=True.
            if "training" in kwargs or getattr(operation, "_call_has_training_arg", False):
                kwargs["training"] = False
            if isinstance(operation, BaseLayer):
                kwargs["context"] = context
            outputs = operation(*args, **kwargs)
            if isinstance(operation, Router):
                router_outputs[operation] = outputs
            return outputs

        # Our layers fold their own weights. This makes constants of the other layers' too.
        layers = self.model._flatten_layers() if context.constant else ()
        variables = [
            v
            for layer in layers
            if not isinstance(layer, BaseLayer)
            for v in layer._trainable_variables + layer._non_trainable_variables
        ]
        with tf.init_scope():
            values = [(variable, variable.numpy()) for variable in variables]
        with keras.StatelessScope(values), _compute_in_float32(self.model):
            outputs = call_operation(self.model, tf.cast(images, self.model.inputs[0].dtype))
        scores = tf.cast(outputs[self.output_key] if self.output_key else outputs, tf.float32)
        routing, routes = ([router_outputs[router][i] for router in self.routers] for i in (0, 1))
        return Inference(tf.nn.softmax(scores) if self.outputs_logits else scores, routing, routes)

    def count_macs(self, every_unit: bool = False) -> int:
        return sum(
            count_macs(layer, every_unit)
            if isinstance(layer, BaseLayer)
            else _count_keras_macs(layer)
            for layer in _list_layers(self.model)
        )

    def get_weights(self) -> list[np.ndarray]:
        return list(self.model.get_weights())


def get_graph(model: object) -> keras.Function | None:
    """Return the layer graph of a functional or sequential model, and None for anything else."""
    graph = model._functional if isinstance(model, keras.Sequential) else model
    return graph if isinstance(graph, keras.Function) else None


@contextlib.contextmanager
def _compute_in_float32(model: keras.Model) -> Iterator[None]:
    """Suspend mixed precision, for which TFLite has no operators."""
    layers = model._flatten_layers()
    policies = {layer: layer.dtype_policy for layer in layers if "mixed" in layer.dtype_policy.name}
    try:
        for layer in policies:
            layer.dtype_policy = "float32"
        yield
    finally:
        for layer, policy in policies.items():
            layer.dtype_policy = policy


def _list_layers(model: keras.Model) -> Iterator[keras.layers.Layer]:
    for layer in model.layers:
        yield from _list_layers(layer) if get_graph(layer) else [layer]


def _count_keras_macs(layer: keras.layers.Layer) -> int:
    """A convolution or a dense layer uses each kernel value once at each output position."""
    kernel_size = sum(math.prod(weight.shape) for weight in layer.weights if len(weight.shape) > 1)
    return kernel_size and kernel_size * math.prod(keras.tree.flatten(layer.output)[0].shape[1:-1])
