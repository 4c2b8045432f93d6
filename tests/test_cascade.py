"""Cascades: their configs, their curve, training them, and exporting them at a point."""

import dataclasses
import json
import shutil

import keras
import numpy as np
import onnx
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

import cigt_tf
from cigt_tf.config import list_presets, load_config
from cigt_tf.config.budget import Budget
from cigt_tf.config.loading import list_differences
from cigt_tf.config.tiers import derive_tier_config
from cigt_tf.data.dataset import Split
from cigt_tf.errors import CigtError
from cigt_tf.export.flatbuffer import count_float_layers
from cigt_tf.export.layouts import TfliteWriter
from cigt_tf.export.onnx_file import write_onnx
from cigt_tf.export.points import choose_point
from cigt_tf.inference.timing import generate_synthetic_images
from cigt_tf.metadata.operating_point import OperatingPoint
from cigt_tf.metrics.curve import choose_default_point, fit_curve
from cigt_tf.model import Cascade
from cigt_tf.model.network import build_classifier
from cigt_tf.runs.networks import load_cascade, load_network
from cigt_tf.training import job
from cigt_tf.training.held_out import choose_held_out
from cigt_tf.training.request import resolve_new_run
from tests.helpers import (
    ROOT,
    TINY,
    assert_same_result,
    conv,
    dense,
    list_operators,
    load_sample_test_split,
    make_network,
    perturb_weights,
    raise_sigterm_after,
    run_command,
    run_failing_command,
    run_python,
    save_image,
    write_config,
    write_patterns,
)

POOL = {"type": "average_pool"}
SMALL = {"blocks": [{"layers": [conv(4, pool=2)]}, {"units": 2, "layers": [dense(8)]}]}
LARGE = {
    "blocks": [
        {"layers": [conv(16, pool=2), conv(24, pool=2)]},
        {"units": 2, "router": [dense(8, norm=True)], "layers": [conv(8), dense(48, norm=True)]},
    ]
}
POOLED = {
    "tied": True,
    "blocks": [
        {"layers": [conv(32), conv(64)]},
        {"units": 2, "router": [POOL], "layers": [conv(32), POOL]},
    ],
}
FASHION_CASCADE = {
    "dataset": "fashion_mnist_sample",
    "data": {"validation": 0.2},
    "training": {"epochs": 3, "batch_size": 50, "precision": "float32"},
    "network": LARGE,
    "cascade": {"distill": True, "tiers": [{"input_size": 10, "network": SMALL}, {}]},
}


def apply_point(point, logits):
    """Return the probabilities and the exit of each image, one image at a time."""
    results = []
    for image_logits in np.stack([logits[index] for index in point.tiers], 1):
        blended = 0
        for position, (previous_weight, own_weight) in enumerate(point.weights):
            blended = previous_weight * blended + own_weight * image_logits[position]
            probabilities = scipy.special.softmax(blended)
            if probabilities.max() >= [*point.thresholds, 0][position]:
                break
        results.append((probabilities, position))
    return tuple(map(np.array, zip(*results, strict=True)))


def test_a_tier_takes_a_preset_and_flags_reach_every_tier():
    overrides = {"training.epochs": 2, "variant": "slim", "seed": 5}
    cascade = load_config("fashion_mnist_cascade", overrides)
    first, last = (derive_tier_config(cascade, index) for index in (0, 1))
    assert last == load_config("fashion_mnist", overrides)
    changes = list_differences(
        load_config("fashion_mnist_tiny", overrides).model_dump(), first.model_dump()
    )
    assert changes == ["network.blocks"]
    overrides = {"cascade.tiers.0.training.epochs": 7, "training.epochs": 2}
    cascade = load_config("fashion_mnist_cascade", overrides)
    assert [derive_tier_config(cascade, i).training.epochs for i in (0, 1)] == [7, 2]


@pytest.mark.parametrize("preset", [name for name in list_presets() if "cascade" in name])
def test_an_override_of_one_tier_changes_nothing_else(preset):
    original = load_config(preset)
    indices = range(len(original.cascade.tiers))
    for changed in indices:
        config = load_config(preset, {f"cascade.tiers.{changed}.training.momentum": 0.5})
        for index in indices:
            before, after = (derive_tier_config(c, index).model_dump() for c in (original, config))
            assert list_differences(before, after) == ["training.momentum (0.9 to 0.5)"] * (
                index == changed
            )


