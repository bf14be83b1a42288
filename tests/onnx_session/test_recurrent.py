"""GRU and LSTM nodes give what ONNX Runtime's give."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx_models import LENGTHS, ONE_THREAD, E, H, gru, lstm, model, node, onnx, runtime, weights
from support import seeds, served

from .sessions import (
    InferenceSession,
    InvalidArgument,
    assert_same_outputs,
    checked_session,
    noise,
    options,
    run,
    usual_feeds,
)

each_cell = pytest.mark.parametrize("cell", ["GRU", "LSTM"])


def whole_node(rng, cell, directions=2, lengths="lengths", **attributes):
    """A model of one node with every input and output."""
    make, blocks, states = (gru, 3, ["h0"]) if cell == "GRU" else (lstm, 4, ["h0", "c0"])
    direction = "bidirectional" if directions == 2 else "forward"
    nodes = [make(["W", "R", "B", lengths, *states], direction=direction, **attributes)]
    inputs = filter(None, ["x", lengths, *states])
    return model(nodes, weights(rng, directions, blocks), inputs, nodes[0].output)


def whole_feeds(rng, steps, lengths, directions=2):
    h0, c0 = noise(rng, 2, directions, len(lengths), H)
    return {
        "x": noise(rng, steps, len(lengths), E),
        "lengths": np.int32(lengths),
        "h0": h0,
        "c0": c0,
    }


@given(seeds, st.data())
def test_any_node(rng, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    cell, direction = pick("GRU", "LSTM"), pick("forward", "reverse", "bidirectional")
    count, is_lstm = 1 + (direction == "bidirectional"), cell == "LSTM"
    optional = ["B", "lengths", "h0", *["c0", "P"] * is_lstm]
    inputs = ["x", "W", "R", *(pick(name, "") for name in optional)]
    outputs = [pick(name, "") for name in "yhc"[: 2 + is_lstm]]
    outputs[-1] = outputs[-1] if any(outputs) else "last"
    gates, other = pick("Sigmoid", "HardSigmoid"), pick("Tanh", "Relu", "Sigmoid")
    attributes = {"direction": direction, "hidden_size": H, "clip": pick(None, 0.3)}
    attributes["activations"] = pick(None, [gates, *[other] * (1 + is_lstm)] * count)
    attributes["linear_before_reset"] = None if is_lstm else pick(0, 1)
    stored = {k: v for k, v in weights(rng, count, 3 + is_lstm).items() if k in inputs}
    fed = [name for name in inputs if name and name not in stored]
    proto = model(
        [node(cell, inputs, outputs, "n", **attributes)], stored, fed, filter(None, outputs)
    )
    steps = pick(1, 2, 9)
    feeds = whole_feeds(rng, steps, rng.integers(0, steps + 1, pick(1, 2, 5, 70)), count)
    assert checked_session(proto, feeds, threads=pick(1, 3)).replaced == ["n"]


@each_cell
def test_padding_is_never_read_and_always_zero(rng, cell):
    session = InferenceSession(whole_node(rng, cell), ONE_THREAD)
    run(session, whole_feeds(rng, 6, [6, 6, 6]))  # so that the output's memory is not fresh
    feeds = whole_feeds(rng, 6, [2, 0, 5])
    padding = np.arange(6)[:, None] >= feeds["lengths"]
    clean = run(session, feeds)
    feeds["x"][padding] = np.nan
    y, *states = run(session, feeds)
    assert_same_outputs([y, *states], clean)
    assert not y.swapaxes(1, 2)[padding].any() and y.swapaxes(1, 2)[~padding].all()
    assert not np.array(states)[:, :, 1].any()


# ONNX Runtime's own kernels end the process on most of these.
@each_cell
@pytest.mark.parametrize("lengths", ["lengths", ""])
@pytest.mark.parametrize(("steps", "sequences"), [(0, 3), (3, 0), (0, 0)])
def test_no_steps_or_no_sequences(rng, cell, lengths, steps, sequences):
    session = InferenceSession(whole_node(rng, cell, lengths=lengths), ONE_THREAD)
    y, *states = run(session, whole_feeds(rng, steps, [0] * sequences))
    assert y.shape == (steps, 2, sequences, H)
    assert_same_outputs(states, np.zeros((len(states), 2, sequences, H), "f"))


@each_cell
@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize("lengths", ["lengths", ""])
def test_batch_first_layout(rng, cell, directions, lengths):
    """ONNX Runtime refuses this layout, so it gets the same numbers time-major."""
    protos = [
        whole_node(np.random.default_rng(1), cell, directions, lengths, layout=k) for k in (0, 1)
    ]
    feeds = whole_feeds(rng, 6, [4, 0, 6], directions)
    y, *states = run(runtime.InferenceSession(protos[0].SerializeToString(), ONE_THREAD), feeds)
    swapped = {name: a.swapaxes(0, 1) if a.ndim == 3 else a for name, a in feeds.items()}
    expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    assert_same_outputs(run(InferenceSession(protos[1], ONE_THREAD), swapped), expected)


@each_cell
def test_float16(rng, cell):
    proto = whole_node(rng, cell)
    for tensor in proto.graph.initializer:
        half = onnx.numpy_helper.to_array(tensor).astype(np.float16)
        tensor.CopyFrom(onnx.numpy_helper.from_array(half, tensor.name))
    for value in (*proto.graph.input, *proto.graph.output):
        if value.name != "lengths":
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    feeds = {
        k: a.astype("e") if a.ndim == 3 else a for k, a in whole_feeds(rng, 6, LENGTHS).items()
    }
    assert checked_session(proto, feeds, 2e-3).replaced == ["y"]


@pytest.mark.parametrize(("precision", "least", "most"), [("int16", 0, 1e-3), ("int8", 1e-4, 5e-2)])
def test_integer_precisions(rng, precision, least, most):
    stored = {name: noise(rng, 1, 4 * 64, 64) / 8 for name in "WR"}
    proto = model([lstm("WR", hidden_size=64)], stored, "x", "yhc")
    feeds = {"x": noise(rng, 9, 3, 64)}
    y = run(checked_session(proto, feeds, most, precision=precision), feeds)[0]
    error = np.abs(y - run(InferenceSession(proto), feeds)[0]).max()
    assert error == 0 if served(precision) == "full" else error > least


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("x", (6, 3, E + 1), r"X must have shape \(steps, sequences, 5\), not \(6, 3, 6\)"),
        ("x", (6, E), r"X must have shape .* not \(6, 5\)"),
        ("x", (), r"X must have shape .* not \(\)"),
        ("x", (1,) * 30, "X must have shape"),
        ("h0", (2, 2, H), r"initial_h must have shape \(2, 3, 7\), not \(2, 2, 7\)"),
        ("h0", (3, H), "initial_h must have shape"),
        ("c0", (1, 3, H), "initial_c must have shape"),
        ("c0", (2, 3, 0), "initial_c must have shape"),
        ("lengths", [1, 2], r"sequence_lens must have shape \(3\), not \(2\)"),
        ("lengths", [[1, 2, 3]], "sequence_lens must have shape"),
        ("lengths", [1, 7, 3], r"sequence_lens\[1\] is 7, but must be from 0 to 6"),
        ("lengths", [1, 2, -(2**31)], r"sequence_lens\[2\] is -2147483648"),
    ],
)
def test_a_bad_input_is_an_exception(rng, name, value, message):
    session = InferenceSession(whole_node(rng, "LSTM"), options(log_severity_level=4))
    feeds = whole_feeds(rng, 6, LENGTHS)
    before = run(session, feeds)
    bad = np.int32(value) if name == "lengths" else np.ones(value, "f")
    with pytest.raises(InvalidArgument, match=message):
        run(session, feeds | {name: bad})
    assert_same_outputs(run(session, feeds), before)


def test_an_output_too_large_for_memory_is_an_exception(rng):
    session = InferenceSession(whole_node(rng, "GRU", lengths=""), options(log_severity_level=4))
    no_states = InferenceSession(
        model([gru("WRB")], weights(rng), "x"), options(log_severity_level=4)
    )
    vast = np.empty((0, 2**55, E), "f")
    with pytest.raises(InvalidArgument, match="initial_h"):
        run(session, whole_feeds(rng, 6, LENGTHS) | {"x": vast})
    with pytest.raises(Exception, match=r"(?i)alloc|overflow"):
        run(no_states, {"x": vast})


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ([gru(activations=["Sigmoid", "Softsign"])], "activation 'Softsign' is not supported"),
        ([lstm(["V", "U"], input_forget=1)], "input_forget"),
        (
            [node("ReduceMax", "x", "m", keepdims=0), node("Mul", "Rm", "S"), gru("WS")],
            "'x' is a graph",
        ),
        ([node("RNN", "xAC", "yh", hidden_size=H)], "no plain RNN"),
    ],
)
def test_other_nodes_stay_and_say_why(rng, nodes, reason):
    four = weights(rng, blocks=4)
    stored = weights(rng) | {"V": four["W"], "U": four["R"]}
    stored |= {"A": four["W"][:, :H], "C": four["R"][:, :H]}
    proto = model([*nodes, gru(outputs=["z"])], stored, outputs="yhz")
    session = checked_session(proto, usual_feeds(rng))
    assert session.replaced == ["z"] and list(session.skipped) == ["y"]
    assert reason in session.skipped["y"]
