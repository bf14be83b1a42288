"""Edits a model's graph: infers its shapes, puts new nodes in, and writes it out again."""

import itertools
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, ShapeInferencePass

from seqkern.convert._onnx_constants import Constants, carried_values
from seqkern.convert._onnx_graph import subgraphs_of
from seqkern.onnx._kernels import Kernel
from seqkern.onnx._library import DOMAIN, publish

# From this version of the format on, an initializer that is also an input may be fed in a run.
FIRST_IR_WITH_DEFAULTS = 4
_FLOAT32 = ir.TensorType(ir.DataType.FLOAT)


def rank_of(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def size_of(value: ir.Value, axis: int) -> int | None:
    """Give the size of an axis, if inference has found it."""
    size = None if value.shape is None else value.shape[axis]
    return size if isinstance(size, int) else None


def only_reader(value: ir.Value) -> ir.Node | None:
    """Give a value's only reader, if that is a node of the same graph with one output."""
    uses = value.uses()
    if len(uses) != 1 or value.is_graph_output():
        return None
    reader = next(iter(uses)).node
    return reader if len(reader.outputs) == 1 and reader.graph is value.graph else None


def is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


class Editor:
    """Puts nodes into a model and takes others out.

    Until `write`, the model's shapes are those that ONNX's rules give. Shapes that the file
    declares are only hints: they are often stale after an edit.
    """

    def __init__(self, model: ir.Model, constants: Constants, changeable: Container[str]) -> None:
        self.model, self.constants = model, constants
        self.kernels: list[Kernel] = []  # the new nodes need these alive
        self._new_values: set[ir.Value] = set()
        self._hints = {value: value.shape for value in _computed_values(model.graph)}
        taken = {value.name for value in self._hints} | {
            name for graph in model.graphs() for name in graph.initializers
        }
        taken |= {value.name for value in model.graph.inputs}
        self._names = (name for i in itertools.count() if (name := f"seqkern_{i}") not in taken)
        self._infer_shapes(changeable)

    def _infer_shapes(self, changeable: Container[str]) -> None:
        """Replace the hints with inferred shapes, without reading the changeable initializers."""
        graph = self.model.graph
        for value in graph.inputs:  # some exporters write -1, which inference would multiply
            for axis, size in enumerate(value.shape or ()):
                if isinstance(size, int) and size < 0:
                    value.shape = shape = value.shape.copy()  # type: ignore[union-attr]
                    shape[axis] = None
        hidden = {v: v.const_value for name, v in graph.initializers.items() if name in changeable}
        for value in hidden:
            value.const_value = None
        maps = [node for node in graph if node.op_type == "ZipMap"]
        for node in maps:  # onnx-ir could not hold the type that inference would give it
            node.op_type = "Unknown"
        # No rule gives the rank of what a loop carries. So each hint is assumed, and kept only if
        # what enters the loop and what leaves a round then have that rank.
        ranks = {v: len(h) for v, h in self._hints.items() if h is not None and v.is_graph_input()}
        carried = [each for node in graph.all_nodes() for each in carried_values(node)]
        while True:
            for value in self._hints:
                value.shape = ir.Shape([None] * ranks[value]) if value in ranks else None
            ShapeInferencePass(check_type=False, strict_mode=False)(self.model)
            stale = {
                inner
                for first, inner, after, _ in carried
                if inner in ranks
                and not (first and rank_of(first) == rank_of(after) == ranks[inner])
            }
            if not stale:
                break
            ranks = {value: rank for value, rank in ranks.items() if value not in stale}
        for value, tensor in hidden.items():
            value.const_value = tensor
        for node in maps:
            node.op_type = "ZipMap"
        # Only the names that the inputs give their axes mean anything to ONNX Runtime.
        named = {dim for value in graph.inputs for dim in value.shape or ()}
        for value in self._hints:
            if value.shape is not None:
                kept = (d if isinstance(d, int) or d in named else None for d in value.shape)
                value.shape = ir.Shape(kept)

    def add(
        self, before: ir.Node, operator: str, *inputs: Any, outputs: int = 1, **attributes: Any
    ) -> ir.Node:
        """Put a standard node before another. An input may be an array."""
        values = [
            self.compute(before, "Constant", value=ir.tensor(np.asarray(each)))
            if isinstance(each, np.ndarray | np.generic)
            else each
            for each in inputs
        ]
        node = ir.node(operator, values, attributes, num_outputs=outputs, name=next(self._names))
        for value in node.outputs:
            value.name = next(self._names)
        node.version = before.version
        before.prepend(node)
        self._new_values.update(node.outputs)
        return node

    def compute(self, before: ir.Node, operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Put a standard node before another, and give its one output."""
        return self.add(before, operator, *inputs, **attributes).outputs[0]

    def add_kernel(
        self,
        before: ir.Node,
        name: str | None,
        kernel: Kernel,
        inputs: Sequence[ir.Value | None],
        wanted: Sequence[bool] = (True,),
    ) -> Sequence[ir.Value]:
        """Put in a node of seqkern's, with those of its outputs that are wanted."""
        self.kernels.append(kernel)
        operator = "Product" if len(inputs) == 1 else "Recurrent"
        node = self.add(before, operator, *inputs, outputs=len(wanted), kernel=publish(kernel))
        node.domain, node.name = DOMAIN, name or node.name
        for value, is_wanted in zip(node.outputs, wanted, strict=True):
            value.name, value.type = (value.name, _FLOAT32) if is_wanted else ("", None)
        return node.outputs

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Have a value's readers take a new one, which gets its name and shape."""
        # ONNX Runtime infers no shape through a custom operator, and optimises less without one.
        new.name, old.name = old.name, next(self._names)
        new.type, new.shape = old.type or new.type, old.shape
        self.constants.note_replacement(old, new)
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def remove(self, node: ir.Node) -> None:
        """Take out a node that nothing reads any longer."""
        for inner in (each for graph in subgraphs_of(node) for each in graph.all_nodes()):
            for position in range(len(inner.inputs)):
                inner.replace_input_with(position, None)
        node.graph.remove(node, safe=True)  # type: ignore[union-attr]

    def write(self) -> bytes:
        """Give the edited model, without what is no longer read."""
        self._prune()
        self._restore_hints(self.model.graph, set(self._new_values))
        self.model.opset_imports[DOMAIN] = 1
        return ir.serde.serialize_model(self.model).SerializeToString()  # type: ignore[no-any-return]

    def _prune(self) -> None:
        """Remove the nodes and initializers that nothing reads."""
        graph = self.model.graph
        # Another domain's node may be there for what it does, and not for what it gives.
        count = len(graph.outputs)
        graph.outputs.extend(v for node in graph if node.domain for v in node.outputs if v.name)
        RemoveUnusedNodesPass()(self.model)
        while len(graph.outputs) > count:
            graph.outputs.pop()
        for each in self.model.graphs():
            for name, value in list(each.initializers.items()):
                is_default = self.model.ir_version >= FIRST_IR_WITH_DEFAULTS
                if not is_read(value) and not (value.is_graph_input() and is_default):
                    del each.initializers[name]
                    if value.is_graph_input():
                        each.inputs.remove(value)

    def _restore_hints(self, graph: ir.Graph, after_ours: set[ir.Value]) -> None:
        """Put the file's shapes back, except on values that depend on a new node.

        ONNX Runtime infers nothing through our nodes, so it could not correct a stale shape there.
        `after_ours` collects those values.
        """
        for value in graph.inputs:
            value.shape = self._hints.get(value, value.shape)
        for node in graph:
            read = list(node.inputs)
            for subgraph in subgraphs_of(node):
                self._restore_hints(subgraph, after_ours)
                read.extend(subgraph.outputs)
            is_after = not after_ours.isdisjoint(read)
            for value in node.outputs:
                if value in self._hints:
                    # A loop that takes no round has only its body's hints for its results' shapes.
                    is_result = value.is_graph_output() and graph is not self.model.graph
                    value.shape = None if is_after and not is_result else self._hints[value]
            if is_after:
                after_ours.update(node.outputs)


def _computed_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Yield every node's outputs and every subgraph's inputs, at any depth."""
    for node in graph.all_nodes():
        yield from node.outputs
        for subgraph in subgraphs_of(node):
            yield from (value for value in subgraph.inputs if not value.is_initializer())
