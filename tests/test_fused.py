import keras
import numpy as np
import pytest
import tensorflow as tf

from cigt_tf.training import fused

SHAPES = [(12, 5), (12, 5), (4, 9), (5,), (6, 3), (12, 5)]


def train_weights(create_optimizer):
    rng = np.random.default_rng(0)
    names = ["head" if shape == (6, 3) else f"w{index}" for index, shape in enumerate(SHAPES)]
    weights = [
        keras.Variable(rng.normal(size=shape), dtype="float32", name=name)
        for shape, name in zip(SHAPES, names, strict=True)
    ]
    optimizer = create_optimizer([w for w in weights if w.ndim == 2 and w.name != "head"])
    optimizer.build(weights)
    for _ in range(4):
        gradients = [tf.constant(rng.normal(size=shape), tf.float32) for shape in SHAPES]
        gradients[1] *= 0  # a unit that got no sample
        optimizer.apply(gradients, weights)
    return [variable.numpy() for variable in (*weights, *optimizer.variables)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.8, "nesterov": True}),
        ("SGD", {"momentum": 0.0}),
        ("Muon", {"momentum": 0.9, "weight_decay": 0.2}),
        ("Muon", {"weight_decay": 0.0, "use_ema": True}),
    ],
)
def test_weights_and_state_are_those_of_keras(name, options):
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 6)
    if name == "Muon":
        actual = train_weights(
            lambda matrices: fused.Muon(matrices, learning_rate=schedule, **options)
        )
        options = {**options, "exclude_layers": ["head"]}
    else:
        actual = train_weights(lambda _: fused.SGD(schedule, **options))
    expected = train_weights(lambda _: getattr(keras.optimizers, name)(schedule, **options))
    for actual_values, expected_values in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_values, expected_values, atol=1e-5)
