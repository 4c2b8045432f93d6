import json
import os
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import json_format
from PIL import Image
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

import cigt_tf
from cigt_tf.data.dataset import Split
from cigt_tf.errors import CigtError
from cigt_tf.export import job
from cigt_tf.export.flatbuffer import unpack_model
from cigt_tf.export.layouts import TfliteWriter
from cigt_tf.export.onnx_file import write_onnx
from cigt_tf.export.reference import Reference
from cigt_tf.export.saved_model import write_saved_model
from cigt_tf.export.verification import verify_export
from cigt_tf.inference.lite import open_interpreter
from cigt_tf.inference.timing import generate_synthetic_images
from cigt_tf.layers.weight_sharing import CallContext
from cigt_tf.model import Cascade
from tests.helpers import (
    EVERY_LAYER_TYPE,
    FORMAT_1,
    OPERATORS,
    ROOT,
    conv,
    list_operators,
    load_sample_test_split,
    make_network,
    perturb_weights,
    run_command,
    run_failing_command,
    run_python,
)

PRODUCTS = {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"}


def assert_biases_are_on_scale(path):
    """Kernels take a bias's scale to be the input's times the weights', whatever the file says."""
    model = unpack_model(path.read_bytes())
    for graph in model.subgraphs:
        for operator in graph.operators:
            name = OPERATORS[model.operatorCodes[operator.opcodeIndex].builtinCode]
            if name in PRODUCTS and operator.inputs[2] >= 0:
                inputs, weights, bias = (
                    graph.tensors[n].quantization.scale for n in operator.inputs
                )
                np.testing.assert_allclose(bias, inputs * weights, rtol=1e-4)


def write_layout(network, reference, directory, layout, quantization):
    cascade = Cascade.from_network(network)
    writer = TfliteWriter(
        cascade, Split.from_arrays(reference.images, np.zeros(len(reference.images)))
    )
    return writer.write_layout(cascade.point, directory, layout, quantization)


@pytest.fixture(scope="module")
def every_layer_network():
    network = make_network(EVERY_LAYER_TYPE, (8, 8, 3))
    perturb_weights(network)
    samples = Split.from_arrays(generate_synthetic_images(96, (8, 8, 3)), np.zeros(96))
    for index, router in enumerate(network.routers):  # spread the images over the units
        bias, probabilities = (
            router.scorer.steps[-1].bias,
            Reference.compute(network, samples).routing[index],
        )
        bias.assign_sub(np.median(np.log(probabilities), 0))
    bias.assign_sub([0, 0, 9, 0, 0])
    reference = Reference.compute(network, samples)
    assert 2 not in reference.prediction.routes[:, -1]
    assert len(np.unique(reference.prediction.routes, axis=0)) > 4
    return network, reference


def test_shared_norms_survive_saving_and_export(tmp_path):
    blocks = [{"layers": [conv(4, pool=2)]}, {"units": 3, "layers": [conv(4), conv(4, pool=2)]}]
    network = make_network({"blocks": blocks, "tied": True, "shared_norms": True}, (8, 8, 3))
    perturb_weights(network)
    reference = Reference.compute(
        network, Split.from_arrays(generate_synthetic_images(20, (8, 8, 3)), np.zeros(20))
    )
    network.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    path = write_layout(loaded, reference, tmp_path, "branch", "float32")
    actual = cigt_tf.load(path).predict(reference.images)
    np.testing.assert_allclose(actual.probabilities, reference.prediction.probabilities, atol=1e-5)


@pytest.mark.parametrize(("quantization", "error"), [("float32", 1e-5), ("int8", 0.05)])
def test_a_block_of_many_units_runs_the_chosen_one(quantization, error, tmp_path):
    blocks = [{"layers": [conv(4, pool=2)]}, {"units": 10, "layers": [conv(4)]}]
    network = make_network({"blocks": blocks}, (8, 8, 3))
    perturb_weights(network)
    samples = Split.from_arrays(generate_synthetic_images(200, (8, 8, 3)), np.zeros(200))
    probabilities = Reference.compute(network, samples).routing[0]
    network.routers[0].scorer.steps[-1].bias.assign_sub(np.quantile(np.log(probabilities), 0.9, 0))
    reference = Reference.compute(network, samples)
    path = write_layout(network, reference, tmp_path, "branch", quantization)
    actual, expected = cigt_tf.load(path).predict(reference.images), reference.prediction
    same = (actual.routes == expected.routes)[:, 0]
    assert set(actual.routes[same, 0]) == set(range(10))
    assert np.abs(actual.probabilities - expected.probabilities)[same].max() < error
    names = [name for name, _ in list_operators(path)]
    assert names.count("CONV_2D") == 1 + 10
    assert "FLOOR_DIV" not in names


@pytest.mark.parametrize("quantization", ["float32", "float16", "dynamic", "int8"])
@pytest.mark.parametrize("layout", ["branch", "staged", "flat"])
def test_every_layer_converts_in_each_layout_and_type(
    every_layer_network, layout, quantization, tmp_path
):
    network, reference = every_layer_network
    model = cigt_tf.load(write_layout(network, reference, tmp_path, layout, quantization))
    actual, expected = model.predict(reference.images), reference.prediction
    error = np.abs(actual.probabilities - expected.probabilities).max(1)
    assert np.median(error) < {"float32": 1e-5, "int8": 0.05}.get(quantization, 0.02)
    if layout != "flat":
        assert np.mean(actual.routes == expected.routes) > (
            0.97 if "float" in quantization else 0.8
        )

    if layout == "staged":  # the host passes features on untouched, so their scales must match
        runners = [open_interpreter(path).get_signature_runner() for path in model.files]
        ends = [(run.get_input_details(), run.get_output_details()) for run in runners]
        taken, given = (
            {end["features"]["quantization"] for end in details if "features" in end}
            for details in zip(*ends, strict=True)
        )
        assert taken == given

    used = [operator for path in model.files for operator in list_operators(path)]
    names = [name for name, _ in used]
    assert names.count("IF") == (1 + 2 + 4 if layout == "branch" else 0)
    assert not {"CAST", "CUSTOM", "READ_VARIABLE", "RSQRT"} & set(names)
    if quantization == "int8":
        for path in model.files:
            assert_biases_are_on_scale(path)
        in_float = {name for name, is_float in used if is_float}
        assert in_float == {"staged": set(), "flat": {"DEQUANTIZE"}}.get(
            layout, {"DEQUANTIZE", "IF"}
        )


def test_every_layer_is_served_from_a_graph_with_no_variables(every_layer_network, tmp_path):
    network, reference = every_layer_network
    model = cigt_tf.load(write_saved_model(Cascade.from_network(network), tmp_path))
    assert verify_export(model, reference, tmp_path) == (1, 1)
    assert not tf.saved_model.load(str(tmp_path)).signatures["serving_default"].variables
    singly = np.concatenate([model.predict(image).probabilities for image in reference.images[:9]])
    np.testing.assert_allclose(singly, reference.prediction.probabilities[:9], atol=1e-5)


def test_exports_score_what_training_reported(trained, exported):
    saved_model, float32, int8 = exported.files
    names = [str(file.path.relative_to(exported.folder)) for file in exported.files]
    assert names == ["saved_model/1", "model.tflite", "model_int8.tflite"]
    accuracy = trained.metrics()["test_accuracy"]
    assert saved_model.test_accuracy == float32.test_accuracy == pytest.approx(accuracy, abs=0.001)
    assert int8.test_accuracy == pytest.approx(accuracy, abs=0.015)
    assert (exported.folder / "labels.txt").read_text().splitlines()[9] == "Ankle boot"


def test_no_export_contains_a_training_image(trained, exported):
    """The warm-up requests and sample/ are the files that contain images."""
    requests = exported.files[0].path / "assets.extra" / "tf_serving_warmup_requests"
    images = [np.fromfile(path, np.uint8) for path in exported.folder.glob("sample/*.bin")]
    for record in tf.data.TFRecordDataset(str(requests)):
        (proto,) = PredictionLog.FromString(record.numpy()).predict_log.request.inputs.values()
        (value,) = tf.make_ndarray(proto)
        images.append(np.ravel(tf.io.decode_image(value) if isinstance(value, bytes) else value))
    training_images = trained.read_samples().read_images().reshape(-1, 1, 28 * 28).astype(int)
    assert len(images) == 13
    assert np.abs(training_images - images).mean(2).min() > 10


def test_each_sample_has_the_trained_models_output_for_its_input(trained, exported):
    network = keras.saving.load_model(trained.model)
    for name, tolerance in (("saved_model", 1e-5), ("model", 1e-5), ("model_int8", 0.1)):
        sample = json.loads((exported.folder / "sample" / f"{name}.json").read_text())
        pixels = np.fromfile(exported.folder / "sample" / f"{name}.bin", np.uint8)
        expected = network(pixels.reshape(sample["input_shape"]))
        np.testing.assert_allclose(
            [sample["probabilities"]], expected["probabilities"], atol=tolerance
        )
        np.testing.assert_array_equal([sample["routes"]], expected["routes"])


def test_the_warm_up_requests_replay_in_a_session_as_the_server_runs_them(exported):
    printed = run_python(
        ROOT / "tools" / "replay_warm_up.py", exported.folder / "saved_model" / "1"
    ).stdout
    assert printed.splitlines() == [
        "serve_bytes: class_names (2, 10), label (2,), probabilities (2, 10), routes (2, 2), "
        "status (2,)",
        "serving_default: probabilities (8, 10), routes (8, 2)",
    ]


def test_the_documented_requests_fit_the_signatures(exported, tmp_path):
    directory, (images, _) = exported.folder / "saved_model" / "1", load_sample_test_split()
    Image.fromarray(images[0, ..., 0]).save(tmp_path / "boot.png")
    example = ROOT / "examples" / "serving_requests.py"
    grpc, rest = map(json.loads, run_python(example, tmp_path / "boot.png").stdout.splitlines())
    request = json_format.ParseDict(grpc, PredictionLog().predict_log.request)
    signatures = (loaded := tf.saved_model.load(str(directory))).signatures
    inputs = {name: tf.constant(tf.make_ndarray(proto)) for name, proto in request.inputs.items()}
    prediction = signatures[request.model_spec.signature_name](**inputs)
    direct = loaded.signatures["serving_default"](image=tf.constant(images[:1]))
    np.testing.assert_allclose(prediction["probabilities"], direct["probabilities"], atol=1e-6)
    labels = (exported.folder / "labels.txt").read_bytes().splitlines()
    assert prediction["label"][0] == labels[np.argmax(direct["probabilities"])]
    assert prediction["class_names"][0].numpy().tolist() == labels

    ((name, value),) = rest["instances"][0].items()
    content = tf.io.decode_base64(value["b64"].replace("+", "-").replace("/", "_"))
    rest_outputs = signatures[rest["signature_name"]](**{name: content[None]})
    np.testing.assert_allclose(rest_outputs["probabilities"], direct["probabilities"], atol=1e-6)


def test_the_newest_run_exports_without_its_data_to_the_next_version(
    trained, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    for name, age in (("b-old", 1), ("a-new", 2)):
        run = shutil.copytree(trained.path, tmp_path / "runs" / name)
        os.utime(run / "metrics.json", (age, age))
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("fashion_mnist_sample", "./gone.npz"))
    (run / "export" / "saved_model" / "7").mkdir(parents=True)
    header, _, saved_model, *_ = run_command(capsys, "export").splitlines()
    assert header == "Exported to runs/a-new/export"
    assert saved_model.split()[0] == "saved_model/8"
    assert saved_model.split()[-3:] == ["-", "100.00%", "100.00%"]


def test_a_wrong_export_is_caught_and_leaves_the_previous_one_intact(
    trained, exported, tmp_path, monkeypatch
):
    def read_contents():
        return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}

    def evaluate_wrongly(context, compute):
        with tf.init_scope():
            return [(1.05 if context.constant else 1) * w.numpy() for w in compute(context.weights)]

    directory = shutil.copytree(exported.folder, tmp_path / "export")
    (directory / ".cigt-lock").touch()
    before = read_contents()
    monkeypatch.setattr(CallContext, "evaluate_weights", evaluate_wrongly)
    monkeypatch.setattr(job, "_load_test_split", lambda run: None)
    with pytest.raises(CigtError, match="disagrees with the trained model"):
        cigt_tf.export_run(trained, directory)
    assert read_contents() == before


