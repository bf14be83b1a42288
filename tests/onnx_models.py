"""Small ONNX models, for the tests of the converter and of the session."""

import numpy as np
import pytest
from hypothesis import strategies as st

from support import optional, seeds

onnx, runtime = optional("onnx"), optional("onnxruntime")
helper, tensor = onnx.helper, onnx.numpy_helper.from_array
node = helper.make_node
E, H, LENGTHS = 5, 7, [4, 1, 6]
TYPES = {"lengths": onnx.TensorProto.INT32, "flag": onnx.TensorProto.BOOL}
ONE_THREAD = runtime.SessionOptions()
ONE_THREAD.intra_op_num_threads = 1
RUNTIME_ERRORS = tuple(
    getattr(runtime.capi.onnxruntime_pybind11_state, name)
    for name in (
        "Fail",
        "InvalidArgument",
        "InvalidGraph",
        "InvalidProtobuf",
        "RuntimeException",
        "NotImplemented",
    )
)


def weights(rng, directions=1, blocks=3):
    shapes = {"W": (blocks * H, E), "R": (blocks * H, H), "B": (2 * blocks * H,)}
    shapes |= {"P": (3 * H,)} if blocks == 4 else {}
    return {k: rng.uniform(-0.4, 0.4, (directions, *s)).astype("f") for k, s in shapes.items()}


def gru(inputs=("W", "R", "B", "lengths"), outputs=("y", "h"), **attributes):
    return node("GRU", ["x", *inputs], outputs, **{"hidden_size": H} | attributes)


def lstm(inputs=("W", "R", "B", "lengths"), **attributes):
    return node("LSTM", ["x", *inputs], ["y", "h", "c"], **{"hidden_size": H} | attributes)


def graph(nodes, stored, inputs=("x", "lengths"), outputs=("y", "h")):
    inputs, outputs = (
        [helper.make_tensor_value_info(k, TYPES.get(k, onnx.TensorProto.FLOAT), None) for k in ks]
        for ks in (inputs, outputs)
    )
    return helper.make_graph(nodes, "g", inputs, outputs, [tensor(v, k) for k, v in stored.items()])


def model(*arguments, opset=14, **keywords):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    return helper.make_model(graph(*arguments, **keywords), opset_imports=opsets, ir_version=8)


def function(name, inputs, nodes, opset=14, **keywords):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs, "yh", nodes, opsets, **keywords)


def referring(proto, name, reference):
    proto.attribute.add(name=name, ref_attr_name=reference, type=onnx.AttributeProto.INT)
    return proto


activation_pairs = st.tuples(st.just("Sigmoid"), st.sampled_from(["Sigmoid", "Tanh", "Relu"]))
ATTRIBUTES = {
    "direction": st.sampled_from(["forward", "reverse", "bidirectional"]),
    "linear_before_reset": st.integers(0, 2),
    "clip": st.sampled_from([0.25, 3.0]),
    "activations": st.tuples(activation_pairs, activation_pairs),
}


@st.composite
def models(draw):
    """A GRU node whose inputs are stored in any of the ways that from_onnx follows."""
    rng, attributes = draw(seeds), draw(st.fixed_dictionaries({}, optional=ATTRIBUTES))
    count = 1 + (attributes.get("direction") == "bidirectional")
    if "activations" in attributes:
        attributes["activations"] = sum(attributes["activations"][:count], ())
    nodes, stored = [], {}
    first = np.zeros((count, len(LENGTHS), H), "f")
    for name, array in (weights(rng, count) | {"S": first}).items():
        a, b = f"{name}a", f"{name}b"
        ways = [
            (None, {name: array}),
            (node("Constant", [], [name], value=tensor(array)), {}),
            (node("Cast", [a], [name], to=onnx.TensorProto.FLOAT), {a: array.astype("d")}),
            (node("Transpose", [a], [name], perm=range(array.ndim)[::-1]), {a: array.T}),
            (node("Reshape", [a, b], [name]), {a: array.ravel(), b: np.int64(array.shape)}),
            (node("Concat", [a, b], [name], axis=1), {a: array[:, :2], b: array[:, 2:]}),
            (node("Gather", [a, b], [name]), {a: array[::-1], b: np.arange(count)[::-1]}),
        ]
        if name == "S":
            branch = graph([node("Identity", [a], [b])], {}, [], [b])
            choice = node("If", ["flag"], [name], then_branch=branch, else_branch=branch)
            fill = node("ConstantOfShape", [a], [name], value=tensor(np.zeros(1, "f")))
            ways += [(choice, {a: array, "flag": np.array(True)})] * 2
            ways += [(fill, {a: np.int64(array.shape)})]
        maker, tensors = ways[draw(st.integers(0, len(ways) - 1))]
        nodes, stored = nodes + [maker] * bool(maker), stored | tensors
    inputs = ["W", "R", draw(st.sampled_from(["B", ""])), "lengths", "S"]
    return model([*nodes, gru(inputs, name="gru", **attributes)], stored)


