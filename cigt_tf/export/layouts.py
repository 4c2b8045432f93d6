"""The three TFLite layouts of a network or a cascade."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from cigt_tf import files
from cigt_tf.console import logger
from cigt_tf.data.dataset import Split
from cigt_tf.export.conditioning import condition_network
from cigt_tf.export.converter import Feed, convert_function
from cigt_tf.export.flatbuffer import (
    add_label_metadata,
    remove_added_inputs,
    requantize_output,
    write_tflite,
)
from cigt_tf.export.linking import link_tiers
from cigt_tf.export.reference import Reference
from cigt_tf.layers.base import Shape
from cigt_tf.layers.dispatch import Dispatch, UnitCall, branch, select
from cigt_tf.layers.weight_sharing import CONSTANT_CONTEXT, CallContext
from cigt_tf.metadata.card import MANIFEST_NAME, Card
from cigt_tf.metadata.operating_point import OperatingPoint
from cigt_tf.model import Cascade, Trellis
from cigt_tf.model.network import Network

type _Outputs = dict[str, tf.Tensor]
type _Range = tuple[float, float]

_PIXEL_RANGE = (0.0, 255.0)
_INT8_WEIGHTS = ("dynamic", "int8")


def get_layout_path(layout: str, quantization: str) -> Path:
    """Return the file, or for `staged` the directory, relative to the output directory."""
    suffix = [] if quantization == "float32" else [quantization]
    if layout == "staged":
        return Path("staged", *suffix)
    return Path("_".join(["model" if layout == "branch" else "model_flat", *suffix]) + ".tflite")


class TfliteWriter:
    """Writes `cascade` at any point. Each tier is conditioned, calibrated and converted once.

    Args:
        cascade: Its networks must be `Trellis` objects for the staged layout.
        samples: The calibration images. Every tier gets all of them.
    """

    def __init__(self, cascade: Cascade, samples: Split) -> None:
        self.cascade, self.samples = cascade, samples
        self.get_reference = functools.cache(
            lambda i: Reference.compute(cascade.networks[i], samples)
        )
        self._get_network = functools.cache(self._prepare_network)
        self._get_content = functools.cache(self._convert_tier)

    def write_layout(
        self, point: OperatingPoint, directory: Path, layout: str, quantization: str
    ) -> Path:
        """Returns the path that a `Predictor` opens. For `flat`, `point` must have one tier."""
        card = self.cascade.select_point(point).build_card(layout, quantization)
        path, is_linked = directory / get_layout_path(layout, quantization), len(point.tiers) > 1
        if layout == "staged":
            self._write_staged(point, path, card)
            return path
        contents = [self._get_content(i, layout, quantization, is_linked) for i in point.tiers]
        write_tflite(path, link_tiers(contents, point) if is_linked else contents[0], card)
        return path

    def _prepare_network(self, index: int, has_int8_weights: bool) -> Any:
        network, last = self.cascade.networks[index], self.cascade.networks[-1]
        if not (has_int8_weights and network.description.pretraining):
            return network
        input_size = (
            last if network.spec.head_only and network.spec.blocks == last.spec.blocks else network
        ).spec.input_size
        return condition_network(network, self.get_reference(index).images, input_size)

    def _convert_tier(self, index: int, layout: str, quantization: str, as_logits: bool) -> bytes:
        subject = f"tier {index} of " if len(self.cascade.networks) > 1 else ""
        logger.info(f"Converting {subject}the {layout} layout to {quantization}.")
        network = self._get_network(index, quantization in _INT8_WEIGHTS)
        if layout == "flat":
            return _convert_flat(network, self.get_reference(index), quantization)
        return _convert_branch(network, self.get_reference(index), quantization, as_logits)

    def _write_staged(self, point: OperatingPoint, directory: Path, card: Card) -> None:
        logger.info(f"Converting the staged layout to {card.quantization}.")
        tiers = [
            _write_stages(
                self._get_network(index, card.quantization in _INT8_WEIGHTS),
                self.get_reference(index),
                directory,
                card,
                f"tier{position}_" if card.tier_count > 1 else "",
            )
            for position, index in enumerate(point.tiers)
        ]
        listing = {"tiers": tiers} if card.tier_count > 1 else {"blocks": tiers[0]}
        files.write_json(directory / MANIFEST_NAME, card.to_json() | listing)


def _infer_outputs(
    network: Network, dispatch: Dispatch, as_logits: bool, image: tf.Tensor
) -> _Outputs:
    return network.infer(image, CallContext(dispatch, constant=True)).to_outputs(as_logits)


def _get_image_spec(network: Network, quantization: str) -> tf.TensorSpec:
    """For int8 the converter requires a float input, which it changes to uint8 without a cast."""
    dtype = tf.float32 if quantization == "int8" else tf.uint8
    return tf.TensorSpec([1, *network.description.preprocessing.shape], dtype, "image")


def _build_feeds(name: str, values: np.ndarray, value_range: _Range = _PIXEL_RANGE) -> list[Feed]:
    """Return calibration inputs. The first spans `value_range`, which fixes the input's scale."""
    batches = values[:, None].astype(np.float32)
    batches[0].flat[0], batches[0].flat[-1] = value_range
    return [{name: batch} for batch in batches]


