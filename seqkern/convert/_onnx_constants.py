"""Finds which values of an ONNX graph are fixed by the file, and computes them on demand."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from seqkern._adapter_api import Array
from seqkern.convert._onnx_graph import MOST_COMPUTED_NUMBERS, input_of, operator_of, subgraphs_of

_RANDOM = ("Random", "Bernoulli", "Multinomial")
# The sizes of their results depend on their inputs' entries, but are not much above those inputs'.
_SELECTING = {"Compress", "NonZero", "Unique"}
# These only repeat or rearrange their first input, so a uniform input gives a uniform result.
_SPREADING = {"Identity", "Expand", "Tile", "Reshape", "Squeeze", "Unsqueeze", "Transpose"}
# The evaluator lacks the earlier quantising operators, of which this opset's are a superset.
_QUANTISING, _QUANTISING_OPSET = {"QuantizeLinear", "DequantizeLinear"}, 21
# Before these opsets, the evaluator's results differ from ONNX Runtime's.
_MISREAD_BEFORE = {
    **dict.fromkeys(["Softmax", "LogSoftmax", "Hardmax"], 13),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], math.inf),
    "BatchNormalization": 14,
}
# A tensor with more entries than this is no shape, so shape inference need not read it.
_MOST_SHAPE_ENTRIES = 128
# Each stored number may pass through this many nodes, such as casts, slices and transposes.
_PASSES_OVER_WEIGHTS = 16


def carried_values(node: ir.Node) -> list[tuple[Any, ir.Value, ir.Value, Any]]:
    """List the values that a Loop or Scan carries from round to round; none for other nodes.

    Each is a tuple: the node's input, the body's input, the body's output and the node's output.
    """
    if operator_of(node) not in ("Loop", "Scan") or len(graphs := subgraphs_of(node)) != 1:
        return []
    (body,) = graphs
    if node.op_type == "Loop":
        parts = node.inputs[2:], body.inputs[2:], body.outputs[1:], node.outputs
    else:
        scanned = node.attributes.get("num_scan_inputs")
        if (node.version or 0) < 9 or scanned is None or not isinstance(scanned.value, int):
            return []
        parts = node.inputs[: -scanned.value], body.inputs[:], body.outputs[:], node.outputs
    return list(zip(*parts, strict=False))


def is_random(node: ir.Node) -> bool:
    """True if a node may give other results on each run."""
    name = str(node.op_type)  # bytes, if it is not UTF-8
    return name.startswith(_RANDOM) or (name == "Dropout" and len(node.inputs) > 2)


def before_identities(value: ir.Value) -> ir.Value:
    """Follow a value back through any Identity nodes."""
    while (node := value.producer()) and operator_of(node) == "Identity" and input_of(node, 0):
        value = node.inputs[0]  # type: ignore[assignment]
    return value


def result_size(node: ir.Node, inputs: Sequence[Array | None]) -> int:
    """Count the numbers that a node would give for those inputs, without computing them."""
    pairs = zip(node.inputs, inputs, strict=True)
    named = {value.name or "": array for value, array in pairs if value and array is not None}
    kind_of, type_of = onnx.helper.np_dtype_to_tensor_dtype, onnx.helper.make_tensor_type_proto
    small = {name: array for name, array in named.items() if array.size <= _MOST_SHAPE_ENTRIES}
    results = onnx.shape_inference.infer_node_outputs(
        onnx.defs.get_schema(node.op_type, _opset_of(node)),
        ir.serde.serialize_node(node),
        {name: type_of(kind_of(array.dtype), array.shape) for name, array in named.items()},
        {name: onnx.numpy_helper.from_array(array) for name, array in small.items()},
    )
    shapes = [result.tensor_type for result in results.values()]
    if len(shapes) == sum(bool(value.name) for value in node.outputs) and all(
        each.HasField("shape") and all(dim.HasField("dim_value") for dim in each.shape.dim)
        for each in shapes
    ):
        return sum(abs(math.prod(dim.dim_value for dim in each.shape.dim)) for each in shapes)
    if node.op_type not in _SELECTING:
        raise ValueError(f"the size of its {node.op_type} node's result is not known beforehand")
    return sum(array.size * (4 + array.ndim) for array in named.values())


def _opset_of(node: ir.Node) -> int:
    """Get the opset in which to evaluate a node."""
    if node.version is None:
        raise ValueError("the model imports no opset")
    return max(node.version, _QUANTISING_OPSET) if node.op_type in _QUANTISING else node.version


def evaluate_by_reference(node: ir.Node, inputs: Sequence[Array | None]) -> list[Array]:
    """Run one standard node on arrays, with ONNX's reference evaluator."""
    if _opset_of(node) < _MISREAD_BEFORE.get(node.op_type, 0):
        raise ValueError(f"ONNX's evaluator cannot be trusted with its {node.op_type} node")
    proto = ir.serde.serialize_node(node)
    if node.op_type == "Unsqueeze" and proto.attribute:  # it inserts the axes in their order
        proto.attribute[0].ints.sort(key=lambda axis: (axis < 0, abs(axis)))
    feeds = {name: array for name, array in zip(proto.input, inputs, strict=False) if name}
    # Given a bare node, the evaluator would ignore the model's opset.
    given, wanted = (
        list(map(onnx.helper.make_empty_tensor_value_info, names))
        for names in (feeds, filter(None, proto.output))
    )
    graph = onnx.helper.make_graph([proto], "one node", given, wanted)
    with np.errstate(all="ignore"):
        results: Any = ReferenceEvaluator(graph, opsets={"": _opset_of(node)}).run(None, feeds)
    return list(map(np.asarray, results))


