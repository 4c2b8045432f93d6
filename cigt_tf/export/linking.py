"""Linking the converted tiers of a cascade into one TFLite model.

Each tier is converted and calibrated alone. The operators between them are added here, in float32:
they blend the logits, compare the confidence with the threshold, and call the next tier in an IF.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from cigt_tf.export.flatbuffer import add_operator_code, pack_model, unpack_model
from cigt_tf.metadata.operating_point import OperatingPoint

_OPERATORS, _TYPES = schema.BuiltinOperator, schema.TensorType
_TENSOR_TYPES = {np.dtype(np.float32): _TYPES.FLOAT32, np.dtype(np.int32): _TYPES.INT32}


def link_tiers(contents: Sequence[bytes], point: OperatingPoint) -> bytes:
    """`contents` has a model for each tier of `point`, with "logits" and any "routes"."""
    linker = _Linker()
    tiers = [linker.import_model(unpack_model(content)) for content in contents]
    results = linker.chain_tiers(tiers, point, position=0)
    main = tiers[0]
    logits, tier, *routes = results
    outputs = {"probabilities": main.add_softmax(logits)}
    if routes:
        outputs["routes"] = main.add_concatenation(routes)
    outputs["tier"] = tier
    outputs |= {name: main.outputs[name] for name in main.outputs.keys() & {"unknown_score"}}
    main.subgraph.outputs = list(outputs.values())
    (signature,) = linker.model.signatureDefs
    signature.outputs = [schema.TensorMapT(name.encode(), index) for name, index in outputs.items()]
    return pack_model(linker.model)


class _Linker:
    """The model that is being assembled. It stores equal buffers once, such as shared weights."""

    def __init__(self) -> None:
        self.model = schema.ModelT(3, [], [], buffers=[schema.BufferT()], metadata=[])
        self._buffer_indices = {b"": 0}

    def add_buffer(self, content: bytes) -> int:
        if content not in self._buffer_indices:
            self._buffer_indices[content] = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(np.frombuffer(content, np.uint8)))
        return self._buffer_indices[content]

    def import_model(self, source: schema.ModelT) -> _Graph:
        """Append the subgraphs of `source`, and return its main one."""
        offset = len(self.model.subgraphs)
        buffers = [
            self.add_buffer(b"" if b.data is None else bytes(b.data)) for b in source.buffers
        ]
        for subgraph in source.subgraphs:
            for tensor in subgraph.tensors:
                tensor.buffer = buffers[tensor.buffer]
            for operator in subgraph.operators:
                operator.opcodeIndex += len(self.model.operatorCodes)
                if isinstance(options := operator.builtinOptions, schema.IfOptionsT):
                    options.thenSubgraphIndex += offset
                    options.elseSubgraphIndex += offset
        self.model.operatorCodes += source.operatorCodes
        self.model.subgraphs += source.subgraphs
        self.model.signatureDefs = self.model.signatureDefs or source.signatureDefs
        outputs = {
            entry.name.decode(): entry.tensorIndex for entry in source.signatureDefs[0].outputs
        }
        return _Graph(self, offset, outputs)

    def chain_tiers(
        self, tiers: Sequence[_Graph], point: OperatingPoint, position: int
    ) -> list[int]:
        """Extend the tier at `position` with all later ones.

        Returns:
            Its tensors for the final logits, the tier that returned, and each tier's routes.
        """
        graph, (previous_weight, own_weight) = tiers[position], point.weights[position]
        (image,) = graph.subgraph.inputs
        logits = graph.add_product(graph.outputs["logits"], own_weight)
        if position:
            previous = graph.add_tensor_like(graph, logits)
            graph.subgraph.inputs = [image, previous]
            logits = graph.add_sum(graph.add_product(previous, previous_weight), logits)
        routes = [graph.outputs["routes"]] if "routes" in graph.outputs else []
        if position == len(tiers) - 1:
            return [logits, graph.add_constant(np.array([position], np.int32)), *routes]

        following = tiers[position + 1]
        following.subgraph.outputs = self.chain_tiers(tiers, point, position + 1)
        exit_graph = self._add_exit_graph(following, position)
        is_unsure = graph.add_confidence_test(logits, point.thresholds[position])
        results = [graph.add_tensor_like(following, index) for index in following.subgraph.outputs]
        options = schema.IfOptionsT(following.index, exit_graph.index)
        graph.add_operator(_OPERATORS.IF, [is_unsure, image, logits], results, options)
        return [*results[:2], *routes, *results[2:]]

    def _add_exit_graph(self, following: _Graph, position: int) -> _Graph:
        """Add the branch that returns the logits so far, and routes of -1 for `following`."""
        self.model.subgraphs.append(schema.SubGraphT([], [], [], [], f"exit_{position}".encode()))
        graph = _Graph(self, len(self.model.subgraphs) - 1, {})
        image, logits = (graph.add_tensor_like(following, i) for i in following.subgraph.inputs)
        shapes = (following.subgraph.tensors[i].shape for i in following.subgraph.outputs[2:])
        constants = [np.array([position]), *(np.full(shape, -1) for shape in shapes)]
        graph.subgraph.inputs = [image, logits]
        graph.subgraph.outputs = [
            logits,
            *(graph.add_constant(c.astype(np.int32)) for c in constants),
        ]
        return graph


class _Graph:
    """One subgraph. Its methods take and return tensor indices."""

    def __init__(self, linker: _Linker, index: int, outputs: dict[str, int]) -> None:
        self._linker, self.index, self.outputs = linker, index, outputs
        self.subgraph = linker.model.subgraphs[index]

    def add_tensor(self, shape: Sequence[int], tensor_type: int, buffer: int = 0) -> int:
        name = f"cascade_{len(self.subgraph.tensors)}".encode()
        self.subgraph.tensors.append(schema.TensorT(list(shape), tensor_type, buffer, name))
        return len(self.subgraph.tensors) - 1

    def add_tensor_like(self, graph: _Graph, index: int) -> int:
        source = graph.subgraph.tensors[index]
        added = self.add_tensor(source.shape, source.type)
        self.subgraph.tensors[added].quantization = copy.copy(source.quantization)
        return added

    def add_constant(self, values: np.ndarray) -> int:
        buffer = self._linker.add_buffer(values.tobytes())
        return self.add_tensor(values.shape, _TENSOR_TYPES[values.dtype], buffer)

    def add_operator(
        self, code: int, inputs: list[int], outputs: list[int], options: Any = None
    ) -> int:
        """Returns the first of `outputs`."""
        options_name = type(options).__name__.removesuffix("T") if options else "NONE"
        options_type = getattr(schema.BuiltinOptions, options_name)
        opcode = add_operator_code(self._linker.model, code)
        self.subgraph.operators.append(
            schema.OperatorT(opcode, inputs, outputs, options_type, options)
        )
        return outputs[0]

    def add_product(self, tensor: int, factor: float) -> int:
        inputs = [tensor, self.add_constant(np.array([factor], np.float32))]
        outputs = [self.add_tensor_like(self, tensor)]
        return self.add_operator(_OPERATORS.MUL, inputs, outputs, schema.MulOptionsT())

    def add_sum(self, left: int, right: int) -> int:
        outputs = [self.add_tensor_like(self, left)]
        return self.add_operator(_OPERATORS.ADD, [left, right], outputs, schema.AddOptionsT())

    def add_softmax(self, logits: int) -> int:
        outputs = [self.add_tensor_like(self, logits)]
        return self.add_operator(_OPERATORS.SOFTMAX, [logits], outputs, schema.SoftmaxOptionsT(1.0))

    def add_concatenation(self, routes: list[int]) -> int:
        if len(routes) == 1:
            return routes[0]
        width = sum(self.subgraph.tensors[index].shape[1] for index in routes)
        outputs, options = (
            [self.add_tensor([1, width], _TYPES.INT32)],
            schema.ConcatenationOptionsT(1),
        )
        return self.add_operator(_OPERATORS.CONCATENATION, routes, outputs, options)

    def add_confidence_test(self, logits: int, threshold: float) -> int:
        """Returns a boolean [1]: whether the highest probability is below `threshold`."""
        inputs = [self.add_softmax(logits), self.add_constant(np.array([1], np.int32))]
        outputs = [self.add_tensor([1], _TYPES.FLOAT32)]
        confidence = self.add_operator(
            _OPERATORS.REDUCE_MAX, inputs, outputs, schema.ReducerOptionsT()
        )
        inputs = [confidence, self.add_constant(np.array([threshold], np.float32))]
        return self.add_operator(_OPERATORS.LESS, inputs, [self.add_tensor([1], _TYPES.BOOL)])
