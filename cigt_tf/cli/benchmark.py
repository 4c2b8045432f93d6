"""cigt benchmark"""

import dataclasses
import functools
import json
from pathlib import Path
from typing import TYPE_CHECKING

from cigt_tf.cli.flags import Flags, Invocation
from cigt_tf.cli.formatting import (
    LATENCY_HEADER,
    format_kilobytes,
    format_latency,
    format_microseconds,
)
from cigt_tf.errors import CigtError

if TYPE_CHECKING:
    import numpy as np

    from cigt_tf.inference import Predictor


def run_command(invocation: Invocation) -> None:
    flags = Flags(invocation, "MODEL...")
    flags.add_string(
        "dataset",
        "NAME|PATH",
        "Time on the images that `cigt evaluate` would score. By default, a cascade gets its own "
        "test images, and any other model synthetic ones.",
    )
    flags.add_string("data_dir", "DIR", "Where a named data set's files are.")
    flags.add_boolean("json", "Print one JSON object for each model.")
    values, paths = flags.parse()

    from cigt_tf.console import format_table  # --help does not need these
    from cigt_tf.inference.timing import time_models

    load_images = functools.partial(_load_images, values.dataset, values.data_dir)
    timings = time_models([Path(path).expanduser() for path in paths], images=load_images)
    if values.json:
        for timing in timings:
            print(json.dumps(dataclasses.asdict(timing)))
        return
    count = len(LATENCY_HEADER) if any(len(t.exit_fractions) > 1 for t in timings) else 1
    rows = [
        [
            timing.model,
            format_kilobytes(timing.size_bytes),
            *map(format_microseconds, (timing.median_us, timing.p99_us)),
            *format_latency(timing.mean_us, timing.worst_case_us, timing.exit_fractions)[:count],
        ]
        for timing in timings
    ]
    print(format_table(["Model", "Size", "Median", "p99", *LATENCY_HEADER[:count]], rows))


def _load_images(dataset: str | None, data_dir: str | None, model: Predictor) -> np.ndarray | None:
    from cigt_tf.console import logger
    from cigt_tf.inference.timing import read_timing_images

    if dataset is None and model.card.tier_count == 1:
        return None
    try:
        return read_timing_images(model.load_evaluation_split(dataset, data_dir))
    except CigtError as error:
        if dataset:
            raise
        logger.warning(
            f"{error}\nSo it is timed on synthetic images, whose mean says nothing about real ones."
        )
        return None
