"""The one counter of parameters and multiply-accumulates (MACs)."""

import math

import keras

from cigt_tf.layers.base import BaseLayer, WeightRole, list_weights
from cigt_tf.layers.projection import Projection
from cigt_tf.layers.routing import TrellisBlock


def count_macs(layer: keras.layers.Layer | None, every_unit: bool = False) -> int:
    """Count those of convolutions and dense layers for one sample, padded positions included."""
    if isinstance(layer, TrellisBlock):
        return count_macs(layer.pattern) * (len(layer.units) if every_unit else 1)
    if isinstance(layer, Projection):
        return int(layer.macs)
    sublayers = layer.list_sublayers() if isinstance(layer, BaseLayer) else ()
    return sum(count_macs(sublayer, every_unit) for sublayer in sublayers)


def count_parameters(layer: keras.layers.Layer | None) -> int:
    """Count the weights, frozen or not, without the moving statistics."""
    weights = (
        getattr(owner, name)
        for owner, name, role in list_weights(layer)
        if role is not WeightRole.STATISTIC
    )
    return sum(math.prod(weight.shape) for weight in weights)
