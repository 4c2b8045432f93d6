"""Training the tiers of a cascade, each as a job of its own."""

import dataclasses
from pathlib import Path

from cigt_tf.config import Config
from cigt_tf.config.schema import CascadeSettings
from cigt_tf.config.tiers import derive_tier_config
from cigt_tf.console import logger
from cigt_tf.data.dataset import Dataset
from cigt_tf.errors import CigtError
from cigt_tf.model import Trellis
from cigt_tf.runs import Run
from cigt_tf.runs.networks import load_network
from cigt_tf.training.distillation import adapt_teacher
from cigt_tf.training.job import Job, execute_job, prepare_job
from cigt_tf.training.request import Request

type PreparedTier = Job | Trellis  # a finished run needs no job


def _resolve_tier_config(cascade: Config, index: int) -> Config:
    """For a finished run, return the config that trains it again on the cascade's images."""
    tier = cascade.cascade.tiers[index]
    if not tier.run:
        return derive_tier_config(cascade, index)
    run = Run.open(Path(tier.run))
    config, size = run.read_config(), max(run.read_description().preprocessing.shape[:2])
    network = config.network.model_copy(update={"input_size": config.network.input_size or size})
    return config.model_copy(update={"network": network, "cascade": CascadeSettings()})


def prepare_tiers(
    request: Request, run: Run | None, retrain_runs: bool = False
) -> list[PreparedTier]:
    """Load or build every tier. With `retrain_runs`, a finished run contributes only its config."""
    settings = request.config.cascade

    def prepare_tier(index: int, initial: Trellis | None = None) -> PreparedTier:
        path = settings.tiers[index].run
        if path and not retrain_runs:
            return _load_finished_tier(Run.open(Path(path)), request.data)
        config = _resolve_tier_config(request.config, index)
        tier_request = dataclasses.replace(request, config=config)
        try:
            return prepare_job(tier_request, run and run.get_tier(index), initial)
        except CigtError as error:
            raise CigtError(f"cascade.tiers.{index}: {error}") from error

    *indices, last_index = range(len(settings.tiers))
    last = prepare_tier(last_index)
    shared = last.network if isinstance(last, Job) else last
    return [
        *(prepare_tier(i, shared if settings.shares_weights(i) else None) for i in indices),
        last,
    ]


def train_tiers(
    tiers: list[PreparedTier], settings: CascadeSettings, run: Run | None
) -> list[Trellis]:
    """The last tier is trained first, since the others may learn from it or share its weights."""

    def train_tier(index: int, last: Trellis | None = None) -> Trellis:
        if not isinstance(job := tiers[index], Job):
            return job
        logger.info(f"Tier {index}, of tiers 0 to {len(tiers) - 1}.")
        config = job.request.config
        if last and settings.shares_weights(index):
            job.network.set_weights(last.get_weights())
        elif (
            last and settings.distill and not (config.network.backbone or settings.tiers[index].run)
        ):
            job = dataclasses.replace(job, teacher=adapt_teacher(last, config, job.data))
        return execute_job(job, run and run.get_tier(index))

    *indices, last_index = range(len(tiers))
    last = train_tier(last_index)
    return [*(train_tier(index, last) for index in indices), last]


def _load_finished_tier(run: Run, data: Dataset) -> Trellis:
    """Return the run's network, changed to take the cascade's images and resize them itself."""
    run.metrics()  # rejects an unfinished run
    network, expected = load_network(run), data.preprocessing
    actual = network.description.preprocessing
    if network.random:
        raise CigtError(f"{run.path} routes at random. It is a control, and cannot be a tier.")
    if network.description.class_names != data.class_names:
        raise CigtError(f"{run.path} cannot be a tier: its classes are not those of the data.")
    if (
        dataclasses.replace(actual, height=expected.height, width=expected.width) != expected
        or actual.height * expected.width != actual.width * expected.height
        or actual.height > expected.height
    ):
        raise CigtError(
            f"{run.path} cannot be a tier: its input must be the cascade's, or a smaller size of "
            f"it.\nExpected: {expected}. Received: {actual}."
        )
    description = dataclasses.replace(network.description, preprocessing=expected)
    input_size = network.spec.input_size or max(actual.height, actual.width)
    return network.resize_input(input_size, description)
