"""Replaces a model's nodes with those of seqkern's operators."""

import hashlib
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from seqkern._adapter_api import Precision, bound_dense, bound_directions, network_of
from seqkern.convert._onnx_cells import QUANTISED_LSTM, convert_node
from seqkern.convert._onnx_constants import Constants
from seqkern.convert._onnx_graph import (
    attributes_of,
    by_name,
    input_of,
    name_of,
    operator_of,
    subgraphs_of,
)
from seqkern.convert._onnx_spelled_out import spelled_out_cells
from seqkern.dense import Dense
from seqkern.onnx._accuracy import Values, Work, coarsest_formats, finer_of
from seqkern.onnx._editing import Editor, is_read
from seqkern.onnx._kernels import ConvolutionKernel, DenseKernel, Kernel, RecurrentKernel
from seqkern.onnx._loops import read_loop, replace_loop
from seqkern.onnx._options import evaluate_node
from seqkern.onnx._products import (
    ACTIVATIONS,
    READERS,
    Product,
    find_product,
    gains_in_float32,
    precision_for,
)

# How many inputs and outputs a node may have.
_MOST_INPUTS, _MOST_OUTPUTS = {"GRU": 6, "LSTM": 8}, {"GRU": 2, "LSTM": 3}
# Positions among its inputs: W, R, B and P; and X, sequence_lens, initial_h and initial_c.
_WEIGHTS, _OPERANDS = (1, 2, 3, 7), (0, 4, 5, 6)
_BIAS, _LENGTHS = 3, 1  # among its inputs, and among the operands
_SWAP_MIDDLE_AXES = (0, 2, 1, 3)
_NEVER_REPLACED = {
    "RNN": "seqkern has no plain RNN cell",
    "com.microsoft.AttnLSTM": "seqkern has no LSTM with attention",
    QUANTISED_LSTM: (
        "it is quantised already, in a way that seqkern would not match; "
        "load the float32 model with precision='int8' instead"
    ),
}


@dataclass
class Outcome:
    """What became of a model's nodes, by name."""

    replaced: dict[str, str] = field(default_factory=dict)  # each with a description
    skipped: dict[str, str] = field(default_factory=dict)  # each with the reason
    names: frozenset[str] | None = None  # of all nodes, if the model could be read
    engines: dict[str, list[Any]] = field(default_factory=dict)  # whose counts formats() reads
    model: bytes = b""  # with the new nodes
    kernels: list[Kernel] = field(default_factory=list)  # the new nodes need these alive


def _recurrent(nodes: Sequence[ir.Node]) -> list[ir.Node]:
    """Select the recurrent nodes, including those of kinds that are never replaced."""
    return [node for node in nodes if operator_of(node) in (*_MOST_INPUTS, *_NEVER_REPLACED)]


def _names_of_candidates(
    nodes: Sequence[ir.Node], spelled_out: Collection[ir.Node]
) -> dict[ir.Node, str]:
    """Name the nodes that might be replaced. Recurrent ones come first, as in from_onnx."""
    products = [node for node in nodes if operator_of(node) in READERS]
    return {node: n for n, node in by_name([*_recurrent(nodes), *spelled_out, *products]).items()}


def nodes_named(model: ir.Model, names: Collection[str]) -> set[ir.Node]:
    """Find the nodes of those names, and the nodes inside them."""
    if not names:
        return set()
    nodes = list(model.graph.all_nodes())
    given = _names_of_candidates(nodes, spelled_out_cells(nodes))
    found = {node for node in nodes if given.get(node, name_of(node)) in names}
    graphs = [graph for node in found if node.op_type != "If" for graph in subgraphs_of(node)]
    return found.union(*(graph.all_nodes() for graph in graphs))


