import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import cigt_tf.model
from cigt_tf.layers.kernels.fourier import convolve_fourier, is_fourier_cheaper
from cigt_tf.model import (
    BatchNorm,
    Bottleneck,
    Cbam,
    Conv,
    Dense,
    Depthwise,
    Pool,
    Residual,
    TrellisBlock,
    Unit,
)
from cigt_tf.training.hardware import choose_precision
from tests.helpers import perturb_weights

SHAPE = (14, 14, 24)
LAYERS = {
    "conv": lambda: Conv(4, pool=2),
    "conv_norm": lambda: Conv(4, stride=2, norm=True, pool=2),
    "conv_fourier": lambda: Conv(24, 5),
    "depthwise": lambda: Depthwise(stride=2),
    "dense": lambda: Dense(5, norm=True, dropout=0.2),
    "average": lambda: Pool(3),
    "maximum": lambda: Pool(maximum=True),
    "norm": BatchNorm,
    "bottleneck": lambda: Bottleneck(24, 8, start=3, middle=5),
    "cbam": Cbam,
    "residual": lambda: Residual(4, stride=2),
    "unit": lambda: Unit([Conv(4), Dense(3)]),
}
every_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


def make_feature_maps(count, shape=SHAPE):
    return tf.constant(np.random.default_rng(1).normal(1, 2, (count, *shape)), tf.float32)


def build_perturbed(layer):
    layer.build((None, *SHAPE))
    perturb_weights(layer)
    return layer


def test_every_public_layer_is_in_the_list():
    classes = {layer_class for _, layer_class in inspect.getmembers(cigt_tf.model, inspect.isclass)}
    tested_elsewhere = {"Router", "TrellisBlock", "Trellis", "Cascade", "InformationGainLoss"}
    listed = {type(make()).__name__ for make in LAYERS.values()}
    assert {layer_class.__name__ for layer_class in classes} == listed | tested_elsewhere


@every_layer
def test_no_sample_or_one_is_normal(make):
    block = build_perturbed(TrellisBlock(Unit([make()]), 2))
    statistics = [weight.numpy() for weight in block.non_trainable_weights]

    @tf.function(input_signature=[tf.TensorSpec([None, *SHAPE]), tf.TensorSpec([None], tf.int32)])
    def step(inputs, routes):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = block(inputs, routes, training=True)
        weights = [unit.trainable_weights for unit in block.units]
        return outputs, block(inputs, routes), tape.gradient(outputs, [[inputs], *weights])

    *outputs, (of_input, of_empty, of_busy) = step(make_feature_maps(1), [1])
    assert [each.shape for each in outputs] == [block.compute_output_shape((1, *SHAPE))] * 2
    assert all(np.isfinite(values).all() for values in (*outputs, *of_input, *of_busy))
    assert not any(map(np.any, of_empty))
    for before, weight in zip(statistics, block.non_trainable_weights, strict=True):
        np.testing.assert_array_equal(weight, before)


@every_layer
def test_round_trip_through_a_keras_file(make, tmp_path):
    model = keras.Sequential([keras.Input(SHAPE), make()])
    perturb_weights(model)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(make_feature_maps(3)), model(make_feature_maps(3)))


@pytest.mark.parametrize("pool", [1, 2])
@pytest.mark.parametrize("training", [False, True])
def test_conv_with_norm_matches_keras(pool, training):
    layer = build_perturbed(Conv(4, stride=2, norm=True, pool=pool))
    layer.norm.scale.assign([1.5, -0.5, 1.0, -2.0])
    reference = keras.Sequential(
        [
            keras.Input(SHAPE),
            keras.layers.Conv2D(4, 3, 2, "same", use_bias=False),
            keras.layers.MaxPool2D(pool),
            keras.layers.BatchNormalization(momentum=0.9, epsilon=1e-5),
            keras.layers.ReLU(),
        ]
    )
    kernel, scale, *rest = layer.get_weights()
    reference.set_weights([kernel.reshape(3, 3, -1, 4), abs(scale) if pool > 1 else scale, *rest])
    expected = reference(make_feature_maps(6), training=training)
    np.testing.assert_allclose(layer(make_feature_maps(6), training=training), expected, atol=1e-4)


def test_pooling_before_relu_and_the_fourier_path_change_nothing():
    layer = build_perturbed(Conv(24, 5, pool=2))
    assert is_fourier_cheaper(make_feature_maps(1), (5, 5, 24, 24))
    np.testing.assert_allclose(
        layer(make_feature_maps(4), training=True), layer(make_feature_maps(4)), atol=2e-4
    )


@given(st.integers(1, 17), st.integers(1, 17), st.sampled_from([1, 3, 5, 7]), st.integers(1, 3))
def test_fourier_convolution_and_its_gradients_match_the_direct_one(
    height, width, kernel_size, count
):
    images, kernel = (
        make_feature_maps(count, (height, width, 2)),
        make_feature_maps(kernel_size, (kernel_size, 2, 3)) / kernel_size,
    )
    results = []
    for convolve in (convolve_fourier, lambda x, w: tf.nn.conv2d(x, w, 1, "SAME")):
        with tf.GradientTape() as tape:
            tape.watch([images, kernel])
            outputs = convolve(images, kernel)
        results.append([outputs, *tape.gradient(outputs, [images, kernel], outputs)])
    for actual, direct in zip(*results, strict=True):
        np.testing.assert_allclose(actual, direct, atol=1e-5 * np.abs(direct).max())


