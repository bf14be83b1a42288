"""Recognises a gated cell that an exporter wrote as small operators, to tell the user so."""

from collections.abc import Iterator, Sequence

from seqkern.convert._onnx_graph import Node, Value

_ADVICE = (
    "which seqkern cannot take over. Export the model again from torch.nn.GRU or torch.nn.LSTM, "
    "not from their cells, or convert its weights with seqkern.convert.from_torch or from_keras"
)
# What may lie between a gate and its product, and between that product and the tanh.
_SPLITTING = {"Split", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Identity", "Cast", "Clip"}
_SUMMING = {"Add", "Sum", "MatMul", "Gemm", "Concat", *_SPLITTING}
# As in tanh(Add(Add(MatMul(Concat(gate * h))))). A longer way round is another layer's.
_MOST_BETWEEN = 4


def spelled_out_cells(nodes: Sequence[Node]) -> dict[Node, str]:
    """Each loop that holds such a cell, and the first cell outside any, with what to tell."""
    found: dict[Node, str] = {}
    in_loops: set[Node] = set()
    for node in nodes:
        if node.operator in ("Loop", "Scan") and node not in in_loops:
            inner = [each for graph in node.graphs for each in graph.walk()]
            in_loops.update(inner)
            if any(map(_ends_a_cell, inner)):
                found[node] = f"a recurrent cell is spelled out inside a {node.operator}, {_ADVICE}"
    if first := next((n for n in nodes if n not in in_loops and _ends_a_cell(n)), None):
        found[first] = f"a recurrent cell is spelled out in small operators, {_ADVICE}"
    return found


def _ends_a_cell(node: Node) -> bool:
    """Both a GRU and an LSTM take the tanh of a sum in which a gate multiplies a state."""
    if node.operator != "Tanh":
        return False
    products = (n for n in _makers(node.inputs, _SUMMING, _MOST_BETWEEN) if n.operator == "Mul")
    return any(
        gate.operator in ("Sigmoid", "HardSigmoid")
        and gate.input(0) not in product.inputs  # x * sigmoid(x) is just an activation
        for product in products
        for gate in _makers(product.inputs, _SPLITTING, _MOST_BETWEEN)
    )


def _makers(values: Sequence[Value | None], through: set[str], steps: int) -> Iterator[Node]:
    """The nodes that give these values, and up to `steps` further back through some operators."""
    for node in {v.source for v in values if v and isinstance(v.source, Node)}:
        yield node
        if steps and node.operator in through:
            yield from _makers(node.inputs, through, steps - 1)
