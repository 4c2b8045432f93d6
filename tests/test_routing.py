import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from cigt_tf.config import load_config
from cigt_tf.errors import CigtError
from cigt_tf.layers.dispatch import branch, partition_all, select
from cigt_tf.layers.weight_sharing import CallContext
from cigt_tf.model import BatchNorm, Conv, Dense, Router, TrellisBlock, Unit, information_gain
from cigt_tf.model.network import build_classifier
from cigt_tf.training.transfer import transfer_weights
from tests.helpers import (
    EVERY_LAYER_TYPE,
    ROOT,
    TINY,
    make_network,
    make_patterns,
    perturb_weights,
    run_python,
)


@pytest.mark.parametrize(
    ("preset", "variant", "count", "macs"),
    [
        ("mnist_paper", "thick", 1_256_080, 6_522_000),
        ("mnist_paper", "slim", 26_695, 1_880_625),
        ("mnist_paper", "cigt", 90_190 + 2_438, 1_880_625 + (80 + 2 + 60 + 4) * 16),
        ("fashion_mnist_paper", "thick", 1_771_018, 12_772_864),
        ("fashion_mnist_paper", "slim", 73_418, 5_740_672),
        ("fashion_mnist_paper", "cigt", 294_702, 5_794_688),
        ("fashion_mnist_paper", "random", 294_702, 5_794_688),
        ("cifar10_paper", "thick", 1_730_714, 253_149_824),
        ("cifar10_paper", "slim", 235_218, 93_896_864),
        ("cifar10_paper", "cigt", 644_478, None),
        ("cifar10_paper_122", "cigt", 475_112, None),
    ],
)
def test_the_papers_counts(preset, variant, count, macs):
    shape = (32, 32, 3) if "cifar" in preset else (28, 28, 1)
    network = make_network(load_config(preset).network.as_variant(variant), shape, classes=10)
    assert (
        network.count_parameters()
        == count
        == sum(np.prod(w.shape) for w in network.trainable_weights)
    )
    assert macs is None or network.count_macs() == macs


def test_thick_is_by_default_as_wide_as_all_units_together():
    (block,) = make_network(TINY["network"]).spec.as_variant("thick").blocks
    assert (block.layers[0].filters, block.layers[1].width) == (4, 16)


@pytest.mark.parametrize("shared", [False, True])
def test_tying_costs_no_parameters(shared):
    spec = {**EVERY_LAYER_TYPE, "shared_norms": shared}
    tied, untied = (make_network({**spec, "tied": tied}) for tied in (True, False))
    assert tied.count_parameters() == sum(
        np.prod(weight.shape) for weight in untied.trainable_weights
    )


@given(st.lists(st.integers(0, 4), min_size=1, max_size=9))
def test_each_unit_computes_its_own_samples_and_no_others(routes):
    seen = {}

    def unit(index):
        def compute(fraction):
            seen[index] = fraction.numpy()[:, 0].tolist()
            return fraction + 100 * index

        return compute

    features = tf.range(len(routes), dtype=tf.float32)[:, None]
    outputs = partition_all(
        [unit(index) for index in range(5)], features, tf.constant(routes), (1,)
    )
    assert outputs.numpy()[:, 0].tolist() == [n + 100 * route for n, route in enumerate(routes)]
    assert seen == {k: [n for n, route in enumerate(routes) if route == k] for k in range(5)}


def test_a_batch_equals_a_loop_over_single_images():
    network = make_network(EVERY_LAYER_TYPE)
    perturb_weights(network)
    images = make_patterns(12)[0]
    batched = tf.function(network)(images)
    assert len(np.unique(batched["routes"], axis=0)) > 1
    for index, image in enumerate(images):
        features, routes = network.normalize(image[None]), []
        for stage in network.stages:
            routes += [int(np.argmax(stage.router.scorer(features)))] if stage.router else []
            features = stage.block.call_unit(routes[-1] if stage.router else 0, features)
        assert routes == batched["routes"][index].numpy().tolist()
        expected = [tf.nn.softmax(features)]
        if index < 3:
            expected += [
                network.infer(image[None], CallContext(method)).probabilities
                for method in (branch, select)
            ]
        for probabilities in expected:
            np.testing.assert_allclose(batched["probabilities"][index], probabilities[0], atol=1e-5)


