"""Initializing a network with the weights of another."""

from collections.abc import Sequence

import numpy as np

from cigt_tf.data.class_names import find_class_indices
from cigt_tf.errors import CigtError
from cigt_tf.layers.base import WeightRole, list_weights
from cigt_tf.model import Trellis, TrellisBlock

_SHAPE_MESSAGE = (
    "The weights cannot be used at another input_size, because a dense layer gets a whole feature "
    "map. Put a pooling layer without a `size` before each, also in routers."
)


def transfer_weights(network: Trellis, source: Trellis) -> None:
    """Copy every weight of `source` that has a counterpart in `network`.

    A block with one unit fills all the units that replace it, so a trellis that is grown from a
    slim network computes the same function. The head is copied for the classes that both have.
    """
    if [block.layers for block in network.spec.blocks] != [b.layers for b in source.spec.blocks]:
        raise CigtError(
            "--init_from needs a run whose blocks have the same layers as this config. For a "
            "backbone, keep its stages, frozen_stages, routed_stages and units."
        )
    if _list_hidden_shapes(network) != _list_hidden_shapes(source):
        raise CigtError(_SHAPE_MESSAGE)
    columns = find_class_indices(network.description.class_names, source.description.class_names)
    for index, (stage, source_stage) in enumerate(zip(network.stages, source.stages, strict=True)):
        count, source_count = len(stage.block.units), len(source_stage.block.units)
        if source_count not in (1, count):
            raise CigtError(
                f"--init_from cannot turn the {source_count} units of block {index} into {count}."
            )
        values = [
            _merge_unit(
                stage.block, unit, _read_unit(source_stage.block, unit % source_count), columns
            )
            for unit in range(count)
        ]
        _assign_units(stage.block, values)
        has_same_router = network.spec.blocks[index].router == source.spec.blocks[index].router
        if stage.router and source_stage.router and has_same_router:
            if stage.router.count_params() != source_stage.router.count_params():
                raise CigtError(_SHAPE_MESSAGE)
            stage.router.set_weights(source_stage.router.get_weights())


def _list_hidden_shapes(network: Trellis) -> list[tuple[int, ...]]:
    """Return those shapes of a unit's weights that do not depend on the classes."""
    weights = (weight for stage in network.stages for weight in list_weights(stage.block.pattern))
    return [
        tuple(getattr(layer, name).shape)[: -1 if role is WeightRole.HEAD else None]
        for layer, name, role in weights
    ]


def _read_unit(block: TrellisBlock, index: int) -> list[np.ndarray]:
    """Return the values that unit `index` computes with, in the order of `list_weights`."""
    unit, weights = block.resolve_unit(index)
    return [weights.read(layer, name).numpy() for layer, name, _ in list_weights(unit)]


def _merge_unit(
    block: TrellisBlock, index: int, source_values: list[np.ndarray], columns: Sequence[int | None]
) -> list[np.ndarray]:
    """Return `source_values`, with the unit's initial head for each class that has no column."""
    is_known, known = [c is not None for c in columns], [c or 0 for c in columns]
    rows = zip(list_weights(block.pattern), source_values, _read_unit(block, index), strict=True)
    return [
        np.where(is_known, value[..., known], initial) if role is WeightRole.HEAD else value
        for (_, _, role), value, initial in rows
    ]


def _assign_units(block: TrellisBlock, values: Sequence[list[np.ndarray]]) -> None:
    """A tied block's base gets the mean of the units' `values`."""
    means = [np.mean(unit_values, 0) for unit_values in zip(*values, strict=True)]
    for (layer, name, _), mean in zip(list_weights(block.pattern), means, strict=True):
        getattr(layer, name).assign(mean)
    for unit, unit_values in zip(block.units, values, strict=True):
        for (layer, name, role), value, mean in zip(
            list_weights(unit), unit_values, means, strict=True
        ):
            is_delta = block.base and role is not WeightRole.STATISTIC
            getattr(layer, name).assign((value - mean) / block.delta_scale if is_delta else value)
