"""evaluate, predict, benchmark and report."""

import csv
import html
import json
import re
import shutil

import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
from PIL import Image

import cigt_tf
from cigt_tf.errors import CigtError
from cigt_tf.metrics.scores import Score
from cigt_tf.report.diagram import list_top_classes
from cigt_tf.runs.directory import quote_argument
from cigt_tf.spreadsheets import escape_formula
from tests.helpers import load_sample_test_split, run_command, run_failing_command, run_python


@pytest.fixture
def lone_file(exported, tmp_path):
    return shutil.copy(exported.folder / "model.tflite", tmp_path / "lone.tflite")


@pytest.fixture
def photos(tmp_path):
    directory = tmp_path / "photos"
    directory.mkdir()
    for index, image in enumerate(load_sample_test_split()[0][:40]):
        Image.fromarray(image[..., 0]).save(directory / f"{index:02}.png")
    (directory / "notes.txt").write_text("words")
    return directory


def test_per_class_metrics():
    rows = Score(["a", "b", "c"], np.array([[3, 1, 0], [2, 4, 0], [0, 0, 0]]), []).per_class()
    assert [rows[0][key] for key in ("precision", "recall", "f1")] == pytest.approx(
        [0.6, 0.75, 2 / 3]
    )
    assert rows[2] == {"class": "c", "images": 0, "precision": 0, "recall": 0, "f1": 0}


def test_every_format_evaluates_and_predicts_alike(trained, exported, lone_file, photos, capsys):
    trained_metrics, images = trained.metrics(), load_sample_test_split()[0][:40]
    expected = cigt_tf.load(trained.model).predict(images)
    for model in (trained.path, exported.folder / "saved_model", lone_file):
        metrics = json.loads(run_command(capsys, "evaluate", model, "--json"))
        assert metrics["accuracy"] == pytest.approx(trained_metrics["test_accuracy"], abs=0.001)
        assert metrics["macs_per_image"] == trained_metrics["macs_per_image"]
        predictions = list(
            map(json.loads, run_command(capsys, "predict", model, photos, "--json").splitlines())
        )
        assert [prediction["routes"] for prediction in predictions] == expected.routes.tolist()
        probabilities = [prediction["probability"] for prediction in predictions]
        assert probabilities == pytest.approx(expected.probabilities.max(1), abs=1e-4)


def test_commands_on_tflite_never_import_tensorflow(lone_file, photos):
    script = f"""
import sys
from cigt_tf.cli import main
model = {str(lone_file)!r}
commands = ["predict", model, {str(photos)!r}], ["evaluate", model], ["benchmark", model]
print([main(command) for command in commands], "tensorflow" in sys.modules)
"""
    result = run_python("-c", script)
    assert result.stdout.splitlines()[-1] == "[0, 0, 0] False"
    assert result.stderr.count("\n") == 1  # which images are scored, and no runtime's noise


def test_an_unreadable_image_is_named_and_the_rest_are_written(
    lone_file, photos, capsys, monkeypatch
):
    monkeypatch.chdir(photos)
    (photos / "00.png").rename(photos / "=1+1, 犬.png")
    (photos / "broken.jpg").write_text("words")
    assert "1 of 41" in run_failing_command(capsys, "predict", lone_file, ".", "--csv=../out.csv")
    with open("../out.csv", encoding="utf-8-sig", newline="") as stream:
        paths = [row["path"] for row in csv.DictReader(stream)]
    assert (len(paths), paths[-1]) == (40, "'=1+1, 犬.png")
    assert "is not from this command" in run_failing_command(
        capsys, "predict", lone_file, ".", "--csv=notes.txt"
    )
    assert [escape_formula(text) for text in ("@a", " -1", "a-b")] == ["'@a", "' -1", "a-b"]


def test_third_party_files_are_timed_but_not_used(lone_file, tmp_path, capsys):
    double = tf.function(lambda x: 2 * x).get_concrete_function(tf.TensorSpec([1, 4]))
    third_party = tmp_path / "third_party.tflite"
    third_party.write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([double]).convert())
    rows = list(
        map(
            json.loads,
            run_command(capsys, "benchmark", third_party, lone_file, "--json").splitlines(),
        )
    )
    assert [row["size_bytes"] for row in rows] == [
        third_party.stat().st_size,
        lone_file.stat().st_size,
    ]
    assert "not exported by cigt-tf" in run_failing_command(capsys, "evaluate", third_party)


def test_the_benchmark_reports_percentiles_of_the_durations(lone_file, capsys, monkeypatch):
    def record_durations(subject, _):
        subject.durations = [*range(100), 10_000]

    monkeypatch.setattr("cigt_tf.inference.timing._Subject.measure", record_durations)
    row = json.loads(run_command(capsys, "benchmark", lone_file, "--json"))
    assert (row["median_us"], row["p99_us"], row["mean_us"]) == (50, 99, 49.5)