def test_routers_learn_from_information_gain_alone_and_earlier_units_from_both():
    network = make_network(EVERY_LAYER_TYPE)
    images, labels = make_patterns(60)
    with tf.GradientTape(persistent=True) as tape:
        result = network.forward(network.normalize(images), training=True)
        error = keras.losses.sparse_categorical_crossentropy(labels, result.logits, True)
        gain = information_gain(tf.one_hot(labels, 3), result.routing[-1])

    def has_gradient(loss, layer):
        weights = [weight.value for weight in layer.trainable_weights]
        return any(map(np.any, tape.gradient(loss, weights, unconnected_gradients="zero")))

    assert not any(has_gradient(error, router) for router in network.routers)
    assert has_gradient(gain, network.routers[-1])
    assert all(
        has_gradient(loss, network.stages[n].block) for loss in (error, gain) for n in (0, 1, 2)
    )
    assert not has_gradient(gain, network.stages[-1].block)


@pytest.mark.parametrize("settings", [{}, {"tied": True}, {"tied": True, "shared_norms": True}])
def test_a_unit_with_no_sample_gets_no_gradient(settings):
    block = TrellisBlock(Unit([Conv(4, norm=True), Dense(3, relu=False)]), 3, **settings)
    with tf.GradientTape() as tape:
        outputs = block(tf.random.normal((4, 6, 6, 2)), tf.constant([0, 2, 0, 2]), training=True)
    gradients = tape.gradient(outputs, [unit.trainable_weights for unit in block.units])
    assert [any(map(np.any, item)) for item in gradients] == [True, False, True]


def test_tied_weights_are_the_base_plus_a_delta_that_starts_at_zero():
    block = TrellisBlock(Unit([Dense(2, relu=False)]), 2, tied=True, delta_scale=0.5)
    inputs, routes = np.ones((2, 3), np.float32), tf.constant([0, 1])
    block.build(inputs.shape)
    assert not any(np.any(weight) for unit in block.units for weight in unit.get_weights())
    block.units[1].set_weights([np.ones((3, 2)), np.ones(2)])
    kernel, bias = block.base.get_weights()
    np.testing.assert_allclose(
        block(inputs, routes), inputs @ kernel + bias + [[0], [2]], atol=1e-6
    )


@given(st.lists(st.integers(0, 2), min_size=4, max_size=9))
def test_shared_norms_take_their_statistics_from_all_units_together(routes):
    block = TrellisBlock(Unit([Dense(2, norm=True, relu=False)]), 3, tied=True, shared_norms=True)
    inputs = np.random.default_rng(0).normal(size=(len(routes), 5)).astype(np.float32)
    block.build(inputs.shape)
    perturb_weights(block)
    kernel, bias, scale, offset, mean, variance = block.base.get_weights()
    deltas = [block.units[route].get_weights() for route in routes]
    mapped = np.array(
        [
            row @ (kernel + item[0]) + bias + item[1]
            for row, item in zip(inputs, deltas, strict=True)
        ]
    )
    for training, moments in ((False, (mean, variance)), (True, (mapped.mean(0), mapped.var(0)))):
        expected = (mapped - moments[0]) / np.sqrt(moments[1] + 1e-5) * scale + offset
        actual = block(inputs, tf.constant(routes), training=training)
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_norm_outside_a_convolution_is_shared_too():
    block = TrellisBlock(Unit([BatchNorm()]), 2, tied=True, shared_norms=True)
    inputs, routes = tf.constant([[1.0], [3.0], [5.0], [7.0]]), tf.constant([0, 1, 0, 1])
    block(inputs, routes, training=True)
    expected = (inputs - 0.1 * 4) / np.sqrt(0.9 + 0.1 * np.var(inputs, ddof=1) + 1e-5)
    np.testing.assert_allclose(block(inputs, routes), expected, atol=1e-5)


