"""A cascade as a run: its tiers, then its curve on images that none of them was trained on."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from cigt_tf.console import logger
from cigt_tf.layers.weight_sharing import CONSTANT_CONTEXT
from cigt_tf.metadata.operating_point import compute_mean_cost
from cigt_tf.metrics.curve import choose_default_point, fit_curve
from cigt_tf.model import Cascade, Trellis
from cigt_tf.model.network import build_classifier
from cigt_tf.runs import Run
from cigt_tf.runs.data import load_ancestry
from cigt_tf.runs.networks import save_network
from cigt_tf.training.calibration import Calibration, predict_logits
from cigt_tf.training.hardware import is_chief
from cigt_tf.training.held_out import HeldOut, choose_held_out
from cigt_tf.training.job import open_run, store_test_score
from cigt_tf.training.request import Request
from cigt_tf.training.tiers import prepare_tiers, train_tiers


class CascadeJob:
    """Builds every tier on construction, so that an error in one leaves no directory behind.

    Args:
        request: A config with tiers, and its data.
        resumed: The directory to resume from.
    """

    def __init__(self, request: Request, resumed: Run | None) -> None:
        if resumed:  # tiers that have yet to start record what their ancestors saw
            request = dataclasses.replace(request, inherited=load_ancestry(request.config).seen)
        self._request, self._settings = request, request.config.cascade
        self._tiers = prepare_tiers(request, resumed)
        self._held_out = choose_held_out(request.config, request.data)
        networks = [getattr(tier, "network", tier) for tier in self._tiers]
        credits = (network.description.pretraining for network in reversed(networks))
        self._description = dataclasses.replace(
            request.data.build_description(), pretraining=next(filter(None, credits), None)
        )

    def execute(self, run: Run | None) -> None:
        with open_run(run, self._request, self._description, []):
            networks = train_tiers(self._tiers, self._settings, run)
            start = time.perf_counter()
            batches = [self._compute_logits(networks, item) for item in self._held_out]
            labels = np.concatenate([item.images.labels for item in self._held_out])
            logits = list(map(np.concatenate, zip(*batches, strict=True)))
            for network, tier_logits in zip(networks, logits, strict=True):  # for a tier alone
                (calibration := Calibration.fit(tier_logits, labels)).apply(network)
                tier_logits *= calibration.logit_scale
            curve = fit_curve(logits, labels, [network.count_macs() for network in networks])
            cascade = Cascade(networks, self._description, choose_default_point(curve))
            logger.info(
                f"On {len(labels):,} held-out images, tiers {list(cascade.point.tiers)} score "
                f"{cascade.point.accuracy:.2%} at {cascade.point.mean_macs:,} MACs, and the last "
                f"tier alone {np.mean(logits[-1].argmax(1) == labels):.2%}."
            )
            if run and is_chief():
                run.write_curve(curve)
                save_network(cascade, run)
                run.write_metrics(self._test_cascade(run, cascade, time.perf_counter() - start))

    def _compute_logits(self, networks: Sequence[Trellis], held_out: HeldOut) -> list[np.ndarray]:
        if held_out.train:
            logger.info(
                f"Cross-validation: training the tiers again on {len(held_out.train):,} images, to "
                f"fit the thresholds on {len(held_out.images):,} others."
            )
            data = self._request.data
            source = dataclasses.replace(
                data.source, splits=data.source.splits | {"train": held_out.train}
            )
            request = dataclasses.replace(
                self._request, data=dataclasses.replace(data, source=source)
            )
            tiers = prepare_tiers(request, None, held_out.retrains_runs)
            networks = train_tiers(tiers, self._settings, None)
        return [predict_logits(network, held_out.images) for network in networks]

    def _test_cascade(self, run: Run, cascade: Cascade, fit_seconds: float) -> dict[str, Any]:
        """Store the test score, and return the content of metrics.json."""
        point, classify = cascade.point, build_classifier(cascade, CONSTANT_CONTEXT)
        data = self._request.data
        test, metrics = store_test_score(run, cascade, classify, data)
        tier_runs = map(run.get_tier, range(len(cascade.networks)))
        seconds = sum(tier.metrics()["train_seconds"] for tier in tier_runs if tier.finished)
        stored = {
            index: network.count_parameters(heads_only=self._settings.shares_weights(index))
            for index, network in enumerate(cascade.networks)
        }
        return metrics | {
            "train_seconds": round(seconds + fit_seconds, 1),
            "parameters": sum(stored.values()),
            "macs_per_image": round(compute_mean_cost(point.path_macs, test.exit_fractions)),
            "worst_case_macs": point.path_macs[-1],
            "exit_fractions": test.exit_fractions,
            "cascade": dataclasses.asdict(point),
        }
