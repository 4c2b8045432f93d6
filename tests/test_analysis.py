"""Error analysis: calibration, predictions.csv, the report's findings, and comparing models."""

import csv
import json

import numpy as np
import pytest
import scipy.special
import scipy.stats
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import cigt_tf
from cigt_tf.metrics.calibration import compute_calibration_error, find_precision_thresholds
from cigt_tf.metrics.paired import compute_paired_p_value
from cigt_tf.metrics.scores import Score
from cigt_tf.report.findings import list_limits
from cigt_tf.runs.networks import load_network
from tests.helpers import (
    FASHION,
    load_sample_test_split,
    run_command,
    run_failing_command,
    save_image,
    write_config,
)


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def test_the_calibration_error_weights_each_bin_by_its_images():
    confidences, is_correct = np.array([0.9] * 4 + [0.5] * 2), np.array([1, 1, 1, 0, 1, 1], bool)
    assert compute_calibration_error(confidences, is_correct) == pytest.approx((0.6 + 1) / 6)


@given(st.integers(0, 1000), st.integers(1, 400))
def test_a_threshold_is_the_lowest_that_reaches_its_precision(seed, count):
    rng = np.random.default_rng(seed)
    confidences = (1 - rng.random(count) ** 6).round(2)
    is_correct = rng.random(count) < confidences
    actual = {item.precision: item for item in find_precision_thresholds(confidences, is_correct)}
    for precision in (0.95, 0.99):
        masks = (confidences >= value for value in np.unique(confidences))
        valid = [mask for mask in masks if is_correct[mask].sum() / (mask.sum() + 1) >= precision]
        assert bool(valid) == (precision in actual)
        if valid:
            assert np.array_equal(confidences >= actual[precision].min_probability, valid[0])
            assert actual[precision].kept_fraction == pytest.approx(valid[0].mean())


def test_a_validation_split_calibrates_the_exported_probabilities(tmp_path):
    settings = {"data.validation": 0.2, "training.label_smoothing": 0.5}  # it is underconfident
    config = write_config(tmp_path, FASHION)
    run = cigt_tf.train(config=config, overrides=settings, run_dir=tmp_path / "run")
    model = cigt_tf.load(cigt_tf.export_run(run).files[1].path)
    images, labels = load_sample_test_split()
    probabilities = model.predict(images).probabilities
    is_correct = probabilities.argmax(1) == labels
    assert probabilities.max(1).mean() == pytest.approx(is_correct.mean(), abs=0.03)
    threshold, row = model.card.precision_thresholds[0], run.metrics()["precision_thresholds"][0]
    is_kept = probabilities.max(1) >= threshold.min_probability
    assert is_correct[is_kept].mean() == pytest.approx(0.95, abs=0.03)
    assert row["test_kept_fraction"] == pytest.approx(is_kept.mean(), abs=0.002)
    assert "<td>model.tflite<td>" in run.report.read_text()


def test_a_run_and_evaluate_write_a_row_for_each_test_image(trained, exported, tmp_path, capsys):
    (images, labels), model = load_sample_test_split(), cigt_tf.load(trained)
    probabilities, routes = model.predict(images)
    run_command(capsys, "evaluate", exported.folder / "model.tflite", f"--csv={tmp_path / 'a.csv'}")
    expected = [
        [str(index), model.class_names[label], model.class_names[p.argmax()], "0", f"{a} {b}"]
        for index, (label, p, (a, b)) in enumerate(zip(labels, probabilities, routes, strict=True))
    ]
    for rows in map(read_rows, (trained.path / "predictions.csv", tmp_path / "a.csv")):
        actual = [float(row.pop("probability")) for row in rows]
        np.testing.assert_allclose(actual, probabilities.max(1), atol=1e-4)
        assert [list(row.values()) for row in rows] == expected
    errors = np.flatnonzero(probabilities.argmax(1) != labels)
    worst = errors[probabilities.max(1)[errors].argmax()]
    np.testing.assert_array_equal(trained.read_errors()[0]["images"], images[worst])


def test_a_report_has_no_absolute_path(trained, run_copy, capsys):
    record = json.loads((run_copy / "run.json").read_text())
    record["config"] |= {"dataset": "/home/owner/photos", "init_from": r"C:\Users\owner\first"}
    (run_copy / "run.json").write_text(json.dumps(record))
    run_command(capsys, "report", run_copy)
    page = (run_copy / "report.html").read_text()
    assert ("owner" in page, ".../photos" in page, ".../first" in page) == (False, True, True)


