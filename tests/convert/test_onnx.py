import copy
import importlib
import sys

import numpy as np
import pytest
from hypothesis import given

import seqkern as sk
from onnx_models import (
    EXPORT_WARNINGS,
    LENGTHS,
    ONE_THREAD,
    RUNTIME_ERRORS,
    WAYS_TO_STORE,
    E,
    H,
    damage,
    function,
    graph,
    gru,
    helper,
    lstm,
    model,
    models,
    node,
    onnx,
    referring,
    runtime,
    sparse,
    stored_otherwise,
    tensor,
    weights,
)
from support import assert_close, optional, random_batch, seeds

optional("onnx_ir")
from_onnx = sk.convert.from_onnx


def assert_matches(stack, proto, rng, h0=None, c0=None, **feeds):
    x, offsets = random_batch(rng, LENGTHS, E)
    feeds |= {
        "x": sk.pad(x, offsets).swapaxes(0, 1),
        "lengths": np.int32(LENGTHS),
        "h0": h0,
        "c0": c0,
    }
    session = runtime.InferenceSession(proto.SerializeToString(), ONE_THREAD)
    y, *state = session.run(None, {given.name: feeds[given.name] for given in session.get_inputs()})
    got_y, got_state = stack(x, offsets, h0 if c0 is None else (h0, c0))
    assert_close(got_y, sk.unpad(y.transpose(2, 0, 1, 3), LENGTHS).values.reshape(len(x), -1))
    assert_close(np.array(got_state, ndmin=4), state)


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


@pytest.mark.parametrize("clip", [None, 0.3])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("peephole", ["P", ""])
@pytest.mark.parametrize("bias", ["B", ""])
def test_lstm_attributes(rng, bias, peephole, direction, clip):
    count = 1 + (direction == "bidirectional")
    inputs = ["W", "R", bias, "lengths", "h0", "c0", peephole]
    nodes = [lstm(inputs, direction=direction, clip=clip, input_forget=0)]
    proto = model(nodes, weights(rng, count, 4), ["x", "lengths", "h0", "c0"], "yhc")
    h0, c0 = rng.standard_normal((2, count, len(LENGTHS), H), np.float32)
    assert_matches(from_onnx(proto)["y"], proto, rng, h0, c0)


@pytest.mark.parametrize(
    ("names", "alphas", "betas"),
    [
        (["HardSigmoid", "Tanh", "Sigmoid", "Relu"], None, None),
        (["HardSigmoid", "Tanh"] * 2, [1 / 6, 0.3], [0.5, 0.1]),
        (["HardSigmoid", "HardSigmoid"] * 2, [0.2], [0.5, 0.5]),
        (["HardSigmoid", "Affine", "HardSigmoid", "Tanh"], [0.2, 1.0], [0.5, 0.0]),
        (["HardSigmoid", "Tanh", "Tanh", "Sigmoid", "Relu", "Relu"], [0.2], [0.5]),
        (["Sigmoid", "Affine", "Affine", *["HardSigmoid"] * 3], [1.0, 1.0], [0.0, 0.0]),
    ],
)
def test_activations_with_parameters(rng, names, alphas, betas):
    make, blocks, outputs = (gru, 3, "yh") if len(names) == 4 else (lstm, 4, "yhc")
    options = {"activations": names, "activation_alpha": alphas, "activation_beta": betas}
    # Large enough to reach the hard sigmoid's flat parts.
    stored = weights(rng, 2, blocks)
    stored["W"] *= 5
    proto = model([make(direction="bidirectional", **options)], stored, outputs=outputs)
    assert_matches(from_onnx(proto)["y"], proto, rng)


def node_cases():
    """The GRU and LSTM tests that the onnx package makes. Importing their modules makes them."""
    for name in ("gru", "lstm"):
        package = importlib.import_module("onnx.backend.test.case.node")
        importlib.import_module(f"{package.__name__}.{name}")
    cases = package._NodeTestCases
    assert {case.model.graph.node[0].op_type for case in cases} == {"GRU", "LSTM"}
    return cases


