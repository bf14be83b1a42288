"""Finds an ONNX model's nodes and traces where their inputs come from. It imports onnx."""

import os
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx.reference import ReferenceEvaluator

from seqkern._types import Array

# PyTorch's exporters leave such nodes between a large parameter and the GRU that reads it.
_REARRANGING = {
    *("Identity", "Cast", "Concat", "Slice", "Split", "Gather"),
    *("Reshape", "Squeeze", "Unsqueeze", "Transpose"),
}
# For operators that only copy entries, the inputs that they copy from.
_COPIED_INPUTS = dict.fromkeys([*_REARRANGING, "Expand", "Tile", "CastLike"], slice(1)) | {
    "Concat": slice(None),
    "Where": slice(1, None),
}


@dataclass(frozen=True)
class Fed:
    """A graph's input. In the body of a loop, `first` is its value in the first round."""

    first: "Value | None" = None


@dataclass(frozen=True, eq=False)
class Value:
    """A name, and the stored tensor, node or graph input behind it."""

    name: str
    source: "onnx.TensorProto | Node | Fed"


Scope: TypeAlias = ChainMap[str, Value]


class Node:
    """A node, linked to the values that it reads and to the graphs that it holds."""

    def __init__(self, proto: onnx.NodeProto, scope: Scope, opsets: dict[str, int]) -> None:
        self.proto, self.opsets = proto, opsets
        self.name: str = proto.name or next(filter(None, proto.output), "")
        standard = proto.domain in ("", "ai.onnx")
        self.operator: str = proto.op_type if standard else f"{proto.domain}.{proto.op_type}"
        self.inputs = [_look_up(scope, name) if name else None for name in proto.input]
        carried = self.inputs if self.operator in ("Loop", "Scan") else []
        self.graphs = [
            Graph(attribute.g, scope, opsets, carried)
            for attribute in proto.attribute
            if attribute.HasField("g")
        ]

    def attributes(self) -> dict[str, Any]:
        declared: Any = onnx.defs.get_schema(self.operator).attributes
        for given in self.proto.attribute:
            if given.name in declared and given.type != (wanted := declared[given.name].type).value:
                kind = onnx.AttributeProto.AttributeType.Name(given.type)
                raise ValueError(f"{given.name} must be of type {wanted.name}, not {kind}")
        return {a.name: onnx.helper.get_attribute_value(a) for a in self.proto.attribute}

    def _input(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def stored_input(self, position: int, role: str) -> Array | None:
        """The array that the model stores for an input, or None if the node omits that input."""
        if (value := self._input(position)) is None:
            return None
        with _reading(role):
            return _evaluate(value)

    def nonzero_origin(self, position: int, role: str) -> str | None:
        """In words, what the model itself puts in an input, unless that is only zeros."""
        value = self._input(position)
        with _reading(role):
            return _nonzero_origin(value) if value else None


class Graph:
    def __init__(
        self,
        proto: onnx.GraphProto,
        outer: Scope,
        opsets: dict[str, int],
        carried: list[Value | None],
    ) -> None:
        scope = outer.new_child()
        firsts = dict(enumerate(carried))
        for position, fed in enumerate(proto.input):
            scope[fed.name] = Value(fed.name, Fed(firsts.get(position)))
        # Older files list their initializers among the inputs too.
        scope.update({tensor.name: Value(tensor.name, tensor) for tensor in proto.initializer})
        self.nodes = []
        for node_proto in proto.node:
            self.nodes.append(node := Node(node_proto, scope, opsets))
            scope.update({name: Value(name, node) for name in node_proto.output})
        self.outputs = [_look_up(scope, output.name) for output in proto.output]

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for graph in node.graphs:
                yield from graph.walk()


def read_nodes(model: Any) -> list[Node]:
    """All nodes of a model or its file, each followed by those of its subgraphs."""
    if isinstance(model, str | os.PathLike) or hasattr(model, "read"):
        try:
            model = onnx.load(model)
        except (DecodeError, onnx.checker.ValidationError) as error:
            raise ValueError(f"{model} is not a readable ONNX model: {error}") from None
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(f"model must be an onnx.ModelProto or a file, not {type(model).__name__}")
    if model.functions:
        with _reading("the model's functions"):
            model = onnx.inliner.inline_local_functions(model)
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    return list(Graph(model.graph, ChainMap(), opsets, []).walk())


@contextmanager
def _reading(part: str) -> Iterator[None]:
    """The onnx package has no one error for a malformed model; it raises whatever comes up."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"cannot read {part}: {error}") from error


def _look_up(scope: Scope, name: str) -> Value:
    if name not in scope:
        raise ValueError(
            f"model reads {name!r}, which no input, dense initializer or earlier node defines"
        )
    return scope[name]


def _read_tensor(tensor: onnx.TensorProto, name: str) -> Array:
    if onnx.external_data_helper.uses_external_data(tensor):
        raise ValueError(f"{name!r} is external data that was not loaded; pass the model's path")
    return onnx.numpy_helper.to_array(tensor)


def _evaluate(value: Value) -> Array:
    source = value.source
    if isinstance(source, Fed):
        raise ValueError(f"{value.name!r} is a graph input, not a stored tensor")
    if not isinstance(source, Node):
        return _read_tensor(source, value.name)
    if source.operator == "Constant" and "value" in (attributes := source.attributes()):
        return _read_tensor(attributes["value"], value.name)
    if source.operator not in (*_REARRANGING, "Constant"):
        raise ValueError(f"{value.name!r} is computed by a {source.operator} node, not stored")
    feeds = {given.name: _evaluate(given) for given in source.inputs if given}
    # Given a bare node, the evaluator would ignore the model's opset.
    inputs, outputs = (
        list(map(onnx.helper.make_empty_tensor_value_info, names))
        for names in (feeds, [value.name])
    )
    graph = onnx.helper.make_graph([source.proto], "one node", inputs, outputs)
    results: Any = ReferenceEvaluator(graph, opsets=source.opsets).run(None, feeds)
    return np.asarray(results[0])


def _nonzero_origin(value: Value) -> str | None:
    source = value.source
    if isinstance(source, Fed):
        return _nonzero_origin(source.first) if source.first else None
    if not isinstance(source, Node) or source.operator == "Constant":
        return f"the stored, non-zero {value.name!r}" if _evaluate(value).any() else None
    if source.operator == "ConstantOfShape":
        fill = source.attributes().get("value")
        filled = fill is not None and _read_tensor(fill, value.name).any()
        return f"the non-zero constant {value.name!r}" if filled else None
    if source.operator == "If":
        position = list(source.proto.output).index(value.name)
        copied = [graph.outputs[position] for graph in source.graphs]
    elif source.operator in _COPIED_INPUTS:
        copied = list(filter(None, source.inputs[_COPIED_INPUTS[source.operator]]))
    elif _depends_on_input(value):
        return None
    else:
        return f"{value.name!r}, which a {source.operator} node computes from stored values"
    return next(filter(None, map(_nonzero_origin, copied)), None)


def _depends_on_input(value: Value) -> bool:
    """Whether the entries of a graph input, and not just its shape, reach `value`."""
    pending, seen = [value], set()
    while pending:
        source = pending.pop().source
        if isinstance(source, Fed):
            return True
        if isinstance(source, Node) and source not in seen:
            seen.add(source)
            if source.operator not in ("Shape", "Size"):
                pending += filter(None, source.inputs)
                pending += (output for graph in source.graphs for output in graph.outputs)
    return False
