"""Training as a run: a single network or a cascade, in a new or a resumed directory."""

import functools
from collections.abc import Callable
from pathlib import Path

from cigt_tf.errors import Interrupted
from cigt_tf.runs import Run
from cigt_tf.training.cascade import CascadeJob
from cigt_tf.training.hardware import is_chief
from cigt_tf.training.job import execute_job, prepare_job
from cigt_tf.training.request import Request


def train_run(request: Request, run_dir: Path | None, resume: bool) -> Run | None:
    """Train in `run_dir`, or in a new directory. Only the chief returns the run."""
    resumed = Run(run_dir) if resume and run_dir else None
    execute: Callable[[Run | None], object] = (
        CascadeJob(request, resumed).execute
        if request.config.cascade.tiers
        else functools.partial(execute_job, prepare_job(request, resumed))
    )
    run = Run.create(run_dir, request.name) if is_chief() else resumed
    if run and not resume:
        run.check_unused()  # another process may have taken it since the request
    try:
        execute(run)
    except Interrupted as interruption:
        raise Interrupted(interruption.signal_number, run.flag if run else "") from None
    return run if is_chief() else None
