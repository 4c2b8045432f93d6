"""From a TensorFlow function to a TFLite flatbuffer."""

import re
import warnings
from collections.abc import Callable, Iterable

import numpy as np
import tensorflow as tf
from tensorflow.lite.python.convert_phase import ConverterError

from cigt_tf.errors import CigtError
from cigt_tf.export.flatbuffer import count_float_layers, dequantize_pixels
from cigt_tf.startup import suppress_native_logs

type Feed = dict[str, np.ndarray]


def convert_function(
    function: Callable[..., dict[str, tf.Tensor]],
    inputs: list[tf.TensorSpec],
    quantization: str,
    calibration: Iterable[Feed] = (),
    int8_output: bool = False,
) -> bytes:
    """Convert to builtin operators only. In int8, a float input named `image` becomes uint8."""
    module = tf.Module()
    # The converter gives a `functools.partial` with keywords no signature, so it is wrapped.
    module.serve = tf.function(
        lambda *tensors: function(*tensors), input_signature=inputs, autograph=False
    )
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [module.serve.get_concrete_function()], module
    )
    if quantization != "float32":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if quantization == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if quantization == "int8":
        converter.representative_dataset = lambda: calibration
        converter.inference_input_type = tf.uint8 if inputs[0].name == "image" else tf.int8
        converter.inference_output_type = tf.int8 if int8_output else tf.float32
    with suppress_native_logs(), warnings.catch_warnings(action="ignore"):
        try:
            content = bytes(converter.convert())
        except ConverterError as error:
            names = ", ".join(sorted(set(re.findall(r"'tf\.(\w+)' op", str(error)))))
            reason = f"it has no builtin operator for {names}" if names else f"{error!s:.200}"
            raise CigtError(f"TFLite cannot convert the model: {reason}.") from error
    if quantization == "int8" and (count := count_float_layers(content)):
        raise CigtError(f"The converter left {count} layer(s) in float. Nothing was exported.")
    return dequantize_pixels(content) if inputs[0].dtype == tf.uint8 else content
