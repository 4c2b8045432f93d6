"""Whole runs: what they learn, what they write, and how they stop and resume."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import types
from pathlib import Path

import keras
import numpy as np
import pytest

import cigt_tf
from cigt_tf.cli import main
from cigt_tf.runs import Run
from cigt_tf.runs.networks import load_network
from tests import helpers
from tests.helpers import (
    ROOT,
    TINY,
    assert_same_result,
    run_failing_command,
    write_config,
    write_patterns,
)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    training = {**TINY["training"], "optimizer": "adam", "averaging": 0.3}
    data = str(write_patterns(directory / "patterns.npz"))
    settings = {"dataset": data, "training": training, "data": {"validation": 0.1}}
    return write_config(directory, {**TINY, **settings})


@pytest.fixture(scope="module")
def uninterrupted(tiny):
    return cigt_tf.train(config=tiny, run_dir=tiny.parent / "uninterrupted")


@pytest.fixture(scope="module")
def stopped_once(tiny):
    """A run that got SIGTERM in the middle of its third epoch."""
    with helpers.raise_sigterm_after(11):
        cigt_tf.train(config=tiny, run_dir=tiny.parent / "stopped")
    return tiny.parent / "stopped"


@pytest.fixture
def stopped(stopped_once, tmp_path):
    return Run(shutil.copytree(stopped_once, tmp_path / "run"))


def test_the_first_router_separates_footwear_from_clothing(trained):
    images, labels = helpers.load_sample_test_split()
    first = cigt_tf.load(trained).predict(images).routes[:, 0]
    footwear, clothing = first[np.isin(labels, [5, 7, 9])], first[np.isin(labels, [0, 2, 3, 4, 6])]
    assert abs(footwear.mean() - clothing.mean()) > 0.9


def test_the_run_directory_matches_the_model(trained):
    images, labels = helpers.load_sample_test_split()
    outputs = keras.saving.load_model(trained.model).predict(images, verbose=0)
    metrics, history = trained.metrics(), trained.read_history()
    assert metrics["test_accuracy"] == np.mean(outputs["probabilities"].argmax(1) == labels) > 0.7
    assert metrics["route_counts"] == [
        np.bincount(routes).tolist() for routes in outputs["routes"].T
    ]
    assert [row["epoch"] for row in history] == [1, 2, 3, 4]
    assert sum(history[-1][f"load_2_{unit}"] for unit in range(3)) == pytest.approx(1, abs=1e-5)
    assert 0.4 < history[-1]["ig_1"] <= np.log(2)
    assert len(list(trained.checkpoints.iterdir())) == 3
    assert list((trained.path / "tensorboard").iterdir())


def test_the_script_repeats_a_run_on_a_clean_console(uninterrupted, tmp_path):
    result = helpers.run_python(
        ROOT / "train.py", f"--config={uninterrupted.path}/config.yaml", cwd=tmp_path
    )
    starts = [line.split()[0] for line in result.stderr.splitlines()]
    assert starts == ["Config:", "Data:", "Class", *"012", "Run", "Network:", *["Epoch"] * 3]
    (directory,) = (tmp_path / "runs").iterdir()
    assert result.stdout.endswith(f"python export.py --run_dir=runs/{directory.name}\n")
    assert_same_result(Run(directory), uninterrupted)


def test_an_existing_run_or_directory_is_never_overwritten(uninterrupted, tiny, capsys):
    assert "contains a run already" in run_failing_command(
        capsys, "train", f"--run_dir={uninterrupted.path}"
    )
    assert "not an empty directory" in run_failing_command(
        capsys, "train", f"--run_dir={tiny.parent}"
    )


def test_a_loss_that_turns_nan_stops_the_run(tiny, tmp_path, capsys):
    flags = [f"--config={tiny}", f"--run_dir={tmp_path}", "--set=training.learning_rate=1e30"]
    assert "NaN" in run_failing_command(capsys, "train", *flags, "--set=training.optimizer=sgd")
    assert not Run(tmp_path).finished


def test_a_stopped_run_resumes_to_the_same_result(stopped, uninterrupted, capsys):
    assert len(stopped.read_history()) == 2
    assert main(["train", "--resume", f"--run_dir={stopped.path}"]) == 0
    assert "Resuming at step 12 of 15" in capsys.readouterr().err
    assert_same_result(stopped, uninterrupted)


def test_a_run_stopped_after_its_last_step_reports_the_same_time(stopped, monkeypatch):
    clock = types.SimpleNamespace(perf_counter=itertools.count().__next__)
    monkeypatch.setattr("cigt_tf.training.loop.time", clock)  # each reading takes a second
    metrics = cigt_tf.train(run_dir=stopped, resume=True).metrics()
    (stopped.path / "metrics.json").unlink()
    assert cigt_tf.train(run_dir=stopped, resume=True).metrics() == metrics


def test_a_corrupt_checkpoint_falls_back_to_the_one_before(stopped, uninterrupted, capsys):
    newest = max(stopped.checkpoints.iterdir())
    os.truncate(newest, newest.stat().st_size // 2)
    cigt_tf.train(run_dir=stopped, resume=True)
    assert f"{newest} is corrupt" in capsys.readouterr().err
    assert_same_result(stopped, uninterrupted)


def test_a_killed_run_resumes_to_the_same_result(tiny, uninterrupted, tmp_path):
    run = Run(tmp_path / "run")
    command = [sys.executable, ROOT / "train.py", f"--config={tiny}", f"--run_dir={run.path}"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not list(run.checkpoints.glob("step-*")):
            time.sleep(0.002)
        process.kill()
    assert not run.finished
    assert_same_result(cigt_tf.train(run_dir=run, resume=True), uninterrupted)


def test_a_full_disk_damages_nothing(stopped, uninterrupted, capsys, monkeypatch):
    def fail_with_full_disk(path, **arrays):
        if "state" not in arrays:
            return save(path, **arrays)
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "full")

    save, before = np.savez, sorted(stopped.checkpoints.iterdir())
    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", fail_with_full_disk)
        assert "No space left" in run_failing_command(
            capsys, "train", "--resume", f"--run_dir={stopped.path}"
        )
    assert sorted(stopped.checkpoints.iterdir()) == before
    assert_same_result(cigt_tf.train(run_dir=stopped, resume=True), uninterrupted)


def test_resume_rejects_changes_and_a_second_writer(stopped, tmp_path, capsys):
    def resume(*flags):
        return run_failing_command(capsys, "train", "--resume", f"--run_dir={stopped.path}", *flags)

    assert "training.epochs (3 to 9)" in resume("--epochs=9")
    assert "has changed" in resume(f"--dataset={write_patterns(tmp_path / 'other.npz', seed=1)}")
    with stopped.lock():
        assert "Another process" in resume()
    config = stopped.path / "config.yaml"
    config.write_text(config.read_text().replace("\nseed: 0", "\nseed: 4"))
    assert "seed (0 to 4)" in resume()


def test_a_newer_format_is_rejected(stopped, capsys):
    (stopped.path / "run.json").write_text(json.dumps({"format_version": 99}))
    assert "format version 99" in run_failing_command(capsys, "export", f"--run_dir={stopped.path}")


@pytest.mark.parametrize(("variant", "classes"), [("random", 3), ("thick", 2), ("cigt", 150)])
def test_variants_and_uneven_data_train(variant, classes, tiny, tmp_path, capsys):
    data = write_patterns(tmp_path / "a.npz", 4 * classes, classes=classes)
    settings = {"training.batch_size": 1024, "training.class_weights": "balanced"}
    settings |= {"network.blocks.1.units": 12, "training.optimizer": "sgd"}
    run = cigt_tf.train(data, tiny, variant=variant, overrides=settings, run_dir=tmp_path / "run")
    assert run.metrics()["test_images"] == classes
    assert ("is starved" in capsys.readouterr().err) == (variant != "thick")
    if variant == "random":
        assert [row["ig_1"] for row in run.read_history()] == pytest.approx([0, 0, 0], abs=1e-4)
        assert "is a control" in run_failing_command(capsys, "export", f"--run_dir={run.path}")


def test_fine_tuning_takes_the_earlier_runs_config_and_input_shape(uninterrupted, tmp_path):
    photos = helpers.write_class_directories(tmp_path / "photos", each=10)
    run = cigt_tf.train(photos, init_from=uninterrupted, epochs=10, run_dir=tmp_path / "run")
    description = run.read_description()
    assert (description.class_names, description.preprocessing.shape) == (("cat", "dog"), (8, 8, 1))
    assert run.metrics()["test_accuracy"] == 1
    with pytest.raises(cigt_tf.CigtError, match="image_size cannot change"):
        cigt_tf.train(photos, init_from=uninterrupted, overrides={"data.image_size": 20})


def test_a_resume_outlives_its_starting_point_and_notices_another_teacher(uninterrupted, tmp_path):
    start = shutil.copytree(uninterrupted.path, tmp_path / "start")
    settings = {"data.split_seed": 5, "teacher.weight": 0.5}
    run = cigt_tf.train(
        init_from=start, teacher=start, overrides=settings, run_dir=tmp_path / "run"
    )
    metrics = run.metrics()
    assert (
        metrics["test_images"] < 24
    )  # the rest of this other split was the earlier run's training
    (run.path / "metrics.json").unlink()
    start.rename(tmp_path / "moved")
    with pytest.raises(cigt_tf.CigtError, match="changed settings: the teacher"):
        cigt_tf.train(run_dir=run, resume=True, teacher=run.model)
    resumed = cigt_tf.train(run_dir=run, resume=True, teacher=tmp_path / "moved")
    assert resumed.metrics() == metrics


@contextlib.contextmanager
def start_two_workers(directory, flags, **options):
    """Each trains in a directory of its item, named by its index."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b)]}
    command, workers = [sys.executable, ROOT / "train.py", *flags], []
    with contextlib.ExitStack() as stack:
        for index in range(2):
            (directory / str(index)).mkdir()
            task = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            environment = {**os.environ, "TF_CONFIG": task}
            worker = subprocess.Popen(
                command, cwd=directory / str(index), env=environment, **options
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        yield workers


def test_a_worker_reports_that_the_chief_has_stopped(tiny, tmp_path):
    flags = [f"--config={tiny}", "--epochs=100000"]
    with start_two_workers(tmp_path, flags, stderr=subprocess.PIPE, text=True) as (chief, other):
        assert any(line.startswith("Epoch") for line in chief.stderr)
        chief.terminate()
        messages = other.communicate(timeout=300)[1]
    assert "Error: Another worker has stopped" in messages
    assert "Traceback" not in messages


def test_two_workers_train_as_one_device_does(tiny, tmp_path):
    settings = {"routing.temperature": 1e-9, "routing.weight": 0, "training.optimizer": "sgd"}
    settings["network.blocks.1.layers.0.dropout"] = 0  # now routes and dropout are deterministic
    settings["teacher.layers"] = [helpers.conv(4)]
    flags = [f"--config={tiny}", *(f"--set={key}={value}" for key, value in settings.items())]
    with start_two_workers(tmp_path, flags) as workers:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    assert not list((tmp_path / "1").iterdir())
    together = Run(*(tmp_path / "0" / "runs").iterdir())
    alone = cigt_tf.train(config=tiny, overrides=settings, run_dir=tmp_path / "alone")
    for actual, expected in zip(
        *(load_network(r).get_weights() for r in (together, alone)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