ODD_VALUES = [
    0,
    -1,
    99,
    0.0,
    1.5,
    np.nan,
    "",
    "0",
    b"\xff",
    [0, 7],
    [1.0],
    ["Tanh"],
    tensor(np.ones(2)),
]


def damage(rng, proto):
    """Change one thing."""

    def pick(items):
        return items[rng.integers(len(items))]

    reader, victim = proto.graph.node[-1], pick(proto.graph.node)
    stored = pick([*proto.graph.initializer, tensor(np.ones(1), "unused")])
    kind = pick(["attribute"] * 3 + ["other", "lost", "link", "shape", "bytes", "type", "opset"])
    if kind in ("attribute", "other"):
        victim = reader if kind == "attribute" else victim
        own = [*ATTRIBUTES, "hidden_size", "activation_alpha"] if victim is reader else ["axis"]
        name = pick([attribute.name for attribute in victim.attribute] + own)
        kept = [attribute for attribute in victim.attribute if attribute.name != name]
        del victim.attribute[:]
        victim.attribute.extend([*kept, helper.make_attribute(name, pick(ODD_VALUES))])
    elif kind == "lost" and victim is not reader:
        graphs = [attribute.g for attribute in victim.attribute if attribute.HasField("g")]
        del pick([victim.input, victim.output, victim.attribute, *(g.output for g in graphs)])[-1:]
    elif kind == "link":
        reader.input[rng.integers(1, 4)] = pick(["", "x", "y", "W", "B", "S", "unknown"])
    elif kind == "shape":
        stored.dims[:] = pick([stored.dims[1:], stored.dims[::-1], [*stored.dims, 1], [0], [-1]])
    elif kind == "bytes":
        stored.raw_data = pick([b"", stored.raw_data[:-1], b"\x3c" * len(stored.raw_data)])
    elif kind == "type":
        stored.data_type = pick([0, 8, 9, 10, 14, 99])
    elif kind == "opset":
        del proto.opset_import[0]


def sparse(array, name, flat=True):
    places = np.flatnonzero(array) if flat else np.argwhere(array)
    return helper.make_sparse_tensor(tensor(array[array != 0], name), tensor(places), array.shape)


def stored_otherwise(rng, way):
    """A GRU's model whose W is stored, or whose nodes are ordered, as some tools leave them."""
    stored = weights(rng)
    w = stored.pop("W") * (rng.random((3 * H, E)) < 0.5)
    step, steps = np.float32(0.004), rng.uniform(0.004, 0.005, 3 * H).astype("f")
    integers = np.round(w / step).astype(np.int8)
    dequantize = node("DequantizeLinear", ["q", "s", "z"], ["W"], axis=1)
    nodes, more = {
        "int8": ([dequantize], {"q": integers, "s": step, "z": np.int8(0)}),
        "uint8": ([dequantize], {"q": integers.view("B") ^ 128, "s": step, "z": np.uint8(128)}),
        "per row": ([dequantize], {"q": integers, "s": steps, "z": np.ones(3 * H, np.int8)}),
        "quantised in the graph": (
            [node("QuantizeLinear", ["w", "s", "z"], ["q"]), dequantize],
            {"w": w, "s": step, "z": np.int8(3)},
        ),
        "cast and scaled": (
            [node("Cast", ["q"], ["w"], to=onnx.TensorProto.FLOAT), node("Mul", ["w", "s"], ["W"])],
            {"q": integers, "s": step},
        ),
        "unsorted": ([node("Identity", ["w"], ["v"]), node("Identity", ["v"], ["W"])], {"w": w}),
        "sparse constant": ([node("Constant", [], ["W"], sparse_value=sparse(w, "w"))], {}),
    }.get(way, ([], {}))
    nodes = [*nodes, gru()]
    proto = model(nodes[::-1] if way == "unsorted" else nodes, stored | more)
    if way in ("sparse", "sparse by coordinates"):
        proto.graph.sparse_initializer.append(sparse(w, "W", flat=way == "sparse"))
    return proto


WAYS_TO_STORE = [
    *("int8", "uint8", "per row", "quantised in the graph", "cast and scaled", "unsorted"),
    *("sparse", "sparse by coordinates", "sparse constant"),
]
EXPORT_WARNINGS = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning:torch.onnx",
    "ignore:You are using the legacy TorchScript:DeprecationWarning",
    "ignore:Exporting a model to ONNX with a batch_size:UserWarning",
    "ignore:Converting a tensor to a Python",
    "ignore:.*LeafSpec:FutureWarning",
)