class Constants:
    """The values of a model that the file fixes, each computed when it is first read.

    `changeable` says, by name, why some initializers may take other values than the file's.
    """

    def __init__(
        self,
        model: ir.Model,
        changeable: Mapping[str, str] | None = None,
        evaluate: Callable[[ir.Node, Sequence[Array | None]], list[Array]] = evaluate_by_reference,
    ) -> None:
        self._changeable, self._evaluate = changeable or {}, evaluate
        self.dequantised: set[ir.Value] = set()  # all that follows from a DequantizeLinear
        self._obstacles: dict[ir.Value, str] = {}  # why a value is not fixed
        self._varying: set[ir.Value] = set()  # see varies()
        self._aliases: dict[ir.Value, ir.Value] = {}  # of values that a loop carries unchanged
        self._successors: dict[ir.Value, ir.Value] = {}  # see note_replacement()
        self._arrays: dict[ir.Value, Array] = {}
        self.firsts: dict[ir.Value, ir.Value | None] = {}  # each carried value's initial one
        self._room = MOST_COMPUTED_NUMBERS  # how many more numbers may be computed
        self._classify(model.graph)

    def _classify(self, graph: ir.Graph) -> None:
        """Record which values of a graph and its subgraphs are not fixed, and which vary."""
        for value in graph.inputs:
            if value not in self._aliases and not value.is_initializer():
                self._obstacles[value] = f"{value.name!r} is a graph input, not a stored tensor"
                self._varying.add(value)
        for name, value in graph.initializers.items():
            if name in self._changeable:
                self._obstacles[value] = self._changeable[name]
        for node in graph:
            for first, inner, after, last in carried_values(node):
                self.firsts[inner] = first
                if first and before_identities(after) is inner:
                    self._aliases[inner] = self._aliases[last] = self.origin(first)
            read = [self.origin(value) for value in node.inputs if value]
            for subgraph in subgraphs_of(node):
                self._classify(subgraph)
                read += map(self.origin, subgraph.outputs)
            obstacle = next(filter(None, map(self._obstacles.get, read)), None)
            if node.op_type == "DequantizeLinear" or not self.dequantised.isdisjoint(read):
                self.dequantised.update(node.outputs)
            for value in node.outputs:
                if (
                    is_random(node)
                    or node.domain
                    or node.op_type in ("Loop", "Scan", "SequenceMap")
                ):
                    computed = f"{value.name!r} is computed by a {node.op_type} node, not stored"
                    obstacle = obstacle or computed
                if node.op_type == "Constant":  # ONNX Runtime takes it for an initializer
                    obstacle = self._changeable.get(value.name or "")
                if obstacle:
                    self._obstacles[value] = obstacle
            if is_random(node) or (
                node.op_type not in ("Shape", "Size") and not self._varying.isdisjoint(read)
            ):
                self._varying.update(node.outputs)

    def note_replacement(self, old: ir.Value, new: ir.Value) -> None:
        """Record that `old`, which is not fixed, has been replaced by the equal value `new`."""
        self._obstacles[new] = self._obstacles.get(old, f"{new.name!r} is computed, not stored")
        self._varying.update([new] if old in self._varying else [])
        self._successors[old] = new

    def origin(self, value: ir.Value) -> ir.Value:
        """Get the value that this one stands for, which is usually itself.

        If a loop carries it unchanged, that is the loop's input. If replaced, it is the new value.
        """
        value = self._aliases.get(value, value)
        return self._successors.get(value, value)

    def varies(self, value: ir.Value) -> bool:
        """True if a value depends on chance, or on a graph input's entries, not just its shape."""
        return self.origin(value) in self._varying

    def is_fixed(self, value: ir.Value | None) -> bool:
        return value is not None and self.origin(value) not in self._obstacles

    def read(self, value: ir.Value | None, role: str) -> Array | None:
        """Get a value's array, or None for an omitted input. A ValueError says why it has none."""
        try:
            return None if value is None else self._compute(self.origin(value))
        except MemoryError:
            raise
        except Exception as error:  # onnx has no one error for a malformed model
            raise ValueError(f"cannot read {role}: {error}") from error

    def find(self, value: ir.Value | None) -> Array | None:
        """Get a value's array, or None if it has none."""
        try:
            return self.read(value, "it") if self.is_fixed(value) else None
        except ValueError:
            return None

    def uniform_value(self, value: ir.Value) -> float | None:
        """Get the one number that fills a value, whatever its shape, if one is known to."""
        value = self.origin(value)
        while (node := value.producer()) and operator_of(node) in _SPREADING and input_of(node, 0):
            value = self.origin(node.inputs[0])  # type: ignore[arg-type]
        if node and operator_of(node) == "ConstantOfShape":
            fill = node.attributes.get("value")
            if fill is None or fill.type != ir.AttributeType.TENSOR or fill.value.size != 1:
                return None if fill else 0
            return float(fill.value.numpy().item())
        array = self.find(value)
        if array is None or array.size == 0 or array.dtype.kind not in "biuf":
            return None
        return float(array.flat[0]) if (array == array.flat[0]).all() else None

    def _compute(self, wanted: ir.Value) -> Array:
        """Evaluate a fixed value, and first those that it needs, without recursion."""
        if wanted in self._obstacles:
            raise ValueError(self._obstacles[wanted])
        waiting = [wanted]
        while waiting:
            if (value := waiting[-1]) in self._arrays:
                waiting.pop()
            elif (node := value.producer()) is None or node.op_type == "Constant":
                self._arrays[value] = array = stored_array(value)
                self._room += _PASSES_OVER_WEIGHTS * array.size
            elif missing := [each for each in self._needed_by(node) if each not in self._arrays]:
                waiting += missing
            else:
                self._run(node)
                if value not in self._arrays:
                    raise ValueError(f"its {node.op_type} node does not give {value.name!r}")
        return self._arrays[wanted]

    def _needed_by(self, node: ir.Node) -> list[ir.Value]:
        """List a node's inputs, or for an If whose condition is known, its branch's outputs."""
        needed = [self.origin(value) for value in node.inputs if value]
        if node.op_type == "If" and needed[0] in self._arrays:
            branch = "then_branch" if self._arrays[needed[0]].item() else "else_branch"
            return list(map(self.origin, node.attributes[branch].value.outputs))
        return needed

    def _run(self, node: ir.Node) -> None:
        if node.op_type == "If":
            results = [self._arrays[value] for value in self._needed_by(node)]
        else:
            inputs = [self._arrays[self.origin(value)] if value else None for value in node.inputs]
            if (size := result_size(node, inputs)) > self._room:
                raise ValueError(f"its {node.op_type} node would compute too many numbers: {size}")
            self._room -= size
            results = self._evaluate(node, inputs)
        self._arrays.update(zip((v for v in node.outputs if v.name), results, strict=False))


def stored_array(value: ir.Value) -> Array:
    """Read an initializer, or the result of a Constant node."""
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is None:
        raise ValueError(f"{value.name!r} holds no tensor")
    if isinstance(tensor, ir.ExternalTensor):
        name = value.name
        raise ValueError(f"{name!r} is external data that was not loaded; pass the model's path")
    if any(size < 0 for size in tensor.shape.numpy()):
        raise ValueError(f"{value.name!r} has a negative size")
    return tensor.numpy()
