"""Runs and exports that the first release stored, with the results that it gave for them."""

import json
import shutil
import zipfile

import keras
import numpy as np
import pytest

import cigt_tf
from cigt_tf.runs import Run
from cigt_tf.training.request import resolve_new_run
from tests.helpers import FORMAT_1

DATASETS = {
    "untied": "patterns.npz",
    "shared_norms": "patterns.npz",
    "in_teacher": "patterns.npz",
    "photos": "photos",
}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "stored")


def assert_gives_expected(model_path, directory, key="probabilities", tolerance=1e-5):
    expected = np.load(directory / "expected.npz")
    actual = cigt_tf.load(model_path).predict(expected["images"]).probabilities
    np.testing.assert_allclose(actual, expected[key], atol=tolerance)


@pytest.mark.parametrize("name", DATASETS)
def test_a_finished_run_predicts_evaluates_and_reports(name, stored):
    run, expected = Run(stored / name / "finished"), np.load(stored / name / "expected.npz")
    actual = keras.saving.load_model(run.model)(expected["images"])
    np.testing.assert_allclose(actual["probabilities"], expected["probabilities"], atol=1e-5)
    np.testing.assert_array_equal(actual["routes"], expected["routes"])
    score = cigt_tf.load(run).evaluate(stored / "data" / DATASETS[name])
    np.testing.assert_array_equal(score.confusion, run.read_test_score()[0].confusion)
    assert "95% interval" in cigt_tf.train(run_dir=run, resume=True).report.read_text()


@pytest.mark.parametrize("name", DATASETS)
def test_an_interrupted_run_resumes_to_the_same_result(name, stored):
    dataset = stored / "data" / DATASETS[name]
    run = cigt_tf.train(dataset, run_dir=stored / name / "interrupted", resume=True)
    assert_gives_expected(run, stored / name, tolerance=2e-3)
    assert run.metrics()["test_images"] == len(np.load(stored / name / "expected.npz")["labels"])


def test_a_run_with_only_checkpoints_exports_and_resumes(stored):
    directory = stored / "plain"
    assert_gives_expected(directory / "model.keras", directory)
    assert cigt_tf.export_run(directory / "stopped").files[1].label_agreement == 1
    run = cigt_tf.train(directory / "patterns.npz", run_dir=directory / "stopped", resume=True)
    assert_gives_expected(run, directory, tolerance=1e-3)


@pytest.mark.parametrize(
    ("name", "key", "tolerance"),
    [
        ("model.tflite", "probabilities", 1e-5),
        ("saved_model", "probabilities", 1e-5),
        ("staged", "probabilities", 1e-5),
        ("model_int8.tflite", "model_int8.tflite", 0.02),
        ("staged/int8", "staged_int8", 0.02),
    ],
)
def test_exports_give_their_results(name, key, tolerance):
    directory = FORMAT_1 / "photos"
    assert_gives_expected(directory / "finished" / "export" / name, directory, key, tolerance)


def test_a_lone_export_finds_its_test_split(stored, tmp_path):
    lone_path = shutil.copy(stored / "photos/finished/export/model.tflite", tmp_path)
    for path in stored.glob("data/photos/*/*.ppm"):  # format 1 did not read these
        path.unlink()
    score = cigt_tf.load(lone_path).evaluate(stored / "data" / "photos")
    assert score.image_count == Run(stored / "photos" / "finished").metrics()["test_images"]


def test_a_new_export_replaces_the_old_one_and_has_no_image_digests(stored):
    export = cigt_tf.export_run(stored / "photos" / "finished")
    assert_gives_expected(export.folder / "model.tflite", stored / "photos")
    card = json.loads(zipfile.ZipFile(export.folder / "model.tflite").read("cigt.json"))
    assert "sketch" not in card["description"]["provenance"]


def test_as_a_teacher_it_gets_its_own_preprocessing_and_guards_the_test_split(stored):
    teacher, photos = Run(stored / "photos" / "finished"), stored / "data" / "photos"
    overrides = {"dataset": str(photos), "teacher.path": str(teacher.model), "data.test": 0.5}
    teacher.write_config(teacher.read_config().model_copy(update={"dataset": str(photos)}))
    data = resolve_new_run(None, overrides).data
    assert (data.preprocessing.resize, data.preprocessing.levels) == ("crop", None)
    assert not np.isin(data.test.digests, np.load(teacher.path / "seen.npy")).any()