def test_a_broken_quantized_file_is_caught(exported):
    model, (images, _) = (
        cigt_tf.load(exported.folder / "model_int8.tflite"),
        load_sample_test_split(),
    )
    other_predictions = model.predict(images[100:200])
    with pytest.raises(CigtError, match="confident predictions"):
        verify_export(
            model, Reference(images[:100], other_predictions, [], np.ones(100)), model.path
        )


@pytest.mark.parametrize("name", ["model.keras", "samples.npz", "run.json"])
def test_a_corrupt_file_is_named(name, run_copy, capsys):
    os.truncate(run_copy / name, 200)
    assert f"{name} cannot be read" in run_failing_command(
        capsys, "export", f"--run_dir={run_copy}"
    )


@pytest.mark.parametrize(
    "name",
    [
        *("staged/.notes", "staged/manifest.json", "labels.txt", "model.tflite"),
        *("sample/model.json", "sample/model.bin", "saved_model/1/saved_model.pb"),
    ],
)
def test_an_export_never_replaces_the_users_own_files(name, trained, tmp_path):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("precious")
    with pytest.raises(CigtError, match=f"{name.partition('/')[0]}.* is not from an export"):
        cigt_tf.export_run(trained, tmp_path, layout="staged")
    assert (tmp_path / name).read_text() == "precious"


