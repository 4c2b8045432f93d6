"""Calibrating a trained network on held-out images."""

import dataclasses
from typing import Any, Self

import numpy as np
import scipy  # it imports a subpackage on first use
import tensorflow as tf

from cigt_tf.data.dataset import Split
from cigt_tf.layers.weight_sharing import CONSTANT_CONTEXT
from cigt_tf.metadata.operating_point import PrecisionThreshold, parse_precision_thresholds
from cigt_tf.metrics.calibration import find_precision_thresholds, fit_logit_weights
from cigt_tf.model import Trellis


@dataclasses.dataclass(frozen=True)
class Calibration:
    logit_scale: float
    precision_thresholds: tuple[PrecisionThreshold, ...]

    @classmethod
    def fit(cls, logits: np.ndarray, labels: np.ndarray) -> Self:
        (scale,) = fit_logit_weights(logits[..., None], labels)
        confidences = scipy.special.softmax(scale * logits, 1).max(1)
        return cls(scale, find_precision_thresholds(confidences, logits.argmax(1) == labels))

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        return cls(values["logit_scale"], parse_precision_thresholds(values))

    def apply(self, network: Trellis) -> None:
        """The scale goes into the head's weights, so it costs nothing in inference."""
        for head in network.list_heads():
            head.set_weights([self.logit_scale * weight for weight in head.get_weights()])
        network.precision_thresholds = self.precision_thresholds


def predict_logits(network: Trellis, split: Split) -> np.ndarray:
    compute_logits = tf.function(
        lambda images: network.infer(images, CONSTANT_CONTEXT).logits,
        input_signature=[tf.TensorSpec([None, *network.description.preprocessing.shape], tf.uint8)],
        autograph=False,
    )
    return np.concatenate(list(map(compute_logits, split.iterate_batches())))