def test_invalid_input_is_named(lone_file, tmp_path, capsys):
    assert "Did you mean 'lone.tflite'" in run_failing_command(
        capsys, "evaluate", tmp_path / "lon.tflite"
    )
    assert "PATH is missing" in run_failing_command(capsys, "predict", lone_file)
    assert "Did you mean 'predict'" in run_failing_command(capsys, "predikt")
    with pytest.raises(CigtError, match="uint8"):
        cigt_tf.load(lone_file).predict(np.zeros((1, 28, 28, 1)))
    lone_file.write_bytes(lone_file.read_bytes()[:999])
    assert "cannot be read as a TFLite model" in run_failing_command(capsys, "benchmark", lone_file)


@pytest.mark.parametrize(
    ("counts", "lines"),
    [
        ([0, 1, 3], [("c", 0.75), ("b", 0.25)]),
        ([5, 1, 1, 1, 1, 1, 0], [("a", 0.5), *((name, 0.1) for name in "bcdef")]),
        ([3, *[1] * 7], [("a", 0.3), *((name, 0.1) for name in "bcde"), ("3 others", 0.3)]),
        ([999, 1], [("a", 0.999)]),
        ([0, 0], []),
    ],
)
def test_a_drawn_unit_accounts_for_all_its_classes(counts, lines):
    actual = list_top_classes(np.array(counts), "abcdefgh")
    assert [(name, round(fraction, 6)) for name, fraction in actual] == lines


def test_the_report_is_self_contained_and_keeps_names_as_text(run_copy, capsys):
    record, names = (
        json.loads((run_copy / "run.json").read_text()),
        ["<script>a</script>", r"$\犬$"],
    )
    record["description"]["class_names"][:2] = names
    (run_copy / "run.json").write_text(json.dumps(record))
    shutil.rmtree(run_copy / "figures")
    assert run_command(capsys, "report", run_copy) == f"{run_copy / 'report.html'}\n"
    page = (run_copy / "report.html").read_text()
    assert "<script" not in page
    assert all(html.escape(name) in page for name in names)
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * (5 + 24)
    assert len(list(run_copy.glob("figures/*.png"))) == 5


@pytest.mark.parametrize(("correct", "count"), [(0, 7), (5, 10), (81, 263), (1000, 1000)])
def test_the_interval_matches_scipy(correct, count):
    expected = scipy.stats.binomtest(correct, count).proportion_ci(method="wilson")
    score = Score("ab", np.array([[correct, count - correct], [0, 0]]), [])
    assert score.interval == pytest.approx(expected, abs=1e-6)


def test_the_headline_shows_what_accuracy_hides():
    score = Score(["good", "defect"], np.array([[95, 0], [5, 0]]), [], 1.0, 20, 20)
    assert score.format_headline() == (
        "95.00% on 100 images (95% interval 88.82% to 97.85%), mean recall 50.00%"
    )
    without_duplicates, unpredicted = score.format_caveats()
    assert "93.75% on 80 images" in without_duplicates
    assert unpredicted.endswith("never predicts 1 of its classes: 'defect'.")


def test_the_package_lists_its_api_and_its_version(capsys):
    assert {"train", "inspect", "export_run", "load", "CigtError"} <= set(dir(cigt_tf))
    assert re.fullmatch(r"cigt-tf \d+\.\d+\.\d+\n", run_command(capsys, "--version"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: cigt_tf.train(dataset=3), "`dataset`"),
        (lambda _: cigt_tf.train(config={}), "`config`"),
        (lambda _: cigt_tf.train(overrides=["seed=1"]), "`overrides`"),
        (lambda _: cigt_tf.train(overrides={1: 2}), "key of overrides"),
        (lambda _: cigt_tf.train(epochs=[1]), "training.epochs"),
        (lambda _: cigt_tf.train(run_dir="caf\udce9"), "not UTF-8"),
        (lambda _: cigt_tf.inspect(None), "`dataset`"),
        (lambda _: cigt_tf.export_run(quantize=True), "`quantize`"),
        (lambda _: cigt_tf.export_run(layout=None), "`layout`"),
        (lambda _: cigt_tf.load(None), "`model`"),
        (lambda model: model.predict([[1], [1, 2]]), "`images`"),
        (lambda model: model.predict_files(7), "`paths`"),
        (lambda model: list(model.predict_files([7])), "`paths`"),
        (lambda model: model.evaluate(7), "`dataset`"),
    ],
)
def test_an_invalid_argument_raises_cigt_error(call, message, lone_file):
    with pytest.raises(CigtError, match=message):
        call(cigt_tf.load(lone_file))


@pytest.mark.parametrize(
    ("argument", "windows", "posix"),
    [
        (r"runs\a", r"runs\a", r"'runs\a'"),
        ("my run", '"my run"', "'my run'"),
        ("a&b", '"a&b"', "'a&b'"),
    ],
)
def test_printed_commands_are_quoted_for_the_platform(argument, windows, posix):
    assert [quote_argument(argument, for_windows) for for_windows in (True, False)] == [
        windows,
        posix,
    ]
