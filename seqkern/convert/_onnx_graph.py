"""Finds an ONNX model's nodes and traces where their inputs come from. It imports onnx."""

import copy
import heapq
import os
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping, Sequence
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
# Quantisers store integers, and turn them back into weights with these.
_QUANTISING = {"QuantizeLinear", "DequantizeLinear"}
_EVALUATED = {"Constant", *_REARRANGING, *_QUANTISING, "Add", "Sub", "Mul", "Div"}
# The evaluator lacks the earlier quantising operators, of which these are a superset.
_QUANTISING_OPSET = 21
# For operators that only copy entries, the inputs that they copy from.
_COPIED_INPUTS = dict.fromkeys([*_REARRANGING, "Expand", "Tile", "CastLike"], slice(1)) | {
    "Concat": slice(None),
    "Where": slice(1, None),
}


Stored: TypeAlias = onnx.TensorProto | onnx.SparseTensorProto
FilePath: TypeAlias = str | os.PathLike[str]
Body: TypeAlias = onnx.GraphProto | onnx.FunctionProto


@dataclass(frozen=True)
class Fed:
    """A graph's input. In the body of a loop, `first` is its value in the first round."""

    first: "Value | None" = None


@dataclass(frozen=True, eq=False)
class Value:
    """A name, and the stored tensor, node or graph input behind it."""

    name: str
    source: "Stored | Node | Fed"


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
    """A node, linked to the values that it reads and to the graphs that it holds.

    `written` is the node as `body` holds it, and `proto` has its attributes resolved.
    """

    def __init__(self, written: onnx.NodeProto, body: Body, scope: Scope, context: Context) -> None:
        self.written, self.body, self.opsets = written, body, context.opsets
        self.proto = proto = context.resolve(written)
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
        # Another domain's operator, such as DynamicQuantizeLSTM, goes by the standard one's rules.
        standard = self.operator.removeprefix("com.microsoft.DynamicQuantize")
        declared: Any = onnx.defs.get_schema(standard).attributes
        for given in self.proto.attribute:
            if given.name in declared and given.type != (wanted := declared[given.name].type).value:
                kind = onnx.AttributeProto.AttributeType.Name(given.type)
                raise ValueError(f"{given.name} must be of type {wanted.name}, not {kind}")
        return {a.name: onnx.helper.get_attribute_value(a) for a in self.proto.attribute}

    def input(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def stored_input(self, position: int, role: str) -> Array | None:
        """The array that the model stores for an input, or None if the node omits that input."""
        if (value := self.input(position)) is None:
            return None
        with _reading(role):
            return _evaluate(value, {})

    def nonzero_origin(self, position: int, role: str) -> str | None:
        """In words, what the model itself puts in an input, unless that is only zeros."""
        with _reading(role):
            return _nonzero_origin(self.input(position))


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
        scope.update({name: Value(name, tensor) for name, tensor in initializers(proto).items()})
        self.nodes: list[Node] = []
        self._add_nodes(proto, scope, context)
        self.outputs = [_look_up(scope, output.name) for output in proto.output]

    def _add_nodes(self, body: Body, scope: Scope, context: Context) -> None:
        for proto in in_running_order(body.node):
            if (key := (proto.domain, proto.op_type, proto.overload)) in context.functions:
                self._add_call(context.resolve(proto), key, scope, context)
            else:
                self.nodes.append(node := Node(proto, body, scope, context))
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
        self._add_nodes(function, inner, body)
        scope.update({name: _look_up(inner, own) for own, name in outputs})

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for graph in node.graphs:
                yield from graph.walk()


def load_model(model: Any) -> onnx.ModelProto:
    """A model from its file or its bytes."""
    try:
        if isinstance(model, bytes):
            model = onnx.load_from_string(model)
        elif isinstance(model, str | os.PathLike):
            load_external_data(loaded := onnx.load(model, load_external_data=False), model)
            model = loaded
        elif hasattr(model, "read"):
            model = onnx.load(model)
    except (DecodeError, onnx.checker.ValidationError) as error:
        source = "model" if isinstance(model, bytes) else model
        raise ValueError(f"{source} is not a readable ONNX model: {error}") from None
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(
            f"model must be an onnx.ModelProto, its bytes or a file, not {type(model).__name__}"
        )
    return model


def external_files(model: onnx.ModelProto, path: FilePath) -> list[tuple[onnx.TensorProto, str]]:
    """Each tensor that is stored outside the model's own file, and where."""
    helper, folder = onnx.external_data_helper, os.path.dirname(path)
    tensors = filter(helper.uses_external_data, helper._get_all_tensors(model))
    return [(t, os.path.join(folder, helper.ExternalDataInfo(t).location)) for t in tensors]


def load_external_data(model: onnx.ModelProto, path: FilePath) -> None:
    """As ``onnx.load`` does, but as in ONNX Runtime a link may lead beside the model's real file.

    Hugging Face's cache holds every file as such a link.
    """
    real_folder = os.path.dirname(os.path.realpath(path))
    for tensor, file in external_files(model, path):
        folder, name = os.path.split(os.path.realpath(file))
        if folder == real_folder:
            for entry in tensor.external_data:
                entry.value = name if entry.key == "location" else entry.value
        else:
            folder = os.path.dirname(os.path.abspath(path))
        onnx.external_data_helper.load_external_data_for_tensor(tensor, folder)
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]


