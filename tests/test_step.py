"""The training step, its schedules and its replicas."""

import re
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from cigt_tf.config import load_config
from cigt_tf.config.schema import TrainingSettings
from cigt_tf.model import information_gain
from cigt_tf.training import schedules
from cigt_tf.training.loop import run_train_steps
from cigt_tf.training.train_step import Trainer
from cigt_tf.training.transfer import transfer_weights
from tests.helpers import (
    EVERY_LAYER_TYPE,
    conv,
    dense,
    make_config,
    make_network,
    make_patterns,
    perturb_weights,
)

SMALL = {
    "blocks": [
        {"layers": [conv(4, pool=2)]},
        {"units": 3, "router": [dense(4, norm=True)], "layers": [conv(4)]},
    ]
}
LINEAR = {"blocks": [{"layers": []}]}


def make_batch(count):
    images, labels = make_patterns(count)
    return {"images": tf.cast(images, tf.float32), "labels": tf.one_hot(labels, 3)}


def run_steps(trainer, batch, steps=1):
    return list(run_train_steps(trainer, tf.data.Dataset.from_tensors(batch).repeat(), steps))


def test_the_papers_schedules_fall_on_its_steps():
    published = {
        "training.learning_rate": 0.01,
        "routing.temperature": 25,
        "routing.temperature_decay": 0.002478,
        "routing.random_share": 0,
    }
    config = load_config("fashion_mnist_paper", published)
    rate = schedules.LearningRate(config.training, 60_000)
    steps = [0, 26_999, 27_000, 41_999, 42_000, 51_999, 52_000]
    expected = [0.01, 0.01, 0.005, 0.005, 0.0025, 0.0025, 0.00025]
    assert [float(rate(step)) for step in steps] == pytest.approx(expected)
    for step in (0, 1000, 30_000, 59_999):
        actual = schedules.compute_temperature(config.routing, tf.constant(step / 60_000))
        assert float(actual) == pytest.approx(max(25 * 0.9999**step, 0.1), rel=1e-3)
    fractions = [
        schedules.compute_random_share(config.routing, tf.constant(e / 125)) for e in (24.99, 25.0)
    ]
    assert list(map(float, fractions)) == [1, 0]


@pytest.mark.parametrize(("shape", "quarter"), [("cosine", 0.853553), ("one_cycle", 0.75)])
def test_schedules_rise_then_fall_to_zero(shape, quarter):
    rate = schedules.LearningRate(
        TrainingSettings(learning_rate=1, schedule=shape, warmup=0.2), 100
    )
    actual = [float(rate(step)) for step in (9, 20, 40, 100)]
    assert actual == pytest.approx([0.5, 1, quarter, 0], abs=1e-5)


def test_a_step_matches_numpy():
    """With smoothing, class weights, a teacher, and weight decay as L2 in the gradient."""
    training = {"learning_rate": 0.1, "weight_decay": 0.5, "label_smoothing": 0.3}
    config = make_config(LINEAR, training=training, teacher={"weight": 0.25, "temperature": 2})
    network, batch, weights = make_network(LINEAR), make_batch(6), np.float32([0.5, 1, 1.5])
    kernel, bias = network.get_weights()
    distilled = np.float32([[2, 0, -1]] * 6)
    run_steps(
        Trainer(network, config, 10, "float32", lambda _: tf.constant(distilled), weights), batch
    )

    def softmax(logits):
        return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)

    inputs, labels = (batch["images"].numpy().reshape(6, -1) - 120) / 60, batch["labels"].numpy()
    logits = inputs @ kernel + bias
    slopes = 0.75 * (softmax(logits) - (0.7 * labels + 0.1))
    slopes += 0.25 * 2 * (softmax(logits / 2) - softmax(distilled / 2))
    gradient = inputs.T @ (slopes * (labels @ weights)[:, None]) / 6 + 0.5 * kernel
    np.testing.assert_allclose(network.get_weights()[0], kernel - 0.1 * gradient, atol=1e-6)


def test_a_student_that_equals_its_teacher_has_no_loss():
    config = make_config(LINEAR, teacher={"weight": 1, "temperature": 4})
    twin = make_network(LINEAR)

    def teacher(images):
        return twin.forward(twin.normalize(images)).logits

    (loss,) = run_steps(Trainer(make_network(LINEAR), config, 1, "float32", teacher), make_batch(6))
    assert loss == pytest.approx(0, abs=1e-5)


