"""Backbones: their weights, the linear head, fine-tuning, and the default for directories."""

import hashlib
import json
import re
import shutil
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import scipy.spatial
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import cigt_tf
from cigt_tf.config import load_config
from cigt_tf.config.backbone import DEFAULT_BACKBONE, BackboneTable, load_backbone_tables
from cigt_tf.config.network import BackboneSpec, NetworkSpec
from cigt_tf.data.dataset import Split, TrainingData
from cigt_tf.errors import CigtError
from cigt_tf.export.conditioning import condition_network
from cigt_tf.export.layouts import TfliteWriter
from cigt_tf.inference.timing import generate_synthetic_images
from cigt_tf.metadata.description import Description, Preprocessing
from cigt_tf.metadata.operating_point import OperatingPoint
from cigt_tf.model import Trellis
from cigt_tf.runs.networks import load_cascade, load_network
from cigt_tf.training.fit import fit_network
from cigt_tf.training.linear_head import fit_linear_heads
from cigt_tf.training.novelty import fit_whitening
from cigt_tf.training.pretrained import describe_backbone, load_backbone_weights
from cigt_tf.training.request import resolve_new_run
from cigt_tf.training.weight_files import locate_weights
from tests.helpers import (
    assert_same_result,
    raise_sigterm_after,
    run_command,
    run_failing_command,
    save_image,
    write_photos,
)

# Features of timm's model, for one synthetic image of each size: {index: value}.
TIMM_FEATURES = {
    (224, 224): {426: 1.44628, 898: 2.71374, 1109: 1.96035, 1222: 2.38954},
    (65, 96): {409: 5.1023, 457: 3.97028, 1103: 5.90318, 1113: 9.9919},
}

BOTTLENECK = {"type": "bottleneck", "filters": 8, "width": 12}
STEM = {"type": "conv", "filters": 8, "stride": 2, "norm": True, "symmetric": True}
TINY_STAGES = [
    [{"weights": ["stem", "stem_norm"], **STEM}],
    [{"weights": "a", **BOTTLENECK, "start": 3, "middle": 5, "stride": 2}],
    [{"weights": "b", **BOTTLENECK, "middle": 3}],
]
TINY_KERNELS = {
    "stem": (8, 3, 3, 3),
    "a.start": (8, 1, 3, 3),
    "a.expand": (12, 8, 1, 1),
    "a.middle": (12, 1, 5, 5),
    "a.project": (8, 12, 1, 1),
    "b.expand": (12, 8, 1, 1),
    "b.middle": (12, 1, 3, 3),
    "b.project": (8, 12, 1, 1),
}


def build_backbone(size, **settings):
    spec = BackboneSpec(**settings)
    description = describe_backbone(Description(("a", "b"), Preprocessing(*size, 3), 0, 1), spec)
    network = Trellis(NetworkSpec(backbone=spec).as_variant("cigt"), description)
    load_backbone_weights(network, spec)
    return network


