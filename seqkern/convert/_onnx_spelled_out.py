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
# As in tanh(Add(Add(MatMul(Concat(gate * h))))). A longer way round is another layer's.
_MOST_BETWEEN = 4


def spelled_out_cells(nodes: Sequence[ir.Node]) -> dict[ir.Node, str]:
    """Find each loop that holds a cell, and the first cell outside any, with what to tell."""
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
    """The nodes whose numbers reach an output. Keras runs a cell once more just for its shape."""
    needed: set[ir.Node] = set()
    for node in reversed(nodes):
        readers = (use.node for value in node.outputs for use in value.uses())
        if any(value.is_graph_output() for value in node.outputs) or any(
            reader in needed and reader.op_type != "Shape" for reader in readers
        ):
            needed.add(node)
    return needed


def _multiplies_a_state(loop: ir.Node) -> bool:
    """Whether what a loop carries passes through a matrix product on its way to the next round."""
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
    """Both a GRU and an LSTM take the tanh of a sum in which a gate multiplies a state."""
    if operator_of(node) != "Tanh":
        return False
    products = (n for n in _makers(node.inputs, _SUMMING, _MOST_BETWEEN) if n.op_type == "Mul")
    return any(
        gate.op_type in ("Sigmoid", "HardSigmoid")
        and input_of(gate, 0) not in product.inputs  # x * sigmoid(x) is just an activation
        for product in products
        for gate in _makers(product.inputs, _SPLITTING, _MOST_BETWEEN)
    )


def _makers(values: Sequence[ir.Value | None], through: set[str], steps: int) -> Iterator[ir.Node]:
    """The nodes that give these values, and up to `steps` further back through some operators."""
    for node in filter(None, {value.producer() for value in values if value}):
        yield node
        if steps and operator_of(node) in through:
            yield from _makers(node.inputs, through, steps - 1)