def test_a_split_batch_feeds_each_loss_with_its_own_half():
    config = make_config(SMALL, routing={"temperature": 1e-6, "weight": 0.5})
    network, whole = make_network(SMALL), make_batch(12)
    result = network.forward(
        network.normalize(whole["images"]), training=True, classified_count=7, temperature=1e-6
    )
    error = keras.losses.categorical_crossentropy(whole["labels"][:7], result.logits, True)
    gain = information_gain(whole["labels"][7:], result.routing[0][7:], 2)
    batch = {name: values[:7] for name, values in whole.items()}
    batch |= {f"router_{name}": values[7:] for name, values in whole.items()}
    (loss,) = run_steps(Trainer(network, config, 1), batch)
    assert loss == pytest.approx(np.mean(error) - 0.5 * float(gain), abs=1e-5)


def test_endless_exploration_draws_the_routes_of_a_full_random_share():
    deterministic, losses = {"temperature": 1e-3}, []
    for routing in (
        deterministic,
        {**deterministic, "exploration": 1e12},
        {**deterministic, "random_share": 1},
    ):
        trainer = Trainer(make_network(SMALL), make_config(SMALL, routing=routing), 1)
        losses += run_steps(trainer, make_batch(30))
    assert losses[1] == pytest.approx(losses[2], abs=1e-6)
    assert losses[1] != pytest.approx(losses[0], abs=1e-4)


@pytest.mark.parametrize(
    ("optimizer", "precision"),
    [
        ("sgd", "bfloat16"),
        ("sgd", "float16"),
        *((name, "float32") for name in ("adam", "adamw", "rmsprop", "lion", "muon")),
    ],
)
def test_each_optimizer_and_precision_learns(optimizer, precision):
    rate = {"sgd": 0.1, "rmsprop": 0.003}.get(optimizer, 0.03)
    settings = {"optimizer": optimizer, "learning_rate": rate, "weight_decay": 1e-3}
    network, batch = make_network(SMALL), make_batch(30)
    trainer = Trainer(network, make_config(SMALL, training=settings), 40, precision)
    losses = run_steps(trainer, batch, 40)
    assert losses[-1] < 0.3 < losses[0]
    assert network(batch["images"])["probabilities"].dtype == tf.float32
    paths = [variable.path for variable in trainer.list_state_variables()]
    assert len(set(paths)) == len(paths)  # checkpoints find variables by path


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_every_layer_trains_in_16_bits_as_in_32(precision):
    config, losses = make_config(EVERY_LAYER_TYPE, routing={"random_share": 1}), []
    for each in ("float32", precision):
        losses += run_steps(
            Trainer(make_network(EVERY_LAYER_TYPE), config, 1, each), make_batch(60)
        )
    assert losses[1] == pytest.approx(losses[0], abs=0.03)
    assert losses[1] != losses[0]


def test_muon_orthogonalizes_the_hidden_matrices_of_units_alone():
    config = make_config(EVERY_LAYER_TYPE, training={"optimizer": "muon"})
    groups = Trainer(make_network(EVERY_LAYER_TYPE), config, 1).groups
    for weight, optimizer in ((w, group.optimizer) for group in groups for w in group.weights):
        is_excluded = re.search("/head/|/router/|_depthwise/", weight.path)
        assert optimizer._should_use_adamw(weight) == (weight.ndim != 2 or bool(is_excluded))


def test_weight_averaging_is_an_exponential_mean_of_the_steps():
    network = make_network(LINEAR)
    trainer = Trainer(network, make_config(LINEAR, training={"averaging": 0.5}), 8)
    batches = tf.data.Dataset.from_tensors(make_batch(6)).repeat(8)
    kernels = [network.get_weights()[0] for _ in run_train_steps(trainer, batches, 8)]
    trainer.apply_weight_averages()
    expected = kernels[0]
    for kernel in kernels[1:]:
        expected = 0.75 * expected + 0.25 * kernel
    np.testing.assert_allclose(network.get_weights()[0], expected, atol=1e-6)


