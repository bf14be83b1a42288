import numpy as np
import pytest

import seqkern as sk
from support import assert_close, optional, random_batch

onnx, runtime = optional("onnx"), optional("onnxruntime")
helper, tensor, from_onnx = onnx.helper, onnx.numpy_helper.from_array, sk.convert.from_onnx
node = helper.make_node
E, H, LENGTHS = 5, 7, [4, 1, 6]
TYPES = {"lengths": onnx.TensorProto.INT32, "flag": onnx.TensorProto.BOOL}


def weights(rng, directions=1):
    shapes = {"W": (3 * H, E), "R": (3 * H, H), "B": (6 * H,)}
    return {k: rng.uniform(-0.4, 0.4, (directions, *s)).astype("f") for k, s in shapes.items()}


def gru(inputs=("W", "R", "B", "lengths"), outputs=("y", "h"), **attributes):
    return node("GRU", ["x", *inputs], outputs, **{"hidden_size": H} | attributes)


def graph(nodes, stored, inputs=("x", "lengths"), outputs=("y", "h")):
    inputs, outputs = (
        [helper.make_tensor_value_info(k, TYPES.get(k, onnx.TensorProto.FLOAT), None) for k in ks]
        for ks in (inputs, outputs)
    )
    return helper.make_graph(nodes, "g", inputs, outputs, [tensor(v, k) for k, v in stored.items()])


def model(*arguments, opset=14, **keywords):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    return helper.make_model(graph(*arguments, **keywords), opset_imports=opsets, ir_version=8)


def assert_matches(stack, proto, rng, h0=None, **feeds):
    x, offsets = random_batch(rng, LENGTHS, E)
    feeds |= {"x": sk.pad(x, offsets).swapaxes(0, 1), "lengths": np.int32(LENGTHS), "h0": h0}
    session = runtime.InferenceSession(proto.SerializeToString())
    y, h = session.run(None, {given.name: feeds[given.name] for given in session.get_inputs()})
    result = stack(x, offsets, h0)
    assert_close(result.y, sk.unpad(y.transpose(2, 0, 1, 3), LENGTHS).values.reshape(len(x), -1))
    assert_close(result.h, h)


@pytest.mark.parametrize("clip", [None, 0.3])
@pytest.mark.parametrize("linear_before_reset", [0, 1])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("bias", ["B", ""])
def test_attributes(rng, bias, direction, linear_before_reset, clip):
    count = 1 + (direction == "bidirectional")
    options = {"direction": direction, "linear_before_reset": linear_before_reset, "clip": clip}
    nodes = [gru(["W", "R", bias, "lengths", "h0"], name="encoder", **options)]
    proto = model(nodes, weights(rng, count), ["x", "lengths", "h0"])
    h0 = rng.standard_normal((count, len(LENGTHS), H), np.float32)
    assert_matches(from_onnx(proto)["encoder"], proto, rng, h0)


def test_each_direction_has_its_own_activations(rng):
    options = {"activation_alpha": [1.0], "activation_beta": [0.0], "direction": "bidirectional"}
    nodes = [gru(activations=["Sigmoid", "Relu", "Tanh", "Affine"], **options)]
    proto = model(nodes, weights(rng, 2))
    assert_matches(from_onnx(proto)["y"], proto, rng)


def test_batch_first_layout(rng):
    # ONNX Runtime does not run this layout.
    proto = model([gru("WRB", layout=1)], weights(rng), ["x"])
    x = rng.standard_normal((3, 4, E), np.float32)
    y, _ = optional("onnx.reference").ReferenceEvaluator(proto).run(None, {"x": x})
    assert_close(from_onnx(proto)["y"](x).y, y[:, :, 0])


def test_constant_nodes_and_half_precision(rng):
    nodes = []
    for name, array in weights(rng).items():
        nodes += [
            node("Constant", [], [f"{name}16"], value=tensor(array[0].astype(np.float16))),
            node("Cast", [f"{name}16"], [f"{name}32"], to=onnx.TensorProto.FLOAT),
            node("Unsqueeze", [f"{name}32"], [name], axes=[0]),
        ]
    proto = model([*nodes, gru()], {}, opset=11)
    assert_matches(from_onnx(proto)["y"], proto, rng)


def test_external_data(rng, tmp_path):
    stored, path = weights(rng), tmp_path / "m.onnx"
    external = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    onnx.save(model([gru()], stored), path, **external)
    assert_matches(from_onnx(path)["y"], model([gru()], stored), rng)
    with pytest.raises(ValueError, match="'W' is external data that was not loaded"):
        from_onnx(onnx.load(path, load_external_data=False))
    (tmp_path / "m.data").unlink()
    with pytest.raises(ValueError, match=r"m\.data"):
        from_onnx(path)


def test_subgraphs_read_their_own_and_outer_weights(rng):
    def branch(inputs, stored):
        outputs = [f"y{inputs[0]}", f"h{inputs[0]}"]
        return graph([gru([*inputs, "B", "lengths"], outputs, name="gru")], stored, [], outputs)

    branches = {
        "else_branch": branch("WR", {}),
        "then_branch": branch("VR", {"V": weights(rng)["W"]}),
    }
    nodes = [node("If", ["flag"], ["y", "h"], **branches)]
    proto = model(nodes, weights(rng), ["x", "lengths", "flag"])
    stacks = from_onnx(proto)
    assert list(stacks) == ["gru", "gru#2"]
    for flag, stack in enumerate(stacks.values()):
        assert_matches(stack, proto, rng, flag=np.array(bool(flag)))


