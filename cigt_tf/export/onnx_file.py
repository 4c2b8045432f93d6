"""The ONNX file: the SavedModel's `serving_default`, with its `If` branches."""

import io
import logging
from pathlib import Path

import tensorflow as tf
from google.protobuf.internal.encoder import BytesEncoder

from cigt_tf.console import logger
from cigt_tf.export.flatbuffer import write_archive
from cigt_tf.layers.weight_sharing import CONSTANT_CONTEXT
from cigt_tf.model import Cascade
from cigt_tf.startup import suppress_native_logs

_OPSET = 18
_ARCHIVE_FIELD = 9_000  # ModelProto has no such field, so parsers skip it


def write_onnx(network: Cascade, path: Path) -> Path:
    """Like a TFLite file, it ends with a zip archive of the labels and the card."""
    import tf2onnx  # an optional dependency

    logger.info("Converting to ONNX.")
    logging.getLogger("tf2onnx").setLevel(logging.ERROR)
    spec = tf.TensorSpec([None, *network.description.preprocessing.shape], tf.uint8, "image")
    serve = tf.function(
        lambda image: network.infer(image, CONSTANT_CONTEXT).to_outputs(), autograph=False
    )
    with suppress_native_logs():
        model, _ = tf2onnx.convert.from_function(serve, [spec], opset=_OPSET)
    archive = io.BytesIO()
    write_archive(archive, network.build_card("onnx"))
    with path.open("wb") as stream:
        stream.write(model.SerializeToString())
        BytesEncoder(_ARCHIVE_FIELD, False, False)(stream.write, archive.getvalue(), True)
    return path