def test_the_last_tiers_own_settings_win_over_the_top_level():
    tiers = ["mnist", {"config": "mnist", "training": {"epochs": 7}, "input_size": 20}]
    config = load_config("fashion_mnist", {"cascade.tiers": tiers})
    assert (config.training.epochs, config.network.input_size) == (7, 20)
    assert derive_tier_config(config, 0).training == load_config("mnist").training


@pytest.mark.parametrize(
    ("tiers", "message"),
    [
        ("[{}]", "at least 2 tiers"),
        ("[{}, {}]", "tier 0 needs a config, a run, a network or an input_size"),
        ("[{config: fashion_mnist_tin}, {}]", "Did you mean 'fashion_mnist_tiny'"),
        ("[{config: fashion_mnist_cascade}, {}]", "is a cascade, so it cannot be a tier"),
        ("[{run: absent}, {}]", "no run directory"),
        ("[{run: a, config: mnist}, {}]", "not both"),
        ("[{run: a, input_size: 8}, {}]", "cannot have `input_size`"),
        ("[{input_size: 14}, {}]", "cascade.tiers.0: The weights cannot be used at another"),
        ("[3, 4]", "cascade.tiers.0"),
        ("[{input_size: 28}, {}]", "input_size should be below the last tier's 28"),
    ],
)
def test_an_invalid_tier_is_named_and_leaves_nothing(tiers, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in run_failing_command(capsys, "train", f"--set=cascade.tiers={tiers}")
    assert not list(tmp_path.iterdir())


@given(st.integers(0, 1000), st.integers(2, 3), st.integers(2, 5))
def test_each_point_of_the_curve_has_its_stated_accuracy_and_cost(seed, tier_count, class_count):
    rng = np.random.default_rng(seed)
    labels, macs = rng.integers(class_count, size=40), [10, 50, 300][:tier_count]
    signal = np.eye(class_count)[labels]
    logits = [(1 + tier) * signal + rng.normal(size=signal.shape) for tier in range(tier_count)]
    curve = fit_curve(logits, labels, macs)
    default = choose_default_point(curve)
    for point in [default, *curve[::7]]:
        probabilities, exits = apply_point(point, logits)
        assert point.accuracy == pytest.approx(np.mean(probabilities.argmax(1) == labels))
        path_macs = np.cumsum([macs[index] for index in point.tiers])
        assert point.mean_macs == pytest.approx(path_macs[exits].mean(), abs=0.51)
        assert set(exits) == set(range(len(point.tiers)))
    best = max(curve, key=lambda point: point.expected_accuracy)
    assert default.accuracy >= min(np.mean(logits[-1].argmax(1) == labels), best.accuracy) - 0.0025
    assert default.mean_macs <= macs[-1]


def test_blending_recovers_the_weights_of_independent_evidence():
    """Each tier's logits are a known multiple of its log-likelihood ratio."""
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=4000)
    evidence = [np.eye(3)[labels] + rng.normal(size=(4000, 3)) for _ in range(2)]
    curve = fit_curve([4 * evidence[0], 0.5 * evidence[1]], labels, [1, 10])
    np.testing.assert_allclose(curve[-1].weights, [[0, 0.25], [1, 2]], atol=0.12)


@pytest.mark.parametrize(
    ("latency", "macs", "expected"),
    [("40us", None, (40, None)), (" 1.5 ms", "4M", (1500, 4e6)), (25, "500k", (25, 5e5))],
)
def test_a_budget_is_read_with_its_unit(latency, macs, expected):
    assert Budget.parse(latency, macs) == Budget(*expected)


@pytest.mark.parametrize("latency", ["40", "fast", "0us", "-1us", "40kg", True, float("nan")])
def test_an_invalid_budget_is_rejected(latency):
    with pytest.raises(CigtError, match="--latency should be a positive amount, such as 40us"):
        Budget.parse(latency, None)


def test_a_budget_takes_the_most_accurate_point_within_both_limits():
    curve = [
        dataclasses.replace(OperatingPoint.for_single_tier(0, macs), expected_accuracy=macs / 100)
        for macs in (10, 20, 30, 40)
    ]

    def measure_latency(point):
        return {10: 5.5, 20: 9, 30: 7, 40: 8}[point.mean_macs]

    assert choose_point(curve, Budget(8, 35), measure_latency).mean_macs == 30
    assert choose_point(curve, Budget(8, 25), measure_latency).mean_macs == 10
    with pytest.raises(CigtError, match=r"minimum is 6us"):
        choose_point(curve, Budget(5), measure_latency)