def test_functions(rng):
    inputs = ["x", "W", "R", "B", "lengths"]
    proto = model([node("Encode", inputs, ["y", "h"], domain="local")], weights(rng))
    opsets = proto.opset_import[:1]
    proto.functions.append(helper.make_function("local", "Encode", inputs, "yh", [gru()], opsets))
    (stack,) = from_onnx(proto).values()
    assert_matches(stack, proto, rng)


@pytest.mark.parametrize("fill", [0, 0.5])
@pytest.mark.parametrize("way", ["Identity", "Expand", "ConstantOfShape"])
def test_a_stored_first_state_is_never_dropped_silently(rng, way, fill):
    h0 = np.full((1, len(LENGTHS), H), fill, np.float32)
    maker = {
        "Identity": node(way, ["state"], ["first"]),
        "Expand": node(way, ["state", "shape"], ["first"]),
        "ConstantOfShape": node(way, ["shape"], ["first"], value=tensor(h0[0, 0, :1])),
    }[way]
    stored = weights(rng) | {"state": h0, "shape": np.int64(h0.shape)}
    proto = model([maker, gru(["W", "R", "B", "lengths", "first"])], stored)
    if fill:
        with pytest.raises(ValueError, match=r"initial_h comes from .*non-zero"):
            from_onnx(proto)
    assert_matches(from_onnx(proto, ignore_initial_h=bool(fill))["y"], proto, rng, h0)


def test_computed_and_carried_first_states(rng):
    stored = weights(rng) | {"state": np.ones((1, 1, H), "f")}
    reader = gru(["W", "R", "B", "", "first"])
    assert list(from_onnx(model([node("Tanh", ["x"], ["first"]), reader], stored))) == ["y"]
    with pytest.raises(ValueError, match="Tanh node computes from stored values"):
        from_onnx(model([node("Tanh", ["state"], ["first"]), reader], stored))
    body = graph([reader], {}, ["round", "flag", "first"], ["flag", "h", "y"])
    with pytest.raises(ValueError, match="non-zero 'state'"):
        from_onnx(model([node("Loop", ["lengths", "", "state"], ["h", "y"], body=body)], stored))


# The newer exporter reorders small weights itself, and leaves that to the graph for large ones.
@pytest.mark.parametrize(
    "options",
    [{"dynamo": False}, {"dynamo": False, "do_constant_folding": False}, {"dynamo": True}],
)
@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning:torch.onnx",
    "ignore:You are using the legacy TorchScript:DeprecationWarning",
    "ignore:Exporting a model to ONNX with a batch_size:UserWarning",
    "ignore:Converting a tensor to a Python boolean",
    "ignore:.*LeafSpec:FutureWarning",
)
def test_pytorch_exports(rng, tmp_path, options):
    torch = optional("torch")
    optional("onnxscript")
    torch.manual_seed(0)
    module = torch.nn.GRU(E, 128, 2, bidirectional=True).eval()
    torch.onnx.export(module, (torch.ones(3, 2, E),), tmp_path / "m.onnx", **options)
    stack = sk.GRUStack(each.layers[0] for each in from_onnx(tmp_path / "m.onnx").values())
    x, offsets = random_batch(rng, LENGTHS, E)
    expected = [module(torch.tensor(sequence))[0].detach() for sequence in sk.split(x, offsets)]
    assert_close(stack(x, offsets).y, torch.cat(expected))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([gru(activations=["HardSigmoid", "Tanh"], name="a")], "node 'a'.*'HardSigmoid'"),
        ([gru(activations=["Sigmoid", "Affine"], activation_alpha=[2.0])], "'Affine'"),
        ([gru(activations=["Sigmoid"])], "must hold 2 names"),
        ([gru(direction="both")], "not 'both'"),
        ([gru(direction="bidirectional")], r"R must have shape \(2, 3H, H\)"),
        ([gru(hidden_size=3)], "hidden_size is 3"),
        ([gru(peephole=1)], "'peephole'"),
        ([gru(["x", "R"])], "W: 'x' is a graph input"),
        ([gru(["V", "R"])], "reads 'V'"),
        ([node("Mul", "RR", "V"), gru("WV")], "R: 'V' is computed by a Mul node"),
        ([node("LSTM", "xWR", "yh")], "no GRU node; found 'LSTM'"),
        ([gru(domain="local")], r"found 'local\.GRU'"),
    ],
)
def test_refusals(rng, nodes, message):
    with pytest.raises(ValueError, match=message):
        from_onnx(model(nodes, weights(rng)))


def test_other_files_and_objects(rng, tmp_path):
    path = tmp_path / "m.onnx"
    path.write_bytes(model([gru()], weights(rng)).SerializeToString()[:500])
    with pytest.raises(ValueError, match="not a readable ONNX model"):
        from_onnx(path)
    with pytest.raises(TypeError, match="not dict"):
        from_onnx({})
