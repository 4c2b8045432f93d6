import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from cigt_tf.model import InformationGainLoss, information_gain

batches = st.tuples(st.integers(1, 30), st.integers(2, 6), st.integers(2, 5), st.integers(0, 999))


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


def sample_batch(batch):
    count, classes, units, seed = batch
    random = np.random.default_rng(seed)
    return np.eye(classes)[random.integers(classes, size=count)], random.normal(size=(count, units))


def compute_entropy(fractions):
    return -sum(fraction * np.log(fraction) for fraction in fractions if fraction > 0)


def compute_equation_7(labels, routing, balance):
    """From conditional entropies, where the product uses the joint one."""
    loads = routing.mean(0)
    left = sum(
        load * compute_entropy(p @ labels / p.sum())
        for load, p in zip(loads, routing.T, strict=True)
    )
    return compute_entropy(labels.mean(0)) - left + (balance - 1) * compute_entropy(loads)


@given(batches, st.floats(0, 6))
def test_gain_matches_numpy(batch, balance):
    labels, logits = sample_batch(batch)
    expected = compute_equation_7(labels, softmax(logits), balance)
    assert float(information_gain(labels, softmax(logits), balance)) == pytest.approx(
        expected, abs=1e-5
    )


@given(batches)
def test_gain_accepts_soft_labels(batch):
    labels, logits = sample_batch(batch)
    soft = 0.7 * labels + 0.3 * np.roll(labels, 1, 0)
    expected = compute_equation_7(soft, softmax(logits), 2)
    assert float(information_gain(soft, softmax(logits), 2)) == pytest.approx(expected, abs=1e-5)


@given(batches)
def test_gradient_matches_finite_differences(batch):
    labels, logits = sample_batch(batch)
    variable = tf.Variable(logits, dtype=tf.float32)
    with tf.GradientTape() as tape:
        gain = information_gain(labels, tf.nn.softmax(variable), 2)
    steps = 1e-5 * np.eye(logits.size).reshape(-1, *logits.shape)
    rises = [
        compute_equation_7(labels, softmax(logits + step), 2)
        - compute_equation_7(labels, softmax(logits - step), 2)
        for step in steps
    ]
    np.testing.assert_allclose(
        np.ravel(tape.gradient(gain, variable)), np.array(rises) / 2e-5, atol=1e-5
    )


def test_zero_probabilities_give_a_finite_gradient():
    routing = tf.Variable([[1.0, 0.0, 0.0], [1.0, 0.0, 0.0]])
    with tf.GradientTape() as tape:
        gain = information_gain(tf.eye(2, 4), routing)
    assert float(gain) == pytest.approx(0, abs=1e-6)
    assert np.isfinite(tape.gradient(gain, routing)).all()


@pytest.mark.parametrize("form", [lambda y: y, lambda y: y[:, None], lambda y: np.eye(4)[y]])
def test_keras_loss_takes_numbers_or_one_hot_labels(form):
    labels, routing = np.array([0, 3, 1, 3]), softmax(np.arange(8.0).reshape(4, 2) ** 2 / 9)
    expected = -compute_equation_7(np.eye(4)[labels], routing, 3)
    assert float(InformationGainLoss(3)(form(labels), routing)) == pytest.approx(expected, abs=1e-5)
