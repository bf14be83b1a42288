"""Finds the products of a graph that must not take the precision that was asked for.

Integers bound a product's absolute error. But a logarithm, a root or a divisor turns a small number
into a large one, as when a model takes the log of a spectrum, and so needs relative accuracy.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import onnx_ir as ir

from seqkern import _core
from seqkern._types import Array, Precision
from seqkern.convert._onnx_graph import input_of, subgraphs_of

# Each with the position of the input whose small numbers it magnifies.
_MAGNIFYING = {"Log": 0, "Sqrt": 0, "Reciprocal": 0, "ReduceLogSum": 0, "Div": 1, "Pow": 0}
# A small error in their input is a small share of their result, or they read only a shape.
_BOUNDING = {
    *("Sigmoid", "HardSigmoid", "Tanh", "Erf", "Exp", "Softplus", "Softmax", "LogSoftmax"),
    *("Sin", "Cos", "GRU", "LSTM", "RNN", "Shape", "Size", "Round", "Floor", "Ceil", "ArgMax"),
    *("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"),
}
# A sum of this many, as in a normalisation, is as accurate as its large terms.
_SUMS, _MANY_TERMS = {"ReduceSum", "ReduceMean", "ReduceSumSquare", "ReduceL1", "ReduceL2"}, 16
_COSTS: dict[Precision, int] = {"full": 4, "int16": 2, "int8": 1}  # of a multiply-add


def finer_of(*precisions: Precision) -> Precision:
    return max(precisions, key=_COSTS.__getitem__)


class Work(NamedTuple):
    multiply_adds: float
    coarsest: Precision  # that the product's own weights allow


def coarsest_formats(
    model: ir.Model,
    work: Mapping[ir.Node, Work],
    size_of: Callable[[ir.Value], int | None],
    array_of: Callable[[ir.Value | None], Array | None],
) -> dict[ir.Node, Precision]:
    """Give the coarsest format for each node that has a share of the work.

    `size_of` counts a value's numbers, on the axes whose sizes are known. `array_of` gets a stored
    value's array.
    """
    fragile = _fragile_nodes(model, size_of, array_of)
    formats = {node: "full" if node in fragile else own.coarsest for node, own in work.items()}
    times = {node: work[node].multiply_adds * _COSTS[each] for node, each in formats.items()}
    for nodes in _ways_through(model, work):
        in_int8 = [node for node in nodes if formats[node] == "int8"]
        others = sum(times[node] for node in nodes if formats[node] != "int8")
        for index in _core.minor_products([times[node] for node in in_int8], others):
            formats[in_int8[index]] = "int16"
    return formats


def _ways_through(model: ir.Model, nodes: Collection[ir.Node]) -> list[list[ir.Node]]:
    """List the nodes of each branch of an If, each time with those that are in none."""
    branch_of: dict[ir.Node, ir.Graph] = {}
    for node in model.graph.all_nodes():
        for graph in subgraphs_of(node) if node.op_type == "If" else ():
            branch_of |= dict.fromkeys(graph.all_nodes(), graph)
    ways: dict[ir.Graph | None, list[ir.Node]] = {}
    for node in nodes:
        ways.setdefault(branch_of.get(node), []).append(node)
    always = ways.pop(None, [])
    return [always + own for own in ways.values()] or [always]


def _fragile_nodes(
    model: ir.Model,
    size_of: Callable[[ir.Value], int | None],
    array_of: Callable[[ir.Value | None], Array | None],
) -> set[ir.Node]:
    """Find the nodes whose results are magnified before anything bounds them."""
    waiting, fragile, seen = [], set(), set()
    for node in model.graph.all_nodes():
        exponent = array_of(input_of(node, 1)) if node.op_type == "Pow" else None
        if node.op_type in _MAGNIFYING and not (exponent is not None and (exponent >= 1).all()):
            waiting.append(input_of(node, _MAGNIFYING[node.op_type]))
    for value in waiting:
        if value is None or value in seen or (maker := value.producer()) is None:
            continue
        seen.add(value)
        if maker.op_type not in _BOUNDING and not _sums_many(maker, size_of):
            fragile.add(maker)
            waiting += _sources_of(maker, value)
    return fragile


def _sums_many(node: ir.Node, size_of: Callable[[ir.Value], int | None]) -> bool:
    if node.op_type not in _SUMS or (x := input_of(node, 0)) is None:
        return False
    terms, results = size_of(x), size_of(node.outputs[0])
    return bool(terms and results and terms >= _MANY_TERMS * results)


def _sources_of(node: ir.Node, result: ir.Value) -> Iterator[ir.Value | None]:
    """Yield a node's inputs, and the values inside its branches or body that give that result."""
    yield from node.inputs
    place = (result.index() or 0) + (node.op_type == "Loop")  # a Loop's body first gives a flag
    for graph in subgraphs_of(node):
        yield from graph.outputs[place : place + 1]