@pytest.mark.parametrize("case", node_cases(), ids=lambda case: case.name)
def test_onnx_node_cases(case):
    proto, ((inputs, outputs),) = copy.deepcopy(case.model), case.data_sets
    (reader,) = proto.graph.node
    given = dict(zip(filter(None, reader.input), inputs, strict=True))
    proto.graph.initializer.extend(tensor(given[name], name) for name in "WRBP" if name in given)
    layout = any(attribute.name == "layout" and attribute.i for attribute in reader.attribute)
    (stack,) = from_onnx(proto, batch_first=layout).values()
    first = (given["initial_h"], given["initial_c"]) if "initial_c" in given else None
    y, state = stack(given["X"], None, first)

    y, states = y.reshape(*y.shape[:2], -1, stack.hidden_size), np.array(state, ndmin=4)
    results = [y, *states.swapaxes(1, 2)] if layout else [y.swapaxes(1, 2), *states]
    wanted = [result for result, name in zip(results, reader.output, strict=False) if name]
    for got, expected in zip(wanted, outputs, strict=True):
        assert_close(got, expected)


def test_time_major_input_is_never_misread(rng):
    proto = model([lstm("WRB")], weights(rng, blocks=4), ["x"])
    x = rng.standard_normal((3, 3, E), np.float32)
    y, _ = runtime.InferenceSession(proto.SerializeToString(), ONE_THREAD).run(None, {"x": x})
    with pytest.raises(ValueError, match="batch_first"):
        from_onnx(proto)["y"](x)
    assert_close(from_onnx(proto, batch_first=False)["y"](x).y, y[:, 0])
    stack = from_onnx(proto, batch_first=True)["y"]
    assert_close(stack(x.swapaxes(0, 1)).y, y[:, 0].swapaxes(0, 1))


def test_a_stored_cell_state_is_never_dropped_silently(rng):
    h0, c0 = np.zeros((1, len(LENGTHS), H), "f"), np.ones((1, len(LENGTHS), H), "f")
    stored = weights(rng, blocks=4) | {"h0": h0, "c0": c0}
    proto = model([lstm(["W", "R", "B", "lengths", "h0", "c0"])], stored, outputs="yhc")
    with pytest.raises(ValueError, match="'y': its initial_c comes from the stored, non-zero"):
        from_onnx(proto)
    assert_matches(from_onnx(proto, ignore_initial_h=True)["y"], proto, rng, h0, c0)


def test_each_direction_has_its_own_activations(rng):
    options = {"activation_alpha": [1.0], "activation_beta": [0.0], "direction": "bidirectional"}
    nodes = [gru(activations=["Sigmoid", "Relu", "Tanh", "Affine"], **options)]
    proto = model(nodes, weights(rng, 2))
    assert_matches(from_onnx(proto)["y"], proto, rng)


def test_batch_first_layout(rng):
    # ONNX Runtime does not run this layout.
    proto = model([gru("WRB", layout=1)], stored := weights(rng), ["x"])
    x = rng.standard_normal((3, 4, E), np.float32)
    time_major = model([gru("WRB")], stored, ["x"]).SerializeToString()
    y, _ = runtime.InferenceSession(time_major).run(None, {"x": x.swapaxes(0, 1)})
    assert_close(from_onnx(proto)["y"](x).y, y[:, 0].swapaxes(0, 1))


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


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there")
def test_external_data_behind_links_as_in_hugging_faces_cache(rng, tmp_path):
    blobs, snapshot, stored = tmp_path / "blobs", tmp_path / "snapshot", weights(rng)
    blobs.mkdir(), snapshot.mkdir()
    external = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    onnx.save(model([gru()], stored), blobs / "1", **external)
    (snapshot / "m.onnx").symlink_to(blobs / "1")
    (snapshot / "m.data").symlink_to((blobs / "m.data").rename(blobs / "2"))
    assert_matches(from_onnx(snapshot / "m.onnx")["y"], model([gru()], stored), rng)
    assert optional("seqkern.onnx").InferenceSession(snapshot / "m.onnx").replaced == ["y"]
    # A link to any other folder is refused.
    (snapshot / "m.data").unlink()
    (snapshot / "m.data").symlink_to((blobs / "2").rename(tmp_path / "elsewhere"))
    with pytest.raises(ValueError, match="not a readable ONNX model"):
        from_onnx(snapshot / "m.onnx")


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


@pytest.mark.parametrize("opset", [11, 14, 22])
def test_functions_of_any_opset(rng, opset):
    stored, inputs = weights(rng), ["x", "V", "R", "B", "lengths"]
    plain = model([gru(["W", "R", "", "lengths"])], stored)
    # Before opset 13, axes is an attribute.
    body = [node("Constant", [], ["axes"], value=tensor(np.int64([0])))]
    body += [
        node("Unsqueeze", "V", "W", axes=[0])
        if opset < 13
        else node("Unsqueeze", ["V", "axes"], "W")
    ]
    call = node("Encode", ["x", "flat", "R", "", "lengths"], ["rows", "last"], domain="local")
    proto = model([call], stored | {"flat": stored["W"][0]}, outputs=["rows"], opset=17)
    proto.functions.append(function("Encode", inputs, [*body, gru()], opset))
    assert_matches(from_onnx(proto)["rows"], plain, rng)


