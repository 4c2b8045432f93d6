import keras
import numpy as np
import pytest
import tensorflow as tf

import cigt_tf
from cigt_tf.errors import CigtError
from cigt_tf.training.distillation import adapt_teacher, load_teacher
from cigt_tf.training.fit import build_network, fit_network
from tests.helpers import (
    TINY,
    load_training_data,
    make_config,
    make_patterns,
    write_patterns,
)

CORRECT_SETTINGS = {"class_names": ["2", "0", "1"], "pixels": "0..1", "outputs": "logits"}


@pytest.fixture
def data(tmp_path):
    return load_training_data(write_patterns(tmp_path / "a.npz"))


def load_with_settings(path, settings, data):
    return load_teacher(path, make_config(**TINY, teacher=settings), data)


@pytest.fixture
def third_party(tmp_path):
    """Picks the nearest brightness, from 16x16 color images of 0-1, in an order of its item."""
    model = keras.Sequential(
        [keras.Input((16, 16, 3)), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(3)]
    )
    levels = np.array([210, 40, 125]) / 255
    model.set_weights([50 * np.tile(2 * levels / 3, (3, 1)), -50 * levels**2])
    model.save(tmp_path / "teacher.keras")
    return tmp_path / "teacher.keras"


def test_a_third_party_teacher_predictions_in_the_students_terms(third_party, data):
    teacher = load_with_settings(third_party, CORRECT_SETTINGS, data)
    logits = teacher(tf.cast(data.train.read_images(), tf.float32))
    np.testing.assert_array_equal(np.argmax(logits, 1), data.train.labels)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ({"class_names": None}, "near the 33.3% of chance"),
        ({"pixels": "0..255"}, "near the 33.3% of chance"),
        ({"outputs": "probabilities"}, "teacher.outputs=logits"),
        ({"class_names": ["0", "1"]}, "3 outputs, for 2 classes"),
        ({"class_names": ["0", "1", "x"]}, "has no class '2'"),
    ],
)
def test_a_misdescribed_teacher_is_rejected(error, message, third_party, data):
    with pytest.raises(CigtError, match=message):
        load_with_settings(third_party, CORRECT_SETTINGS | error, data)


@pytest.mark.parametrize(
    ("activation", "outputs"), [("sigmoid", "probabilities"), (None, "logits")]
)
def test_a_binary_teacher_may_have_one_output(activation, outputs, tmp_path):
    data = load_training_data(write_patterns(tmp_path / "a.npz", classes=2))
    layers = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1, activation)]
    model = keras.Sequential([keras.Input((8, 8, 1)), *layers])
    model.set_weights([np.full((1, 1), 0.02), np.full(1, -2.5)])
    model.save(tmp_path / "binary.keras")
    images = np.float32(data.train.read_images())
    logits = load_with_settings(tmp_path / "binary.keras", {"outputs": outputs}, data)(images)
    expected = tf.sigmoid(0.02 * images.mean((1, 2, 3)) - 2.5)
    np.testing.assert_allclose(tf.nn.softmax(logits)[:, 1], expected, atol=1e-5)


def test_a_keras_file_runs_no_code(data, tmp_path):
    trace = str(tmp_path / "ran")
    trap = keras.layers.Lambda(
        lambda x, path: open(path, "w").close() or x, arguments={"path": trace}
    )
    keras.Sequential([keras.Input((8, 8, 1)), trap]).save(tmp_path / "trap.keras")
    (tmp_path / "ran").unlink()
    with pytest.raises(CigtError, match="Lambda"):
        load_with_settings(tmp_path / "trap.keras", {}, data)
    with pytest.raises(CigtError, match="not written by cigt-tf"):
        cigt_tf.load(tmp_path / "trap.keras")
    assert not (tmp_path / "ran").exists()


def test_a_student_follows_its_teacher_against_the_labels(data):
    def predict_next_class(images):
        brightness = tf.reduce_mean(images, (1, 2, 3))
        return 5 * tf.one_hot(tf.cast(brightness // 85 + 1, tf.int32) % 3, 3)

    config = make_config(TINY["network"], training={"batch_size": 16}, teacher={"weight": 1})
    student = fit_network(config, data, teacher=predict_next_class)
    predicted = np.argmax(student(data.train.read_images())["probabilities"], 1)
    assert np.mean(predicted == (data.train.labels + 1) % 3) > 0.9


def test_a_teacher_computes_in_the_students_precision(data):
    network, images = build_network(make_config(**TINY), data), make_patterns(8)[0]
    exact, rounded = (
        adapt_teacher(network, make_config(TINY["network"], training={"precision": name}), data)(
            images
        )
        for name in ("float32", "bfloat16")
    )
    assert 0 < np.abs(exact - rounded).max() < 0.05
