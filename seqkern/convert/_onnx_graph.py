"""Reads an ONNX model into one sorted graph of onnx-ir, with its functions inlined."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from seqkern.convert._onnx_files import bodies_in

# How far sparse tensors may grow a model, and how many numbers its constant nodes may compute
# beyond a multiple of those that it stores. Real models need a small part of it.
MOST_COMPUTED_NUMBERS = 2**26
# Each call of a function is a copy of its nodes, so a few nested ones can ask for any number.
_MOST_INLINED_NODES = 200_000
# The key that keeps a node's name in the file, since onnx-ir renames unnamed and inlined nodes.
_NAME = "seqkern.name"


def read_graph(proto: onnx.ModelProto) -> ir.Model:
    """Read and check a model. It changes `proto`, and gives every node its opset's `version`."""
    _make_dense(proto)
    for value in (*proto.graph.output, *proto.graph.value_info):
        # onnx-ir has no type for a ZipMap's result, and a runtime infers it again.
        if value.type.sequence_type.elem_type.HasField("map_type"):
            value.ClearField("type")
    for body in bodies_in(proto):
        for node in body.node:
            node.metadata_props.add(key=_NAME, value=node.name)
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        while error.__cause__:
            error = error.__cause__  # type: ignore[assignment]
        raise ValueError(f"model is malformed: {error}") from None
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        opsets = model.opset_imports | graph.opset_imports
        for node in graph.all_nodes():
            node.version = opsets.get(node.domain, opsets.get("ai.onnx"))
        try:
            graph.sort()
        except ValueError:
            raise ValueError("model has a cycle, on which its nodes wait for ever") from None
    if model.functions:
        _inline(model)
    for node in model.graph.all_nodes():
        node.meta[_NAME] = node.metadata_props.pop(_NAME) or _first_output(node)
        for value in filter(None, node.inputs):
            if not (value.producer() or value.is_graph_input() or value.is_initializer()):
                raise ValueError(
                    f"model reads {value.name!r}, which no input, initializer or node defines"
                )
    return model


def _first_output(node: ir.Node) -> str:
    return next((value.name for value in node.outputs if value.name), "")


def _make_dense(model: onnx.ModelProto) -> None:
    """Replace a model's sparse tensors, which onnx-ir lacks, with dense ones."""
    room = MOST_COMPUTED_NUMBERS

    def dense(tensor: onnx.SparseTensorProto) -> onnx.TensorProto:
        nonlocal room
        name, room = tensor.values.name, room - abs(math.prod(tensor.dims))
        if room < 0:
            raise ValueError(f"model has sparse tensors of over {MOST_COMPUTED_NUMBERS} numbers")
        try:
            values, places = map(onnx.numpy_helper.to_array, (tensor.values, tensor.indices))
            if (places < 0).any():
                raise IndexError("an index is negative")
            array = np.zeros(tuple(tensor.dims), values.dtype)
            # A place is one flat index, or an index for each axis.
            (array.reshape(-1) if places.ndim == 1 else array)[*np.atleast_2d(places.T)] = values
        except Exception as error:  # onnx has no one error for a malformed tensor
            raise ValueError(f"model has a malformed sparse tensor, {name!r}: {error}") from None
        return onnx.numpy_helper.from_array(array, name)

    for body in bodies_in(model):
        for attribute in (each for node in body.node for each in node.attribute):
            if attribute.name == "sparse_value" and not attribute.ref_attr_name:
                value = onnx.helper.make_attribute("value", dense(attribute.sparse_tensor))
                attribute.CopyFrom(value)
        if isinstance(body, onnx.GraphProto):
            body.initializer.extend(map(dense, body.sparse_initializer))
            del body.sparse_initializer[:]


def _inline(model: ir.Model) -> None:
    """Replace each call of a function with its nodes. Refuse recursion, and too large a result."""
    sizes: dict[ir.OperatorIdentifier, int | None] = {}

    def inlined_size(graph: ir.Graph) -> int:
        total = 0
        for node in graph.all_nodes():
            if (key := node.op_identifier()) in model.functions and key not in sizes:
                sizes[key] = None
                sizes[key] = inlined_size(model.functions[key].graph)
            if (size := sizes.get(key, 1)) is None:
                raise ValueError(f"model has a function, {node.op_type!r}, that calls itself")
            total += size
        return total

    if inlined_size(model.graph) > _MOST_INLINED_NODES:
        raise ValueError(f"model has functions that make over {_MOST_INLINED_NODES} nodes")
    for key in model.functions.keys() - sizes.keys():
        del model.functions[key]
    for function in model.functions.values():
        # The inliner refuses another opset than the model's. Each node keeps its own version.
        for domain, version in function.opset_imports.items():
            function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
    try:
        InlinePass()(model)
    except (ir.passes.PassError, KeyError, RuntimeError, TypeError) as error:
        raise ValueError(f"model has a function that cannot be inlined: {error}") from None


def name_of(node: ir.Node) -> str:
    """Get a node's name in the file, or else that of its first output."""
    return node.meta[_NAME]  # type: ignore[no-any-return]


def by_name(nodes: Iterable[ir.Node]) -> dict[str, ir.Node]:
    """Name each node. A repeated name gains #2, #3 and so on."""
    named: dict[str, ir.Node] = {}
    repeats: dict[str, int] = {}
    for node in nodes:
        name = own = name_of(node)
        while name in named:
            repeats[own] = repeats.get(own, 1) + 1
            name = f"{own}#{repeats[own]}"
        named[name] = node
    return named


def operator_of(node: ir.Node) -> str:
    """Name a node's operator, with any domain: "MatMul", or "com.microsoft.FusedMatMul"."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def input_of(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    return [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def attributes_of(node: ir.Node) -> dict[str, Any]:
    """Get a node's attributes as plain values, checking their types if it is a standard one."""
    # ONNX Runtime's own operators, such as DynamicQuantizeLSTM, go by the standard one's rules.
    standard = node.op_type.removeprefix("DynamicQuantize")
    declared: Any = onnx.defs.get_schema(standard).attributes if onnx.defs.has(standard) else {}
    for name, given in node.attributes.items():
        if name in declared and given.type != (wanted := declared[name].type).value:
            raise ValueError(f"{name} must be of type {wanted.name}, not {given.type.name}")
    return {
        name: list(given.value) if isinstance(given.value, tuple) else given.value
        for name, given in node.attributes.items()
    }
