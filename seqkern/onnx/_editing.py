"""Changes to an ONNX model that keep its meaning."""

import itertools
import math
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress

import onnx

from seqkern.convert._onnx_graph import Body, in_running_order, names_read, subgraphs

# From this version of the format on, an initializer that is also an input may be fed in a run.
FIRST_IR_WITH_DEFAULTS = 4
# A stored tensor with more entries than this is no shape, so the inference need not read it.
_MOST_SHAPE_ENTRIES = 128


def nested(body: Body) -> Iterator[Body]:
    """The subgraphs at any depth, each before the one that holds it, and last the body itself."""
    for node in body.node:
        for graph in subgraphs(node):
            yield from nested(graph)
    yield body


def bodies(model: onnx.ModelProto) -> list[Body]:
    roots: list[Body] = [model.graph, *model.functions]
    return [body for root in roots for body in nested(root)]


def output_names(body: Body) -> list[str]:
    return [output if isinstance(output, str) else output.name for output in body.output]


def readers_in(body: Body) -> dict[str, list[onnx.NodeProto | None]]:
    """Who reads each name. None stands for whoever takes the body's outputs."""
    readers: dict[str, list[onnx.NodeProto | None]] = defaultdict(list)
    for node in body.node:
        for name in names_read(node):
            readers[name].append(node)
    for name in output_names(body):
        readers[name].append(None)
    return dict(readers)


def unused_names(model: onnx.ModelProto) -> Iterator[str]:
    taken = {name for body in bodies(model) for node in body.node for name in node.output}
    taken = taken.union(*(node.input for body in bodies(model) for node in body.node))
    return (name for i in itertools.count() if (name := f"seqkern_{i}") not in taken)


def separate_calls(model: onnx.ModelProto) -> None:
    """Give each call its own copy of its function, since each may pass other weights.

    No function may call itself.
    """
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    pending: list[Body] = [model.graph]
    copies: list[onnx.FunctionProto] = []
    while pending:
        for node in (node for body in nested(pending.pop()) for node in body.node):
            if function := functions.get((node.domain, node.op_type, node.overload)):
                copies.append(own := onnx.FunctionProto())
                own.CopyFrom(function)
                own.name = node.op_type = f"{function.name}_{len(copies)}"
                pending.append(own)
    del model.functions[:]
    model.functions.extend(reversed(copies))


def _outline(model: onnx.ModelProto, changeable: Container[str]) -> onnx.ModelProto:
    """The model with inputs for its large or changeable weights, and no shapes noted inside."""
    graph = model.graph
    outline = onnx.ModelProto(
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        functions=model.functions,
        graph=onnx.GraphProto(node=graph.node, input=graph.input, output=graph.output),
    )
    inputs = {fed.name for fed in graph.input}
    for tensor in graph.initializer:
        if math.prod(tensor.dims) <= _MOST_SHAPE_ENTRIES and tensor.name not in changeable:
            outline.graph.initializer.append(tensor)
        elif tensor.name not in inputs:
            fed = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            outline.graph.input.append(fed)
    for body in bodies(outline):
        del body.value_info[:]
    return outline


def infer_types(
    model: onnx.ModelProto, changeable: Container[str]
) -> list[dict[str, onnx.TypeProto]]:
    """The types and shapes that ONNX's rules give, for each of the model's bodies in turn."""
    inferred = _outline(model, changeable)
    # ONNX Runtime will judge a model that breaks those rules.
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        inferred = onnx.shape_inference.infer_shapes(inferred, data_prop=True)
    tables = []
    for body in bodies(inferred):
        known = [*body.value_info, *(body.output if isinstance(body, onnx.GraphProto) else [])]
        tables.append({value.name: value.type for value in known})
        for dim in (dim for value in known for dim in value.type.tensor_type.shape.dim):
            if dim.dim_param.startswith("unk__"):  # made up by the inference
                dim.ClearField("dim_param")
    return tables


def rank_of(kind: onnx.TypeProto | None) -> int | None:
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    return len(kind.tensor_type.shape.dim)


def declare(body: Body, name: str, like: onnx.TypeProto | None, axes: Sequence[int] = ()) -> None:
    """Give a float32 value the shape of `like`, or those of its axes.

    ONNX Runtime infers no shape through a custom operator, and optimises less without one.
    """
    for i in reversed(range(len(body.value_info))):
        if body.value_info[i].name == name:  # it may be stale, and nothing would now correct it
            del body.value_info[i]
    if like is None or not (rank := rank_of(like)) or isinstance(body, onnx.FunctionProto):
        return
    if axes and len(axes) != rank:
        return
    dims = list(like.tensor_type.shape.dim)
    declared = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
    declared.tensor_type.shape.dim.extend([dims[axis] for axis in axes] or dims)
    known = [value for value in body.output if value.name == name]
    for value in known or [body.value_info.add(name=name)]:
        value.type.CopyFrom(declared)


def sort_and_prune(model: onnx.ModelProto) -> None:
    """Put the nodes in running order, and drop the nodes and weights that nothing reads."""
    for body in bodies(model):
        needed, kept = set(output_names(body)), []
        for node in reversed(in_running_order(body.node)):
            # Another domain's node may be there for what it does, not for what it gives.
            if node.domain or needed.intersection(node.output):
                kept.append(node)
                needed |= names_read(node)
        del body.node[:]
        body.node.extend(reversed(kept))
        if isinstance(body, onnx.GraphProto):
            _drop_initializers(body, needed, model.ir_version >= FIRST_IR_WITH_DEFAULTS)


def _drop_initializers(graph: onnx.GraphProto, needed: set[str], keep_inputs: bool) -> None:
    if keep_inputs:
        needed = needed | {fed.name for fed in graph.input}
    dropped = {tensor.name for tensor in graph.initializer} - needed
    for i in reversed(range(len(graph.initializer))):
        if graph.initializer[i].name in dropped:
            del graph.initializer[i]
    for i in reversed(range(len(graph.sparse_initializer))):
        if graph.sparse_initializer[i].values.name not in needed:
            del graph.sparse_initializer[i]
    for i in reversed(range(len(graph.input))):
        if graph.input[i].name in dropped:
            del graph.input[i]
