"""Networks in a row, of which each passes on only the images that it is not confident of."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any, Self, cast, override

import keras
import tensorflow as tf

from cigt_tf.layers.base import serializable
from cigt_tf.layers.routing import Router
from cigt_tf.layers.weight_sharing import DEFAULT_CONTEXT, CallContext
from cigt_tf.metadata.card import UNKNOWN_THRESHOLD, Card
from cigt_tf.metadata.description import Description
from cigt_tf.metadata.migrations import FORMAT_VERSION, migrate_document
from cigt_tf.metadata.operating_point import OperatingPoint
from cigt_tf.model.network import Inference, Network, Tier
from cigt_tf.model.trellis import Trellis
from cigt_tf.startup import get_versions


@serializable
class Cascade(keras.Model):
    """Runs each tier only on the images of a batch that reach it.

    Args:
        networks: Every tier, the cheapest first. They all take the same images.
        description: The classes, and those images.
        point: The tiers to use, with their thresholds and blend weights.

    Call arguments:
        images: Raw pixels of 0 to 255, [N, height, width, channels].

    Returns:
        A dict of "probabilities" [N, classes] and, where there is such a choice, "routes"
        [N, routers] and "tier" [N]. Any "unknown_score" is the first tier's.
    """

    def __init__(
        self,
        networks: Sequence[Any],
        description: Description,
        point: OperatingPoint,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"name": "cascade", **kwargs, "dtype": "float32", "autocast": False})
        self.networks, self.description, self.point = list(networks), description, point
        self.built = True

    @classmethod
    def from_network(cls, network: Tier) -> Self:
        """Return a cascade of one tier."""
        point = OperatingPoint.for_single_tier(
            0, network.count_macs(), network.precision_thresholds
        )
        return cls([network], network.description, point)

    def select_point(self, point: OperatingPoint) -> Self:
        """Return a cascade of the same networks, at `point`."""
        return type(self)(self.networks, self.description, point)

    def select_tier(self, index: int, every_unit: bool = False) -> Self:
        """Return a cascade that uses only tier `index`. `every_unit` is for its MACs."""
        network = self.networks[index]
        macs, thresholds = network.count_macs(every_unit), network.precision_thresholds
        return self.select_point(OperatingPoint.for_single_tier(index, macs, thresholds))

    def list_tiers(self) -> list[Any]:
        """Return the networks that the point uses."""
        return [self.networks[index] for index in self.point.tiers]

    @property
    def routers(self) -> Sequence[Router]:
        return tuple(router for network in self.list_tiers() for router in network.routers)

    def infer(self, images: tf.Tensor, context: CallContext = DEFAULT_CONTEXT) -> Inference:
        first, *others = self.list_tiers()
        inference = first.infer(images, context)
        if not others:
            return cast(Inference, inference)
        logits = self.point.weights[0][1] * inference.logits
        routing, routes = list(inference.routing), list(inference.routes)
        tiers, margins = tf.zeros(tf.shape(images)[:1], tf.int32), []
        for position, network in enumerate(others, 1):
            excess = tf.reduce_max(tf.nn.softmax(logits), 1) - self.point.thresholds[position - 1]
            has_arrived = tiers == position - 1
            margins.append(tf.where(has_arrived, tf.abs(excess), 1.0))
            is_passed = has_arrived & (excess < 0)
            own_logits, own_routing, own_routes = _infer_rows(network, images, is_passed, context)
            previous_weight, own_weight = self.point.weights[position]
            blended = previous_weight * logits + own_weight * own_logits
            logits = tf.where(is_passed[:, None], blended, logits)
            tiers += tf.cast(is_passed, tf.int32)
            routing, routes = routing + own_routing, routes + own_routes
        return Inference(
            tf.nn.softmax(logits), routing, routes, logits, inference.unknown_scores, tiers, margins
        )

    def build_card(self, layout: str, quantization: str = "float32") -> Card:
        digest = hashlib.sha256(repr(self.description).encode())
        for network in self.networks:
            for weight in network.get_weights():
                digest.update(weight.tobytes())
        has_score = self.list_tiers()[0].scorer and layout not in ("flat", "staged")
        return Card(
            self.description,
            [router.units for router in self.routers],
            self.point.mean_macs,
            layout,
            quantization,
            get_versions(),
            digest.hexdigest()[:32],
            self.point if len(self.networks) > 1 else None,
            self.point.precision_thresholds,
            UNKNOWN_THRESHOLD if has_score else None,
        )

    @override
    def call(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        return self.infer(images).to_outputs()

    @override
    def get_config(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "tiers": [network.get_config() for network in self.networks],
            "description": self.description.to_json(),
            "point": dataclasses.asdict(self.point),
        }

    @classmethod
    @override
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = migrate_document(config, "The model")
        return cls(
            list(map(Trellis.from_config, config["tiers"])),
            Description.from_json(config["description"]),
            OperatingPoint.from_json(config["point"]),
        )


def _infer_rows(
    network: Network, images: tf.Tensor, is_selected: tf.Tensor, context: CallContext
) -> tuple[tf.Tensor, list[tf.Tensor], list[tf.Tensor]]:
    """Return logits, routing and routes for all `images`. Those not selected get routes of -1."""
    rows, count = tf.where(is_selected), tf.shape(images)[0]
    defaults = (
        tf.zeros([count, len(network.description.class_names)]),
        [tf.one_hot(tf.zeros([count], tf.int32), router.units) for router in network.routers],
        [tf.fill([count], -1) for _ in network.routers],
    )

    def scatter(default: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        return tf.tensor_scatter_nd_update(default, rows, values)

    def run_network() -> Any:
        # tf2onnx loses the shape of a tensor that enters a branch, unless it is reshaped there.
        batch = tf.reshape(tf.gather(images, rows[:, 0]), [-1, *images.shape[1:]])
        inference = network.infer(batch, context)
        results = (inference.logits, inference.routing, inference.routes)
        return tf.nest.map_structure(scatter, defaults, results)

    skip_network = functools.partial(tf.nest.map_structure, tf.identity, defaults)
    logits, routing, routes = tf.cond(tf.size(rows) > 0, run_network, skip_network)
    return logits, routing, routes
