"""benchmarks/tables.py, the script that reproduces the paper's tables."""

import csv
import shutil
import subprocess
import sys

import pytest

from cigt_tf.runs import Run
from tests.helpers import ROOT, TINY, write_config, write_patterns


def run_tables_script(directory, *arguments):
    command = [sys.executable, ROOT / "benchmarks" / "tables.py", "--variants=slim"]
    command += ["--seeds=0", *arguments]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=600)


def read_accuracies(path):
    rows = csv.DictReader(path.read_text().splitlines())
    return {row["preset"]: float(row["test_accuracy"]) for row in rows}


@pytest.fixture(scope="module")
def first_sweep(tmp_path_factory):
    """A run that fails, and behind it one that trains."""
    directory = tmp_path_factory.mktemp("sweep")
    write_config(directory, {**TINY, "dataset": "missing.npz"}).rename(directory / "broken.yaml")
    write_config(directory, {**TINY, "dataset": str(write_patterns(directory / "patterns.npz"))})
    return directory, run_tables_script(directory, "broken.yaml", "settings.yaml")


@pytest.fixture
def swept(first_sweep, tmp_path):
    return shutil.copytree(first_sweep[0], tmp_path / "copy")


def test_a_failed_run_is_named_and_does_not_hold_up_the_next(first_sweep):
    directory, result = first_sweep
    assert result.returncode == 1
    assert "missing.npz" in result.stderr
    assert result.stderr.endswith("1 of 2 runs failed.\n")
    accuracy = Run(directory / "runs/tables/settings.yaml-slim-0").metrics()["test_accuracy"]
    assert read_accuracies(directory / "runs/tables/accuracy.csv") == {"settings.yaml": accuracy}
    assert f"| slim | 1 | {100 * accuracy:.2f} |" in result.stdout


def test_a_finished_run_replaces_its_own_row_and_no_other(swept):
    records, run = swept / "old.csv", Run(swept / "runs/tables/settings.yaml-slim-0")
    records.write_text("header\nother,slim,0,0.25,1,1\nsettings.yaml,slim,0,0.125,1,1\n")
    metrics = run.metrics()
    assert run_tables_script(swept, "settings.yaml", f"--records={records}").returncode == 0
    assert read_accuracies(records) == {"other": 0.25, "settings.yaml": metrics["test_accuracy"]}
    assert run.metrics() == metrics


def test_a_changed_recipe_is_rejected_with_the_directory_to_delete(swept):
    training = {**TINY["training"], "learning_rate": 0.01}
    write_config(swept, {**TINY, "training": training})
    result = run_tables_script(swept, "settings.yaml")
    assert (result.returncode, result.stdout) == (1, "")
    assert "slim-0 was trained with other settings: training.learning_rate" in result.stderr


def test_a_mistyped_preset_is_rejected_before_anything_trains(tmp_path):
    result = run_tables_script(tmp_path, "fashion_mnist_sample", "mnist_papr")
    assert "Did you mean 'mnist_paper'" in result.stderr
    assert not list(tmp_path.iterdir())