def test_invalid_input_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert "no finished run" in run_failing_command(capsys, "export")
    assert "Did you mean 'int8'" in run_failing_command(
        capsys, "export", "--quantize=float16,int88"
    )
    assert "Did you mean 'staged'" in run_failing_command(capsys, "export", "--layout=stage")


def test_the_litert_example_runs_both_layouts_without_our_package(trained, tmp_path):
    export, (images, _) = (
        cigt_tf.export_run(trained, tmp_path, "int8", "staged"),
        load_sample_test_split(),
    )
    Image.fromarray(images[1, ..., 0]).save(tmp_path / "a.png")
    for file in export.files[1:]:
        (prediction,) = cigt_tf.load(file.path).predict_files(tmp_path / "a.png")
        printed = run_python(
            ROOT / "examples" / "litert_classify.py", file.path, tmp_path / "a.png"
        ).stdout
        assert printed == f"{prediction.label} {prediction.probability:.3f}\n"


def test_output_0_is_the_probabilities_and_tensors_have_their_names(exported):
    for file in exported.files[1:]:
        interpreter = open_interpreter(file.path)
        details = interpreter.get_input_details() + interpreter.get_output_details()
        assert [item["name"] for item in details] == ["image", "probabilities", "routes"]
        assert details[1]["shape"].tolist() == [1, 10]