@pytest.mark.parametrize("count", [1, 2, 7])
def test_computing_a_batch_in_halves_changes_nothing(count, monkeypatch):
    layer, results, threading = build_perturbed(Conv(4, norm=True, pool=2)), [], tf.config.threading
    for threads in (0, 1):
        monkeypatch.setattr(threading, "get_intra_op_parallelism_threads", lambda n=threads: n)
        with tf.GradientTape() as tape:
            outputs = layer(make_feature_maps(count), training=True)
        results.append([outputs, *tape.gradient(outputs, layer.trainable_weights, outputs)])
    for whole, halved in zip(*results, strict=True):
        np.testing.assert_allclose(halved, whole, atol=1e-4)


@given(st.integers(1, 9), st.integers(2, 4))
def test_a_strided_1x1_trains_without_the_kernel_that_corrupts_memory(size, stride):
    layer, inputs = Conv(16, 1, stride), make_feature_maps(3, (size, 7, 12))
    expected = layer(inputs)
    step = tf.function(lambda: layer(inputs, training=True)).get_concrete_function()
    np.testing.assert_allclose(step(), expected, atol=1e-5)
    (convolution,) = (op for op in step.graph.get_operations() if op.type == "Conv2D")
    assert convolution.get_attr("strides") == [1, 1, 1, 1]


def test_fourier_convolution_in_bfloat16_is_close_to_float32():
    """Without bfloat16 instructions, TensorFlow rounds the partial sums of a product too."""
    tolerance = 0.01 if choose_precision("auto") == "bfloat16" else 0.025
    images, kernel = (
        tf.nn.relu(make_feature_maps(8, (14, 14, 32))),
        make_feature_maps(5, (5, 32, 32)),
    )
    exact = tf.nn.conv2d(images, kernel, 1, "SAME")
    rounded = convolve_fourier(tf.cast(images, tf.bfloat16), tf.cast(kernel, tf.bfloat16))
    assert tf.norm(tf.cast(rounded, tf.float32) - exact) < tolerance * tf.norm(exact)


@given(st.integers(1, 20), st.sampled_from([(), (3, 2)]))
def test_padding_the_channels_of_a_norm_changes_neither_outputs_nor_gradients(channels, sides):
    inputs, results = make_feature_maps(6, (*sides, channels)), []
    for layer in (BatchNorm(), keras.layers.BatchNormalization(epsilon=1e-5)):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = layer(inputs, training=True)
        gradients = tape.gradient(outputs, [inputs, *layer.trainable_weights], tf.cos(3 * inputs))
        results.append([outputs, *gradients])
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("channels", [5, 11])
def test_a_norm_rejects_another_count_of_channels(channels):
    layer = BatchNorm()
    layer(make_feature_maps(2, (8,)))
    with pytest.raises(ValueError, match=rf"expected .* = 8. Received: .*, {channels}\)"):
        layer(make_feature_maps(2, (channels,)))


def test_running_statistics_follow_pytorch():
    layer, inputs = BatchNorm(), make_feature_maps(5, (3,)).numpy()
    layer(inputs, training=True)
    np.testing.assert_allclose(layer.mean, 0.1 * inputs.mean(0), atol=1e-6)
    np.testing.assert_allclose(layer.variance, 0.9 + 0.1 * inputs.var(0, ddof=1), atol=1e-6)


def test_cbam_matches_numpy():
    layer, inputs = build_perturbed(Cbam()), make_feature_maps(2).numpy() / 4
    squeeze, squeeze_bias, expand, expand_bias = layer.channel_gate.get_weights()
    kernel, scale, offset, mean, variance = layer.spatial_gate.get_weights()

    def gate(values):
        return 1 / (1 + np.exp(-values))

    def mlp(values):
        return np.maximum(values @ squeeze + squeeze_bias, 0) @ expand + expand_bias

    gated = inputs * gate(mlp(inputs.mean((1, 2))) + mlp(inputs.max((1, 2))))[:, None, None]
    planes = np.pad(np.stack([gated.max(3), gated.mean(3)], 3), [(0, 0), (3, 3), (3, 3), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(planes, (7, 7), (1, 2))
    spatial = np.einsum("nhwcij,ijc->nhw", windows, kernel.reshape(7, 7, 2))[..., None]
    expected = gated * gate((spatial - mean) / np.sqrt(variance + 1e-5) * scale + offset)
    np.testing.assert_allclose(layer(inputs), expected, atol=1e-5)


def test_dropout_keeps_the_mean_and_draws_afresh():
    layer, inputs = Dense(2000, relu=False, dropout=0.3), tf.ones((10, 1))
    baseline, first, second = (
        layer(inputs),
        layer(inputs, training=True),
        layer(inputs, training=True),
    )
    assert np.mean(first == 0) == pytest.approx(0.3, abs=0.02)
    assert np.mean(first / baseline) == pytest.approx(1, abs=0.03)
    assert np.any((first == 0) != (second == 0))
