"""Filling a network with the pretrained weights of its backbone."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from cigt_tf.config.backbone import BackboneTable
from cigt_tf.config.network import BackboneSpec
from cigt_tf.layers.base import BaseLayer, find_layers
from cigt_tf.layers.projection import Projection
from cigt_tf.metadata.description import Description, Pretraining
from cigt_tf.model import Trellis
from cigt_tf.training.weight_files import locate_weights

_NORM_NAMES = {
    "scale": "weight",
    "offset": "bias",
    "mean": "running_mean",
    "variance": "running_var",
}


def describe_backbone(description: Description, spec: BackboneSpec | None) -> Description:
    """Add the backbone's mean and credit. Its deviation is folded into the first kernel."""
    if spec is None:
        return description
    table = spec.table
    source = Pretraining(f"https://huggingface.co/{table.name}", table.license, table.sha256)
    return dataclasses.replace(
        description, pixel_mean=table.pixel_mean, pixel_std=1.0, pretraining=source
    )


def load_backbone_weights(network: Trellis, spec: BackboneSpec) -> None:
    """Every unit of a routed block gets the same weights. Routers and heads keep theirs."""
    table, arrays = spec.table, safetensors.numpy.load_file(locate_weights(spec))
    rows = itertools.chain.from_iterable(table.stages[: spec.stages])
    for block_spec, stage in zip(network.spec.blocks, network.stages, strict=True):
        # The deltas of tied units stay zero, but each unit has its own statistics.
        copies = zip(*(unit.steps for unit in stage.block.list_sublayers()), strict=True)
        for _, layers, row in zip(block_spec.layers, copies, rows, strict=False):
            for layer in layers:
                _assign_layer(layer, row, table, arrays, is_delta=layer is not layers[-1])
    stem = next(find_layers(Projection, network.stages[0]))
    stem.kernel.assign(stem.kernel.numpy() / np.resize(table.pixel_std, (stem.kernel.shape[0], 1)))


def _assign_layer(
    layer: BaseLayer,
    row: Mapping[str, Any],
    table: BackboneTable,
    arrays: Mapping[str, np.ndarray],
    is_delta: bool,
) -> None:
    for projection in find_layers(Projection, layer):
        names = row["weights"]
        if isinstance(names, str):
            key = row["type"] if projection is layer else projection.name
            names = [template.format(names) for template in table.weight_names[key]]
        kernel_name, norm_name = names
        for name in ("mean", "variance") if is_delta else _NORM_NAMES:
            getattr(projection.norm, name).assign(arrays[f"{norm_name}.{_NORM_NAMES[name]}"])
        if not is_delta:  # from [outputs, inputs, height, width]
            kernel = arrays[f"{kernel_name}.weight"].transpose(2, 3, 1, 0)
            projection.kernel.assign(kernel.reshape(projection.kernel.shape))
