"""The commands, as Python functions. Each loads TensorFlow only when it needs it."""

import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cigt_tf.config.budget import Budget, Quantity
from cigt_tf.console import logger
from cigt_tf.data.summary import format_summary, summarize_dataset
from cigt_tf.errors import CigtError, check_paths, check_types
from cigt_tf.files import PathLike, check_encoding
from cigt_tf.runs import Run
from cigt_tf.runs.data import load_run_dataset
from cigt_tf.startup import load_tensorflow
from cigt_tf.training.request import Request, resolve_new_run, resolve_resumed_config

_SMALL_BATCH_PIXELS = 500_000


def train(
    dataset: PathLike | None = None,
    config: PathLike | None = None,
    *,
    variant: str | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    data_dir: PathLike | None = None,
    run_dir: PathLike | None = None,
    resume: bool = False,
    init_from: PathLike | None = None,
    teacher: PathLike | None = None,
    latency: Quantity = None,
    max_latency: Quantity = None,
    size: Quantity = None,
    macs: Quantity = None,
) -> Run | None:
    """Train a network.

    Args:
        dataset: A data set's name, a directory of images, a table or an .npz file.
        config: A preset's name or a YAML file. By default, the preset that suits `dataset`.
        variant: "cigt", or one of the baselines "thick", "slim" and "random".
        epochs: Replaces `training.epochs`.
        seed: Replaces `seed`.
        overrides: Other settings to replace, as in `{"training.learning_rate": 0.05}`.
        data_dir: The directory of a named data set's files.
        run_dir: The run directory. By default, a new one in runs/.
        resume: Continue the run in `run_dir`.
        init_from: A run whose weights to start from.
        teacher: A run or a .keras classifier to distill.
        latency: A limit on the int8 file's mean latency on this machine, as in "200us". With any
            limit, a search chooses the most accurate network that meets them all.
        max_latency: A limit on its slowest path.
        size: A limit on its size, as in "2MB".
        macs: A limit on the MACs of an image, as in "2M".

    Returns:
        The finished run. Of several workers, all but the chief return None.

    Raises:
        CigtError: An argument, a setting or the data is invalid.
    """
    check_paths(config=config, run_dir=run_dir, init_from=init_from, teacher=teacher)
    check_types(bool | numbers.Integral, resume=resume)
    named = {"variant": variant, "training.epochs": epochs, "seed": seed}
    named |= {"init_from": _to_text(init_from), "teacher.path": _to_text(teacher)}
    settings = _merge_settings(dataset, data_dir, overrides, named)
    budget = Budget.parse(latency, macs, max_latency, size)
    run_path = None if run_dir is None else Path(run_dir).expanduser()
    check_encoding(run_path or ".")

    on_cluster = bool(os.environ.get("TF_CONFIG"))
    if on_cluster:  # before the data, which tensorflow-datasets reads with TensorFlow
        load_tensorflow()
        from cigt_tf.training.hardware import join_workers

        join_workers()

    if resume:
        if run_path is None:
            raise CigtError("--resume needs --run_dir, the run to continue.")
        run = Run.open(run_path)
        resumed_config = resolve_resumed_config(run, _to_text(config), settings)
        if run.finished:
            logger.info(f"{run.path} has finished already.")
            return _ensure_report(run)
        request = Request(
            str(run.path / "config.yaml"), resumed_config, load_run_dataset(run, resumed_config)
        )
    else:
        if run_path and not on_cluster:  # the chief may have started to write to it
            Run(run_path).check_unused()
        request = resolve_new_run(_to_text(config), settings, fetch_weights=True)
    logger.info(
        f"Config: {request.name}, variant {request.config.variant}, seed {request.config.seed}."
    )
    logger.info(format_summary(summarize_dataset(request.data)))

    height, width, _ = request.data.preprocessing.shape
    batch_pixels = request.config.training.batch_size * height * width
    load_tensorflow(small_batches=batch_pixels <= _SMALL_BATCH_PIXELS)
    from cigt_tf.training.run import train_run

    if budget and not resume:
        from cigt_tf.search.selection import fit_request_to_budget

        request = fit_request_to_budget(request, settings, budget, may_change_preset=config is None)
    finished = train_run(request, run_path, resume)
    return finished and _ensure_report(finished)


def inspect(
    dataset: PathLike,
    config: PathLike | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    data_dir: PathLike | None = None,
) -> dict[str, Any]:
    """Return what `train` would read, as the JSON object of `cigt inspect --json`.

    The arguments are those of `train`.
    """
    check_types(str | os.PathLike, dataset=dataset)
    check_paths(config=config)
    settings = _merge_settings(dataset, data_dir, overrides, {})
    return summarize_dataset(resolve_new_run(_to_text(config), settings).data)


def _merge_settings(
    dataset: PathLike | None,
    data_dir: PathLike | None,
    overrides: Mapping[str, Any] | None,
    named: Mapping[str, Any],
) -> dict[str, Any]:
    check_paths(dataset=dataset, data_dir=data_dir)
    check_types(Mapping | None, overrides=overrides)
    for key in overrides or ():
        check_types(str, **{"each key of overrides": key})
    named = {"dataset": _to_text(dataset), "data.directory": _to_text(data_dir), **named}
    return {
        **(overrides or {}),
        **{key: value for key, value in named.items() if value is not None},
    }


def _to_text(path: PathLike | None) -> str | None:
    if path is None:
        return None
    check_encoding(path)
    return os.fspath(path)


def _ensure_report(run: Run) -> Run:
    from cigt_tf.report import write_report  # matplotlib is slow to import

    if not run.report.exists():
        write_report(run)
    return run
