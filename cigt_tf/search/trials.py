"""Ranking candidates by short trials, on images that are in no candidate's test split."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from cigt_tf.config.schema import TeacherSettings
from cigt_tf.console import silence_progress
from cigt_tf.data.dataset import TrainingData
from cigt_tf.data.splits import hold_out
from cigt_tf.training.calibration import predict_logits
from cigt_tf.training.fit import fit_network
from cigt_tf.training.request import Request

_HELD_OUT_FRACTION = 0.25
_EPOCH_FRACTION = 0.1  # for a network from scratch
_MAX_BACKBONE_IMAGES = 1_000
_MAX_SCORED_IMAGES = 5_000


def run_trials(requests: Sequence[Request]) -> Iterator[float]:
    """Yield each one's accuracy on the same images, although their splits can differ."""
    common = functools.reduce(np.intersect1d, (request.data.train.digests for request in requests))
    first = requests[0].data.train
    _, held = hold_out(first.select(np.isin(first.digests, common)), _HELD_OUT_FRACTION, seed=0)
    for request in requests:
        config, split = request.config, request.data.train
        train = split.select(np.isin(split.digests, np.setdiff1d(common, held.digests)))
        scored = split.select(np.isin(split.digests, held.digests)).sample_randomly(
            _MAX_SCORED_IMAGES
        )
        if config.network.backbone:
            train = train.sample_by_class(_MAX_BACKBONE_IMAGES)
        else:
            epochs = max(1, round(_EPOCH_FRACTION * config.training.epochs))
            training = config.training.model_copy(update={"epochs": epochs})
            config = config.model_copy(update={"training": training, "teacher": TeacherSettings()})
        with silence_progress():
            network = fit_network(config, TrainingData(request.data.build_description(), train))
        yield float(np.mean(predict_logits(network, scored).argmax(1) == scored.labels))