@pytest.mark.parametrize(
    ("training_accuracy", "confusion", "expected"),
    [
        (1.0, [[800, 200], [200, 800]], ["overfits"]),
        (0.8, [[800, 200], [200, 800]], ["underfits"]),
        (0.97, [[19, 1], [1, 19]], ["test split is small"]),
        (0.97, [[990, 0], [8, 2]], ["'b' has a recall of only 20%"]),
        (0.97, [[970, 30], [30, 970]], []),
    ],
)
def test_the_report_names_what_limits_the_result(training_accuracy, confusion, expected):
    score = Score("ab", np.array(confusion), [])
    limits = list_limits(score, [{"accuracy": training_accuracy}])
    assert all(phrase in limit for phrase, limit in zip(expected, limits, strict=True))


def test_confused_pairs_are_sorted_by_their_count():
    score = Score("abc", np.array([[9, 1, 0], [0, 9, 4], [2, 0, 9]]), [])
    assert score.list_confused_pairs(2) == [("b", "c", 4), ("c", "a", 2)]


def test_predict_lists_runners_up_and_withholds_a_doubtful_label(exported, tmp_path, capsys):
    path, images = exported.folder / "model.tflite", load_sample_test_split()[0][:20]
    model = cigt_tf.load(path)
    for index, image in enumerate(images):
        save_image(image[..., 0], tmp_path / "images" / f"{index:02}.png")
    probabilities = model.predict(images).probabilities
    threshold = np.median(probabilities.max(1))
    arguments = ["predict", path, tmp_path / "images", "--top=3", f"--min_probability={threshold}"]
    items = map(json.loads, run_command(capsys, *arguments, "--json").splitlines())
    run_command(capsys, *arguments, f"--csv={tmp_path / 'a.csv'}")
    for item, row, values in zip(items, read_rows(tmp_path / "a.csv"), probabilities, strict=True):
        expected = [model.class_names[index] for index in np.argsort(-values)[:3]]
        assert [entry["label"] for entry in item["top"]] == expected
        assert item["label"] == (expected[0] if values.max() >= threshold else None)
        assert (row["label"], row["label_3"]) == (item["label"] or "unknown", expected[2])
    assert "at least 1" in run_failing_command(capsys, *arguments, "--top=0")
    assert "from 0 to 1" in run_failing_command(capsys, *arguments, "--min_probability=80")


@given(st.integers(0, 30), st.integers(0, 30), st.integers(1, 4))
def test_the_paired_test_is_mcnemars_with_each_group_as_one_sample(wins, losses, copies):
    first = np.repeat([True] * wins + [False] * losses + [True, False], copies)
    second = np.repeat([False] * wins + [True] * losses + [True, False], copies)
    expected = scipy.stats.binomtest(wins, wins + losses).pvalue if wins + losses else 1
    actual = compute_paired_p_value(first, second, np.arange(len(first)) // copies)
    assert actual == pytest.approx(expected, abs=0.006)


def test_compare_takes_a_third_partys_labels_and_pixel_range(trained, exported, tmp_path, capsys):
    """The third party's file is a nearest-centroid classifier."""
    (images, labels), names = (
        load_sample_test_split(),
        load_network(trained).description.class_names,
    )
    inputs = images.reshape(len(images), -1) / 127.5 - 1
    centroids = np.float32([inputs[labels == label].mean(0) for label in range(10)])[::-1]
    bias = -np.square(centroids).sum(1) / 2
    function = tf.function(lambda image: tf.reshape(image, [1, -1]) @ centroids.T + bias)
    concrete = function.get_concrete_function(tf.TensorSpec([1, 28, 28, 1]))
    peer = tmp_path / "peer.tflite"
    peer.write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([concrete]).convert())
    (tmp_path / "labels.txt").write_text("\ufeff" + "\r\n".join(names[::-1]).upper() + "\r\n\r\n")
    arguments = ["compare", exported.folder / "model.tflite", trained.path, peer]
    assert "--labels and --pixels" in run_failing_command(capsys, *arguments)
    arguments += [f"--labels={tmp_path / 'labels.txt'}", "--pixels=-1..1", "--json"]
    result = json.loads(run_command(capsys, *arguments))
    expected = np.mean(9 - (inputs @ centroids.T + bias).argmax(1) == labels)
    own = trained.metrics()["test_accuracy"]
    assert [item["accuracy"] for item in result["models"]] == pytest.approx([own, own, expected])
    assert [item["is_significant"] for item in result["differences"]] == [False, True, True]