@pytest.mark.parametrize("size", [(224, 224), (65, 96)])
def test_features_match_timm(size):
    try:
        locate_weights(BackboneSpec())
    except CigtError as error:
        if "download" not in str(error):
            raise
        pytest.skip(str(error))
    network, expected = build_backbone(size), TIMM_FEATURES[size]
    features = network.embed_features(network.normalize(generate_synthetic_images(1, (*size, 3))))
    np.testing.assert_allclose(
        features.numpy()[0, list(expected)], list(expected.values()), atol=1e-4
    )


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A second backbone, which is only a table and a file of random weights."""
    directory, rng, arrays = tmp_path_factory.mktemp("weights"), np.random.default_rng(0), {}
    for name, shape in TINY_KERNELS.items():
        arrays[f"{name}.weight"] = rng.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape)
        arrays[f"{name}_norm.weight"] = rng.choice([-1.1, 0.9], shape[0])
        arrays[f"{name}_norm.running_var"] = rng.uniform(0.5, 2, shape[0])
        arrays |= {
            f"{name}_norm.{key}": rng.normal(0, 0.2, shape[0]) for key in ("bias", "running_mean")
        }
    content = safetensors.numpy.save({key: np.float32(value) for key, value in arrays.items()})
    (directory / "model.safetensors").write_bytes(content)
    sublayers = ("start", "expand", "middle", "project")
    table = BackboneTable(
        name="tests/tiny",
        license="MIT",
        revision="none",
        sha256=hashlib.sha256(content).hexdigest(),
        pixel_mean=(120, 110, 100),
        pixel_std=(50, 60, 70),
        weight_names={name: (f"{{}}.{name}", f"{{}}.{name}_norm") for name in sublayers},
        stages=TINY_STAGES,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(load_backbone_tables(), table.name, table)
        yield {"name": table.name, "directory": str(directory)}, arrays


def compute_with_numpy(arrays, image, stage_count):
    """The tiny backbone, with PyTorch's weight layout and padding."""

    def apply_layer(name, inputs, stride=1, relu=True):
        kernel, norm = arrays[f"{name}.weight"], f"{name}_norm"
        padded = np.pad(inputs, [(kernel.shape[2] // 2,) * 2] * 2 + [(0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, kernel.shape[2:], (0, 1))
        equation = "yxcij,coij->yxc" if kernel.shape[1] == 1 else "yxcij,ocij->yxo"
        outputs = (
            np.einsum(equation, windows[::stride, ::stride], kernel)
            - arrays[f"{norm}.running_mean"]
        )
        outputs = outputs / np.sqrt(arrays[f"{norm}.running_var"] + 1e-5) * arrays[f"{norm}.weight"]
        return (outputs + arrays[f"{norm}.bias"]).clip(0 if relu else None)

    first = apply_layer("stem", (image - [120, 110, 100]) / [50, 60, 70], stride=2)
    hidden = apply_layer("a.expand", apply_layer("a.start", first, relu=False))
    second = apply_layer("a.project", apply_layer("a.middle", hidden, stride=2), relu=False)
    hidden = apply_layer("b.middle", apply_layer("b.expand", second))
    third = second + apply_layer("b.project", hidden, relu=False)
    return [first, second, third][stage_count - 1].mean((0, 1))


@given(st.tuples(st.integers(5, 20), st.integers(5, 20)), st.integers(1, 3), st.integers(0, 3))
def test_any_truncation_at_any_resolution_matches_numpy(tiny, size, stages, frozen_stages):
    network = build_backbone(size, **tiny[0], stages=stages, frozen_stages=frozen_stages)
    images = generate_synthetic_images(1, (*size, 3))
    inputs = [network.normalize(images), *network.forward(network.normalize(images)).features]
    features = network.embed_features(inputs[network.frozen_stage_count])
    np.testing.assert_allclose(
        features[0], compute_with_numpy(tiny[1], images[0], stages), atol=1e-4
    )


def test_every_routed_unit_starts_as_the_pretrained_stages(tiny):
    network = build_backbone((12, 12), **tiny[0], units=3, routed_stages=2)
    (image,) = images = generate_synthetic_images(1, (12, 12, 3))
    kernel, bias = network.stages[-1].block.base.steps[-1].get_weights()
    expected = scipy.special.softmax(compute_with_numpy(tiny[1], image, 3) @ kernel + bias)
    features = network.infer_unit(0, 0, images)["features"]
    for unit in range(3):
        actual = network.infer_unit(1, unit, features)["probabilities"][0]
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("units", [1, 2])
def test_conditioning_keeps_the_function_and_puts_kernels_on_the_int8_grid(units, tiny):
    network = build_backbone((12, 12), **tiny[0], units=units)
    images = generate_synthetic_images(40, (12, 12, 3))
    conditioned = condition_network(network, images)
    actual, expected = (each(images)["probabilities"] for each in (conditioned, network))
    np.testing.assert_allclose(actual, expected, atol=0.01)
    stem, original = (each.stages[0].block.pattern.steps[0] for each in (conditioned, network))
    levels = 127 * stem.kernel.numpy() / np.abs(stem.kernel).max(0)
    np.testing.assert_allclose(levels, np.rint(levels), atol=1e-3)
    assert np.ptp(stem.norm.scale.numpy() / original.norm.scale.numpy()) > 0.1


def test_the_linear_head_is_the_optimum_of_its_objective():
    rng = np.random.default_rng(0)
    labels, class_weights = np.arange(90) % 3, np.array([0.5, 1.0, 1.5])
    features = np.float32(5 + rng.normal(size=(90, 4)) + np.eye(3, 4)[labels])
    *_, head = fit_linear_heads(features, labels, class_weights, [1.0, 0.1])
    errors = scipy.special.softmax(features @ head.kernel + head.bias, 1) - np.eye(3)[labels]
    gradient = (features - features.mean(0)).T @ (errors * class_weights[labels, None]) / 90
    np.testing.assert_allclose(gradient, -0.1 * features.var(0).mean() * head.kernel, atol=5e-3)


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    """Grayscale stripes of four orientations, which random features separate only in part."""
    directory, rng = tmp_path_factory.mktemp("stripes"), np.random.default_rng(0)
    y, x = np.mgrid[:16, :16]
    for index in range(320):
        angle, gain = index % 4 * np.pi / 4, rng.uniform(15, 60)
        wave = np.sin(rng.uniform(0.7, 1.5) * (x * np.cos(angle) + y * np.sin(angle)) + index)
        pixels = rng.uniform(90, 160) + gain * wave + rng.normal(0, 12, x.shape)
        save_image(
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)),
            directory / "abcd"[index % 4] / f"{index}.png",
        )
    return directory


@pytest.fixture(scope="module")
def settings(tiny):
    backbone = {f"network.backbone.{key}": value for key, value in tiny[0].items()}
    recipe = {
        "training.learning_rate": 0.02,
        "training.epochs": 20,
        "training.precision": "float32",
    }
    return {**backbone, **recipe, "network.backbone.frozen_stages": 1, "data.image_size": 16}


@pytest.fixture(scope="module")
def tuned(stripes, settings, tmp_path_factory):
    return cigt_tf.train(stripes, overrides=settings, run_dir=tmp_path_factory.mktemp("tuned"))


def test_fine_tuning_is_kept_only_if_it_beats_the_linear_head(
    tuned, stripes, settings, tiny, tmp_path
):
    diverging = {**settings, "training.learning_rate": 1e9}
    linear = cigt_tf.train(stripes, overrides=diverging, run_dir=tmp_path)
    assert (len(tuned.read_history()), linear.read_history()) == (20, [])
    assert tuned.metrics()["test_accuracy"] > linear.metrics()["test_accuracy"] + 0.3
    assert "did not beat a linear head" in linear.report.read_text()
    pretrained = build_backbone((16, 16), **tiny[0], frozen_stages=1).get_weights()[:-2]
    for run, changed_count in ((linear, 0), (tuned, 7)):  # the kernels of stages 2 and 3
        weights = [weight for stage in load_network(run).stages for weight in stage.get_weights()]
        pairs = zip(pretrained, weights, strict=False)
        assert sum(not np.array_equal(*pair) for pair in pairs) == changed_count


def test_a_run_resumes_and_exports_without_the_weight_file(tuned, stripes, settings, tmp_path):
    with raise_sigterm_after(50):
        cigt_tf.train(stripes, overrides=settings, run_dir=tmp_path)
    gone = {"network.backbone.directory": str(tmp_path / "gone")}
    resumed = cigt_tf.train(run_dir=tmp_path, resume=True, overrides=gone)
    assert_same_result(resumed, tuned)
    int8_file = cigt_tf.export_run(resumed, quantize="int8").files[-1]
    assert int8_file.label_agreement > 0.95
    card = zipfile.ZipFile(int8_file.path).read("cigt.json").decode()
    credit = json.loads(card)["description"]["pretraining"]
    assert (credit["source"], credit["license"]) == ("https://huggingface.co/tests/tiny", "MIT")
    assert settings["network.backbone.directory"] not in card


def test_routed_stages_train_and_export(stripes, settings, tmp_path):
    run = cigt_tf.train(
        stripes, overrides={**settings, "network.backbone.units": 2}, run_dir=tmp_path
    )
    assert run.read_history()[-1]["ig_1"] > 0.2
    assert cigt_tf.export_run(run).files[1].test_accuracy > 0.8


def test_a_fine_tuned_run_teaches_a_small_trellis(tuned, stripes, tmp_path, capsys):
    overrides = {"data.image_size": 16, "teacher.weight": 1}
    student = cigt_tf.train(
        stripes, teacher=tuned, epochs=20, overrides=overrides, run_dir=tmp_path
    )
    assert "Config: photos" in capsys.readouterr().err
    assert student.metrics()["test_accuracy"] > 0.8


def test_directories_default_to_the_backbone_and_new_data_gets_a_new_recipe(
    tuned, trained, tmp_path
):
    overrides = {"dataset": str(write_photos(tmp_path, ("cat", "dog")))}
    assert resolve_new_run(None, overrides).config.network.backbone.name == DEFAULT_BACKBONE
    for initial, expected_epochs in ((tuned, 6), (trained, 100)):
        config = resolve_new_run(None, {**overrides, "init_from": str(initial.path)}).config
        assert (config.training.epochs, config.network) == (
            expected_epochs,
            initial.read_config().network,
        )
    assert resolve_new_run(None, {"init_from": str(tuned.path)}).config.training.epochs == 20


def test_missing_or_altered_weights_are_explained(stripes, tmp_path, capsys, monkeypatch):
    def fail_to_connect(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_to_connect)
    flags = ["train", f"--dataset={stripes}", f"--run_dir={tmp_path / 'run'}"]
    message = run_failing_command(capsys, *flags)
    assert "--config=photos" in message
    assert "--set=network.backbone.directory" in message
    (tmp_path / "model.safetensors").write_text("other weights")
    assert "Expected SHA-256" in run_failing_command(
        capsys, *flags, f"--set=network.backbone.directory={tmp_path}"
    )
    assert not (tmp_path / "run").exists()


def test_images_that_the_starting_run_was_trained_on_are_not_held_out(
    tuned, stripes, tmp_path, capsys
):
    assert tuned.metrics()["precision_thresholds"]
    run = cigt_tf.train(init_from=tuned, run_dir=tmp_path / "same")
    assert run.metrics()["precision_thresholds"] == []
    data = shutil.copytree(stripes, tmp_path / "more")
    write_photos(data, "abcd", each=10)
    capsys.readouterr()
    run = cigt_tf.train(data, init_from=tuned, epochs=1, run_dir=tmp_path / "run")
    seen = tuned.read_arrays("split_index.npz")["train_digests"]
    unseen = np.setdiff1d(run.read_arrays("split_index.npz")["train_digests"], seen)
    count = int(re.search(r"On (\d+) held-out", capsys.readouterr().err)[1])
    assert 30 <= count <= len(unseen)


@pytest.mark.parametrize(("class_weights", "expected"), [("equal", 0.8), ("balanced", 0.5)])
def test_a_head_fitted_on_a_sample_keeps_the_class_priors(
    class_weights, expected, settings, monkeypatch
):
    """The images are noise, so the head can learn only the priors."""
    monkeypatch.setattr("cigt_tf.training.fine_tuning._MAX_SELECTION_IMAGES", 20)
    monkeypatch.setattr("cigt_tf.training.fine_tuning._MAX_HEAD_ROWS", 200)
    monkeypatch.setattr("cigt_tf.training.calibration.Calibration.apply", lambda *_: None)
    overrides = settings | {"training.class_weights": class_weights, "training.epochs": 1}
    config, images = (
        load_config("pretrained", overrides),
        np.random.default_rng(0).integers(0, 256, (500, 16, 16, 3), np.uint8),
    )
    train = Split.from_arrays(images, np.arange(500) >= 400)
    description = Description(("a", "b"), Preprocessing(16, 16, 3), 0, 1)
    network = fit_network(config, TrainingData(description, train))
    assert np.mean(network(images)["probabilities"][:, 0]) == pytest.approx(expected, abs=0.05)


def test_the_whitening_passes_nine_tenths_of_new_samples():
    rng = np.random.default_rng(0)
    train, new = 7 + rng.normal(size=(2, 3000, 6)) @ (np.eye(6) + 0.3) * np.arange(1, 7)
    kernel, bias = fit_whitening(train[None], np.arange(3000))
    scores = np.square(new @ kernel + bias).sum(1)
    assert np.mean(scores <= 1) == pytest.approx(0.9, abs=0.02)
    precision = np.linalg.inv(np.cov(train.T))
    expected = scipy.spatial.distance.cdist(new, [train.mean(0)], "mahalanobis", VI=precision)
    assert np.corrcoef(scores, expected[:, 0] ** 2)[0, 1] > 0.99


def test_blank_and_noise_frames_are_rejected_in_every_format(stripes, settings, tmp_path, capsys):
    tiers = [{"input_size": 12}, {}]
    overrides = settings | {"training.epochs": 1, "cascade.tiers": tiers}
    run = cigt_tf.train(stripes, overrides=overrides, run_dir=tmp_path / "run")
    frames = [np.full((16, 16, 3), (0, 90, 255), np.uint8), np.zeros((16, 16, 3), np.uint8)]
    frames.append(np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8))
    for index, frame in enumerate(frames):
        save_image(frame, tmp_path / "frames" / f"{index}.png")
    cascade, samples = load_cascade(run), run.read_samples()
    both = OperatingPoint((0, 1), (0.5,), ((0, 1), (0.5, 0.5)), (1, 2), (0.5, 0.5))
    writer = TfliteWriter(cascade, samples)
    paths = [writer.write_layout(both, tmp_path, "branch", name) for name in ("float32", "int8")]
    expected = cascade.networks[0](samples.read_images())["unknown_score"]
    for path, tolerance in zip(paths, (1e-4, 0.15), strict=True):
        actual = cigt_tf.load(path).predict(samples.read_images()).unknown_scores
        assert np.median(np.abs(actual - expected)) < tolerance
    for path in (run.path, *paths):
        output = run_command(
            capsys, "predict", path, tmp_path / "frames", "--reject_unknown", "--json"
        )
        assert [json.loads(line)["label"] for line in output.splitlines()] == [None] * 3
        labels = [
            item.label for item in cigt_tf.load(path).predict_files(stripes, reject_unknown=True)
        ]
        assert 0.02 < labels.count(None) / len(labels) < 0.2
    flat = writer.write_layout(cascade.select_tier(1).point, tmp_path, "flat", "float32")
    assert "has no unknown_score" in run_failing_command(
        capsys, "predict", flat, stripes, "--reject_unknown"
    )