def test_a_bad_file_fails_alone_in_a_served_batch(exported):
    loaded, (images, _) = tf.saved_model.load(str(exported.files[0].path)), load_sample_test_split()
    good = tf.io.encode_png(images[0]).numpy()
    outputs = loaded.signatures["serve_bytes"](tf.constant([good[:50], good]))
    expected = loaded.signatures["serving_default"](tf.constant(images[:1]))["probabilities"][0]
    assert outputs["status"].numpy().tolist() == [b"corrupt", b"ok"]
    assert (outputs["label"][0], outputs["routes"][0].numpy().tolist()) == (b"", [-1, -1])
    np.testing.assert_allclose(outputs["probabilities"], [0 * expected, expected], atol=1e-6)


def test_only_the_exports_of_another_model_are_removed(trained, exported, tmp_path, capsys):
    directory = shutil.copytree(exported.folder, tmp_path / "exp[1]")
    shutil.copy(directory / "model_int8.tflite", directory / "model_v1.tflite")
    (directory / "sample" / "notes.json").write_text("{}")
    run_command(capsys, "export", trained.path, f"--output_dir={directory}")
    assert (directory / "model_int8.tflite").exists()

    other = shutil.copytree(FORMAT_1 / "plain" / "stopped", tmp_path / "other")
    cigt_tf.export_run(other, directory)
    assert {path.name for path in directory.glob("*.tflite")} == {"model.tflite", "model_v1.tflite"}
    assert {path.stem for path in directory.glob("sample/*")} == {"model", "saved_model", "notes"}
    assert (directory / "labels.txt").read_text() == "0\n1\n2\n"

    (directory / "labels.txt").write_text("zero\none\ntwo\n")
    with pytest.raises(CigtError, match=r"labels\.txt is not from an export, or was edited"):
        cigt_tf.export_run(other, directory)


@pytest.mark.parametrize("name", ["model.tflite", "model_int8.tflite"])
def test_every_weight_buffer_is_aligned_to_16_bytes(name, exported):
    content = (exported.folder / name).read_bytes()
    start, model = np.frombuffer(content, np.uint8).ctypes.data, unpack_model(content)
    offsets = [item.data.ctypes.data - start for item in model.buffers if item.data is not None]
    assert len(offsets) > 10
    assert {offset % 16 for offset in offsets} == {0}


def test_onnx_is_verified_and_every_command_takes_it(trained, tmp_path, capsys):
    run_command(capsys, "export", trained.path, f"--output_dir={tmp_path}", "--format=onnx")
    path = cigt_tf.export_run(trained, tmp_path, format="onnx").files[-1].path  # replaces the first
    metrics = json.loads(run_command(capsys, "evaluate", path, "--json"))
    assert metrics["accuracy"] == pytest.approx(trained.metrics()["test_accuracy"], abs=0.001)
    assert (
        json.loads(run_command(capsys, "benchmark", path, "--json"))["size_bytes"]
        == path.stat().st_size
    )


def test_every_layer_converts_to_onnx(every_layer_network, tmp_path):
    network, reference = every_layer_network
    path = write_onnx(Cascade.from_network(network), tmp_path / "model.onnx")
    actual = cigt_tf.load(path).predict(reference.images).probabilities
    assert np.median(np.abs(actual - reference.prediction.probabilities).max(1)) < 1e-5
