"""Walks a graph once, at the shapes of some feeds, and records what a frame has to compute."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from seqkern._adapter_api import Array
from seqkern.convert._onnx_constants import is_random, result_size, stored_array
from seqkern.convert._onnx_graph import attributes_of, name_of, operator_of
from seqkern.onnx._options import evaluate_node
from seqkern.onnx._plan.arithmetic import ARITHMETIC, ON_STORED
from seqkern.onnx._plan.calls import Call, Entry, constant
from seqkern.onnx._plan.cells import RECURRENCES
from seqkern.onnx._plan.moves import COMPUTED_MOVES, MOVES
from seqkern.onnx._plan.products import PRODUCTS
from seqkern.onnx._plan.reductions import REDUCTIONS
from seqkern.onnx._plan.resizing import RESIZING
from seqkern.onnx._plan.trace import Computed, TooLargeError, Trace
from seqkern.onnx._plan.windows import WINDOWS

# For nodes with a computed input.
OPERATORS: dict[str, Entry] = (
    COMPUTED_MOVES | ARITHMETIC | REDUCTIONS | PRODUCTS | WINDOWS | RESIZING | RECURRENCES
)


class NodeError(ValueError):
    """A node cannot be planned. `computed` lists those of its inputs that are not stored."""

    def __init__(self, node: ir.Node, reason: object, inputs: Sequence[Any] = ()) -> None:
        super().__init__(f"at its {node.op_type} node {name_of(node)!r}, {reason}")
        self.computed = [each for each in inputs if isinstance(each, Computed)]


class Walk:
    """Visits nodes in order, and keeps their values. The `spared` ones stay in float32."""

    def __init__(self, trace: Trace, spared: Collection[ir.Node]) -> None:
        self.trace, self.spared = trace, spared
        self.values: dict[ir.Value, Any] = {}
        self.computing_nodes = 0  # those that a runtime must run for each frame
        self.computed_numbers = 0
        self._calls: dict[ir.Node, Call] = {}

    def run(self, graph: ir.Graph, inputs: Sequence[Any] = ()) -> list[Any]:
        """Walk a graph or a subgraph, and get its outputs."""
        self.trace.count_nodes(1)
        self.values.update(zip(graph.inputs, inputs, strict=False))
        for node in graph:
            if node.op_type != "Constant":
                self._visit(node)
        return list(map(self._value_of, graph.outputs))

    def _value_of(self, value: ir.Value | None) -> Any:
        """Give a value that a visited node has made, or read a stored one."""
        if value is None:
            return None
        if value not in self.values:
            node = value.producer()
            if node and node.op_type != "Constant":
                raise ValueError(f"the output {value.name!r} of a {node.op_type} is not planned")
            self.values[value] = stored_array(value)
        return self.values[value]

    def _visit(self, node: ir.Node) -> None:
        """Record one node. Any failure but a passed limit or a lack of memory is a NodeError."""
        self.trace.count_nodes(1)
        inputs: list[Any] = []
        try:
            inputs += map(self._value_of, node.inputs)
            if node not in self._calls:
                self._calls[node] = Call(node, attributes_of(node), self.trace)
            self.trace.node, self.trace.node_name = node, name_of(node)
            self.trace.coarsest = "full" if node in self.spared else "int8"
            results = self._results(self._calls[node], inputs)
            results = results if isinstance(results, tuple) else (results,)
            for value, result in zip(node.outputs, results, strict=False):
                self.values[value] = self._accounted(result, inputs)
        except (NodeError, TooLargeError, MemoryError):
            raise
        except Exception as error:  # a damaged model can break any assumption of an entry
            raise NodeError(node, error, inputs) from error

    def _accounted(self, result: Any, inputs: list[Any]) -> Any:
        """Count a result towards the limits. One with no numbers needs no computing."""
        if isinstance(result, Computed):
            self.trace.spend(result.shape)
            self.computed_numbers += result.size
            return result if result.size else np.empty(result.shape, result.dtype)
        if isinstance(result, list):
            return result
        array = np.asarray(result)
        if not any(isinstance(x, np.ndarray) and np.may_share_memory(x, array) for x in inputs):
            self.trace.count_stored(array.size)
        return array

    def _results(self, call: Call, inputs: list[Any]) -> Any:
        """Run a node's entry, or fold the node if it has no computed input.

        Control nodes, MOVES and recurrences are never folded.
        """
        operator = operator_of(call.node)
        if operator in _CONTROL:
            return tuple(_CONTROL[operator](self, call, *inputs))
        # CastLike reads only the type of its second input.
        read = inputs[:1] if operator == "CastLike" else inputs
        is_computed = any(isinstance(each, Computed) for each in read)
        self.computing_nodes += is_computed
        if operator in MOVES:
            return MOVES[operator](call, *inputs)
        if not is_computed and operator not in RECURRENCES:  # ONNX Runtime's cells can abort
            return self._fold(call, inputs)
        if operator not in OPERATORS:
            raise ValueError("plans lack that operator")
        return OPERATORS[operator](call, *inputs)

    def _fold(self, call: Call, inputs: list[Any]) -> Any:
        """Evaluate a node whose inputs are all stored."""
        node = call.node
        if is_random(node) or node.domain:
            raise ValueError("plans lack that operator" if node.domain else "it is random")
        if node.op_type in ON_STORED and (y := ON_STORED[node.op_type](call, *inputs)) is not None:
            return y
        arrays = [np.empty(0, x.dtype) if isinstance(x, Computed) else x for x in inputs]
        self.trace.count_evaluation()
        self.trace.count_stored(result_size(node, arrays))
        results = iter(evaluate_node(node, arrays))
        return tuple(next(results) if value.name else () for value in node.outputs)

    def stacked(self, call: Call, rounds: Sequence[Any], axis: int = 0) -> Any:
        """Stack the values that a loop's rounds gave, along a new axis."""
        if not rounds:
            raise ValueError("it takes no round, so the shapes of its outputs are open")
        stacking = call._replace(attributes={"axis": axis, "new_axis": True})
        return MOVES["Concat"](stacking, *rounds)


