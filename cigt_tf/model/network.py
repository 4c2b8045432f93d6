"""The interface of a trained network, which scoring and export work with."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from cigt_tf.layers.novelty import UnknownScorer
from cigt_tf.layers.routing import Router
from cigt_tf.layers.weight_sharing import DEFAULT_CONTEXT, CallContext
from cigt_tf.metadata.description import Description
from cigt_tf.metadata.operating_point import PrecisionThreshold
from cigt_tf.metrics.predictions import Classifier, Prediction


class Inference(NamedTuple):
    """The results for a batch. `routing` and `routes` have an item for each router."""

    probabilities: tf.Tensor  # [N, classes]
    routing: list[tf.Tensor]  # probabilities [N, units]
    routes: list[tf.Tensor]  # [N]
    logits: tf.Tensor | None = None  # a user's own model may have none
    unknown_scores: tf.Tensor | None = None  # [N]
    tiers: tf.Tensor | None = None  # [N], from a cascade of several tiers
    exit_margins: Sequence[tf.Tensor] = ()  # for each threshold, the distance from it, [N]

    def to_outputs(self, as_logits: bool = False) -> dict[str, tf.Tensor]:
        """Return the outputs of an exported model. "routes" and "tier" need such a choice."""
        scores = {"logits": self.logits} if as_logits else {"probabilities": self.probabilities}
        routes = {"routes": tf.stack(self.routes, 1)} if self.routes else {}
        optional = {"tier": self.tiers, "unknown_score": self.unknown_scores}
        return (
            scores | routes | {key: value for key, value in optional.items() if value is not None}
        )


class Network(Protocol):
    description: Description

    @property
    def routers(self) -> Sequence[Router]: ...

    def infer(self, images: tf.Tensor, context: CallContext = DEFAULT_CONTEXT) -> Inference:
        """Run a batch of raw pixels, 0 to 255."""


class Tier(Network, Protocol):
    """A single network."""

    precision_thresholds: Sequence[PrecisionThreshold]
    scorer: UnknownScorer | None

    def count_macs(self, every_unit: bool = False) -> int:
        """For one image: every router, and one unit of each block unless `every_unit`."""

    def get_weights(self) -> list[np.ndarray]: ...


def build_classifier(network: Network, context: CallContext = DEFAULT_CONTEXT) -> Classifier:
    """Trace `network` once for any batch size. Unless `context.constant`, it reads live weights."""
    infer = tf.function(
        lambda images: network.infer(images, context).to_outputs(),
        input_signature=[tf.TensorSpec([None, *network.description.preprocessing.shape], tf.uint8)],
        autograph=False,
    )
    return lambda images: Prediction.from_outputs(infer(images))
