"""StreamingModel."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import seqkern as sk
from onnx_models import onnx, runtime
from plans.models import decoder, denoiser, noise, run_stream
from plans.planning import StreamingModel, assert_agree, parsed, plain_session, planner
from support import assert_close, assert_same, disguises, served, team_of

InvalidArgument = runtime.capi.onnxruntime_pybind11_state.InvalidArgument
needs_tile = pytest.mark.skipif(sk.info()["matmul"] != "tile", reason="BLAS rounds by its batch")
ERRORS = {"full": 2e-5, "int16": 3e-3, "int8": 0.1}


@pytest.fixture(scope="module", params=ERRORS)
def model(request):
    return StreamingModel(*denoiser(), precision=request.param)


def fresh(model, count):
    return np.tile(model.initial_state, (count, 1))


def test_streams_take_their_rows_in_order_and_others_stay(model, rng):
    proto, feeds, names = denoiser()
    states, streams, x = fresh(model, 12), rng.integers(10, size=90), noise(90, 24)
    outputs = model.step_streams({"x": x}, states, streams)
    assert list(outputs) == ["y"] and outputs["y"].shape == (90, 1, 24, 1)
    for stream in range(10):
        own = streams == stream
        expected, state = run_stream(plain_session(proto), feeds, names, {"x": x[own]})
        assert_close(outputs["y"][own], expected["y"], ERRORS[model.precision])
        assert_close(states[stream], state, ERRORS[model.precision])
        assert served(model.precision) == "full" or np.abs(states[stream] - state).max() > 1e-5
    assert_same(states[10:], fresh(model, 2))


@needs_tile
def test_a_streams_bits_are_its_own(model):
    x = noise(150, 24)
    x[1::3] *= 1e4  # rows that need a finer format
    x[2::7, 5] = np.nan
    alone = fresh(model, 150)
    y = [model.step_streams({"x": x[[i]]}, alone, [i])["y"][0] for i in range(150)]
    assert (np.isnan(y).any(axis=(1, 2, 3)) == np.isnan(x).any(1)).all()
    for count, threads in (2, 1), (7, 1), (8, 1), (11, 1), (49, 1), (150, 2), (150, 5):
        states = fresh(model, count)
        sk.set_num_threads(threads)
        got = model.step_streams({"x": x[:count]}, states, range(count))["y"]
        np.testing.assert_array_equal(got, y[:count])
        np.testing.assert_array_equal(states, alone[:count])


@needs_tile
def test_threads_share_the_streams_and_callers_share_the_model(model):
    x, together, apart = noise(400, 24), fresh(model, 400), fresh(model, 400)
    with team_of(2):
        y = model.step_streams({"x": x}, together, np.arange(400))["y"]
    parts = np.arange(400).reshape(40, 10)
    with ThreadPoolExecutor(8) as pool:
        ys = list(pool.map(lambda own: model.step_streams({"x": x[own]}, apart, own)["y"], parts))
    assert_same(np.concatenate(ys), y)
    assert_same(apart, together)


def test_inputs_as_users_hold_them(model):
    x = noise(3, 24)
    expected = model.step_streams({"x": x}, fresh(model, 3), [0, 1, 2])["y"]
    shaped = [x.tolist(), x.astype(float), x[:, None], x[..., None], x[:, None, :, None]]
    for given in [*disguises(x).values(), *shaped]:
        assert_same(model.step_streams({"x": given}, fresh(model, 3), (0, 1, 2))["y"], expected)
    louder = model.step_streams({"x": x, "gain": [2, 4, 8]}, fresh(model, 3), [0, 1, 2])["y"]
    assert_same(louder, expected * np.float32([1, 2, 4]).reshape(3, 1, 1, 1))
    assert model.step_streams({"x": []}, fresh(model, 0), [])["y"].shape == (0, 1, 24, 1)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"streams": [0, 3]}, IndexError, r"streams\[1\] = 3 is out of range for 3 streams"),
        ({"streams": [0, -1]}, IndexError, "out of range"),
        ({"streams": [0.0, 1.0]}, TypeError, "must hold integers"),
        ({"streams": [[0, 1]]}, ValueError, r"streams must have shape \(rows,\)"),
        ({"streams": [0]}, ValueError, r"'x' must have shape \(1, 1, 24, 1\)"),
        ({"inputs": {"x": noise(2, 4, 6)}}, ValueError, r"not \(2, 4, 6\)"),
        ({"inputs": {"x": noise(2, 24) * 1j}}, TypeError, "real numbers"),
        ({"inputs": {"X": noise(2, 24)}}, ValueError, r"has 'X', but a step takes only \['x', 'ga"),
        ({"inputs": {"h": noise(2, 160)}}, ValueError, "a step takes only"),
        ({"inputs": noise(2, 24)}, TypeError, "inputs must be a dict"),
        ({"states": noise(3, 800).astype(float)}, TypeError, "dtype float32"),
        ({"states": noise(800)}, ValueError, r"shape \(streams, 800\)"),
        ({"states": noise(3, 1600)[:, ::2]}, ValueError, "contiguous"),
        ({"states": [[0.0] * 800] * 3}, TypeError, "must be a NumPy array"),
    ],
)
def test_a_bad_step_writes_nothing(change, error, message):
    model = StreamingModel(*denoiser())
    arguments = {
        "inputs": {"x": noise(2, 24)},
        "states": fresh(model, 3),
        "streams": [0, 1],
    } | change
    before = np.array(arguments["states"])
    with pytest.raises(error, match=message):
        model.step_streams(**arguments)
    assert_same(np.array(arguments["states"]), before)


def test_an_input_may_not_be_part_of_the_states():
    states = fresh(model := StreamingModel(*denoiser()), 2)
    with pytest.raises(ValueError, match="states"):
        model.step_streams({"x": states[:, :24]}, states, [1, 0])


def test_a_token_stays_an_input_and_a_branch_is_fixed(rng):
    proto, feeds, names = decoder()
    model, tokens = StreamingModel(proto, feeds, names), rng.integers(-30, 30, 40)
    states = fresh(model, 1)
    got = model.step_streams({"token": tokens, "mode": 1}, states, [0] * 40)
    expected, state = run_stream(plain_session(proto), feeds, names, {"token": tokens})
    assert_agree([*got.values(), states[0]], [*expected.values(), state])
    assert model.step_streams({"mode": [1, 1]}, states, [0, 0])["best"].shape == (2, 1, 1)
    with pytest.raises(ValueError, match=r"'mode' decides .* must stay 1"):
        model.step_streams({"mode": [1, 0]}, states, [0, 0])


@pytest.mark.parametrize("wrong", [30, -31, 2**24 + 1, 2**40 + 3, -(2**63)])
def test_a_token_out_of_range_leaves_every_state_as_it_was(wrong):
    model = StreamingModel(*decoder())
    states, tokens = noise(100, 12), np.arange(200) % 30
    tokens[170] = wrong
    with pytest.raises(IndexError, match=r"in row 170, .*('embedded'|'token')"):
        model.step_streams({"token": tokens}, states, np.arange(200) % 100)
    assert_same(states, noise(100, 12))


def test_a_nan_stays_in_its_stream_where_it_becomes_an_integer():
    model, states = StreamingModel(*decoder()), noise(4, 12)
    clean = model.step_streams({"token": [1, 2, 3, 4]}, states.copy(), range(4))["best"].ravel()
    states[2, 0] = np.nan
    got = model.step_streams({"token": [1, 2, 3, 4]}, states, range(4))["best"].ravel()
    assert got.tolist() == [*clean[:2], 0, clean[3]]
    text = "g (float[1] x) => (float[1, 3] y) { i = Cast <to = 7> (x)  y = Gather (table, i) }"
    model = StreamingModel(parsed(text, table=noise(2, 3)), {"x": [0]}, {})
    y = model.step_streams({"x": [1.5, np.nan, 0]}, fresh(model, 3), range(3))["y"]
    np.testing.assert_array_equal(y[:, 0], [noise(2, 3)[1], [np.nan] * 3, noise(2, 3)[0]])


@pytest.mark.parametrize(
    "body",
    [
        "c = Conv <group = 2> (logs, filters)  y = Tanh (c)",
        """t = Transpose <perm = [2, 0, 1]> (logs)
           s = LSTM <hidden_size = 2, direction = "bidirectional"> (t, w, r, b)  y = Squeeze (s)""",
    ],
    ids=["groups", "directions"],
)
def test_the_log_of_silence_stays_out_of_layers_that_share_its_vectors(body):
    stored = {
        "filters": noise(8, 2, 1),
        "w": noise(2, 8, 4),
        "r": noise(2, 8, 2),
        "b": noise(2, 16),
    }
    proto = parsed(
        f"g (float[1, 4, 5] x) => (float[A, B, C] y) {{ logs = Log (x) {body} }}", **stored
    )
    x = abs(noise(1, 4, 5))
    x[0, 0, 4] = 0
    (expected,), model = (
        plain_session(proto).run(None, {"x": x}),
        StreamingModel(proto, {"x": x}, {}),
    )
    assert np.isfinite(expected).all()
    assert_close(model.step_streams({}, fresh(model, 9), range(9))["y"][8], expected)


def test_a_narrow_integer_must_fit_its_type():
    text = "g (int16[1] x, float gain) => (float[1] y) { f = Cast <to = 1> (x)  y = Mul (f, gain) }"
    model = StreamingModel(parsed(text), {"x": np.int16([0]), "gain": 2}, {})
    assert model.step_streams({"x": [-32768]}, fresh(model, 1), [0])["y"] == -65536
    with pytest.raises(OverflowError, match="int16 cannot hold"):
        model.step_streams({"x": [40000]}, fresh(model, 1), [0])


def test_it_is_immutable_and_pickles_as_its_arguments(tmp_path):
    proto, feeds, names = denoiser()
    onnx.save(copy.deepcopy(proto), tmp_path / "m.onnx", save_as_external_data=True)
    model = StreamingModel(tmp_path / "m.onnx", feeds, names, precision="int16")
    assert_same(model.initial_state, np.concatenate([feeds[name].ravel() for name in names]))
    expected = model.step_streams({}, fresh(model, 1), [0])["y"]
    for file in tmp_path.iterdir():
        file.unlink()
    feeds["x"][:], feeds["gain"][...] = 0, 0
    names.clear()
    for same in model, pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
        assert_same(same.step_streams({}, fresh(same, 1), [0])["y"], expected)
        assert (
            repr(same) == "StreamingModel(inputs=['x', 'gain'], state_size=800, precision='int16')"
        )
    with pytest.raises(ValueError, match="WRITEABLE"):
        model.initial_state.flags.writeable = True
    with pytest.raises(AttributeError):
        model.precision = "full"


def test_a_file_is_planned_once_whatever_its_first_frame(monkeypatch):
    proto, feeds, names = denoiser()
    first = StreamingModel(proto, feeds, names)
    monkeypatch.setattr(planner, "_walk_frame", None)
    second = StreamingModel(proto, feeds | {"gain": 4, "c": feeds["c"] + 1}, names)
    assert second.initial_state[-1] == 1
    y = [each.step_streams({}, fresh(first, 1), [0])["y"] for each in (first, second)]
    assert_same(y[1], 2 * y[0])


@pytest.mark.parametrize(
    ("feed", "states", "error", "message"),
    [
        ({"h": noise(1, 1, 12).astype(float)}, {}, InvalidArgument, "Unexpected input data type"),
        ({"h": noise(1, 12)}, {}, InvalidArgument, "Invalid rank for input: h"),
        ({"h": noise(1, 1, 11)}, {}, InvalidArgument, "invalid dimensions for input: h"),
        ({"other": noise(1)}, {}, InvalidArgument, "other"),
        ({"h": None}, {}, ValueError, r"Required inputs \(\['h'\]\) are missing"),
        ({}, {"c": "next_h"}, ValueError, "'c', which is not among the feeds"),
        ({}, {"h": "hn"}, ValueError, "'hn', but the outputs are"),
        ({}, {"h": "scores"}, ValueError, "cannot replace the state 'h'"),
        ({}, {"token": "best"}, ValueError, "'token' is int64, not float32"),
    ],
)
def test_wrong_feeds_and_states(feed, states, error, message):
    proto, feeds, _ = decoder()
    with pytest.raises(error, match=message):
        StreamingModel(proto, {n: a for n, a in (feeds | feed).items() if a is not None}, states)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("i = NonZero (x)  y = Cast <to = 1> (i)", "NonZero node 'i', plans lack that operator"),
        ("s = Cast <to = 7> (x)  y = Expand (x, s)", "Expand node 'y', the data, .* decides"),
        ("d = Cast <to = 11> (x)  y = Cast <to = 1> (d)", "Cast node 'd', it casts to float64"),
        (
            "r = RandomNormal <shape = [1]> ()  y = Add (x, r)",
            "RandomNormal node 'r', it is random",
        ),
    ],
)
def test_a_refusal_names_the_node_and_the_reason(body, reason):
    with pytest.raises(ValueError, match=f"model cannot be planned: at its {reason}"):
        StreamingModel(parsed(f"g (float[1] x) => (float[N] y) {{ {body} }}"), {"x": [1.0]}, {})


@pytest.mark.parametrize("after", ["Log (size)", "Sqrt (size)", "Div (one, size)", "Tanh (size)"])
def test_a_product_whose_small_results_matter_stays_in_float32(after):
    text = f"""g (float[200] x) => (float[200] y) {{
        spectrum = MatMul (x, w)  size = Abs (spectrum)  y = {after} }}"""
    arguments = parsed(text, w=noise(200, 200, scale=0.1), one=np.float32(1)), {"x": noise(200)}, {}
    exact, rounded = (
        StreamingModel(*arguments, precision=precision).step_streams({}, noise(1, 0), [0])["y"]
        for precision in ("full", "int8")
    )
    assert (exact == rounded).all() == ("Tanh" not in after)
