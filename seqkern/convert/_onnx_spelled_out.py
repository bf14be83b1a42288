"""Recognises a gated cell that an exporter wrote as small operators, to tell the user so."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from seqkern.convert._onnx_constants import before_identities, carried_values
from seqkern.convert._onnx_graph import input_of, operator_of, subgraphs_of

_ADVICE = (
    "Export the model again from torch.nn.GRU or torch.nn.LSTM, not from their cells, or convert "
    "its weights with seqkern.convert.from_torch or from_keras"
)
_PRODUCTS = {"MatMul", "Gemm", "Einsum", "com.microsoft.FusedMatMul"}
# What may lie between a gate and its product, and between that product and the tanh.
_SPLITTING = {"Split", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Identity", "Cast", "Clip"}
_SUMMING = {"Add", "Sum", "MatMul", "Gemm", "Concat", *_SPLITTING}
# Enough for tanh(Add(Add(MatMul(Concat(gate * h))))). A product further back is another layer's.
_MOST_BETWEEN = 4


def spelled_out_cells(nodes: Sequence[ir.Node]) -> dict[ir.Node, str]:
    """Find each loop that holds a cell, and the first cell outside any, with a message for each."""
    found: dict[ir.Node, str] = {}
    in_loops: set[ir.Node] = set()
    for node in nodes:
        if carried_values(node):
            (body,) = subgraphs_of(node)
            in_loops.update(body.all_nodes())
            if _multiplies_a_state(node) or any(map(_ends_a_cell, body)):
                found[node] = f"a recurrent cell is spelled out inside a {node.op_type}. {_ADVICE}"
    outside = _needed(nodes) - in_loops
    if first := next((node for node in nodes if node in outside and _ends_a_cell(node)), None):
        found[first] = f"a recurrent cell is spelled out in small operators. {_ADVICE}"
    return found


def _needed(nodes: Sequence[ir.Node]) -> set[ir.Node]:
    """Find the nodes whose numbers reach an output. Keras runs a cell once more for its shape."""
    needed: set[ir.Node] = set()
    for node in reversed(nodes):
        readers = (use.node for value in node.outputs for use in value.uses())
        if any(value.is_graph_output() for value in node.outputs) or any(
            reader in needed and reader.op_type != "Shape" for reader in readers
        ):
            needed.add(node)
    return needed


def _multiplies_a_state(loop: ir.Node) -> bool:
    """True if a value that a loop carries passes through a matrix product in each round."""
    carried = [(inner, after) for _, inner, after, _ in carried_values(loop)]
    from_state = {inner for inner, after in carried if before_identities(after) is not inner}
    from_product: set[ir.Value] = set()
    for node in subgraphs_of(loop)[0]:
        # A Gather passes on a counter's choice of step, and not a state's numbers.
        if operator_of(node) not in ("Shape", "Gather") and not from_state.isdisjoint(node.inputs):
            from_state.update(node.outputs)
            if operator_of(node) in _PRODUCTS or not from_product.isdisjoint(node.inputs):
                from_product.update(node.outputs)
    return any(after in from_product for _, after in carried)


def _ends_a_cell(node: ir.Node) -> bool:
    """True if a node is the tanh of a sum in which a gate multiplies a value.

    A GRU and an LSTM each have such a node, where that value is a state.
    """
    if operator_of(node) != "Tanh":
        return False
    products = (n for n in _producers(node.inputs, _SUMMING, _MOST_BETWEEN) if n.op_type == "Mul")
    return any(
        gate.op_type in ("Sigmoid", "HardSigmoid")
        and input_of(gate, 0) not in product.inputs  # x * sigmoid(x) is just an activation
        for product in products
        for gate in _producers(product.inputs, _SPLITTING, _MOST_BETWEEN)
    )


def _producers(
    values: Sequence[ir.Value | None], through: set[str], steps: int
) -> Iterator[ir.Node]:
    """Yield the nodes that give these values.

    Behind an operator in `through`, yield its inputs' producers too, up to `steps` further back.
    """
    for node in filter(None, {value.producer() for value in values if value}):
        yield node
        if steps and operator_of(node) in through:
            yield from _producers(node.inputs, through, steps - 1)