def spared_nodes(model: ir.Model, names: Collection[str]) -> set[ir.Node]:
    """Find all nodes that `full_precision` spares. A bias or an activation spares its product."""
    spared = nodes_named(model, names)
    spared.update(node for node in model.graph.all_nodes() if name_of(node) in names)
    for finishing in ACTIVATIONS, ["Add"]:
        read = [v for node in spared if node.op_type in finishing for v in node.inputs if v]
        spared.update(filter(None, (value.producer() for value in read)))
    return spared


def leave_alone(model: ir.Model, reason: str) -> Outcome:
    """Give the outcome of an unchanged model: every recurrent node skipped for that reason."""
    nodes = list(model.graph.all_nodes())
    return Outcome(
        skipped=dict.fromkeys(by_name([*_recurrent(nodes), *spelled_out_cells(nodes)]), reason)
    )


def rewrite(
    model: ir.Model, precision: Precision, spared: Collection[str], changeable: Mapping[str, str]
) -> Outcome:
    """Change the model in place. `changeable` says why some initializers are not to be trusted."""
    nodes = list(model.graph.all_nodes())
    if any(_is_of_another_opset(node, model) for node in nodes):
        return leave_alone(model, "the model has a function of another opset than its own")
    spelled_out = spelled_out_cells(nodes)
    names = _names_of_candidates(nodes, spelled_out)
    outcome = Outcome(names=frozenset([*names.values(), *map(name_of, nodes)]))
    if not names:
        return outcome
    rewriter = _Rewriter(model, precision, changeable)
    rewriter.spared.update(n for n in nodes if names.get(n) in spared or name_of(n) in spared)
    if precision != "full":
        rewriter.limit_precisions([n for n in names if n not in spelled_out or subgraphs_of(n)])
    gone: set[ir.Node] = set()
    for node in (each for each in nodes if each in names and each not in gone):
        rewriter.engines = outcome.engines.setdefault(names[node], [])
        try:
            if reason := _NEVER_REPLACED.get(operator_of(node)):
                outcome.skipped[names[node]] = reason
            elif node.op_type in ("Loop", "Scan"):
                inner = list(node.attributes["body"].value.all_nodes())
                outcome.replaced[names[node]] = rewriter.replace_loop(node, inner)
                gone.update(inner)
            elif node in spelled_out:
                outcome.skipped[names[node]] = spelled_out[node]
            elif node.op_type in _MOST_INPUTS:
                outcome.replaced[names[node]] = rewriter.replace_recurrent(node)
            elif description := rewriter.replace_product(node):
                outcome.replaced[names[node]] = description
        except (TypeError, ValueError) as error:
            where, _, advice = spelled_out.get(node, "").partition(". ")
            outcome.skipped[names[node]] = (
                f"{where}, and {error}. {advice}" if where else str(error)
            )
    if outcome.replaced:
        outcome.model, outcome.kernels = rewriter.editor.write(), rewriter.editor.kernels
    return outcome


def _is_of_another_opset(node: ir.Node, model: ir.Model) -> bool:
    """True if a node of an inlined function would mean something else in the model's opset."""
    versions = node.version, model.opset_imports.get(node.domain, node.version)
    if versions[0] == versions[1] or not onnx.defs.has(node.op_type, node.domain):
        return False
    schemas = (onnx.defs.get_schema(node.op_type, each or 0, node.domain) for each in versions)
    return len({schema.since_version for schema in schemas}) > 1


