"""Functions that send each sample through its unit. They all give the same result.

Each takes the units, `features` [N, ...], `routes` [N], and the shape of one sample's output.
"""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from cigt_tf.layers.base import Shape

type UnitCall = Callable[[tf.Tensor], tf.Tensor]
type Dispatch = Callable[[Sequence[UnitCall], tf.Tensor, tf.Tensor, Shape], tf.Tensor]

_MAX_UNITS_PER_SEARCH = 8


def partition_all(
    units: Sequence[UnitCall], features: tf.Tensor, routes: tf.Tensor, shape: Shape
) -> tf.Tensor:
    """Call every unit on its own samples, even if it has none, and restore their order."""
    indices = tf.dynamic_partition(tf.range(tf.shape(routes)[0]), routes, len(units))
    batches = tf.dynamic_partition(features, routes, len(units))
    outputs = [unit(batch) for unit, batch in zip(units, batches, strict=True)]
    return tf.ensure_shape(tf.dynamic_stitch(indices, outputs), [None, *shape])


def partition(
    units: Sequence[UnitCall], features: tf.Tensor, routes: tf.Tensor, shape: Shape
) -> tf.Tensor:
    """Like `partition_all`, but skip each unit that has no sample."""

    def call_if_nonempty(unit: UnitCall, batch: tf.Tensor) -> tf.Tensor:
        make_empty = functools.partial(tf.zeros, (0, *shape), batch.dtype)
        return tf.cond(tf.shape(batch)[0] > 0, lambda: unit(batch), make_empty)

    calls = [functools.partial(call_if_nonempty, unit) for unit in units]
    return partition_all(calls, features, routes, shape)


def branch(
    units: Sequence[UnitCall], features: tf.Tensor, routes: tf.Tensor, shape: Shape
) -> tf.Tensor:
    """For one sample: a binary search in nested `tf.cond`, which TFLite converts to `IF`.

    On each invocation, TFLite prepares every branch below an `IF` that it enters. Many units
    therefore form several small searches in sequence, of which a sample enters one.
    """
    route = tf.reshape(routes, [])

    def search_units(start: int, end: int) -> tf.Tensor:
        if end - start == 1:
            return units[start](features)
        middle = (start + end) // 2
        return tf.cond(
            route < middle, lambda: search_units(start, middle), lambda: search_units(middle, end)
        )

    if len(units) <= _MAX_UNITS_PER_SEARCH:
        return search_units(0, len(units))
    size, result = round(len(units) ** 0.5), tf.zeros((1, *shape))
    for start in range(0, len(units), size):
        search = functools.partial(search_units, start, min(start + size, len(units)))
        is_in_range = (route >= start) & (route < start + size)  # tflite-micro has no FLOOR_DIV
        result = tf.cond(is_in_range, search, functools.partial(tf.identity, result))
    return result


def select(
    units: Sequence[UnitCall], features: tf.Tensor, routes: tf.Tensor, shape: Shape
) -> tf.Tensor:
    """For one sample: run every unit and gather one output, which needs no control flow."""
    return tf.gather(tf.concat([unit(features) for unit in units], 0), routes)
