"""Nodes are found and replaced wherever a model holds them."""

import copy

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
    stored_otherwise,
    weights,
)
from support import assert_close, optional, seeds

from .sessions import (
    InferenceSession,
    assert_same_outputs,
    checked_session,
    noise,
    options,
    run,
    usual_feeds,
)


@pytest.mark.parametrize("way", WAYS_TO_STORE)
def test_quantised_sparse_and_unsorted_models(rng, way, capfd):
    proto = stored_otherwise(rng, way)
    assert checked_session(proto, usual_feeds(rng)).replaced == ["y"]
    assert capfd.readouterr().err == ""  # such as a warning about weights that are now unused


@pytest.mark.parametrize("flag", [False, True])
def test_branches(rng, flag):
    def branch(w, stored):
        nodes = [gru([w, "R", "B", "lengths"], [f"y{w}", f"h{w}"], direction="bidirectional")]
        return graph(nodes, stored, [], nodes[0].output)

    branches = {
        "else_branch": branch("W", {}),
        "then_branch": branch("V", {"V": weights(rng, 2)["W"]}),
    }
    proto = model(
        [node("If", ["flag"], "yh", **branches)], weights(rng, 2), ["x", "lengths", "flag"]
    )
    session = checked_session(proto, usual_feeds(rng) | {"flag": np.array(flag)})
    assert session.replaced == ["yW", "yV"]


def test_a_loop_that_carries_the_state(rng):
    reader = gru(["W", "R", "B", "", "state"], ["rows", "next"])
    body = graph(
        [reader, node("Not", ["flag"], ["no"]), node("Not", ["no"], ["on"])],
        {},
        ["i", "flag", "state"],
        ["on", "next", "rows"],
    )
    body.input[0].CopyFrom(helper.make_tensor_value_info("i", onnx.TensorProto.INT64, []))
    for value in (body.input[1], body.output[0]):
        value.CopyFrom(helper.make_tensor_value_info(value.name, onnx.TensorProto.BOOL, []))
    stored = weights(rng) | {"n": np.int64(3), "h0": noise(rng, 1, len(LENGTHS), H)}
    proto = model([node("Loop", ["n", "", "h0"], "hy", body=body)], stored, "x")
    assert checked_session(proto, usual_feeds(rng)).replaced == ["rows"]


def test_each_call_of_a_function_has_its_own_weights_and_attributes(rng, capfd):
    inputs = ["x", "W", "R", "B", "lengths"]
    calls = [
        node("Outer", inputs, "yh", domain="local", outer=0),
        node("Outer", ["x", "V", *inputs[2:]], "zk", domain="local", outer=1),
    ]
    proto = model(calls, weights(rng) | {"V": weights(rng)["W"]}, outputs="yhzk")
    call = referring(node("Inner", inputs, "yh", domain="local"), "inner", "outer")
    reader = referring(gru(), "linear_before_reset", "inner")
    proto.functions.append(function("Inner", inputs, [reader], attributes=["inner"]))
    proto.functions.append(function("Outer", inputs, [call], attributes=["outer"]))
    assert checked_session(proto, usual_feeds(rng)).replaced == ["y", "z"]
    assert capfd.readouterr().err == ""


def test_a_weight_that_another_node_reads_is_kept(rng):
    proto = model([gru(), node("Neg", "W", "z")], weights(rng), outputs="yzR")
    assert checked_session(proto, usual_feeds(rng)).replaced == ["y"]


def test_a_node_of_constants_alone(rng):
    proto = model([gru()], weights(rng) | usual_feeds(rng), [])
    assert "runs it just once" in checked_session(proto, {}).skipped["y"]


def test_initializers_that_are_inputs_too(rng):
    stored, feeds = weights(rng), usual_feeds(rng)
    proto = model([gru()], stored, ["x", "lengths"], opset=7)
    proto.graph.input.extend(
        helper.make_tensor_value_info(k, 1, v.shape) for k, v in stored.items()
    )
    session = checked_session(proto, feeds)
    assert "remove it from the graph's inputs" in session.skipped["y"]
    other = weights(rng)["W"]
    expected = run(InferenceSession(model([gru()], stored | {"W": other})), feeds)
    assert_same_outputs(session.run(None, feeds | {"W": other}), expected)
    # The first versions of the format had to list them so, and they were constant.
    old = copy.deepcopy(proto)
    old.ir_version = 3
    assert checked_session(old, feeds).replaced == ["y"]
    del proto.graph.input[2:]
    assert checked_session(proto, feeds).replaced == ["y"]


