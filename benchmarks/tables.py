"""Train presets x variants x seeds, and write the table of their test accuracies.

    python benchmarks/tables.py mnist_paper fashion_mnist_paper --variants cigt slim --seeds 0 1 2

Each run has a directory and a log in --runs. The same command resumes an interrupted run, and skips
a finished one. Delete its directory to train it again, as when its recipe changes.
"""

import argparse
import csv
import itertools
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from common import format_markdown

from cigt_tf import files
from cigt_tf.config import load_config
from cigt_tf.console import logger
from cigt_tf.errors import CigtError
from cigt_tf.runs import Run

PUBLISHED = Path(__file__).with_name("accuracy.csv")
RUNS = Path("runs/tables")
VARIANTS = ("cigt", "random", "slim", "thick")
# The accuracy, and the millions of MACs by the paper's own count, for each of VARIANTS.
PAPER = {
    "mnist_paper": [(99.40, 1.057), (99.29, 1.057), (99.20, 1.057), (99.25, 4.018)],
    "fashion_mnist_paper": [(92.52, 2.659), (92.09, 2.659), (91.65, 2.606), (92.25, 6.522)],
    "cifar10_paper": [(93.81, 78.8), (92.32, 78.2), (91.76, 78.2), (93.39, 186.8)],
    "cifar10_paper_122": [(93.26, 78.8)],
}
METRICS = ("test_accuracy", "parameters", "macs_per_image")

type Job = tuple[str, str, str]  # the preset, the variant and the seed
type Records = dict[Job, list[str]]


def use_one_thread() -> None:
    os.environ.update(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1", OMP_NUM_THREADS="1")


def get_run(job: Job, directory: Path) -> Run:
    return Run(directory / "-".join(job))


def check_job(job: Job, directory: Path) -> None:
    """Reject an invalid job now, and not hours later when it starts."""
    preset, variant, seed = job
    config, run = load_config(preset, {"variant": variant, "seed": seed}), get_run(job, directory)
    if run.is_initialized and (changes := run.list_changes(config)):
        raise CigtError(
            f"{run.path} was trained with other settings: {', '.join(changes)}. "
            "Delete it to train it again, or give another --runs."
        )


def finish_run(job: Job, directory: Path, data_dir: str | None) -> Run:
    """Train or resume the job's run, unless it has finished."""
    run = get_run(job, directory)
    flags = [
        f"--{name}={value}" for name, value in zip(("config", "variant", "seed"), job, strict=True)
    ]
    flags += [f"--data_dir={data_dir}"] if data_dir else []
    flags += ["--resume"] if run.is_initialized else []
    log = Path(f"{run.path}.log")
    log.parent.mkdir(parents=True, exist_ok=True)
    logger.info(
        f"{run.path} has finished already." if run.finished else f"Training. Follow it in {log}"
    )
    with log.open("a") as stream:
        command = [sys.executable, "-m", "cigt_tf", "train", *flags, f"--run_dir={run.path}"]
        if subprocess.call(command, stdout=stream, stderr=stream):
            raise CigtError("\n  ".join([f"{log} ends:", *log.read_text().splitlines()[-2:]]))
    return run


def format_mean(percents: list[float]) -> str:
    spread = f" ± {statistics.stdev(percents):.2f}" if len(percents) > 1 else ""
    return f"{statistics.mean(percents):.2f}{spread}"


def format_records(records: Records) -> str:
    rows = []
    for (preset, variant), group in itertools.groupby(sorted(records), lambda job: job[:2]):
        accuracy, parameters, macs = zip(*(map(float, records[job]) for job in group), strict=True)
        published = dict(zip(VARIANTS, PAPER.get(preset, ()), strict=False)).get(variant)
        measured = [len(accuracy), format_mean([100 * fraction for fraction in accuracy])]
        cost = [f"{parameters[0]:,.0f}", f"{macs[0] / 1e6:.3f}M"]
        reference = [f"{published[0]:.2f}", f"{published[1]}M"] if published else ["", ""]
        rows.append([f"`{preset}`", variant, *measured, reference[0], *cost, reference[1]])
    header = [
        "Preset",
        "Variant",
        "Seeds",
        "Accuracy, %",
        "Paper's",
        "Parameters",
        "MACs",
        "Paper's",
    ]
    return format_markdown(header, rows)


def read_records(path: Path) -> Records:
    _, *rows = csv.reader(path.read_text().splitlines())
    return {(preset, variant, seed): metrics for preset, variant, seed, *metrics in rows}


def write_records(records: Records, path: Path) -> None:
    """The CSV file, and its table in Markdown beside it."""
    with (
        files.write_atomically(path) as temporary_path,
        temporary_path.open("w", newline="") as stream,
    ):
        rows = [(*job, *metrics) for job, metrics in sorted(records.items())]
        csv.writer(stream, lineterminator="\n").writerows(
            [("preset", "variant", "seed", *METRICS), *rows]
        )
    note = "Written by `tables.py`: the mean over the seeds, ± their standard deviation."
    files.write_text(
        path.with_suffix(".md"), f"# Test accuracy\n\n{note}\n\n{format_records(records)}\n"
    )


def run_sweep(jobs: Sequence[Job], options: argparse.Namespace) -> Records:
    """The metrics of the runs that finish. One that fails does not block the others."""
    path, results = options.records or options.runs / PUBLISHED.name, {}
    pool = ThreadPoolExecutor(options.jobs)
    try:
        runs = {pool.submit(finish_run, job, options.runs, options.data_dir): job for job in jobs}
        for future in as_completed(runs):
            try:
                metrics = future.result().metrics()
            except CigtError as error:
                logger.info(str(error))
                continue
            results[runs[future]] = [str(metrics[name]) for name in METRICS]
            write_records(
                (read_records(path) if path.exists() else {}) | results, path
            )  # other sweeps add rows too
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("presets", nargs="+")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--seeds", nargs="+", default=["0", "1", "2"])
    parser.add_argument("--runs", type=Path, default=RUNS, help=f"by default {RUNS}")
    parser.add_argument("--records", type=Path, help="the CSV to add to, by default in --runs")
    parser.add_argument("--data_dir")
    parser.add_argument("--jobs", type=int, default=1, help="runs in parallel, one thread each")
    options = parser.parse_args()
    if options.jobs > 1:
        use_one_thread()

    jobs = list(dict.fromkeys(itertools.product(options.presets, options.variants, options.seeds)))
    try:
        for job in jobs:
            check_job(job, options.runs)
        results = run_sweep(jobs, options)
    except CigtError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command continues.")
    print(format_records(results))
    if len(results) < len(jobs):
        sys.exit(f"{len(jobs) - len(results)} of {len(jobs)} runs failed.")


if __name__ == "__main__":
    main()
