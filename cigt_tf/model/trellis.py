"""The network that a config describes: raw pixels in, class probabilities and routes out."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, override

import keras
import tensorflow as tf

from cigt_tf.config.network import NetworkSpec
from cigt_tf.errors import CigtError
from cigt_tf.layers.base import BaseLayer, Shape, find_layers, serializable
from cigt_tf.layers.composite import Unit
from cigt_tf.layers.normalization import BatchNorm
from cigt_tf.layers.novelty import UnknownScorer
from cigt_tf.layers.projection import Dense
from cigt_tf.layers.routing import Router, TrellisBlock
from cigt_tf.layers.weight_sharing import DEFAULT_CONTEXT, CallContext
from cigt_tf.metadata.description import Description
from cigt_tf.metadata.migrations import FORMAT_VERSION, migrate_document
from cigt_tf.metadata.operating_point import PrecisionThreshold, parse_precision_thresholds
from cigt_tf.model.building import build_layers
from cigt_tf.model.cost import count_macs, count_parameters
from cigt_tf.model.network import Inference


class Stage(BaseLayer):
    """A block, and the router before it if it has more than one unit."""

    def __init__(self, router: Router | None, block: TrellisBlock, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.router, self.block = router, block

    @override
    def list_sublayers(self) -> list[BaseLayer]:
        return [self.router, self.block] if self.router else [self.block]

    @override
    def build(self, input_shape: Shape) -> None:
        for sublayer in self.list_sublayers():
            sublayer.build(input_shape)

    def summarize_cost(self) -> dict[str, int]:
        """A tied unit counts as export folds it, without a base."""
        return {
            "units": len(self.block.units),
            "unit_parameters": count_parameters(self.block.pattern),
            "unit_macs": count_macs(self.block.pattern),
            "router_parameters": count_parameters(self.router),
            "router_macs": count_macs(self.router),
        }


class ForwardOutput(NamedTuple):
    logits: tf.Tensor  # [N, classes]
    routing: list[tf.Tensor]  # for each router, probabilities [N, units]
    routes: list[tf.Tensor]  # for each router, [N]
    features: list[tf.Tensor]  # for each stage, its output


@serializable
class Trellis(keras.Model):
    """A sequence of blocks, with a router before each that has several units.

    Args:
        spec: The blocks. Each unit of the last one gets a classifier head.
        description: The classes, and the images that the network takes.
        random: Route uniformly at random, as the paper's control does.

    Call arguments:
        images: Raw pixels of 0 to 255, [N, height, width, channels].

    Returns:
        A dict of "probabilities" [N, classes] and, where they apply, "routes" [N, routers] and
        "unknown_score" [N].
    """

    def __init__(
        self, spec: NetworkSpec, description: Description, random: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**{"name": "trellis", **kwargs, "dtype": "float32", "autocast": False})
        self.spec, self.description, self.random = spec, description, random
        self.precision_thresholds: Sequence[PrecisionThreshold] = ()  # set by calibration
        self.scorer = UnknownScorer(name="unknown_scorer") if spec.unknown_score else None
        self.stages = [self._create_stage(index) for index in range(len(spec.blocks))]
        height, width, channels = description.preprocessing.shape
        self.input_size = spec.compute_input_size(height, width)
        self.build((None, *self.input_size, channels))
        for block, stage in zip(spec.blocks, self.stages, strict=True):
            for norm in find_layers(BatchNorm, stage.block) if spec.frozen_norms else ():
                norm.trainable = False
            if block.frozen:
                stage.block.trainable = False
        if spec.head_only:
            for layer in (
                layer for stage in self.stages for layer in find_layers(BaseLayer, stage)
            ):
                if layer.weight_roles and layer not in self.list_heads():
                    layer.trainable = False

    def list_heads(self) -> list[Dense]:
        """Return the head of each unit, and of a tied block's base."""
        return [unit.steps[-1] for unit in self.stages[-1].block.list_sublayers()]

    def _create_stage(self, index: int) -> Stage:
        spec, class_count = self.spec.blocks[index], len(self.description.class_names)
        layers = build_layers(spec.layers)
        if index == len(self.spec.blocks) - 1:
            layers.append(Dense(class_count, relu=False, is_head=True, name="head"))
        sharing = (self.spec.tied, self.spec.delta_scale, self.spec.shared_norms)
        block, router = TrellisBlock(Unit(layers), spec.units, *sharing, name="block"), None
        if spec.units > 1:
            router = Router(spec.units, build_layers(spec.router), self.random, name="router")
        return Stage(router, block, name=f"stage_{index}")

    @override
    def build(self, input_shape: Shape) -> None:
        for index, stage in enumerate(() if self.built else self.stages):
            try:
                stage.build(input_shape)
                input_shape = stage.block.compute_output_shape(input_shape)
                if self.scorer and index == 0:
                    self.scorer.build(input_shape)
            except ValueError as error:
                size = "x".join(map(str, self.input_size))
                raise CigtError(
                    f"network.blocks.{index} cannot take images of {size}: {error}. "
                    "Change its layers, or set data.image_size."
                ) from error

    @property
    def routers(self) -> Sequence[Router]:
        return tuple(stage.router for stage in self.stages if stage.router)

    @property
    def frozen_stage_count(self) -> int:
        """The number of leading stages that training does not change."""
        return next(index for index, block in enumerate(self.spec.blocks) if not block.frozen)

    def count_macs(self, every_unit: bool = False) -> int:
        return sum(count_macs(stage, every_unit) for stage in self.stages) + count_macs(self.scorer)

    def count_parameters(self, heads_only: bool = False) -> int:
        if heads_only:
            return len(self.stages[-1].block.units) * count_parameters(self.list_heads()[0])
        costs = (stage.summarize_cost() for stage in self.stages)
        return sum(c["units"] * c["unit_parameters"] + c["router_parameters"] for c in costs)

    def normalize(self, images: tf.Tensor) -> tf.Tensor:
        """Resize raw pixels to `input_size`, and standardize them."""
        mean, deviation = self.description.pixel_mean, self.description.pixel_std
        if isinstance(mean, tuple):  # TFLite subtracts whole rows several times faster than pixels
            mean = tf.constant([mean] * self.input_size[1])
        return (_shrink_images(tf.cast(images, tf.float32), self.input_size) - mean) * (
            1 / deviation
        )

    def resize_input(self, input_size: int | None, description: Description | None = None) -> Self:
        """Return a copy with another `spec.input_size`, which must keep each weight's shape."""
        spec = self.spec.model_copy(update={"input_size": input_size})
        copy = type(self)(spec, description or self.description, self.random)
        copy.set_weights(self.get_weights())
        copy.precision_thresholds = self.precision_thresholds
        return copy

    def forward(
        self,
        features: tf.Tensor,
        context: CallContext = DEFAULT_CONTEXT,
        *,
        training: bool = False,
        first_stage: int = 0,
        classified_count: tf.Tensor | None = None,
        **router_arguments: float | tf.Tensor,
    ) -> ForwardOutput:
        """Run the stages from `first_stage` on.

        Args:
            features: Normalized images, or the output of the stage before `first_stage`.
            context: Passed to every layer.
            training: Sample the routes, and use batch statistics.
            first_stage: The index of the first stage to run.
            classified_count: If given, only this many leading samples enter the last block.
            **router_arguments: Passed to each `Router`.
        """
        arguments = {"training": training, "context": context}
        routing, all_routes, all_features = [], [], []
        for stage in self.stages[first_stage:]:
            routes = None
            if stage.router:
                probabilities, routes = stage.router(features, **arguments, **router_arguments)
                routing.append(probabilities)
                all_routes.append(routes)
            if classified_count is not None and stage is self.stages[-1]:
                features = features[:classified_count]
                routes = None if routes is None else routes[:classified_count]
            features = stage.block(features, routes, **arguments)
            all_features.append(features)
        return ForwardOutput(tf.cast(features, tf.float32), routing, all_routes, all_features)

    def embed_features(self, features: tf.Tensor) -> tf.Tensor:
        """Map the frozen stages' output to the head's input [N, features], through each unit 0."""
        for stage in self.stages[self.frozen_stage_count :]:
            unit, weights = stage.block.resolve_unit(0)
            for layer in unit.steps[: -1 if stage is self.stages[-1] else None]:
                features = layer(features, context=CallContext(weights=weights))
        return tf.reshape(features, [-1, math.prod(features.shape[1:])])

    def infer(
        self, images: tf.Tensor, context: CallContext = DEFAULT_CONTEXT, training: bool = False
    ) -> Inference:
        output = self.forward(self.normalize(images), context, training=training)
        score = self.scorer(output.features[0], context=context) if self.scorer else None
        return Inference(
            tf.nn.softmax(output.logits), output.routing, output.routes, output.logits, score
        )

    def infer_unit(
        self,
        stage: int,
        unit: int,
        inputs: tf.Tensor,
        context: CallContext = DEFAULT_CONTEXT,
        as_logits: bool = False,
    ) -> dict[str, tf.Tensor]:
        """Run one unit of `stage`, on raw pixels or on the previous stage's "features".

        Returns:
            "probabilities" for the last stage, or "logits" with `as_logits`. Otherwise "features",
            and "route" if the next stage has a router.
        """
        inputs = inputs if stage else self.normalize(inputs)
        features = self.stages[stage].block.call_unit(unit, inputs, context)
        if stage == len(self.stages) - 1:
            return {"logits": features} if as_logits else {"probabilities": tf.nn.softmax(features)}
        router = self.stages[stage + 1].router
        return {"features": features} | (
            {"route": router(features, context=context)[1]} if router else {}
        )

    @override
    def call(self, images: tf.Tensor, training: bool = False) -> dict[str, tf.Tensor]:
        return self.infer(images, training=training).to_outputs()

    @override
    def get_config(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "network": self.spec.model_dump(mode="json"),
            "description": self.description.to_json(),
            "random": self.random,
            "precision_thresholds": list(map(dataclasses.asdict, self.precision_thresholds)),
        }

    @classmethod
    @override
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = migrate_document(config, "The model")
        spec = NetworkSpec.model_validate(config["network"])
        network = cls(spec, Description.from_json(config["description"]), config["random"])
        network.precision_thresholds = parse_precision_thresholds(config)
        return network


def _shrink_images(images: tf.Tensor, size: tuple[int, int]) -> tf.Tensor:
    """TFLite has no antialiasing, so pooling does all of the reduction but a factor below 4."""
    source_size = tuple(images.shape[1:3])
    if source_size == size:
        return images
    if (factor := min(source_size[0] // size[0], source_size[1] // size[1]) // 2) > 1:
        images = tf.nn.avg_pool2d(images, factor, factor, "VALID")
    return tf.image.resize(images, size)