def test_inputs_outputs_and_metadata_are_described_as_before(rng):
    nodes = [
        gru("WRB", direction="bidirectional"),
        node("MatMul", "hM", "m"),
        node("Relu", "m", "z"),
        node("Neg", "y", "n"),
    ]
    proto = model(nodes, weights(rng, 2) | {"M": noise(rng, H, 999)}, [], "nhz")
    proto.graph.input.append(helper.make_tensor_value_info("x", 1, ["steps", None, E]))
    helper.set_model_props(proto, {"rate": "16 kHz"})

    def description(session):
        values = [
            (v.name, v.type, v.shape) for v in (*session.get_inputs(), *session.get_outputs())
        ]
        return values, session.get_modelmeta().custom_metadata_map

    session = InferenceSession(proto)
    assert session.replaced == ["y", "m"]
    assert description(session) == description(runtime.InferenceSession(proto.SerializeToString()))


@given(seeds, models())
def test_a_damaged_model_is_refused_or_gives_what_onnx_runtime_gives(rng, proto):
    feeds, quiet = usual_feeds(rng), options(log_severity_level=4)
    intact = checked_session(proto, feeds)
    assert intact.replaced == ["gru"]
    damage(rng, proto)
    settings = {"sess_options": quiet, "enable_fallback": 0}

    def run_plainly():
        return run(runtime.InferenceSession(proto.SerializeToString(), **settings), feeds)

    try:
        session = InferenceSession(proto, **settings)
        got = run(session, feeds) if session.replaced else None
    except (*RUNTIME_ERRORS, RuntimeError, ValueError) as error:
        # ONNX Runtime must refuse it too. Its own nodes may give another of its error codes.
        with pytest.raises(RUNTIME_ERRORS if isinstance(error, RUNTIME_ERRORS) else type(error)):
            run_plainly()
        return
    try:
        if got is not None:
            assert_same_outputs(got, run_plainly())
    except RUNTIME_ERRORS:
        # Then the damage must lie in a part that the result does not depend on.
        assert_same_outputs(got, run(intact, feeds))


def test_a_dynamically_quantised_lstm_stays_and_the_advice_works(rng, tmp_path):
    onnx.save(proto := model([lstm()], weights(rng, blocks=4)), tmp_path / "m.onnx")
    optional("onnxruntime.quantization").quantize_dynamic(tmp_path / "m.onnx", tmp_path / "q.onnx")
    (reason,) = checked_session(onnx.load(tmp_path / "q.onnx"), usual_feeds(rng)).skipped.values()
    assert "load the float32 model with precision='int8'" in reason
    assert checked_session(proto, usual_feeds(rng), 0.05, precision="int8").replaced == ["y"]


@EXPORT_WARNINGS
@pytest.mark.parametrize("cell", ["GRU", "LSTM"])
def test_a_spelled_out_cell_is_named_and_the_advice_works(rng, tmp_path, cell):
    torch, path = optional("torch"), tmp_path / "m.onnx"
    one_step, whole = getattr(torch.nn, f"{cell}Cell")(E, H), getattr(torch.nn, cell)(E, H)
    whole.load_state_dict({f"{name}_l0": value for name, value in one_step.state_dict().items()})
    x = noise(rng, 1, 2, E)
    torch.onnx.export(
        one_step, (torch.tensor(x[0]),), path, dynamo=False, input_names=["x"], opset_version=17
    )
    with pytest.raises(ValueError, match=r"spelled out in small operators.*torch\.nn\.GRU"):
        sk.convert.from_onnx(path)
    session = InferenceSession(path, ONE_THREAD)
    (reason,) = session.skipped.values()
    assert "spelled out in small operators" in reason and "from_torch" in reason
    expected = run(session, {"x": x[0]})[0]

    torch.onnx.export(
        whole, (torch.tensor(x),), path, dynamo=False, input_names=["x"], opset_version=17
    )
    session = InferenceSession(path, ONE_THREAD)
    assert len(session.replaced) == 1 and not session.skipped
    assert_close(run(session, {"x": x})[0][0], expected)
    assert_close(sk.convert.from_torch(one_step)(x[0], [0, 1, 2]).y, expected)


def test_a_cell_inside_a_scan_is_named(rng):
    step = [node("Sigmoid", "r", "g"), node("Mul", "gs", "m"), node("Add", "mr", "a")]
    body = graph([*step, node("Tanh", "a", "t")], {}, "sr", "t")
    body.output[0].type.tensor_type.shape.dim.add(dim_value=H)
    proto = model([node("Scan", "hx", "y", "steps", body=body, num_scan_inputs=1)], {}, "hx", "y")
    with pytest.raises(
        ValueError, match="at 'steps', a recurrent cell is spelled out inside a Scan"
    ):
        sk.convert.from_onnx(proto)
    session = checked_session(proto, {"h": noise(rng, H), "x": noise(rng, 4, H)})
    assert list(session.skipped) == ["steps"]