@pytest.mark.parametrize(("optimizer", "shared"), [("sgd", False), ("muon", False), ("sgd", True)])
def test_two_devices_take_the_same_step_as_one(optimizer, shared, two_devices):
    """Routes are fixed so that unit 1 is empty on one replica, and unit 2 on both."""
    spec = {"blocks": [SMALL["blocks"][0], {"units": 3, "layers": [conv(4)]}], "tied": True}
    spec["shared_norms"] = shared
    config = make_config(spec, training={"optimizer": optimizer, "weight_decay": 0.1})
    batch = make_batch(11)
    marks = np.array([1, 0, 1, 0, 0, 0, 1, 0, 0, 0, 0], np.int32)
    results = []
    for strategy in (tf.distribute.get_strategy(), two_devices):
        with strategy.scope():
            network = make_network(spec)
            trainer = Trainer(network, config, 10)
        fix_routes(network.routers[0], marks, strategy.num_replicas_in_sync)
        results.append(
            [
                run_steps(trainer, batch),
                trainer.epoch_metrics.totals.numpy(),
                *network.get_weights(),
            ]
        )
    for one, two in zip(*results, strict=True):
        np.testing.assert_allclose(two, one, atol=2e-5 if optimizer == "sgd" else 2e-3)


def test_an_overflow_on_one_replica_skips_the_step_on_both(two_devices):
    """The zero images of replica 0 give small gradients, and those of replica 1 overflow."""
    images = np.full((4, 8, 8, 1), 120, np.float32)
    images[1::2] = 255
    batch = {"images": tf.constant(images), "labels": tf.one_hot([0, 1, 0, 1], 3)}
    with two_devices.scope():
        network = make_network(LINEAR)
        trainer = Trainer(network, make_config(LINEAR), 10, "float16")
        trainer.groups[0].optimizer.dynamic_scale.assign(2.0**17)
    initial_kernel = network.get_weights()[0]
    run_steps(trainer, batch)
    np.testing.assert_array_equal(network.get_weights()[0], initial_kernel)
    run_steps(trainer, batch, 6)
    assert 0 < np.abs(network.get_weights()[0] - initial_kernel).max() < 10


def fix_routes(router, routes, replicas):
    score = router.call

    def call(features, **settings):
        first = tf.distribute.get_replica_context().replica_id_in_sync_group
        return score(features, **settings)[0], tf.constant(routes)[first::replicas]

    router.call = call


@pytest.mark.parametrize("tied", [False, True])
def test_a_grown_trellis_computes_what_the_slim_run_did(tied):
    trellis, images = make_network({**EVERY_LAYER_TYPE, "tied": tied}), make_patterns(9)[0]
    slim = make_network(trellis.spec.as_variant("slim"), seed=1)
    perturb_weights(slim)
    transfer_weights(trellis, slim)
    np.testing.assert_allclose(
        trellis(images)["probabilities"], slim(images)["probabilities"], atol=1e-5
    )


@pytest.mark.parametrize("shared", [(False, False), (True, True), (True, False)])
def test_fine_tuning_keeps_all_that_the_new_classes_leave_in_place(shared):
    old_spec, new_spec = ({**EVERY_LAYER_TYPE, "shared_norms": each} for each in shared)
    earlier, later = make_network(old_spec), make_network(new_spec, classes=5, seed=1)
    perturb_weights(earlier)
    transfer_weights(later, earlier)
    before, after = (n.forward(n.normalize(make_patterns(9)[0])) for n in (earlier, later))
    np.testing.assert_array_equal(after.routes, before.routes)
    np.testing.assert_allclose(after.logits[:, :3], before.logits, atol=1e-4)


@pytest.mark.parametrize(("cores", "small", "threads"), [(2, True, 1), (2, False, 0), (8, True, 0)])
def test_only_short_operations_on_two_cores_get_a_thread_each(cores, small, threads, monkeypatch):
    monkeypatch.delenv("TF_NUM_INTRAOP_THREADS")
    program = (
        f"import os; os.cpu_count = lambda: {cores}\n"
        f"from cigt_tf.startup import load_tensorflow; load_tensorflow({small})\n"
        "import tensorflow as tf; print(tf.config.threading.get_intra_op_parallelism_threads())"
    )
    assert int(subprocess.check_output([sys.executable, "-c", program])) == threads