def test_a_constant_graph_has_the_weights_that_were_set_when_it_was_traced():
    network, images = make_network(TINY["network"]), make_patterns(4)[0]
    traced_before = build_classifier(network, CallContext(constant=True))
    initial = traced_before(images).probabilities
    perturb_weights(network)
    np.testing.assert_array_equal(traced_before(images).probabilities, initial)
    traced_after = build_classifier(network, CallContext(constant=True))
    expected = network(images)["probabilities"]
    np.testing.assert_allclose(traced_after(images).probabilities, expected, atol=1e-6)


def test_with_shared_norms_a_new_trellis_trains_as_one_path_would():
    network = make_network({**EVERY_LAYER_TYPE, "shared_norms": True})
    slim = make_network(network.spec.as_variant("slim"))
    transfer_weights(network, slim)
    features = network.normalize(make_patterns(20)[0])
    actual, expected = (each.forward(features, training=True) for each in (network, slim))
    assert len(np.unique(actual.routes, axis=1).T) > 1
    np.testing.assert_allclose(actual.logits, expected.logits, atol=1e-3)
    actual, expected = (each.forward(features) for each in (network, slim))
    np.testing.assert_allclose(actual.logits, expected.logits, atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "fractions"),
    [
        ({}, [0.1, 0.2, 0.7]),
        ({"temperature": 0.5}, np.array([1, 4, 49]) / 54),
        ({"random_share": 0.6}, [0.24, 0.28, 0.48]),
        ({"temperature": 2.0, "exploration": 0.25}, np.array([1, 4, 49]) / 54),
    ],
)
def test_training_draws_routes_and_inference_takes_the_likeliest(settings, fractions):
    router, features = Router(3), tf.zeros((20_000, 1))
    router.build(features.shape)
    router.set_weights([np.zeros((1, 3)), np.log([0.1, 0.2, 0.7])])
    _, drawn = router(features, training=True, **settings)
    np.testing.assert_allclose(np.bincount(drawn) / 20_000, fractions, atol=0.015)
    assert np.all(router(features, **settings)[1] == 2)


def test_exploration_leaves_the_probabilities_that_a_router_learns_from():
    router, features = Router(3), tf.zeros((1, 1))
    router.build(features.shape)
    router.set_weights([np.zeros((1, 3)), np.log([0.1, 0.2, 0.7])])
    probabilities, _ = router(features, training=True, exploration=4.0)
    np.testing.assert_allclose(probabilities, [[0.1, 0.2, 0.7]], rtol=1e-5)


def test_the_control_routes_at_random_in_inference_too():
    routes = make_network(TINY["network"], random=True)(np.zeros((2000, 8, 8, 1)))["routes"]
    assert np.mean(routes) == pytest.approx(0.5, abs=0.05)


def test_a_trellis_opens_with_keras(tmp_path):
    network, images = make_network(EVERY_LAYER_TYPE), make_patterns(6)[0]
    perturb_weights(network)
    network.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.description == network.description
    for name, values in loaded.predict(images, verbose=0).items():
        np.testing.assert_allclose(values, network(images)[name], atol=1e-5)


def test_the_custom_model_example_learns_and_reloads(tmp_path):
    printed = run_python(ROOT / "examples" / "custom_model.py", cwd=tmp_path).stdout
    assert float(printed.split()[-1].rstrip("%")) > 70


def test_errors_name_their_cause():
    with pytest.raises(ValueError, match=r"`units` must be at least 2.*units=0"):
        Router(0)
    with pytest.raises(CigtError, match=r"network\.blocks\.0.*1x1 is too small"):
        make_network(TINY["network"], shape=(1, 1, 1))
    with pytest.raises(CigtError, match="cannot follow a dense layer"):
        make_network(
            {"blocks": [{"layers": [{"type": "dense", "width": 3}, {"type": "max_pool"}]}]}
        )
