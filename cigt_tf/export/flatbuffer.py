"""Reading and editing converted TFLite files, where the converter has no option for it."""

import copy
import zipfile
from pathlib import Path
from typing import IO

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from cigt_tf.metadata.card import CARD_NAME, Card

_LABELS_NAME = "labels.txt"
_WEIGHTED_OPERATORS = {
    schema.BuiltinOperator.CONV_2D,
    schema.BuiltinOperator.DEPTHWISE_CONV_2D,
    schema.BuiltinOperator.FULLY_CONNECTED,
    schema.BuiltinOperator.BATCH_MATMUL,
}


def unpack_model(content: bytes) -> schema.ModelT:
    return schema.ModelT.InitFromPackedBuf(content)


class _AlignedBuilder(flatbuffers.Builder):
    """Aligns byte vectors to 16, as TFLite's schema asks and its generated code does not."""

    def CreateNumpyVector(self, values: np.ndarray) -> int:
        if values.dtype == np.uint8:
            self.Prep(16, values.nbytes)
        return int(super().CreateNumpyVector(values))


def pack_model(model: schema.ModelT) -> bytes:
    builder = _AlignedBuilder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def count_float_layers(content: bytes) -> int:
    """Count the convolutions and dense layers, in any subgraph, that compute in float."""
    model = unpack_model(content)
    return sum(
        model.operatorCodes[operator.opcodeIndex].builtinCode in _WEIGHTED_OPERATORS
        and graph.tensors[operator.inputs[0]].type == schema.TensorType.FLOAT32
        for graph in model.subgraphs
        for operator in graph.operators
    )


def remove_added_inputs(content: bytes, keep: str) -> bytes:
    """Remove every input but `keep`. Each must be used once, in an addition, which goes too."""
    model = unpack_model(content)
    (signature,) = model.signatureDefs
    graph = model.subgraphs[signature.subgraphIndex]
    addends = {entry.tensorIndex for entry in signature.inputs if entry.name != keep.encode()}
    bypass, retained = {}, []
    for operator in graph.operators:
        if addends.intersection(operator.inputs):
            (bypass[operator.outputs[0]],) = set(operator.inputs) - addends
        else:
            operator.inputs = [bypass.get(tensor, tensor) for tensor in operator.inputs]
            retained.append(operator)
    graph.operators = retained
    graph.inputs = [tensor for tensor in graph.inputs if tensor not in addends]
    signature.inputs = [entry for entry in signature.inputs if entry.tensorIndex not in addends]
    return pack_model(model)


def requantize_output(content: bytes, name: str, low: float, high: float) -> bytes:
    """Requantize an int8 output to a given range.

    A fake-quantization operator would ask the converter for the same, but beside calibration
    that gives a wrong bias to a dense layer that follows pooling.
    """
    model = unpack_model(content)
    (signature,) = model.signatureDefs
    graph = model.subgraphs[signature.subgraphIndex]
    (entry,) = (entry for entry in signature.outputs if entry.name == name.encode())
    old, new, scale = entry.tensorIndex, len(graph.tensors), (high - low) / 255
    graph.tensors.append(copy.copy(graph.tensors[old]))
    graph.tensors[new].quantization = _build_quantization(scale, round(-128 - low / scale))
    code = add_operator_code(model, schema.BuiltinOperator.QUANTIZE)
    graph.operators.append(schema.OperatorT(code, inputs=[old], outputs=[new]))
    graph.outputs = [new if tensor == old else tensor for tensor in graph.outputs]
    entry.tensorIndex = new
    return pack_model(model)


def dequantize_pixels(content: bytes) -> bytes:
    """Read uint8 pixels with DEQUANTIZE. It does what CAST does, and TFLite Micro has it."""
    model = unpack_model(content)
    graph = model.subgraphs[0]
    for index, operator in enumerate(graph.operators):
        source = graph.tensors[operator.inputs[0]]
        if source.type == schema.TensorType.UINT8:
            source.quantization = _build_quantization(1.0, 0)
            code = add_operator_code(model, schema.BuiltinOperator.DEQUANTIZE)
            graph.operators[index] = schema.OperatorT(code, operator.inputs, operator.outputs)
    return pack_model(model)


def name_tensors(content: bytes) -> bytes:
    """Give the inputs and outputs their signature's names, and put the scores or features first."""
    model = unpack_model(content)
    (signature,) = model.signatureDefs
    graph = model.subgraphs[signature.subgraphIndex]
    signature.outputs.sort(
        key=lambda entry: (entry.name.startswith((b"route", b"tier", b"unknown")), entry.name)
    )
    graph.outputs = [entry.tensorIndex for entry in signature.outputs]
    for entry in (*signature.outputs, *signature.inputs):
        graph.tensors[entry.tensorIndex].name = entry.name
    return pack_model(model)


def _build_quantization(scale: float, zero_point: int) -> schema.QuantizationParametersT:
    return schema.QuantizationParametersT(scale=[scale], zeroPoint=[zero_point])


def add_operator_code(model: schema.ModelT, builtin: int) -> int:
    model.operatorCodes.append(schema.OperatorCodeT(builtin, builtinCode=builtin))
    return len(model.operatorCodes) - 1


def add_label_metadata(content: bytes) -> bytes:
    """Point MediaPipe to the labels in the file's archive, by TFLite's metadata schema."""
    builder = flatbuffers.Builder()

    def add_table(fields: int, slots: dict[int, int], file_type: int = 0) -> int:
        builder.StartObject(fields)
        for slot, offset in slots.items():
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        builder.PrependInt8Slot(2, file_type, 0)
        return int(builder.EndObject())

    def add_vector(item: int) -> int:
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(item)
        return int(builder.EndVector())

    # Slot 0 is a name. MediaPipe reads past the end of the file if a tensor has none.
    labels = add_table(
        3, {0: builder.CreateString(_LABELS_NAME)}, file_type=2
    )  # TENSOR_AXIS_LABELS
    image = add_table(7, {0: builder.CreateString("image")})
    output = add_table(7, {0: builder.CreateString("probabilities"), 6: add_vector(labels)})
    subgraph = add_table(4, {2: add_vector(image), 3: add_vector(output)})  # its inputs and outputs
    builder.Finish(
        add_table(4, {3: add_vector(subgraph)}), b"M001"
    )  # ModelMetadata.subgraph_metadata

    model = unpack_model(content)
    model.metadata.append(schema.MetadataT("TFLITE_METADATA", len(model.buffers)))
    model.buffers.append(schema.BufferT(np.frombuffer(builder.Output(), np.uint8)))
    return pack_model(model)


def write_tflite(path: Path, content: bytes, card: Card) -> None:
    """The labels and the card go in a zip archive at the end, which runtimes ignore."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(name_tensors(content))
    write_archive(path, card)


def write_archive(file: Path | IO[bytes], card: Card) -> None:
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(zipfile.ZipInfo(_LABELS_NAME), card.format_labels())
        archive.writestr(zipfile.ZipInfo(CARD_NAME), card.to_text())