def _if(walk: Walk, call: Call, condition: Any) -> list[Any]:
    """Walk the branch that a stored condition takes."""
    branch = "then_branch" if constant(condition, "branch").item() else "else_branch"
    return walk.run(call.get(branch))


def _loop(walk: Walk, call: Call, most: Any, goes_on: Any, *carried: Any) -> list[Any]:
    """Unroll a Loop, whose count and conditions must be stored."""
    (rounds,) = call.integers("count of rounds", most, [None])
    body, goes_on = call.get("body"), np.array(True) if goes_on is None else goes_on
    scanned: list[list[Any]] = [[] for _ in body.outputs[1 + len(carried) :]]
    for index in itertools.count() if rounds is None else range(rounds):
        if not constant(goes_on, "end").item():
            break
        goes_on, *results = walk.run(body, [np.array(index, np.int64), goes_on, *carried])
        carried = tuple(results[: len(carried)])
        for own, result in zip(scanned, results[len(carried) :], strict=True):
            own.append(result)
    return [*carried, *(walk.stacked(call, each) for each in scanned)]


def _scan(walk: Walk, call: Call, *inputs: Any) -> list[Any]:
    """Unroll a Scan."""
    if call.opset < 9:
        raise ValueError("it is from before opset 9")
    body, count = call.get("body"), call.get("num_scan_inputs")
    carried, sequences = list(inputs[:-count]), []

    def setting(name: str, index: int) -> int:
        return int(call.get(name)[index]) if name in call.attributes else 0

    for i, x in enumerate(inputs[-count:]):
        order = list(range(x.ndim))
        x = x.transpose([order.pop(setting("scan_input_axes", i)), *order])
        sequences.append(x[::-1] if setting("scan_input_directions", i) else x)
    rounds = []
    for index in range(max(x.shape[0] for x in sequences)):
        results = walk.run(body, [*carried, *(x[index, ...] for x in sequences)])
        carried = results[: len(carried)]
        rounds.append(results[len(carried) :])
    for i in range(len(body.outputs) - len(carried)):
        own: list[Array] = [each[i] for each in rounds]
        own = own[::-1] if setting("scan_output_directions", i) else own
        carried = [*carried, walk.stacked(call, own, setting("scan_output_axes", i))]
    return carried


_CONTROL: dict[str, Entry] = {"If": _if, "Loop": _loop, "Scan": _scan}
