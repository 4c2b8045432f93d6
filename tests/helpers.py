"""Small networks, small data, and ways to call the command."""

import contextlib
import itertools
import signal
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import yaml
from ai_edge_litert import schema_py_generated as schema
from PIL import Image

from cigt_tf.cli import main
from cigt_tf.config import Config
from cigt_tf.config.network import NetworkSpec
from cigt_tf.config.schema import DataSettings
from cigt_tf.data.dataset import TrainingData
from cigt_tf.data.images.reading import decode_image, fit_image
from cigt_tf.data.preparation import prepare_dataset
from cigt_tf.data.sources import SAMPLE_FILE, open_source
from cigt_tf.errors import Interrupted
from cigt_tf.export.flatbuffer import unpack_model
from cigt_tf.metadata.description import Description, Preprocessing
from cigt_tf.model import Trellis
from cigt_tf.runs.networks import load_network
from cigt_tf.training.loop import TrainingLoop

ROOT = Path(__file__).parent.parent
FORMAT_1 = ROOT / "tests" / "fixtures" / "format_1"
OPERATORS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


def conv(filters, **settings):
    return {"type": "conv", "filters": filters, "norm": True, **settings}


def dense(width, **settings):
    return {"type": "dense", "width": width, **settings}


FASHION = {
    "dataset": "fashion_mnist_sample",
    "routing": {"weight": 0.5},
    "training": {"epochs": 4, "batch_size": 100, "learning_rate": 0.1},
    "network": {
        "blocks": [
            {"layers": [conv(8, stride=2, pool=2)]},
            {"units": 2, "router": [dense(8, norm=True)], "layers": [conv(8, pool=2)]},
            {"units": 3, "router": [dense(8, norm=True)], "layers": [dense(32)]},
        ]
    },
}

# Quick to trace, with everything that samples random values.
TINY = {
    "dataset": "to be given",
    "augment": {"shift": 1, "flip": True},
    "training": {"epochs": 3, "batch_size": 16, "learning_rate": 0.05, "precision": "float32"},
    "network": {
        "blocks": [
            {"layers": [conv(4, pool=2)]},
            {"units": 2, "layers": [dense(8, dropout=0.2)]},
        ]
    },
}

# Every layer type, in units and in routers, and unit counts of 1, 2, 3 and 5.
EVERY_LAYER_TYPE = {
    "tied": True,
    "delta_scale": 0.5,
    "blocks": [
        {"layers": [conv(8, pool=2)]},
        {
            "units": 2,
            "router": [
                {"type": "max_pool", "size": 2},
                {"type": "residual", "filters": 8, "cbam": True},
                {"type": "average_pool"},
            ],
            "layers": [{"type": "separable", "filters": 8}, conv(8, size=5, norm=False)],
        },
        {
            "units": 3,
            "router": [{"type": "average_pool", "size": 2}, dense(6)],
            "layers": [{"type": "residual", "filters": 8, "stride": 2}],
        },
        {"layers": [{"type": "average_pool", "size": 2}]},
        {"units": 5, "router": [dense(6, norm=True, relu=False)], "layers": [dense(8, norm=True)]},
    ],
}


def write_config(directory, values):
    path = directory / "settings.yaml"
    path.write_text(yaml.safe_dump(values))
    return path


def make_config(network, **settings):
    return Config.model_validate({"dataset": "unused", "network": network, **settings})


def make_network(spec, shape=(8, 8, 1), classes=3, seed=0, random=False):
    keras.utils.set_random_seed(seed)
    names = tuple(f"class {index}" for index in range(classes))
    description = Description(names, Preprocessing(*shape), 120.0, 60.0)
    return Trellis(NetworkSpec.model_validate(spec), description, random)


def perturb_weights(layer, seed=0):
    """Move every weight off its starting value, as training would."""
    random = np.random.default_rng(seed)
    for weight in layer.weights:
        noise = random.normal(0, 0.2, weight.shape)
        weight.assign(weight.numpy() + (np.abs(noise) if weight.name == "variance" else noise))


def assert_same_result(run, other):
    assert run.read_history() == other.read_history()
    for actual, expected in zip(
        *(load_network(r).get_weights() for r in (run, other)), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


@contextlib.contextmanager
def raise_sigterm_after(steps):
    """Stop the training in the block, counting the steps of a teacher and its student alike."""
    end_step, count = TrainingLoop._end_step, itertools.count()

    def end_step_with_signal(loop, loss):
        if next(count) == steps:
            signal.raise_signal(signal.SIGTERM)
        end_step(loop, loss)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted) as interruption:
        patch.setattr(TrainingLoop, "_end_step", end_step_with_signal)
        yield interruption


def make_patterns(count, classes=3, shape=(8, 8, 1), seed=0):
    """Images that are easy to learn: each class is a brightness, under noise."""
    labels = np.arange(count) % classes
    levels = (40 + 170 * labels / (classes - 1)).reshape(-1, 1, 1, 1)
    noise = np.random.default_rng(seed).integers(-30, 30, (count, *shape))
    return (levels + noise).astype(np.uint8), labels


def write_patterns(path, count=120, **settings):
    images, labels = make_patterns(count, **settings)
    np.savez(path, x_train=images, y_train=labels)
    return path


def write_class_directories(root, names=("cat", "dog"), each=5, seed=0):
    images, labels = make_patterns(each * len(names), max(len(names), 2), (12, 16, 3), seed)
    for index, image in enumerate(images):
        directory = root / names[labels[index] % len(names)]
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / f"{index}.png")
    return root


def make_photo(seed, size=(96, 72)):
    """Smooth random colors, which survive resizing and JPEG as a photo's content does."""
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def save_image(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)


def write_photos(root, directories, each=5, seed=0):
    """Write `each` different photos to each of `directories`. Their stems count from 100."""
    for index, directory in enumerate(list(directories) * each):
        save_image(make_photo([seed, index], (32, 24)), root / directory / f"{100 + index}.png")
    return root


def load_training_data(path):
    data = load_dataset(path)
    return TrainingData(data.build_description(), data.train)


def load_dataset(path, **settings):
    return prepare_dataset(open_source(str(path)), str(path), DataSettings(**settings))


def read_image(path, preprocessing):
    return fit_image(decode_image(path, preprocessing).image, preprocessing)


def list_operators(path):
    """Return the name of every operator in the file, and whether it computes in float."""
    model = unpack_model(path.read_bytes())
    return [
        (
            OPERATORS[model.operatorCodes[operator.opcodeIndex].builtinCode],
            graph.tensors[operator.outputs[0]].type == schema.TensorType.FLOAT32,
        )
        for graph in model.subgraphs
        for operator in graph.operators
    ]


def load_sample_test_split():
    with np.load(SAMPLE_FILE) as stored:
        return stored["x_test"][..., None], stored["y_test"]


def run_failing_command(capsys, *arguments):
    """Run a command that must fail as invalid input does, and return its message."""
    assert main([str(argument) for argument in arguments]) == 1
    message = capsys.readouterr().err.partition("Error: ")[2]
    assert 1 <= len(message.splitlines()) <= 2
    return message


def run_command(capsys, *arguments):
    assert main([str(argument) for argument in arguments]) == 0
    return capsys.readouterr().out


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stderr
    return result
