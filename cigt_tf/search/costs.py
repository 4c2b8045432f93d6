"""The cost of a network's int8 file, measured before any training."""

import dataclasses
import tempfile
from pathlib import Path

import numpy as np

from cigt_tf.config import Config
from cigt_tf.config.budget import Budget
from cigt_tf.data.dataset import Split
from cigt_tf.export.layouts import TfliteWriter
from cigt_tf.inference.timing import generate_synthetic_images, time_models
from cigt_tf.metadata.description import Description
from cigt_tf.model import Cascade, Trellis
from cigt_tf.training.pretrained import describe_backbone

_CALIBRATION_IMAGE_COUNT = 2
_CARD_BYTES = 2_000  # for what training adds to the card


def measure_cost(config: Config, description: Description, budget: Budget) -> Budget:
    """Return the smallest budget that the network meets. MACs alone need no conversion."""
    if size := config.data.image_size:
        preprocessing = dataclasses.replace(description.preprocessing, height=size, width=size)
        description = dataclasses.replace(description, preprocessing=preprocessing)
    # Without `pretraining`, export skips the conditioning, which changes no cost.
    description = dataclasses.replace(
        describe_backbone(description, config.network.backbone), pretraining=None
    )
    network = Trellis(config.network.as_variant(config.variant), description)
    if budget == Budget(macs=budget.macs):
        return Budget(macs=network.count_macs())
    rng = np.random.default_rng(0)
    for weight in network.weights:  # the converter stores equal tensors once
        weight.assign_add(rng.uniform(0, 0.01, weight.shape).astype(np.float32))
    images = generate_synthetic_images(_CALIBRATION_IMAGE_COUNT, description.preprocessing.shape)
    cascade = Cascade.from_network(network)
    writer = TfliteWriter(cascade, Split.from_arrays(images, np.zeros(len(images))))
    with tempfile.TemporaryDirectory() as directory:
        path = writer.write_layout(cascade.point, Path(directory), "branch", "int8")
        (timing,) = time_models([path], seconds_each=0.5)
    return Budget(
        timing.mean_us, network.count_macs(), timing.mean_us, timing.size_bytes + _CARD_BYTES
    )