def _convert_flat(network: Network, reference: Reference, quantization: str) -> bytes:
    def serve(image: tf.Tensor) -> _Outputs:
        return {"probabilities": _infer_outputs(network, select, False, image)["probabilities"]}

    inputs, feeds = (
        [_get_image_spec(network, quantization)],
        _build_feeds("image", reference.images),
    )
    return add_label_metadata(convert_function(serve, inputs, quantization, feeds))


def _convert_branch(
    network: Network, reference: Reference, quantization: str, as_logits: bool
) -> bytes:
    inputs = [_get_image_spec(network, quantization)]
    if quantization != "int8":
        return convert_function(
            functools.partial(_infer_outputs, network, branch, as_logits), inputs, quantization
        )

    # The converter leaves a branch that calibration never takes in float. So the graph gets
    # inputs that offset each route, and they are removed again after the conversion.
    names = [f"offset_{router}" for router in range(len(network.routers))]
    inputs += [tf.TensorSpec([1], tf.int32, name) for name in names]

    def serve(image: tf.Tensor, *offsets: tf.Tensor) -> _Outputs:
        # Several blocks may use the routes of one router.
        unused = iter(offsets)
        add_offset = functools.cache(lambda routes: routes.deref() + next(unused))

        def branch_with_offset(
            units: Sequence[UnitCall], features: tf.Tensor, routes: tf.Tensor, shape: Shape
        ) -> tf.Tensor:
            return branch(units, features, add_offset(routes.ref()), shape)

        return _infer_outputs(network, branch_with_offset, as_logits, image)

    no_offsets = {name: np.zeros(1, np.int32) for name in names}
    feeds = [feed | no_offsets for feed in _build_feeds("image", reference.images)]
    for router, name in enumerate(names):
        for unit in range(network.routers[router].units):
            for index in reference.select_calibration_images(router, unit):
                if offset := unit - reference.prediction.routes[index, router]:
                    feeds.append(feeds[index] | {name: np.array([offset], np.int32)})
    return remove_added_inputs(convert_function(serve, inputs, quantization, feeds), keep="image")


def _write_stages(
    network: Trellis, reference: Reference, directory: Path, card: Card, prefix: str
) -> list[list[str]]:
    """Write a file for each unit of one tier, and return their names, block by block."""
    quantization, blocks = card.quantization, list[list[str]]()
    inputs, input_range, spec = (
        reference.images,
        _PIXEL_RANGE,
        _get_image_spec(network, quantization),
    )
    stage_outputs = map(np.asarray, network.forward(network.normalize(inputs)).features)
    for index, (stage, outputs) in enumerate(zip(network.stages, stage_outputs, strict=True)):
        # All units of a block share one output scale, so the host passes their bytes on as is.
        output_range = (min(float(outputs.min()), 0.0), max(float(outputs.max()), 1e-3))
        blocks.append(
            [f"{prefix}block{index}_unit{unit}.tflite" for unit in range(len(stage.block.units))]
        )
        for unit, name in enumerate(blocks[-1]):
            serve = functools.partial(
                network.infer_unit,
                index,
                unit,
                context=CONSTANT_CONTEXT,
                as_logits=card.tier_count > 1,
            )
            calibration = inputs
            if stage.router:
                router = network.routers.index(stage.router)
                calibration = inputs[reference.select_calibration_images(router, unit)]
            feeds = _build_feeds(spec.name, calibration, input_range)
            content = convert_function(serve, [spec], quantization, feeds, int8_output=True)
            if quantization == "int8" and stage is not network.stages[-1]:
                content = requantize_output(content, "features", *output_range)
            write_tflite(directory / name, content, card)
        inputs, input_range = outputs, output_range
        spec = tf.TensorSpec([1, *outputs.shape[1:]], tf.float32, "features")
    return blocks
