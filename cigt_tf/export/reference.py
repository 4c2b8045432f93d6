"""The trained model's outputs on sample images, for calibration and verification."""

import dataclasses
from typing import Self

import numpy as np
import tensorflow as tf

from cigt_tf.data.dataset import Split, choose_batch_size
from cigt_tf.metrics.predictions import Prediction
from cigt_tf.model.network import Network

_MIN_BATCH_SIZE = 32
_MIN_CALIBRATION_IMAGES = 32  # for each unit


@dataclasses.dataclass(frozen=True)
class Reference:
    images: np.ndarray
    prediction: Prediction
    routing: list[np.ndarray]  # for each router, probabilities [images, units]
    exit_margins: np.ndarray  # the smallest distance of a confidence from its threshold

    @classmethod
    def compute(cls, network: Network, samples: Split) -> Self:
        def run_batch(images: np.ndarray) -> tuple[Prediction, list[tf.Tensor]]:
            inference = network.infer(images)
            margins = tf.reduce_min([tf.ones(len(images)), *inference.exit_margins], 0)
            return Prediction.from_outputs(inference.to_outputs()), [margins, *inference.routing]

        # Eager execution has a high cost for each call, so even large images go in full batches.
        images = samples.read_images()
        size = max(_MIN_BATCH_SIZE, choose_batch_size(images.shape[1:]))
        batches = np.split(images, range(size, len(images), size))
        predictions, tensors = zip(*map(run_batch, batches), strict=True)
        exit_margins, *routing = map(np.concatenate, zip(*tensors, strict=True))
        return cls(images, Prediction.concatenate(predictions), routing, exit_margins)

    def compute_margins(self) -> np.ndarray:
        """Return, for each image, the smallest margin by which its unit or its tier was chosen."""
        margins = [np.diff(np.sort(values, 1)[:, -2:])[:, 0] for values in self.routing]
        return np.asarray(np.min([self.exit_margins, *margins], 0))

    def select_calibration_images(self, router: int, unit: int) -> np.ndarray:
        """Return the indices of the images routed to `unit`, and of those that come closest."""
        routed = np.flatnonzero(self.prediction.routes[:, router] == unit)
        closest = np.argsort(-self.routing[router][:, unit])[:_MIN_CALIBRATION_IMAGES]
        return np.union1d(routed, closest)
