"""Replaces a model's nodes with those of seqkern's operators."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_node, make_opsetid

from seqkern._types import Precision
from seqkern.convert._onnx import QUANTISED_LSTM, by_name, convert_node
from seqkern.convert._onnx_graph import Node, Value, ancestry, read_nodes
from seqkern.convert._onnx_spelled_out import spelled_out_cells
from seqkern.dense import Dense
from seqkern.onnx import _editing
from seqkern.onnx._kernels import (
    ConvolutionKernel,
    DenseKernel,
    Kernel,
    ProductKernel,
    RecurrentKernel,
)
from seqkern.onnx._library import DOMAIN, publish
from seqkern.onnx._products import READERS, find_product, gains_in_float32, precision_for

# How many inputs and outputs a node may have.
_MOST_INPUTS, _MOST_OUTPUTS = {"GRU": 6, "LSTM": 8}, {"GRU": 2, "LSTM": 3}
# Positions among its inputs: W, R, B and P; and X, sequence_lens, initial_h and initial_c.
_WEIGHTS, _OPERANDS = (1, 2, 3, 7), (0, 4, 5, 6)
_LENGTHS = 1  # among the operands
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
    kernels: list[Kernel] = field(default_factory=list)  # the new nodes need these alive


def _recurrent(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.operator in (*_MOST_INPUTS, *_NEVER_REPLACED)]


def leave_alone(model: onnx.ModelProto, reason: str) -> Outcome:
    return Outcome(skipped=dict.fromkeys(by_name(_recurrent(read_nodes(model))), reason))


def rewrite(
    model: onnx.ModelProto, precision: Precision, threads: int, changeable: Mapping[str, str]
) -> Outcome:
    """Change the model in place. `changeable` says why some initializers are not to be trusted."""
    nodes = read_nodes(model)
    if model.functions:  # the reading has refused any that call themselves
        _editing.separate_calls(model)
        nodes = read_nodes(model)
    rewriter = _Rewriter(model, nodes, precision, threads, changeable)
    spelled_out, outcome = spelled_out_cells(nodes), rewriter.outcome
    products = [node for node in nodes if node.operator in READERS]
    # Recurrent nodes come first, so that they get the names that from_onnx gives them.
    names = {node: n for n, node in by_name([*_recurrent(nodes), *spelled_out, *products]).items()}
    for node in filter(names.__contains__, nodes):
        if reason := spelled_out.get(node) or _NEVER_REPLACED.get(node.operator):
            outcome.skipped[names[node]] = reason
        elif node.operator in _MOST_INPUTS:
            try:
                outcome.replaced[names[node]] = rewriter.replace_recurrent(node)
            except (TypeError, ValueError) as error:
                outcome.skipped[names[node]] = str(error)
        elif description := rewriter.replace_product(node):
            outcome.replaced[names[node]] = description
    if outcome.replaced:
        rewriter.finish()
    return outcome


class _Rewriter:
    def __init__(
        self,
        model: onnx.ModelProto,
        nodes: list[Node],
        precision: Precision,
        threads: int,
        changeable: Mapping[str, str],
    ) -> None:
        self.model, self.precision, self.threads = model, precision, threads
        self.changeable, self.outcome = changeable, Outcome()
        self.names = _editing.unused_names(model)
        # A message cannot be a key, but it keeps its identity while something holds it.
        self.bodies = _editing.bodies(model)
        types = _editing.infer_types(model, changeable)
        self.types = dict(zip(map(id, self.bodies), types, strict=True))
        self.readers = {id(body): _editing.readers_in(body) for body in self.bodies}
        self.nodes = {id(node.written): node for node in nodes}
        # An unrolled model reads the same weights many times.
        self.prepared: dict[Hashable, Any] = {}
        self.edits: list[tuple[Node, list[onnx.NodeProto]]] = []

    def why_changeable(self, stored: Sequence[Value | None]) -> str | None:
        names = sorted(value.name for value in ancestry(stored))
        return next((self.changeable[name] for name in names if name in self.changeable), None)

    def only_reader(self, node: Node) -> Node | None:
        readers = self.readers[id(node.body)].get(node.proto.output[0], [])
        reader = self.nodes.get(id(readers[0])) if len(readers) == 1 else None
        return reader if reader and len(reader.proto.output) == 1 else None

    def new_node(
        self, operator: str, kernel: Kernel, like: Node, inputs: list[str], outputs: list[str]
    ) -> onnx.NodeProto:
        self.outcome.kernels.append(kernel)
        name = like.proto.name
        return make_node(operator, inputs, outputs, name, domain=DOMAIN, kernel=publish(kernel))

    def replace_product(self, node: Node) -> str | None:
        """Returns a description, or None if the node stays."""
        if id(node.body) not in self.readers or len(node.proto.output) != 1:
            return None
        product = find_product(node, self.only_reader)
        if product is None or self.why_changeable(product.stored):
            return None
        types, (output,) = self.types[id(node.body)], product.nodes[-1].proto.output
        gains = gains_in_float32(product, _editing.rank_of(types.get(output)))
        if (precision := precision_for(product, self.precision)) == "full" and not gains:
            return None
        key = (*_settings(node), *product.stored, product.activation)
        if key not in self.prepared:
            self.prepared[key] = Dense(
                product.weight,
                product.bias,
                activation=product.activation,
                precision=precision,
            )
        dense, last = self.prepared[key], product.nodes[-1]
        kernel: ProductKernel
        if product.windows:
            kernel = ConvolutionKernel(dense._bound, self.threads, **product.windows._asdict())
        else:
            kernel = DenseKernel(dense._bound, self.threads, needs_matrix=node.operator == "Gemm")
        if not gains and not kernel.uses_integers:  # some shapes do not repay them
            return None
        # It takes the last node's place, after which nothing reads the others.
        self.edits.append(
            (last, [self.new_node("Product", kernel, node, [node.proto.input[0]], [output])])
        )
        _editing.declare(node.body, output, types.get(output))
        operators = " + ".join(each.operator for each in product.nodes)
        return f"{operators}, {dense.input_size} to {dense.output_size}"

    def prepare_recurrent(self, node: Node) -> tuple[Any, bool]:
        """The node's stack, and whether the node is float16."""
        if id(node.body) not in self.readers:
            raise ValueError("it is in a graph that is passed to or changed by a function's call")
        if (
            not node.input(0)
            or len(node.inputs) > _MOST_INPUTS[node.operator]
            or len(node.proto.output) > _MOST_OUTPUTS[node.operator]
        ):
            raise ValueError("it has no input X, or too many inputs or outputs")
        stored = [node.input(position) for position in _WEIGHTS]
        if (key := (*_settings(node), *stored)) not in self.prepared:
            w = node.stored_input(1, "W")
            if w is not None and w.dtype not in (np.float32, np.float16):
                raise ValueError(f"its weights are {w.dtype}, not float32 or float16")
            stack = convert_node(node, True, self.precision)
            self.prepared[key] = stack, w is not None and w.dtype == np.float16
        if reason := self.why_changeable(stored):
            raise ValueError(reason)
        stack, half = self.prepared[key]
        return stack, half

    def replace_recurrent(self, node: Node) -> str:
        """Returns a description, or raises the reason why the node stays."""
        stack, half = self.prepare_recurrent(node)
        (layers,) = stack._levels
        batch_first = bool(node.attributes().get("layout"))
        inputs = [node.proto.input[i] if node.input(i) else "" for i in _OPERANDS]
        outputs = [
            name if name in self.readers[id(node.body)] else "" for name in node.proto.output
        ]
        outputs += [""] * (max(_MOST_OUTPUTS.values()) - len(outputs))
        kernel = RecurrentKernel(
            layers,
            list(map(bool, inputs)),
            list(map(bool, outputs)),
            batch_first=batch_first,
            threads=self.threads,
        )
        added = []

        def add(operator: str, source: str, target: str, **attributes: Any) -> None:
            added.append(make_node(operator, [source], [target], **attributes))

        # ONNX Runtime too computes a float16 node in float32.
        for i, name in enumerate(inputs):
            if half and name and i != _LENGTHS:
                inputs[i] = next(self.names)
                add("Cast", name, inputs[i], to=onnx.TensorProto.FLOAT)
        for i, name in filter(lambda each: each[1], enumerate(list(outputs))):
            axes: Sequence[int] = ()
            if half:
                outputs[i] = next(self.names)
                add("Cast", outputs[i], name, to=onnx.TensorProto.FLOAT16)
            if i == 0 and len(layers) == 2 and not batch_first:
                # Exporters follow such a node with this very swap, so ONNX Runtime drops both.
                swapped, outputs[i], axes = outputs[i], next(self.names), _SWAP_MIDDLE_AXES
                add("Transpose", outputs[i], swapped, perm=axes)
            _editing.declare(node.body, outputs[i], self.types[id(node.body)].get(name), axes)
        ours = [self.new_node("Recurrent", kernel, node, inputs, outputs)] * any(outputs)
        self.edits.append((node, [*ours, *added]))
        sizes = f"{stack.input_size} to {stack.hidden_size}"
        return f"{'bidirectional ' * (len(layers) - 1)}{node.operator}, {sizes}"

    def finish(self) -> None:
        for old, new in self.edits:
            del old.written.output[:]  # so that it is pruned
            old.written.domain = ""
            old.body.node.extend(new)
        owners: list[onnx.ModelProto | onnx.FunctionProto] = [self.model, *self.model.functions]
        for owner in owners:
            owner.opset_import.append(make_opsetid(DOMAIN, 1))
        _editing.sort_and_prune(self.model)


def _settings(node: Node) -> list[Hashable]:
    return [node.operator, *(attribute.SerializeToString() for attribute in node.proto.attribute)]
