"""Measuring the mean latency of a cascade's operating points, without exporting each."""

import dataclasses
import functools
import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cigt_tf.console import logger
from cigt_tf.export.layouts import TfliteWriter
from cigt_tf.inference.timing import time_models
from cigt_tf.metadata.operating_point import OperatingPoint, compute_mean_cost
from cigt_tf.metrics.curve import Cost


def build_latency_function(
    writer: TfliteWriter, curve: Sequence[OperatingPoint], layout: str, quantization: str
) -> Cost:
    """The function weights each path's microseconds by its fraction of the held-out images.

    Its first call times every path of `curve`, in a file whose thresholds force that path.
    """

    @functools.cache
    def time_paths() -> dict[tuple[tuple[int, ...], int], float]:
        logger.info(f"Timing the tiers in {quantization}.")
        points = {point.tiers: point for point in curve}
        keys = [(tiers, position) for tiers in points for position in range(len(tiers))]
        with tempfile.TemporaryDirectory() as directory:
            paths = [
                writer.write_layout(
                    _force_exit(points[tiers], position),
                    Path(directory, str(index)),
                    layout,
                    quantization,
                )
                for index, (tiers, position) in enumerate(keys)
            ]
            timings = time_models(paths, 0.5, writer.samples.sample_randomly(32).read_images())
        return {key: timing.mean_us for key, timing in zip(keys, timings, strict=True)}

    def measure_latency(point: OperatingPoint) -> float:
        keys = itertools.product([point.tiers], range(len(point.tiers)))
        return compute_mean_cost([time_paths()[key] for key in keys], point.exit_fractions)

    return measure_latency


def _force_exit(point: OperatingPoint, position: int) -> OperatingPoint:
    thresholds = (2.0 if index < position else 0.0 for index in range(len(point.thresholds)))
    return dataclasses.replace(point, thresholds=tuple(thresholds))