@pytest.fixture(scope="module")
def three_tiers():
    """Random tiers, the middle one unrouted, with thresholds that give each some images."""
    unrouted = {"input_size": 6, "blocks": [{"layers": [conv(4), dense(8)]}]}
    networks = [make_network(spec, (12, 12, 3), 4) for spec in (SMALL, unrouted, LARGE)]
    for network in networks:
        perturb_weights(network)
    images = generate_synthetic_images(90, (12, 12, 3))
    inferences = [network.infer(images) for network in networks]
    logits = [np.asarray(inference.logits) for inference in inferences]
    weights, thresholds = ((0.0, 0.7), (0.4, 0.9), (0.2, 0.3)), []
    blended, is_pending = 0, np.ones(90, bool)
    for (previous_weight, own_weight), own in zip(weights[:2], logits, strict=False):
        blended = previous_weight * blended + own_weight * own
        confidences = scipy.special.softmax(blended, 1).max(1)
        thresholds.append(float(np.sort(confidences[is_pending])[-31:-29].mean()))
        is_pending &= confidences < thresholds[-1]
    point = OperatingPoint((0, 1, 2), tuple(thresholds), weights, (1, 2, 3), (1 / 3,) * 3)
    probabilities, exits = apply_point(point, logits)
    routes = np.c_[inferences[0].routes[0], np.where(exits == 2, inferences[2].routes[0], -1)]
    assert np.bincount(exits).tolist() == [30, 30, 30]
    cascade = Cascade(networks, networks[0].description, point)
    writer = TfliteWriter(cascade, Split.from_arrays(images, np.zeros(90)))
    return writer, images, (probabilities, routes, exits)


@pytest.mark.parametrize("layout", ["keras", "branch", "staged"])
def test_every_layout_blends_and_exits_as_the_reference_does(layout, three_tiers, tmp_path):
    writer, images, (probabilities, routes, exits) = three_tiers
    if layout == "keras":
        writer.cascade.save(tmp_path / "model.keras")
        classify = build_classifier(keras.saving.load_model(tmp_path / "model.keras"))
        assert classify(images[exits == 0]).routes.tolist() == routes[exits == 0].tolist()
    else:
        path = writer.write_layout(writer.cascade.point, tmp_path, layout, "float32")
        classify = cigt_tf.load(path).predict
    actual = classify(images)
    np.testing.assert_allclose(actual.probabilities, probabilities, atol=1e-4)
    assert (actual.routes.tolist(), actual.tiers.tolist()) == (routes.tolist(), exits.tolist())


def test_a_tier_that_no_calibration_image_reaches_is_quantized(three_tiers, tmp_path):
    writer, images, (probabilities, _, _) = three_tiers
    point = dataclasses.replace(writer.cascade.point, thresholds=(0.0, 0.0))
    path = writer.write_layout(point, tmp_path, "branch", "int8")
    assert count_float_layers(path.read_bytes()) == 0
    assert [name for name, _ in list_operators(path)].count("IF") == 4  # 2 routers, 2 thresholds
    path = writer.write_layout(writer.cascade.point, tmp_path, "branch", "int8")
    errors = np.abs(cigt_tf.load(path).predict(images).probabilities - probabilities).max(1)
    assert np.median(errors) < 0.02


@pytest.fixture(scope="module")
def cascade_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cascade")
    return cigt_tf.train(config=write_config(directory, FASHION_CASCADE), run_dir=directory / "run")


def test_a_run_reports_its_default_point_on_the_test_split(cascade_run):
    (images, labels), cascade = load_sample_test_split(), load_cascade(cascade_run)
    tiers = cascade.networks
    probabilities, exits = apply_point(cascade.point, [tier.infer(images).logits for tier in tiers])
    metrics, macs = cascade_run.metrics(), np.cumsum([tier.count_macs() for tier in tiers])
    assert cascade.point.tiers == (0, 1)
    assert metrics["test_accuracy"] == pytest.approx(np.mean(probabilities.argmax(1) == labels))
    assert metrics["macs_per_image"] == round(macs[exits].mean()) < tiers[1].count_macs()
    assert metrics["test_accuracy"] > cascade_run.get_tier(1).metrics()["test_accuracy"] - 0.02
    last_alone = next(point for point in cascade_run.read_curve() if point.tiers == (1,))
    assert last_alone.accuracy == cascade_run.get_tier(1).metrics()["validation_accuracy"]


