"""Finds an ONNX model's nodes and traces where their inputs come from. It imports onnx."""

import copy
import os
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx.reference import ReferenceEvaluator

from seqkern._types import Array

# PyTorch's exporters leave such nodes between a large parameter and the node that reads it.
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


# A function's input that its caller omits is None.
Scope: TypeAlias = ChainMap[str, Value | None]
FunctionKey: TypeAlias = tuple[str, str, str]  # domain, name and overload


@dataclass(frozen=True)
class Context:
    """What gives the nodes of a model, or of one call of a function, their meaning."""

    functions: Mapping[FunctionKey, onnx.FunctionProto]
    opsets: dict[str, int]
    # The call's attributes, to which the function's nodes may refer.
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    # The names by which the outermost caller knows the function's outputs.
    output_names: Mapping[str, str] = field(default_factory=dict)
    callers: tuple[FunctionKey, ...] = ()

    def resolve(self, proto: onnx.NodeProto) -> onnx.NodeProto:
        """The node, with values in place of its references to the call's attributes."""
        if not any(attribute.ref_attr_name for attribute in proto.attribute):
            return proto
        resolved = copy.deepcopy(proto)
        del resolved.attribute[:]
        for attribute in proto.attribute:
            reference = attribute.ref_attr_name
            if (value := self.attributes.get(reference) if reference else attribute) is not None:
                resolved.attribute.append(value)
                resolved.attribute[-1].name = attribute.name
        return resolved


class Node:
    """A node, linked to the values that it reads and to the graphs that it holds."""

    def __init__(self, proto: onnx.NodeProto, scope: Scope, context: Context) -> None:
        self.proto, self.opsets = proto, context.opsets
        output = next(filter(None, proto.output), "")
        self.name: str = proto.name or context.output_names.get(output, output)
        standard = proto.domain in ("", "ai.onnx")
        self.operator: str = proto.op_type if standard else f"{proto.domain}.{proto.op_type}"
        self.inputs = [_look_up(scope, name) for name in proto.input]
        carried = self.inputs if self.operator in ("Loop", "Scan") else []
        self.graphs = [
            Graph(attribute.g, scope, context, carried)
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
        with _reading(role):
            return _nonzero_origin(self._input(position))


class Graph:
    """A graph, in which each call of a function is replaced by the function's nodes.

    ``onnx.inliner`` will not do: it skips functions of another opset, and drops their defaults.
    """

    def __init__(
        self, proto: onnx.GraphProto, outer: Scope, context: Context, carried: list[Value | None]
    ) -> None:
        scope = outer.new_child()
        firsts = dict(enumerate(carried))
        for position, fed in enumerate(proto.input):
            scope[fed.name] = Value(fed.name, Fed(firsts.get(position)))
        # Older files list their initializers among the inputs too.
        scope.update({tensor.name: Value(tensor.name, tensor) for tensor in proto.initializer})
        self.nodes: list[Node] = []
        self._add_nodes(proto.node, scope, context)
        self.outputs = [_look_up(scope, output.name) for output in proto.output]

    def _add_nodes(self, protos: Iterable[onnx.NodeProto], scope: Scope, context: Context) -> None:
        for proto in map(context.resolve, protos):
            if (key := (proto.domain, proto.op_type, proto.overload)) in context.functions:
                self._add_call(proto, key, scope, context)
            else:
                self.nodes.append(node := Node(proto, scope, context))
                scope.update({name: Value(name, node) for name in proto.output})

    def _add_call(
        self, call: onnx.NodeProto, key: FunctionKey, scope: Scope, context: Context
    ) -> None:
        if key in context.callers:
            raise ValueError(f"model has a function, {call.op_type!r}, that calls itself")
        function = context.functions[key]
        inner: Scope = ChainMap(dict.fromkeys(function.input))
        inner.update(zip(function.input, (_look_up(scope, n) for n in call.input), strict=False))
        outputs = list(zip(function.output, call.output, strict=False))
        body = replace(
            context,
            opsets=context.opsets | _opsets(function),
            attributes={a.name: a for a in (*function.attribute_proto, *call.attribute)},
            output_names={own: context.output_names.get(n, n) for own, n in outputs if n},
            callers=(*context.callers, key),
        )
        self._add_nodes(function.node, inner, body)
        scope.update({name: _look_up(inner, own) for own, name in outputs})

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
    context = Context({(f.domain, f.name, f.overload): f for f in model.functions}, _opsets(model))
    return list(Graph(model.graph, ChainMap(), context, []).walk())


def _opsets(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {entry.domain: entry.version for entry in owner.opset_import}


@contextmanager
def _reading(part: str) -> Iterator[None]:
    """The onnx package has no one error for a malformed model; it raises whatever comes up."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"cannot read {part}: {error}") from error


def _look_up(scope: Scope, name: str) -> Value | None:
    """None for an input that is omitted."""
    if not name:
        return None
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
    named = zip(source.proto.input, source.inputs, strict=True)
    feeds = {name: _evaluate(given) if given else None for name, given in named if name}
    # Given a bare node, the evaluator would ignore the model's opset.
    inputs, outputs = (
        list(map(onnx.helper.make_empty_tensor_value_info, names))
        for names in (feeds, [value.name])
    )
    graph = onnx.helper.make_graph([source.proto], "one node", inputs, outputs)
    results: Any = ReferenceEvaluator(graph, opsets=source.opsets).run(None, feeds)
    return np.asarray(results[0])


def _nonzero_origin(value: Value | None) -> str | None:
    if value is None:
        return None
    source = value.source
    if isinstance(source, Fed):
        return _nonzero_origin(source.first)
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
        copied = source.inputs[_COPIED_INPUTS[source.operator]]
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
                pending += (output for graph in source.graphs for output in graph.outputs if output)
    return False
