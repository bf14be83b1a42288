"""Finds the products of a graph that must not take the precision that was asked for.

Integers bound a product's absolute error. But a logarithm, a root or a divisor turns a small number
into a large one, as when a model takes the log of a spectrum, and so needs relative accuracy.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from seqkern._adapter_api import Array, Precision, minor_products
from seqkern.convert._onnx_graph import attributes_of, input_of, subgraphs_of

# Operators that magnify small numbers, each with the position of the input that it magnifies.
_MAGNIFYING = {"Log": 0, "Sqrt": 0, "Reciprocal": 0, "ReduceLogSum": 0, "Div": 1, "Pow": 0}
# Operators that bound their results or read only a shape. The search for fragile nodes stops here.
_BOUNDING = {
    *("Sigmoid", "HardSigmoid", "Tanh", "Erf", "Exp", "Softplus", "Softmax", "LogSoftmax"),
    *("Sin", "Cos", "GRU", "LSTM", "RNN", "Shape", "Size", "Round", "Floor", "Ceil", "ArgMax"),
    *("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"),
}
# A norm of this many numbers, as in a normalisation, is as accurate as the large ones among them.
_MANY_TERMS = 16
_NORMS, _SUMS = {"ReduceSumSquare", "ReduceL1", "ReduceL2"}, {"ReduceSum", "ReduceMean"}
_LOGARITHMS = "Log", "ReduceLogSum"
_COSTS: dict[Precision, int] = {"full": 4, "int16": 2, "int8": 1}  # relative, of a multiply-add


def finer_of(*precisions: Precision) -> Precision:
    """Give the most accurate of the precisions."""
    return max(precisions, key=_COSTS.__getitem__)


class Work(NamedTuple):
    """The size of one node's products, and how coarsely they may be rounded."""

    multiply_adds: float
    coarsest: Precision  # that the product's own weights allow


class Values(NamedTuple):
    """What is known of a graph's values."""

    shape_of: Callable[[ir.Value], Sequence[int] | None]  # with 1 for a size that is unknown
    array_of: Callable[[ir.Value | None], Array | None]  # None unless the value is stored
    states: Mapping[str, str]  # the inputs that outputs replace after each run


def coarsest_formats(
    model: ir.Model, work: Mapping[ir.Node, Work], values: Values
) -> dict[ir.Node, Precision]:
    """Give the coarsest format that each node in `work` may take.

    Fragile nodes stay in float32. The smallest products take int16, since int8 would save little.
    """
    fragile = _fragile_nodes(model, values)
    formats = {node: "full" if node in fragile else own.coarsest for node, own in work.items()}
    times = {node: work[node].multiply_adds * _COSTS[each] for node, each in formats.items()}
    for nodes in _ways_through(model, work):
        in_int8 = [node for node in nodes if formats[node] == "int8"]
        others = sum(times[node] for node in nodes if formats[node] != "int8")
        for index in minor_products([times[node] for node in in_int8], others):
            formats[in_int8[index]] = "int16"
    return formats


def _ways_through(model: ir.Model, nodes: Collection[ir.Node]) -> list[list[ir.Node]]:
    """Group the nodes by the If branch that they are in. Those in none are in every group."""
    branch_of: dict[ir.Node, ir.Graph] = {}
    for node in model.graph.all_nodes():
        for graph in subgraphs_of(node) if node.op_type == "If" else ():
            branch_of |= dict.fromkeys(graph.all_nodes(), graph)
    ways: dict[ir.Graph | None, list[ir.Node]] = {}
    for node in nodes:
        ways.setdefault(branch_of.get(node), []).append(node)
    always = ways.pop(None, [])
    return [always + own for own in ways.values()] or [always]


def _fragile_nodes(model: ir.Model, values: Values) -> set[ir.Node]:
    """Find the nodes whose results are magnified before anything bounds them."""
    feeders, fragile, seen = _feeders_of_inputs(model, values.states), set(), set()
    waiting = [
        (_magnified_input(node, values), node.op_type in _LOGARITHMS)
        for node in model.graph.all_nodes()
    ]
    for value, by_logarithm in waiting:
        if value is None or (value, by_logarithm) in seen:
            continue
        seen.add((value, by_logarithm))
        sources = feeders.get(value, [])
        maker = value.producer()
        # The logarithm of a norm is a band's energy, which may be quiet throughout.
        is_safe = maker is not None and not by_logarithm and _is_wide_norm(maker, values)
        if maker is not None and maker.op_type not in _BOUNDING and not is_safe:
            fragile.add(maker)
            sources = list(_sources_of(maker, value))
        waiting += ((source, by_logarithm) for source in sources)
    return fragile


def _magnified_input(node: ir.Node, values: Values) -> ir.Value | None:
    """Give the input whose small numbers a node magnifies, if it has one."""
    x = input_of(node, _MAGNIFYING.get(node.op_type, 0))
    if node.op_type == "LpNormalization" and x and (shape := values.shape_of(x)):
        return x if shape[attributes_of(node).get("axis", -1) % len(shape)] < _MANY_TERMS else None
    exponent = values.array_of(input_of(node, 1)) if node.op_type == "Pow" else None
    is_mild = exponent is not None and (exponent >= 1).all()
    return x if node.op_type in _MAGNIFYING and not is_mild else None


def _is_wide_norm(node: ir.Node, values: Values) -> bool:
    """True if each result sums at least _MANY_TERMS terms, none of them negative."""
    if node.op_type not in _NORMS | _SUMS or (x := input_of(node, 0)) is None:
        return False
    if node.op_type in _SUMS and not _gives_magnitudes(x.producer(), values):
        return False
    terms, results = values.shape_of(x), values.shape_of(node.outputs[0])
    if terms is None or results is None:
        return False
    return math.prod(terms) >= _MANY_TERMS * math.prod(results)


def _gives_magnitudes(node: ir.Node | None, values: Values) -> bool:
    """True if the node's results are never negative, so that their sum cannot cancel."""
    if node is None:
        return False
    if node.op_type == "Pow":
        exponent = values.array_of(input_of(node, 1))
        return exponent is not None and not (exponent % 2).any()
    return node.op_type == "Abs" or (node.op_type == "Mul" and len(set(node.inputs)) == 1)


def _feeders_of_inputs(
    model: ir.Model, states: Mapping[str, str]
) -> dict[ir.Value, list[ir.Value | None]]:
    """Find the values that become the inputs of loops' bodies, and the model's states."""
    outputs = {value.name: value for value in model.graph.outputs}
    feeders: dict[ir.Value, list[ir.Value | None]] = {
        value: [outputs.get(states[value.name or ""])]
        for value in model.graph.inputs
        if value.name in states
    }
    for node in model.graph.all_nodes():
        for body in subgraphs_of(node) if node.op_type in ("Loop", "Scan") else ():
            # A Loop's body first takes a count, which it does not give back.
            results = [*[None] * (node.op_type == "Loop"), *body.outputs]
            carried = len(body.inputs) - attributes_of(node).get("num_scan_inputs", 0)
            for i, value in enumerate(body.inputs):
                feeders[value] = [input_of(node, i), *results[:carried][i : i + 1]]
    return feeders


def _sources_of(node: ir.Node, result: ir.Value) -> Iterator[ir.Value | None]:
    """Yield a node's inputs, and the values inside its branches or body that give that result."""
    yield from node.inputs
    place = (result.index() or 0) + (node.op_type == "Loop")  # a Loop's body first gives a flag
    for graph in subgraphs_of(node):
        yield from graph.outputs[place : place + 1]