def test_the_commands_give_the_exits_the_mean_and_the_worst_case(cascade_run, tmp_path, capsys):
    run = shutil.copytree(cascade_run.path, tmp_path / "run")
    output = run_command(capsys, "export", run, "--quantize=int8", "--layout=flat")
    assert "model_flat_int8.tflite has the run's tiers [1]" in output
    expected = cascade_run.metrics()["exit_fractions"]
    assert f"{expected[0]:.1%} / {expected[1]:.1%}" in output
    assert "Worst case<th>" in (run / "report.html").read_text()
    for command, name in (("evaluate", "saved_model"), ("benchmark", "model.tflite")):
        row = json.loads(run_command(capsys, command, run / "export" / name, "--json"))
        assert row["exit_fractions"] == pytest.approx(expected, abs=0.002)
        assert row["mean_us"] > 0 < row["worst_case_us"]
    sample = json.loads((run / "export" / "sample" / "model.json").read_text())
    assert sample["routes"].count(-1) == 1 - sample["tier"]


def test_a_budget_omits_the_tiers_that_it_never_reaches(cascade_run, tmp_path, capsys):
    minimum = load_network(cascade_run.get_tier(0)).count_macs()
    arguments = ["export", cascade_run.path, f"--output_dir={tmp_path / 'out'}"]
    message = run_failing_command(capsys, *arguments, f"--macs={minimum - 1}")
    assert f"minimum is {minimum}" in message
    assert "us on this machine. Its minimum" in run_failing_command(
        capsys, *arguments, "--latency=0.1us"
    )
    assert not (tmp_path / "out").exists()
    _, file = cigt_tf.export_run(cascade_run, tmp_path, macs=minimum).files
    assert file.test_accuracy == cascade_run.get_tier(0).metrics()["test_accuracy"]
    assert file.size_bytes < 20_000
    assert set(cigt_tf.load(file.path).classify.run_image(np.zeros((1, 28, 28, 1), np.uint8))) == {
        "probabilities",
        "routes",
    }


def test_another_point_replaces_the_files_of_the_first(cascade_run, tmp_path):
    cigt_tf.export_run(cascade_run, tmp_path, "float16")
    macs = cascade_run.metrics()["cascade"]["path_macs"][-1] // 4
    _, branch, flat = cigt_tf.export_run(cascade_run, tmp_path, layout="flat", macs=macs).files
    assert (branch.cascade.tiers, flat.cascade.tiers) == ((0, 1), (0,))
    assert sorted(tmp_path.glob("*.tflite")) == [branch.path, flat.path]


def test_the_example_runs_a_staged_cascade(cascade_run, tmp_path):
    path = cigt_tf.export_run(cascade_run, tmp_path, "int8", "staged").files[-1].path
    model, (images, _) = cigt_tf.load(path), load_sample_test_split()
    prediction = model.predict(images)
    for index in np.unique(prediction.tiers, return_index=True)[1]:
        save_image(images[index, ..., 0], tmp_path / "image.png")
        output = run_python(ROOT / "examples" / "litert_classify.py", path, tmp_path / "image.png")
        probabilities = prediction.probabilities[index]
        expected = f"{model.class_names[probabilities.argmax()]} {probabilities.max():.3f}\n"
        assert output.stdout == expected


def test_finished_runs_are_tiers_without_any_training(cascade_run, tmp_path, monkeypatch):
    monkeypatch.delattr(job, "fit_network")
    tiers = [{"run": str(cascade_run.get_tier(index).path)} for index in (0, 1)]
    config = write_config(tmp_path, {"cascade": {"tiers": tiers}})
    run = cigt_tf.train(config=config, run_dir=tmp_path / "run")
    assert run.read_curve() == cascade_run.read_curve()
    assert run.metrics()["test_accuracy"] == cascade_run.metrics()["test_accuracy"]

    images, labels = (
        load_sample_test_split()
    )  # new to both runs, and too few for a validation split
    np.savez(
        tmp_path / "new.npz",
        x_train=images[:300],
        y_train=labels[:300],
        class_names=load_network(run).description.class_names,
    )
    run = cigt_tf.train(tmp_path / "new.npz", config, run_dir=tmp_path / "new")
    assert run.read_curve()[-1].accuracy > 0.8


def test_a_teacher_with_the_same_validation_split_leaves_it_held_out(cascade_run, tmp_path):
    overrides = {"dataset": "fashion_mnist_sample", "teacher.path": str(cascade_run.path)}
    request = resolve_new_run(str(write_config(tmp_path, FASHION_CASCADE)), overrides)
    (held_out,) = choose_held_out(request.config, request.data)
    assert (len(held_out.images), held_out.train) == (1200, None)