@pytest.mark.parametrize("given", [None, 0, 1])
def test_attributes_pass_through_functions_or_take_their_defaults(rng, given):
    stored, inputs = weights(rng), ["x", "W", "R", "B", "lengths"]
    proto = model([node("Outer", inputs, "yh", domain="local", outer=given)], stored)
    call = referring(node("Inner", inputs, "yh", domain="local"), "inner", "outer")
    reader = referring(gru(), "linear_before_reset", "inner")
    default = helper.make_attribute("inner", 1)
    proto.functions.append(function("Outer", inputs, [call], attributes=["outer"]))
    proto.functions.append(function("Inner", inputs, [reader], attribute_protos=[default]))
    plain = model([gru(linear_before_reset=int(given != 0))], stored)
    assert_matches(from_onnx(proto)["y"], plain, rng)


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
@EXPORT_WARNINGS
@pytest.mark.parametrize("cell", ["GRU", "LSTM"])
def test_pytorch_exports(rng, tmp_path, cell, options):
    torch = optional("torch")
    optional("onnxscript")
    torch.manual_seed(0)
    module = getattr(torch.nn, cell)(E, 128, 2, bidirectional=True).eval()
    torch.onnx.export(module, (torch.ones(3, 2, E),), tmp_path / "m.onnx", **options)
    layers = [each.layers[0] for each in from_onnx(tmp_path / "m.onnx").values()]
    stack = getattr(sk, f"{cell}Stack")(layers)
    x, offsets = random_batch(rng, LENGTHS, E)
    expected = [module(torch.tensor(sequence))[0].detach() for sequence in sk.split(x, offsets)]
    assert_close(stack(x, offsets).y, torch.cat(expected))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([gru(activations=["Softsign", "Tanh"], name="a")], "node 'a'.*'Softsign'"),
        (
            [gru(activations=["HardSigmoid", "Tanh"], activation_alpha=[1 / 6], clip=2.0)],
            "HardSigmoid",
        ),
        ([gru(layout=2)], "layout must be"),
        ([gru(input_forget=0)], "unsupported attributes: 'input_forget'"),
        ([lstm(input_forget=1)], "LSTM node 'y': input_forget"),
        ([lstm(activations=["Sigmoid", "Tanh", "Relu"])], "activations .* the third"),
        ([lstm(linear_before_reset=1)], "'linear_before_reset'"),
        ([lstm()], r"as in a GRU; it must be \(4H, H\)"),
        ([gru(activations=["Sigmoid", "Affine"], activation_alpha=[2.0])], "'Affine'"),
        ([gru(activations=["Sigmoid"])], "must hold 2 names"),
        ([gru(direction="both")], "not 'both'"),
        ([gru(direction="bidirectional")], r"R must have shape \(2, 3H, H\)"),
        ([gru(hidden_size=3)], "hidden_size is 3"),
        ([gru(direction=1)], "direction must be of type STRING, not INT"),
        ([gru(linear_before_reset="0")], "linear_before_reset must be of type INT, not STRING"),
        ([node("Transpose", "R", "V", perm=[0]), gru("WV")], "cannot read R"),
        ([node("Constant", "", "S"), gru(["W", "R", "", "", "S"])], "cannot read initial_h"),
        ([gru(peephole=1)], "'peephole'"),
        ([gru(["x", "R"])], "W: 'x' is a graph input"),
        ([gru(["V", "R"])], "reads 'V'"),
        ([node("RandomNormalLike", "R", "V"), gru("WV")], "cannot read R: .*RandomNormalLike"),
        ([node("Identity", "y", "V"), gru("WV")], "model has a cycle"),
        ([node("RNN", "xWR", "yh")], "no GRU or LSTM node; found 'RNN'"),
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


@given(seeds, models())
def test_any_model_matches_and_a_damaged_one_is_refused_or_still_matches(rng, proto):
    intact = copy.deepcopy(proto)
    assert_matches(from_onnx(intact)["gru"], intact, rng)
    damage(rng, proto)
    try:
        stack = from_onnx(proto)["gru"]
    except ValueError as error:
        assert str(error).startswith(("GRU node 'gru': ", "model "))
        return
    try:
        assert_matches(stack, proto, rng)
    except RUNTIME_ERRORS:
        # Then the damage must lie in a part that means nothing to a GRUStack.
        assert_matches(stack, intact, rng)