def read_nodes(model: onnx.ModelProto) -> list[Node]:
    """All nodes of a model, each after those that it reads and before those of its subgraphs."""
    context = Context({(f.domain, f.name, f.overload): f for f in model.functions}, _opsets(model))
    return list(Graph(model.graph, ChainMap(), context, []).walk())


def initializers(graph: onnx.GraphProto) -> dict[str, Stored]:
    dense: dict[str, Stored] = {tensor.name: tensor for tensor in graph.initializer}
    return dense | {sparse.values.name: sparse for sparse in graph.sparse_initializer}


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def names_read(node: onnx.NodeProto) -> set[str]:
    """Its inputs, and what its subgraphs take from outside."""
    names = set(node.input)
    for graph in subgraphs(node):
        read = {output.name for output in graph.output}.union(*map(names_read, graph.node))
        own = {fed.name for fed in graph.input}.union(*(inner.output for inner in graph.node))
        names |= read - own - initializers(graph).keys()
    return names - {""}


def in_running_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The nodes in their own order, except that each waits for those that it reads."""
    makers = {name: i for i, node in enumerate(nodes) for name in node.output}
    awaited = [{makers[name] for name in names_read(node) if name in makers} for node in nodes]
    readers = defaultdict(list)
    for i, sources in enumerate(awaited):
        for source in sources:
            readers[source].append(i)
    ready, order = [i for i, sources in enumerate(awaited) if not sources], []
    while ready:
        order.append(nodes[done := heapq.heappop(ready)])
        for i in readers[done]:
            awaited[i].remove(done)
            if not awaited[i]:
                heapq.heappush(ready, i)
    for node, sources in zip(nodes, awaited, strict=True):
        if sources:
            raise ValueError(f"model has a cycle, on which its {node.op_type} node waits for ever")
    return order


def ancestry(values: Sequence[Value | None]) -> set[Value]:
    """The values, and all from which nodes compute them."""
    pending, found = list(values), set()
    while pending:
        if (value := pending.pop()) is not None and value not in found:
            found.add(value)
            pending += value.source.inputs if isinstance(value.source, Node) else []
    return found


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
        raise ValueError(f"model reads {name!r}, which no input, initializer or node defines")
    return scope[name]


def _read_tensor(tensor: Stored, name: str) -> Array:
    if isinstance(tensor, onnx.SparseTensorProto):
        values, places = _read_tensor(tensor.values, name), _read_tensor(tensor.indices, name)
        if (places < 0).any():
            raise ValueError(f"the sparse {name!r} has a negative index")
        array = np.zeros(tuple(tensor.dims), values.dtype)
        # A place is one flat index, or an index for each axis.
        (array.reshape(-1) if places.ndim == 1 else array)[*np.atleast_2d(places.T)] = values
        return array
    if onnx.external_data_helper.uses_external_data(tensor):
        raise ValueError(f"{name!r} is external data that was not loaded; pass the model's path")
    return onnx.numpy_helper.to_array(tensor)


def _evaluate(value: Value, known: dict[Value, Array]) -> Array:
    source = value.source
    if isinstance(source, Fed):
        raise ValueError(f"{value.name!r} is a graph input, not a stored tensor")
    if value not in known:
        known[value] = (
            _run_node(source, value.name, known)
            if isinstance(source, Node)
            else _read_tensor(source, value.name)
        )
    return known[value]


def _run_node(node: Node, output: str, known: dict[Value, Array]) -> Array:
    if node.operator not in _EVALUATED:
        raise ValueError(f"{output!r} is computed by a {node.operator} node, not stored")
    if node.operator == "Constant":
        for name, tensor in node.attributes().items():
            if name in ("value", "sparse_value"):
                return _read_tensor(tensor, output)
    named = zip(node.proto.input, node.inputs, strict=True)
    feeds = {name: _evaluate(given, known) if given else None for name, given in named if name}
    opsets = node.opsets
    if node.operator in _QUANTISING:
        opsets = opsets | {"": max(opsets.get("", 0), _QUANTISING_OPSET)}
    # Given a bare node, the evaluator would ignore the model's opset.
    inputs, outputs = (
        list(map(onnx.helper.make_empty_tensor_value_info, names)) for names in (feeds, [output])
    )
    graph = onnx.helper.make_graph([node.proto], "one node", inputs, outputs)
    results: Any = ReferenceEvaluator(graph, opsets=opsets).run(None, feeds)
    return np.asarray(results[0])


def _nonzero_origin(value: Value | None) -> str | None:
    if value is None:
        return None
    source = value.source
    if isinstance(source, Fed):
        return _nonzero_origin(source.first)
    if not isinstance(source, Node) or source.operator == "Constant":
        return f"the stored, non-zero {value.name!r}" if _evaluate(value, {}).any() else None
    if source.operator == "ConstantOfShape":
        fill = source.attributes().get("value")
        filled = fill is not None and _read_tensor(fill, value.name).any()
        return f"the non-zero constant {value.name!r}" if filled else None
    if source.operator == "If":
        position = list(source.proto.output).index(value.name)
        copied = [graph.outputs[position] for graph in source.graphs]
    elif source.operator in _COPIED_INPUTS:
        copied = source.inputs[_COPIED_INPUTS[source.operator]]
    elif _depends_on_input(value) or _is_stored_zeros(value):
        return None
    else:
        return f"{value.name!r}, which a {source.operator} node computes from stored values"
    return next(filter(None, map(_nonzero_origin, copied)), None)


def _is_stored_zeros(value: Value) -> bool:
    try:
        return not _evaluate(value, {}).any()
    except ValueError:
        return False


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