class _Rewriter:
    """Replaces one model's nodes, one at a time. Nodes with the same weights share them."""

    def __init__(
        self, model: ir.Model, precision: Precision, changeable: Mapping[str, str]
    ) -> None:
        self.precision, self.spared = precision, set[ir.Node]()
        self.constants = Constants(model, changeable, evaluate_node)
        self.editor = Editor(model, self.constants, changeable)
        self.prepared: dict[Hashable, Any] = {}  # an unrolled model reads the same weights often
        self.limits: dict[ir.Node, Precision] = {}
        self.engines: list[Any] = []  # of the node that is being replaced

    def precision_of(self, *nodes: ir.Node) -> Precision:
        """Give the precision of the nodes that make up one layer. The first holds its limit."""
        if not self.spared.isdisjoint(nodes):
            return "full"
        return finer_of(self.precision, self.limits.get(nodes[0], "int8"))

    def limit_precisions(self, nodes: Sequence[ir.Node]) -> None:
        """Find each node's coarsest format. Its work is taken to be the count of its weights."""

        def weights_of(node: ir.Node) -> int:
            inner = [each for graph in subgraphs_of(node) for each in graph.all_nodes()]
            read = [each.inputs[:3] for each in [node, *inner] if not subgraphs_of(each)]
            arrays = (self.constants.find(value) for inputs in read for value in inputs)
            return sum(array.size for array in arrays if array is not None)

        def known_shape(value: ir.Value) -> list[int] | None:
            if value.shape is None:
                return None
            return [size if isinstance(size, int) else 1 for size in value.shape]

        work = {}
        for node in nodes:
            product = find_product(node, self.constants) if operator_of(node) in READERS else None
            coarsest = precision_for(product, "int8") if product else "int8"
            work[node] = Work(weights_of(node), coarsest)
        values = Values(known_shape, self.constants.find, {})
        self.limits = coarsest_formats(self.editor.model, work, values)

    def replace_loop(self, node: ir.Node, inner: list[ir.Node]) -> str:
        """Replace a loop and describe it, or raise the reason why it stays."""
        cell = read_loop(node, self.constants, self.precision_of(node, *inner))
        replace_loop(node, cell, self.editor)
        self.engines.append(network_of(cell.layer))
        kind, inputs = type(cell.layer).__name__, cell.layer.input_size
        return f"{node.op_type} of {kind} cells, {inputs} to {cell.layer.hidden_size}"

    def dense_layers(self, product: Product, precision: Precision) -> Any:
        """Prepare a layer for each group of a product, once for all equal weights.

        Tied weights are often stored as copies. Prepared once, they fill less of the cache.
        """
        weights, bias, activation = product.contraction.weight, product.bias, product.activation
        digest = hashlib.sha256(np.ascontiguousarray(weights.swapaxes(1, 2)).data).digest()
        key = digest, weights.shape, None if bias is None else bias.tobytes(), activation, precision
        if key not in self.prepared:
            biases = [None] * len(weights) if bias is None else np.split(bias, len(weights))
            self.prepared[key] = tuple(
                bound_dense(Dense(weight, own, activation=activation, precision=precision))
                for weight, own in zip(weights, biases, strict=True)
            )
        return self.prepared[key]

    def product_kernel(self, product: Product, precision: Precision) -> Kernel:
        """Make a product's kernel, or reuse that of an equal product on the same stored values."""
        contraction = product.contraction
        key = (
            *(_settings(node) for node in product.nodes),
            *(contraction.stored, product.stored_bias, precision),
            *(contraction.inner, contraction.outer, contraction.rank, contraction.weight.strides),
            product.nodes[0].inputs.index(contraction.stored),
        )
        if key not in self.prepared:
            groups = self.dense_layers(product, precision)
            self.prepared[key] = (
                groups,
                (
                    ConvolutionKernel(groups[0], *product.windows)
                    if product.windows
                    else DenseKernel(groups, contraction.inner, contraction.outer, contraction.rank)
                ),
            )
        groups, kernel = self.prepared[key]
        self.engines += groups
        return kernel  # type: ignore[no-any-return]

    def replace_product(self, node: ir.Node) -> str | None:
        """Replace the product that begins at a node and describe it, or give None if it stays."""
        if (product := find_product(node, self.constants)) is None:
            return None
        precision = precision_for(product, self.precision_of(*product.nodes))
        if precision == "full" and not gains_in_float32(product):
            return None
        kernel, contraction = self.product_kernel(product, precision), product.contraction
        editor, last, x = self.editor, product.nodes[-1], contraction.x
        if contraction.x_order:
            x = editor.compute(last, "Transpose", x, perm=contraction.x_order)
        if contraction.spread:
            x = editor.compute(last, "Expand", x, np.array(contraction.spread, np.int64))
            last.outputs[0].shape = None  # ONNX's rule for Einsum misses that broadcast
        (y,) = editor.add_kernel(last, node.name, kernel, [x])
        if contraction.y_order:
            y = editor.compute(last, "Transpose", y, perm=contraction.y_order)
        editor.replace(last.outputs[0], y)
        for each in reversed(product.nodes):
            editor.remove(each)
        groups, outputs, inputs = contraction.weight.shape
        operators = " + ".join(each.op_type for each in product.nodes)
        return f"{operators}, {f'{groups} times ' * (groups > 1)}{inputs} to {outputs}"

    def prepare_recurrent(self, node: ir.Node) -> tuple[Any, bool]:
        """Convert a GRU or LSTM node to a stack. Returns that, and whether the node is float16."""
        operator, x = operator_of(node), input_of(node, 0)
        if (
            not x
            or len(node.inputs) > _MOST_INPUTS[operator]
            or len(node.outputs) > _MOST_OUTPUTS[operator]
        ):
            raise ValueError("it has no input X, or too many inputs or outputs")
        if all(value is None or self.constants.is_fixed(value) for value in node.inputs):
            raise ValueError("all its inputs are stored, so ONNX Runtime runs it just once")
        precision = self.precision_of(node)
        key = _settings(node), precision, *(input_of(node, position) for position in _WEIGHTS)
        if key not in self.prepared:
            w = self.constants.read(input_of(node, 1), "W")
            if w is not None and w.dtype not in (np.float32, np.float16):
                raise ValueError(f"its weights are {w.dtype}, not float32 or float16")
            stack = convert_node(node, self.constants.read, True, precision)
            self.prepared[key] = stack, w is not None and w.dtype == np.float16
        return self.prepared[key]  # type: ignore[no-any-return]

    def replace_recurrent(self, node: ir.Node) -> str:
        """Replace a GRU or LSTM node and describe it, or raise the reason why it stays."""
        (stack, is_half), editor = self.prepare_recurrent(node), self.editor
        layers, batch_first = bound_directions(stack), bool(attributes_of(node).get("layout"))
        self.engines.append(network_of(stack))
        inputs = [input_of(node, position) for position in _OPERANDS]
        wanted = [i < len(node.outputs) and is_read(node.outputs[i]) for i in range(3)]
        kernel = RecurrentKernel(
            layers,
            list(map(bool, inputs)),
            wanted,
            batch_first=batch_first,
            # ONNX Runtime's gates saturate if the node has a bias, so a stream outlives a NaN.
            saturates_nan=input_of(node, _BIAS) is not None,
        )
        for i, value in enumerate(inputs):
            if is_half and value and i != _LENGTHS:  # ONNX Runtime too computes in float32
                inputs[i] = editor.compute(node, "Cast", value, to=ir.DataType.FLOAT)
        outputs = editor.add_kernel(node, node.name, kernel, inputs, wanted) if any(wanted) else ()
        for old, new in zip(node.outputs, outputs, strict=False):
            if is_read(old):
                if old.index() == 0 and len(layers) == 2 and not batch_first:
                    # Exporters follow such a node with this very swap, so ONNX Runtime drops both.
                    new.shape = old.shape and ir.Shape([old.shape[i] for i in _SWAP_MIDDLE_AXES])
                    new = editor.compute(node, "Transpose", new, perm=_SWAP_MIDDLE_AXES)
                if is_half:
                    new = editor.compute(node, "Cast", new, to=ir.DataType.FLOAT16)
                editor.replace(old, new)
        editor.remove(node)
        sizes = f"{stack.input_size} to {stack.hidden_size}"
        return f"{'bidirectional ' * (len(layers) - 1)}{node.op_type}, {sizes}"


def _settings(node: ir.Node) -> Hashable:
    """Make a key of a node's operator, opset and attributes."""
    return operator_of(node), node.version, repr(attributes_of(node))
