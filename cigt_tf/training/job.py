"""One network to train: building it and its teacher, fitting them, and storing them as a run."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cigt_tf.config import Config
from cigt_tf.console import logger
from cigt_tf.data.batches.probe import choose_disabled_augmentations
from cigt_tf.data.dataset import Dataset, TrainingData
from cigt_tf.data.scoring import score_split
from cigt_tf.errors import CigtError
from cigt_tf.metadata.description import Description
from cigt_tf.metrics.predictions import Classifier, Prediction
from cigt_tf.metrics.scores import Score
from cigt_tf.model import Cascade, Trellis
from cigt_tf.model.network import build_classifier
from cigt_tf.runs import Run
from cigt_tf.runs.data import write_data_index
from cigt_tf.runs.networks import load_network, save_network
from cigt_tf.startup import get_versions
from cigt_tf.training.callbacks import RunRecorder
from cigt_tf.training.distillation import adapt_teacher, load_teacher
from cigt_tf.training.fit import build_network, derive_teacher_config, fit_network
from cigt_tf.training.hardware import is_chief
from cigt_tf.training.pretrained import describe_backbone
from cigt_tf.training.request import Request
from cigt_tf.training.train_step import TeacherFunction
from cigt_tf.training.transfer import transfer_weights

_MAX_SAMPLES = 512
_MAX_SAMPLE_BYTES = 32_000_000


@dataclasses.dataclass(frozen=True)
class Job:
    """`teacher_job` trains the built-in teacher, which then replaces `teacher`."""

    request: Request
    data: TrainingData
    disabled_augmentations: list[str]
    network: Trellis
    teacher: TeacherFunction | None = None
    teacher_job: Job | None = None


def prepare_job(request: Request, run: Run | None, initial: Trellis | None = None) -> Job:
    """Build every network, so that an error in one leaves no directory behind.

    Args:
        request: The config of a single network, and its data.
        run: The directory to resume from, if it is initialized.
        initial: A network of the same training images to start from, in place of `init_from`.
    """
    config, dataset, train = request.config, request.data, request.data.train
    if initial:
        train = dataclasses.replace(train, leaked=np.ones(len(train), bool))
    # Once there is a checkpoint, a run no longer needs the one that it started from.
    has_weights = bool(run and (run.finished or any(run.checkpoints.glob("step-*"))))
    if config.init_from and not has_weights:
        initial = load_network(Run.open(Path(config.init_from)))
    if run and run.is_initialized:
        data = TrainingData(run.read_description(), train, dataset.validation)
        disabled = run.read_record()["disabled_augmentations"]
    else:
        data = TrainingData(_describe_data(request, initial), train, dataset.validation)
        is_tuned = bool(dataset.source.preset)
        disabled = [] if is_tuned else choose_disabled_augmentations(data, config.augment)
    network = build_network(config, data, load_backbone=not (initial or has_weights))
    if initial:
        transfer_weights(network, initial)
    job = Job(request, data, disabled, network)
    if config.teacher.path:
        return dataclasses.replace(
            job, teacher=load_teacher(Path(config.teacher.path), config, data)
        )
    if config.has_builtin_teacher:
        return dataclasses.replace(job, teacher_job=_prepare_teacher_job(job))
    return job


def execute_job(job: Job, run: Run | None) -> Trellis:
    """Train in `run`, from where it stopped. Without a `run`, nothing is stored or tested."""
    config, teacher = job.request.config, job.teacher
    if run and run.is_initialized and (changes := run.list_changes(config)):
        raise CigtError(
            f"{run.path} was trained with other settings: {', '.join(changes)}. "
            "Delete it to train it again, or restore it from a copy."
        )
    if run and run.finished:
        return load_network(run)
    with open_run(run, job.request, job.data.description, job.disabled_augmentations):
        if job.teacher_job:
            if not (run and run.teacher.finished):
                logger.info("Training the teacher first.")
            trained = execute_job(job.teacher_job, run and run.teacher)
            teacher = adapt_teacher(trained, config, job.data)
        recorders = [RunRecorder(run)] if run else []
        recipe = config.disable_augmentations(job.disabled_augmentations)
        fit_network(recipe, job.data, job.network, teacher, recorders)
        if run and is_chief():
            save_network(job.network, run)
            metrics = recorders[0].summarize_training()
            if run.teacher.finished:
                metrics["train_seconds"] += run.teacher.metrics()["train_seconds"]
            metrics |= _test_network(run, job.network, job.request.data)
            run.write_metrics(metrics)  # this marks the run as finished
    return job.network


@contextlib.contextmanager
def open_run(
    run: Run | None, request: Request, description: Description, disabled_augmentations: list[str]
) -> Iterator[None]:
    """On the chief, lock the directory and write the files that a run starts with."""
    if not (run and is_chief()):
        yield
        return
    config, dataset, is_new = request.config, request.data, not run.is_initialized
    with run.lock():
        if is_new:
            run.check_unused()
            write_data_index(run, dataset, request.inherited)
            fingerprint = dataset.compute_fingerprint()
            run.write_record(config, description, fingerprint, disabled_augmentations)
        run.write_config(config)
        affordable_count = _MAX_SAMPLE_BYTES // math.prod(description.preprocessing.shape)
        sample_count = min(_MAX_SAMPLES, max(16, affordable_count))
        run.write_samples(dataset.train.sample_by_class(sample_count))
        logger.info(f"Run directory: {run.path}")
        yield


def store_test_score(
    run: Run, cascade: Cascade, classify: Classifier, data: Dataset
) -> tuple[Score, dict[str, Any]]:
    """Return the score, and the entries of metrics.json that every run has."""
    unit_counts, point = [router.units for router in cascade.routers], cascade.point
    test = score_split(classify, data.test, data.class_names, unit_counts, len(point.tiers))
    run.write_predictions(test, data.test)
    samples = Prediction.concatenate(map(classify, run.read_samples().iterate_batches()))
    run.write_test_score(test, samples.routes)
    metrics = {f"test_{name}": value for name, value in test.to_json().items()}
    metrics["precision_thresholds"] = [
        dataclasses.asdict(threshold) | test.summarize_threshold(threshold.min_probability)
        for threshold in point.precision_thresholds
    ]
    return test, metrics | {"route_counts": test.route_counts, "versions": get_versions()}


def _describe_data(request: Request, initial: Trellis | None) -> Description:
    description = request.data.build_description()
    if initial:
        mean, deviation = initial.description.pixel_mean, initial.description.pixel_std
        description = dataclasses.replace(description, pixel_mean=mean, pixel_std=deviation)
    return describe_backbone(description, request.config.network.backbone)


def _prepare_teacher_job(student: Job) -> Job:
    config: Config = derive_teacher_config(student.request.config, student.data)
    try:
        network = build_network(config, student.data)
    except CigtError as error:
        raise CigtError(str(error).replace("network.blocks.0", "teacher.layers")) from error
    request = dataclasses.replace(student.request, config=config)
    return dataclasses.replace(student, request=request, network=network)


def _test_network(run: Run, network: Trellis, data: Dataset) -> dict[str, Any]:
    """Store the test score, and return the entries of metrics.json that describe `network`."""
    classify, unit_counts = build_classifier(network), [router.units for router in network.routers]
    test, metrics = store_test_score(run, Cascade.from_network(network), classify, data)
    for router, unit in test.find_starved_units():
        logger.warning(
            f"Unit {unit} after router {router + 1} is starved: "
            f"{test.route_counts[router][unit]} of {len(data.test):,} test images reach it. "
            "Use fewer units, or raise routing.balance."
        )
    if data.validation:
        accuracy = score_split(classify, data.validation, data.class_names, unit_counts).accuracy
        best = max([accuracy, *(row["validation_accuracy"] for row in run.read_history())])
        metrics |= {"validation_accuracy": accuracy, "best_validation_accuracy": best}
    return metrics | {
        "parameters": network.count_parameters(),
        "macs_per_image": network.count_macs(),
        "blocks": [stage.summarize_cost() for stage in network.stages],
    }