def test_a_recursive_function_is_refused():
    call = node("Again", ["x"], ["y"], domain="local")
    proto = model([call], {}, outputs=["y"])
    proto.functions.append(
        helper.make_function("local", "Again", "x", "y", [call], proto.opset_import)
    )
    with pytest.raises(ValueError, match="'Again', that calls itself"):
        from_onnx(proto)


@pytest.mark.parametrize("way", WAYS_TO_STORE)
def test_quantised_sparse_and_unsorted_models(rng, way):
    proto = stored_otherwise(rng, way)
    assert_matches(from_onnx(proto.SerializeToString())["y"], proto, rng)


def test_a_subgraph_may_come_before_what_it_reads(rng):
    stored = weights(rng)
    branch = graph([gru("VRB", ["a", "b"], name="gru")], {}, [], "ab")
    choice = node("If", ["flag"], "yh", then_branch=branch, else_branch=branch)
    stacks = from_onnx(model([choice, node("Identity", "W", "V")], stored, ["x", "flag"]))
    assert_matches(stacks["gru"], model([gru()], stored), rng)


@pytest.mark.parametrize("place", [-1, 3 * H * E])
def test_a_sparse_index_out_of_range(rng, place):
    stored = weights(rng)
    w = sparse(stored.pop("W"), "W")
    w.indices.CopyFrom(tensor(np.full(3 * H * E, place)))
    proto = model([gru()], stored)
    proto.graph.sparse_initializer.append(w)
    with pytest.raises(ValueError, match=r"malformed sparse tensor, 'W': .*index"):
        from_onnx(proto)


def test_a_quantised_zero_state_needs_no_option(rng):
    stored = weights(rng) | {"q": np.zeros((1, len(LENGTHS), H), np.int8), "s": np.float32(0.1)}
    nodes = [node("DequantizeLinear", "qs", "S"), gru(["W", "R", "B", "lengths", "S"])]
    assert_matches(from_onnx(model(nodes, stored))["y"], model(nodes, stored), rng)


@pytest.mark.parametrize("back", ["p", "same", "other"])
def test_a_zero_state_that_is_rounded_stays_zero_at_the_same_zero_point(rng, back):
    points = {"p": np.int8(3), "same": np.int8(3), "other": np.int8(0), "s": np.float32(0.1)}
    nodes = [
        node("Shape", "x", ["size"]),
        node("Slice", ["size", "one", "two"], ["batch"]),
        node("Concat", ["one", "batch", "one"], ["wide"], axis=0),
        node("Expand", ["zero", "wide"], "z"),
        node("QuantizeLinear", "zsp", "q"),
        node("DequantizeLinear", ["q", "s", back], "S"),
        gru(["W", "R", "B", "lengths", "S"]),
    ]
    sizes = {"one": np.array([1]), "two": np.array([2]), "zero": np.zeros(H, "f")}
    proto = model(nodes, weights(rng) | points | sizes)
    if back == "other":
        with pytest.raises(ValueError, match="initial_h comes from"):
            from_onnx(proto)
    else:
        assert_matches(from_onnx(proto)["y"], proto, rng)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("weight_type", ["QInt8", "QUInt8"])
def test_a_dynamically_quantised_lstm(rng, tmp_path, per_channel, weight_type):
    tools = optional("onnxruntime.quantization")
    proto = model([lstm(direction="bidirectional")], weights(rng, 2, 4), outputs="yhc")
    kind = getattr(tools.QuantType, weight_type)
    onnx.save(proto, tmp_path / "m.onnx")
    tools.quantize_dynamic(
        tmp_path / "m.onnx", tmp_path / "q.onnx", per_channel=per_channel, weight_type=kind
    )
    assert "DynamicQuantizeLSTM" in [
        each.op_type for each in onnx.load(tmp_path / "q.onnx").graph.node
    ]
    (got,), (exact,) = from_onnx(tmp_path / "q.onnx").values(), from_onnx(proto).values()
    for ours, theirs in zip(got.layers[0], exact.layers[0], strict=True):
        for rounded, weight in zip(ours.weights[:4], theirs.weights[:4], strict=True):
            assert_close(rounded, weight, 0.4 / 250)  # half a step
