"""A config with `teacher.layers` trains its teacher first, within the one command."""

import shutil

import numpy as np
import pytest

import cigt_tf
from cigt_tf.runs import Run
from cigt_tf.runs.networks import load_network
from cigt_tf.training.fit import fit_network
from tests.helpers import (
    TINY,
    assert_same_result,
    conv,
    load_training_data,
    raise_sigterm_after,
    run_failing_command,
    write_config,
    write_patterns,
)

LAYERS = [conv(6, pool=2)]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    directory = tmp_path_factory.mktemp("own_teacher")
    settings = {
        "dataset": str(write_patterns(directory / "patterns.npz")),
        "augment": {"shift": 1, "mixup": 0.4},
        "training": {**TINY["training"], "averaging": 0.3},
        "teacher": {"layers": LAYERS, "duration": 7},
    }
    return write_config(directory, {**TINY, **settings})


@pytest.fixture(scope="module")
def distilled(config):
    return cigt_tf.train(config=config, run_dir=config.parent / "distilled")


def test_one_command_does_what_two_would(config, distilled, tmp_path):
    manual_overrides = {"teacher": {}, "network.blocks": [{"layers": LAYERS}], "augment.mixup": 0}
    teacher = cigt_tf.train(
        config=config, epochs=21, overrides=manual_overrides, run_dir=tmp_path / "first"
    )
    student = cigt_tf.train(config=config, teacher=teacher, run_dir=tmp_path / "second")
    assert_same_result(distilled.teacher, teacher)
    assert_same_result(distilled, student)
    assert not student.teacher.path.exists()


def test_fit_network_gives_the_same_weights_without_a_directory(distilled, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = distilled.read_config()
    network = fit_network(config, load_training_data(config.dataset))
    for actual, expected in zip(
        network.get_weights(), load_network(distilled).get_weights(), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("steps", "resumes_at"),
    [(7, "8 of 126"), (125, "126 of 126"), (130, "5 of 18")],
    ids=["in the teacher", "at its last step", "in the student"],
)
def test_it_resumes_where_it_stopped(steps, resumes_at, config, distilled, tmp_path, capsys):
    with raise_sigterm_after(steps) as stop:
        cigt_tf.train(config=config, run_dir=tmp_path / "run")
    assert stop.value.resume_flags == f"--resume --run_dir={tmp_path / 'run'}"
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    assert_same_result(cigt_tf.train(run_dir=moved, resume=True), distilled)
    assert f"Resuming at step {resumes_at}." in capsys.readouterr().err


@pytest.fixture
def all_but_finished(distilled, tmp_path):
    run = Run(shutil.copytree(distilled.path, tmp_path / "run"))
    (run.path / "metrics.json").unlink()
    return run


def test_a_finished_teacher_is_not_trained_again_and_its_time_counts(all_but_finished, capsys):
    teacher = all_but_finished.teacher
    shutil.rmtree(teacher.checkpoints)
    teacher.write_metrics({**teacher.metrics(), "train_seconds": 1e6})
    assert cigt_tf.train(run_dir=all_but_finished, resume=True).metrics()["train_seconds"] >= 1e6
    assert "Epoch" not in capsys.readouterr().err


def test_another_run_in_the_teachers_place_is_rejected(all_but_finished, distilled, capsys):
    shutil.copy(distilled.path / "run.json", all_but_finished.teacher.path)
    assert "teacher was trained with other settings" in run_failing_command(
        capsys, "train", "--resume", all_but_finished.flag
    )


def test_a_short_run_of_the_color_preset_gets_a_teacher_that_has_learned(tmp_path):
    data = write_patterns(tmp_path / "color.npz", shape=(16, 16, 3))
    settings = {"teacher.layers.4.filters": 8, "teacher.layers.5.filters": 8}
    run = cigt_tf.train(
        data, variant="slim", epochs=1, overrides=settings, run_dir=tmp_path / "run"
    )
    assert run.teacher.metrics()["test_accuracy"] == 1


def test_a_starting_point_needs_no_teacher(config, distilled, tmp_path):
    run = cigt_tf.train(config=config, init_from=distilled, epochs=1, run_dir=tmp_path / "run")
    assert run.finished
    assert not run.teacher.path.exists()


def test_layers_that_do_not_fit_are_named_and_leave_no_directory(config, tmp_path, capsys):
    flags = [f"--config={config}", f"--run_dir={tmp_path / 'run'}"]
    assert "teacher.layers" in run_failing_command(
        capsys, "train", *flags, "--set=teacher.layers.0.pool=16"
    )
    assert not (tmp_path / "run").exists()