@EXPORT_WARNINGS
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:no signature found:UserWarning")
def test_a_cell_inside_a_loop_is_named(rng, tmp_path):
    torch, path = optional("torch"), tmp_path / "m.onnx"

    class Steps(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.candidate = torch.nn.Linear(H, H), torch.nn.Linear(H, H)

        def forward(self, x):
            h = x[0]
            for step in range(x.size(0)):
                h = torch.tanh(x[step] + self.candidate(torch.sigmoid(self.gate(h)) * h))
            return h

    x = noise(rng, 3, 2, H)
    torch.onnx.export(
        torch.jit.script(Steps()),
        (torch.tensor(x),),
        path,
        dynamo=False,
        input_names=["x"],
        opset_version=17,
    )
    with pytest.raises(ValueError, match="spelled out inside a Loop"):
        sk.convert.from_onnx(path)
    (reason,) = checked_session(onnx.load(path), {"x": x}).skipped.values()
    assert "spelled out inside a Loop" in reason


def test_gated_activations_are_not_taken_for_cells(rng):
    swish = [node("Sigmoid", "x", "g"), node("Mul", "gx", "m"), node("Tanh", "m", "t")]
    proto = model([*swish, node("Mul", "tg", "y")], {}, "x", "y")
    assert checked_session(proto, usual_feeds(rng)).skipped == {}


@EXPORT_WARNINGS
@pytest.mark.parametrize("cell", ["GRU", "LSTM"])
def test_a_pytorch_model_on_packed_input(rng, tmp_path, cell):
    torch = optional("torch")
    packing = torch.nn.utils.rnn

    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = getattr(torch.nn, cell)(E, 48, 2, bidirectional=True, batch_first=True)
            self.head = torch.nn.Linear(96, 57)

        def forward(self, x, lengths):
            y, _ = self.rnn(packing.pack_padded_sequence(x, lengths, batch_first=True))
            return self.head(packing.pad_packed_sequence(y, batch_first=True)[0])

    example, names = (torch.ones(2, 3, E), torch.tensor([3, 2])), ["x", "lengths"]
    axes = {"x": {0: "batch", 1: "steps"}, "lengths": {0: "batch"}}
    torch.onnx.export(
        Tagger().eval(),
        example,
        tmp_path / "m.onnx",
        dynamo=False,
        input_names=names,
        dynamic_axes=axes,
        opset_version=17,
    )
    feeds = {"x": noise(rng, 3, 6, E), "lengths": np.int64([6, 4, 1])}
    session = checked_session(onnx.load(tmp_path / "m.onnx"), feeds)
    assert len(session.replaced) == 3 and not session.skipped


def test_a_shape_left_over_from_before_an_edit_is_not_believed(rng):
    nodes = [gru("WRB"), node("Shape", "y", "s"), node("Cast", "s", "z", to=onnx.TensorProto.FLOAT)]
    proto = model(nodes, weights(rng), [], "z")
    proto.graph.input.append(helper.make_tensor_value_info("x", 1, [6, 3, E]))
    proto.graph.value_info.append(helper.make_tensor_value_info("y", 1, [6, 1, 1, H]))
    session = InferenceSession(proto)
    assert session.replaced and run(session, usual_feeds(rng))[0].tolist() == [6, 1, 3, H]


def test_names_that_are_not_utf8(rng):
    """Protobuf hands them over as bytes."""
    proto = model([gru(["odd", "R", "B", "lengths"])], weights(rng) | {"odd": weights(rng)["W"]})
    data, feeds = proto.SerializeToString(), usual_feeds(rng)
    session = InferenceSession(data.replace(b"odd", b"\xffdd"), options(log_severity_level=3))
    assert_same_outputs(run(session, feeds), run(InferenceSession(data), feeds))
    with pytest.raises(ValueError, match="no GRU or LSTM node"):
        sk.convert.from_onnx(data.replace(b"GRU", b"\xffRU"))


@pytest.mark.parametrize("operator", ["Div", "Mod"])
@pytest.mark.parametrize(("kind", "dtype"), [("int32", np.int32), ("float", np.float32)])
def test_planning_never_makes_onnx_runtime_divide_by_zero(operator, kind, dtype):
    """Version 1.19 would kill the process."""
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
        g (int32[8] a, {kind}[8] b) => (float[8] y) {{
            divisor = Cast <to = 6> (b)  n = {operator} (a, divisor)  y = Cast <to = 1> (n)
        }}""")
    a = np.arange(8, dtype=np.int32)
    (y,) = InferenceSession(model).run(None, {"a": a, "b": np.full(8, 3, dtype)})
    assert y.tolist() == (a // 3 if operator == "Div" else a % 3).tolist()
