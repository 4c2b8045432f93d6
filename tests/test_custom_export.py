"""A user's own Keras model, built from our layers, exports with real branches."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import cigt_tf
from cigt_tf.errors import CigtError
from cigt_tf.inference.timing import generate_synthetic_images
from cigt_tf.model import Conv, Dense, Router, TrellisBlock, Unit
from tests.helpers import list_operators, perturb_weights

IMAGES = generate_synthetic_images(96, (8, 8, 3))


def build_model(softmax):
    """It has Keras layers with weights, a nested model, and two blocks behind one router."""
    keras.utils.set_random_seed(0)
    images = keras.Input((8, 8, 3))
    stem = keras.Sequential(
        [
            keras.layers.Rescaling(1 / 64, -2),
            keras.layers.Conv2D(4, 3, padding="same"),
            keras.layers.BatchNormalization(),
            Conv(4, norm=True, pool=2),
        ]
    )
    features = stem(images)
    routing, routes = Router(3, name="router")(features)
    features = TrellisBlock(Unit([Conv(4, norm=True)]), 3, True, 0.5, True)(features, routes)
    features = TrellisBlock(Unit([Dense(6), keras.layers.Dropout(0.5)]), 3)(features, routes)
    scores = keras.layers.Dense(4, "softmax" if softmax else None)(features)
    model = keras.Model(images, scores if softmax else {"logits": scores, "routing": routing})
    perturb_weights(model)
    balanced_bias = -np.median(np.log(keras.Model(images, routing)(IMAGES)), 0)
    model.get_layer("router").scorer.steps[-1].bias.assign_add(balanced_bias)
    return model, np.asarray(keras.Model(images, routes)(IMAGES))


@pytest.mark.parametrize(("softmax", "layout"), [(False, "branch"), (True, "flat")])
def test_the_exports_compute_what_the_model_does(softmax, layout, tmp_path):
    model, routes = build_model(softmax)
    expected = model(IMAGES) if softmax else tf.nn.softmax(model(IMAGES)["logits"])
    assert set(routes) == {0, 1, 2}
    export = cigt_tf.export_model(model, IMAGES, tmp_path, list("abcd"), "int8", layout)
    *float_files, int8_file = (cigt_tf.load(file.path) for file in export.files)
    for loaded in float_files:
        np.testing.assert_allclose(loaded.predict(IMAGES).probabilities, expected, atol=1e-5)
    assert np.median(np.abs(int8_file.predict(IMAGES).probabilities - expected)) < 0.02

    branching = cigt_tf.load(tmp_path / "model.tflite")
    np.testing.assert_array_equal(branching.predict(IMAGES).routes[:, 0], routes)
    assert [name for name, _ in list_operators(branching.path)].count("IF") == 4
    assert branching.class_names == tuple("abcd")
    assert branching.card.macs_per_image == 64 * 4 * (27 + 36) + 64 * 3 + 16 * 144 + 64 * 6 + 6 * 4


class Wrapper(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.inner = Dense(2)

    def call(self, inputs):
        return self.inner(inputs)


def test_invalid_arguments_are_named(tmp_path):
    def stack_layers(*layers):
        return keras.Sequential([keras.Input((8, 8, 3)), *layers])

    valid = {"model": stack_layers(Dense(2)), "images": IMAGES, "output_dir": tmp_path}
    for change, message in [
        ({"model": "model.keras"}, "functional Keras model"),
        ({"model": stack_layers(Conv(2))}, "should output class scores"),
        ({"model": stack_layers(Wrapper())}, "from its own code"),
        ({"images": IMAGES / 255}, r"uint8 of shape \(N, 8, 8, 3\)"),
        ({"class_names": ["a"]}, "2 different names"),
        ({"layout": "staged"}, "Use branch or flat"),
    ]:
        with pytest.raises(CigtError, match=message):
            cigt_tf.export_model(**valid | change)
    assert not list(tmp_path.iterdir())


def test_augmentation_layers_and_mixed_precision_are_off_in_the_export(tmp_path):
    def stack_layers(*augmentations, dtype):
        keras.utils.set_random_seed(0)
        layers = keras.layers
        body = [layers.Rescaling(1 / 255), layers.Conv2D(2, 3, dtype=dtype), layers.Flatten()]
        return keras.Sequential([keras.Input((8, 8, 3)), *augmentations, *body, layers.Dense(3)])

    model = stack_layers(
        keras.layers.RandomFlip(), keras.layers.RandomZoom(0.3), dtype="mixed_float16"
    )
    plain = stack_layers(dtype="float32")
    plain.set_weights(model.get_weights())
    for file in cigt_tf.export_model(model, IMAGES, tmp_path).files:
        actual = cigt_tf.load(file.path).predict(IMAGES).probabilities
        np.testing.assert_allclose(actual, tf.nn.softmax(plain(IMAGES)), atol=1e-5)
    assert model.layers[3].compute_dtype == "float16"


def test_an_operator_that_tflite_lacks_is_named(tmp_path):
    model = keras.Sequential([keras.Input((8, 8, 3)), Dense(2), keras.layers.Lambda(tf.math.erf)])
    with pytest.raises(CigtError, match="no builtin operator for Erf"):
        cigt_tf.export_model(model, IMAGES, tmp_path)