@pytest.fixture(scope="module")
def shared_config(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shared")
    dataset = str(write_patterns(directory / "data.npz", 60))
    cascade = {"tiers": [{"input_size": 4}, {}]}
    return write_config(
        directory, TINY | {"dataset": dataset, "network": POOLED, "cascade": cascade}
    )


@pytest.fixture(scope="module")
def shared_run(shared_config):
    """It returns the run, and the digests that each `fit_network` and each prediction got."""
    from cigt_tf.training import cascade

    events, fit_network, predict_logits = [], job.fit_network, cascade.predict_logits

    def record_fit(config, data, network, *arguments):
        events.append(("fit", network, set(data.train.digests)))
        return fit_network(config, data, network, *arguments)

    def record_prediction(network, split):
        events.append(("predict", network, set(split.digests)))
        return predict_logits(network, split)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job, "fit_network", record_fit)
        patch.setattr(cascade, "predict_logits", record_prediction)
        return cigt_tf.train(config=shared_config, run_dir=shared_config.parent / "run"), events


def test_small_data_is_cross_validated_on_images_that_the_tier_has_not_seen(shared_run):
    run, events = shared_run
    trained = {network: digests for kind, network, digests in events if kind == "fit"}
    predicted = [(network, digests) for kind, network, digests in events if kind == "predict"]
    assert all(not digests & trained[network] for network, digests in predicted)
    train_digests = set(run.read_arrays("split_index.npz")["train_digests"])
    assert set().union(*(digests for _, digests in predicted)) == train_digests == events[0][2]


@pytest.mark.parametrize("quantization", ["float32", "int8"])
def test_shared_weights_are_stored_once(quantization, shared_run, tmp_path):
    run, _ = shared_run
    cascade = load_cascade(run)
    pairs = zip(*(network.get_weights() for network in cascade.networks), strict=True)
    assert sum(not np.array_equal(*pair) for pair in pairs) == 6  # the heads of 2 units and a base
    both = OperatingPoint((0, 1), (0.9,), ((0, 1), (0.5, 0.5)), (1, 2), (0.5, 0.5))
    writer = TfliteWriter(cascade, run.read_samples())
    single, linked = (
        writer.write_layout(point, tmp_path, "branch", quantization).stat().st_size
        for point in (OperatingPoint.for_single_tier(1, 1), both)
    )
    assert linked < 1.25 * single


@pytest.mark.parametrize("steps", [4, 13, 20])  # in tier 1, in tier 0, in cross-validation
def test_a_cascade_resumes_exactly(steps, shared_run, shared_config, tmp_path):
    with raise_sigterm_after(steps):
        cigt_tf.train(config=shared_config, run_dir=tmp_path)
    resumed, (expected, _) = cigt_tf.train(run_dir=tmp_path, resume=True), shared_run
    for index in (0, 1):
        assert_same_result(resumed.get_tier(index), expected.get_tier(index))
    assert resumed.read_curve() == expected.read_curve()


def test_a_starting_run_that_has_seen_every_image_is_rejected(shared_run, shared_config, tmp_path):
    with pytest.raises(CigtError, match="there are none"):
        cigt_tf.train(config=shared_config, init_from=shared_run[0], run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_cascade_trains_on_two_devices(two_devices, shared_run, shared_config, tmp_path, capsys):
    with two_devices.scope():
        run = cigt_tf.train(config=shared_config, run_dir=tmp_path)
    assert capsys.readouterr().err.count("on 2 device(s)") == 2 * (1 + 3)  # tiers, with 3 folds
    assert run.metrics()["test_accuracy"] == shared_run[0].metrics()["test_accuracy"] == 1


def test_onnx_branches_like_the_reference(three_tiers, tmp_path):
    writer, images, (probabilities, routes, exits) = three_tiers
    path = write_onnx(writer.cascade, tmp_path / "model.onnx")
    assert sum(node.op_type == "If" for node in onnx.load(path).graph.node) == 2 + 2  # units, tiers
    for mask in (exits >= 0, exits == 0, np.arange(90) == exits.argmax()):
        actual = cigt_tf.load(path).predict(images[mask])
        np.testing.assert_allclose(actual.probabilities, probabilities[mask], atol=1e-4)
        assert actual.routes.tolist() == routes[mask].tolist()
        assert actual.tiers.tolist() == exits[mask].tolist()
