"""The SavedModel that TF Serving loads."""

import shutil
import tempfile
from pathlib import Path

import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from cigt_tf import files
from cigt_tf.console import logger
from cigt_tf.export.graph_images import STATUS_OK, decode_batch
from cigt_tf.inference.timing import generate_synthetic_images
from cigt_tf.layers.weight_sharing import CONSTANT_CONTEXT
from cigt_tf.metadata.card import SAVED_MODEL_CARD
from cigt_tf.model import Cascade


def write_saved_model(network: Cascade, directory: Path) -> Path:
    """The weights are constants, so the graph has no variables."""
    logger.info("Writing the SavedModel.")
    preprocessing = network.description.preprocessing
    image_spec = tf.TensorSpec([None, *preprocessing.shape], tf.uint8, "image")

    @tf.function(input_signature=[image_spec], autograph=False)
    def serving_default(image: tf.Tensor) -> dict[str, tf.Tensor]:
        return network.infer(image, CONSTANT_CONTEXT).to_outputs()

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "image_bytes")], autograph=False)
    def serve_bytes(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        images, statuses = decode_batch(image_bytes, preprocessing)
        outputs, names = serving_default(images), tf.constant(network.description.class_names)
        is_ok, labels = (
            statuses == STATUS_OK,
            tf.gather(names, tf.argmax(outputs["probabilities"], 1)),
        )
        on_failure = {"probabilities": 0.0, "routes": -1, "tier": -1, "unknown_score": -1.0}
        # A server that batches requests splits every output along its first axis.
        return {
            **{
                key: tf.where(
                    is_ok[:, None] if value.shape.rank == 2 else is_ok, value, on_failure[key]
                )
                for key, value in outputs.items()
            },
            "label": tf.where(is_ok, labels, ""),
            "status": statuses,
            "class_names": tf.tile(names[None], [tf.shape(images)[0], 1]),
        }

    signatures = {"serving_default": serving_default, "serve_bytes": serve_bytes}
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    # TensorFlow reads the path as a glob pattern, which fails on a name such as exp[1].
    with tempfile.TemporaryDirectory() as temporary_directory:
        try:
            tf.saved_model.save(tf.Module(), temporary_directory, signatures, options)
        except tf.errors.OpError as error:
            raise OSError(error.message) from error
        directory.mkdir(parents=True, exist_ok=True)
        for path in Path(temporary_directory).iterdir():
            shutil.move(path, directory)
    card_path = directory / SAVED_MODEL_CARD
    files.write_text(card_path, network.build_card("saved_model").to_text())
    _write_warmup_requests(card_path.with_name("tf_serving_warmup_requests"), preprocessing.shape)
    return directory


def _write_warmup_requests(path: Path, shape: tuple[int, int, int]) -> None:
    images = generate_synthetic_images(8, shape)
    encoded = tf.stack([tf.io.encode_jpeg(images[0]), tf.io.encode_png(images[1])])
    requests = [("serving_default", "image", images), ("serve_bytes", "image_bytes", encoded)]
    with tf.io.TFRecordWriter(str(path)) as writer:
        for signature, name, batch in requests:
            # One image each: a server rejects a request that exceeds its own batch limit.
            for item in batch:
                log = PredictionLog()
                log.predict_log.request.model_spec.signature_name = signature
                log.predict_log.request.inputs[name].CopyFrom(tf.make_tensor_proto(item[None]))
                writer.write(log.SerializeToString())
