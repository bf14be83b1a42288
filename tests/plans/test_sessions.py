"""When a session's run() takes a plan, and that a program cannot tell."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import numpy as np
import pytest

from onnx_models import onnx, runtime
from onnx_session.sessions import InferenceSession, options
from plans.models import decoder, denoiser, noise
from plans.planning import assert_agree, parsed, plain_session
from support import assert_all_same, assert_same, disguises, needs_int8, optional

policy = optional("seqkern.onnx._session_plans")
MARKS = itertools.count()


def unseen(model):
    """Sessions of the same bytes share their plans, so each test changes its model's."""
    model.doc_string = str(next(MARKS))
    return model


def chain(length=20):
    body = " ".join(f"a{i} = Tanh (x{i})  x{i + 1} = Add (a{i}, x0)" for i in range(length))
    return unseen(parsed(f"g (float[N] x0) => (float[N] x{length}) {{ {body} }}"))


def planned(session):
    return [feeds for feeds, verdict in session.plans.items() if verdict.startswith("planned: ")]


def without_nodes(session):
    """From now on, only a plan can answer."""
    session._sess = None
    return session


def test_the_first_call_is_planned_and_later_ones_give_its_bits():
    model, feeds, _ = denoiser()
    session = InferenceSession(unseen(model), options())
    assert session.plans == {}
    first = session.run(None, feeds)
    assert_agree(first, plain_session(model).run(None, feeds))
    assert len(planned(without_nodes(session))) == 1
    for name, held in disguises(feeds["cache"]).items():
        if name not in ("byte-swapped", "buffer"):  # ONNX Runtime cannot take these
            assert_all_same(session.run([], feeds | {"cache": held}, runtime.RunOptions()), first)
    assert_all_same(session.run(["next_h", "y"], feeds), [first[2], first[0]])
    assert_all_same(session.run(list(np.array(["y"])), MappingProxyType(feeds)), first[:1])
    again = session.run(None, feeds)
    assert all(each.flags.owndata and each.flags.writeable for each in again)
    assert not any(np.shares_memory(a, b) for a in again for b in [*first, *feeds.values()])


def test_sessions_share_plans_and_threads_share_a_session():
    model, feeds, _ = denoiser()
    sessions = [InferenceSession(unseen(model), options(2))]
    sessions.append(InferenceSession(model, options(1)))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda i: sessions[i % 2].run(None, feeds), range(200)))
    for result in results:
        assert_all_same(result, results[0])
    third = InferenceSession(model, options())
    assert len(planned(third)) == 1
    assert_all_same(without_nodes(third).run(None, feeds), results[0])


def test_a_token_is_an_input_and_each_branch_has_a_plan():
    model, feeds, _ = decoder()
    session, plain = InferenceSession(unseen(model), options()), plain_session(model)
    for mode, token in itertools.product([1, 0], range(-30, 30, 7)):
        feeds |= {"mode": np.array(mode), "token": np.array([token])}
        assert_agree(session.run(None, feeds), plain.run(None, feeds))
    assert planned(session) == [f"h (1, 1, 12), mode = {mode}, token (1,)" for mode in (1, 0)]


WRONG = {
    "token": ({"token": np.array([30])}, None),
    "vast token": ({"token": np.array([2**32 + 3])}, None),
    "type": ({"h": np.zeros((1, 1, 12))}, None),
    "integer type": ({"mode": np.array(1, np.int32)}, None),
    "shape": ({"h": noise(1, 1, 11)}, None),
    "extra": ({"other": noise(1)}, None),
    "missing": ({"h": ...}, None),
    "output": ({}, ["best", "worst"]),
    "one name": ({}, "best"),
}


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize(("change", "names"), WRONG.values(), ids=WRONG)
def test_wrong_calls_raise_what_onnx_runtime_raises(change, names, has_run):
    model, feeds, _ = decoder()
    session = InferenceSession(unseen(model), options(log_severity_level=4))
    if has_run:
        session.run(None, feeds)
    wrong, errors = {name: a for name, a in (feeds | change).items() if a is not ...}, []
    for each in session, plain_session(model):
        with pytest.raises(Exception) as caught:
            each.run(names, wrong)
        errors.append((caught.type, str(caught.value).partition("Invoked with")[0]))
    assert errors[0] == errors[1]
    session.run(None, feeds)
    assert len(planned(session)) == 1


def test_a_terminated_run_raises():
    session, stop = InferenceSession(chain(), options(log_severity_level=4)), runtime.RunOptions()
    session.run(None, feeds := {"x0": noise(5)})
    stop.terminate = True
    with pytest.raises(Exception, match="terminate"):
        session.run(None, feeds, stop)


@pytest.mark.parametrize("odd", [np.nan, np.inf])
def test_numbers_that_are_not_finite_stay_in_their_group(odd):
    text = """g (float[1, 4, 5] x) => (float[1, 8, 5] y) {
        c = Conv <group = 2> (x, w)  is_high = Greater (c, zero)  y = Where (is_high, c, zero) }"""
    model, x = unseen(parsed(text, w=noise(8, 2, 1), zero=np.float32(0))), noise(1, 4, 5)
    session, x[0, 0, 2] = InferenceSession(model, options()), odd
    assert_agree(session.run(None, {"x": x}), plain_session(model).run(None, {"x": x}))
    assert planned(session)


def test_changing_shapes_are_planned_only_as_plans_repay_and_keep_their_bits(monkeypatch):
    monkeypatch.setattr(policy, "_CALLS_PER_PLAN", 50)
    session, first = InferenceSession(chain(), options()), {}

    def run(size):
        (y,) = session.run(None, {"x0": noise(size)})
        assert_same(y, first.setdefault(size, y))

    for size in range(1, 30):
        run(size)
    assert planned(session) == ["x0 (1,)", "x0 (2,)"]
    assert "not yet repaid" in session.plans["x0 (3,)"]
    for size in [1] * 50 + [*range(3, 40)]:
        run(size)
    assert planned(session)[2:] == ["x0 (30,)"]
    for size in [1] * 1000 + [*range(200)][1:] * 2:
        run(size)
    assert len(planned(session)) == 8
    assert session.plans["other feeds"] == "not planned: a model has at most 8 plans"


def test_only_so_many_shapes_are_remembered():
    session = InferenceSession(chain(), options())
    for size in range(1, 300):
        session.run(None, {"x0": noise(size)})
    assert len(session.plans) < 70 and "keep changing" in session.plans["other feeds"]


def test_a_large_call_runs_by_its_nodes_and_a_small_one_is_still_planned():
    session = InferenceSession(model := chain(), options())
    for size in 10**6, 20_000, 0, 9:
        feeds = {"x0": noise(size)}
        assert_agree(session.run(None, feeds), plain_session(model).run(None, feeds))
    assert session.plans["x0 (1000000,)"].startswith("not planned: a frame has over")
    assert "large enough to run as fast" in session.plans["x0 (20000,)"]
    assert planned(session) == ["x0 (9,)"]


@pytest.mark.parametrize(
    ("precision", "last", "is_planned"),
    [
        ("full", "Neg", False),
        pytest.param("int8", "Neg", True, marks=needs_int8),
        ("int8", "Sqrt", False),  # which keeps the products in float32
    ],
)
def test_megabytes_of_weights_are_left_to_the_sessions_threads(precision, last, is_planned):
    body = f"a = MatMul (x, w)  b = MatMul (a, w)  c = Abs (b)  y = {last} (c)"
    model = parsed(f"g (float[1, 576] x) => (float[1, 576] y) {{ {body} }}", w=noise(576, 576) / 24)
    session = InferenceSession(model, precision=precision)
    session.run(None, {"x": noise(1, 576)})
    assert planned(session) == ["x (1, 576)"] * is_planned


def test_a_model_that_cannot_be_planned_says_why():
    session = InferenceSession(parsed("g (float[N] x) => (int64[1, M] y) { y = NonZero (x) }"))
    assert session.run(None, {"x": np.float32([0, 2])})[0].tolist() == [[1]]
    reason = "not planned: at its NonZero node 'y', plans lack that operator"
    assert session.plans == {"all feeds": reason}


@pytest.mark.parametrize("factor", [1.01, np.nan])
def test_a_wrong_plan_is_not_trusted(monkeypatch, factor):
    operators = optional("seqkern.onnx._plan.walk").OPERATORS
    monkeypatch.setitem(operators, "Tanh", lambda call, x: x.apply("tanh") * factor)
    session, feeds = InferenceSession(model := chain(), options()), {"x0": np.zeros(9, "f")}
    session.run(None, feeds)
    assert session.plans == {"x0 (9,)": "not planned: its plan differs from ONNX Runtime in 'x20'"}
    with pytest.raises(ValueError, match="differs from ONNX Runtime"):
        optional("seqkern.onnx").StreamingModel(model, feeds, {})


def test_a_weight_that_is_overridden_counts():
    model = parsed("g (float[2] x, float[2] w) => (float[2] y) { y = Mul (x, w) }", w=noise(2))
    session, x = InferenceSession(model, options(log_severity_level=3)), np.float32([1, 2])
    for _ in range(2):
        assert_same(session.run(None, {"x": x})[0], x * noise(2))
        assert_same(session.run(None, {"x": x, "w": x})[0], x * x)
    assert len(planned(session)) == 2


def test_external_data_is_planned_as_it_was_loaded(tmp_path):
    sessions = []
    for scale in 1, 2:
        text = "g (float[300] x) => (float[300] y) { y = Mul (x, w) }"
        (tmp_path / "w").unlink(missing_ok=True)
        model, path = parsed(text, w=noise(300, scale=scale)), tmp_path / "m.onnx"
        onnx.save(model, path, save_as_external_data=True, location="w")
        sessions.append(InferenceSession(path, options()))
    for scale, session in enumerate(sessions, 1):
        assert_same(session.run(None, {"x": np.ones(300, "f")})[0], noise(300, scale=scale))
        assert planned(session)


def test_precision_and_the_nodes_that_it_spares():
    model, feeds, _ = denoiser()

    def run(**settings):
        session = InferenceSession(model, options(), **settings)
        return session.run(["next_h"], feeds)[0], planned(session)

    exact, plans = run()
    for spared in [], ["features"], ["out"]:  # only the LSTM is a replaced node
        rounded, own = run(precision="int8", full_precision=spared)
        assert own == plans != [] and (rounded == exact).all() == (spared == ["out"])


def test_a_profile_shows_the_nodes(tmp_path):
    chosen = options(enable_profiling=True, profile_file_prefix=str(tmp_path / "profile"))
    session = InferenceSession(chain(), chosen)
    session.run(None, {"x0": noise(3)})
    session.end_profiling()
    assert session.plans == {"all feeds": "not planned: a profile has to show the nodes"}


def test_a_packages_own_subclass_is_planned_under_install():
    class Own(runtime.InferenceSession):
        pass

    model, feeds = chain(), {"x0": noise(3)}
    with optional("seqkern.onnx").install():
        session = Own(model.SerializeToString())
    first = session.run(None, feeds)
    assert_all_same(without_nodes(session).run(None, feeds), first)
    assert planned(session) == ["x0 (3,)"]


@pytest.mark.parametrize(
    "node",
    ["ReduceMean (x)", "ReduceLogSum (x)", "ReduceLogSumExp (x)", "Shrink <bias = 0.5> (x)"],
)
def test_integers_that_onnx_runtime_rounds(node):
    model = parsed(f"g (int32[2] x) => (float[N] y) {{ n = {node}  y = Cast <to = 1> (n) }}", 17)
    session, plain = InferenceSession(model), plain_session(model)
    for x in np.int32([[1, 0], [1, 2], [3, 2]]) - (0 if "Log" in node else np.int32([1, 0])):
        assert_all_same(session.run(None, {"x": x}), plain.run(None, {"x": x}))
    assert "differs" not in str(session.plans)  # the walk has refused it, before any check


def test_the_check_varies_integer_feeds(monkeypatch):
    operators = optional("seqkern.onnx._plan.walk").OPERATORS
    monkeypatch.setitem(operators, "Neg", lambda call, x: x + 0)  # which is right for zeros
    model = parsed("g (int32[20] x) => (float[20] y) { n = Neg (x)  y = Cast <to = 1> (n) }")
    session = InferenceSession(unseen(model))
    session.run(None, {"x": np.zeros(20, np.int32)})
    assert "differs from ONNX Runtime" in str(session.plans)
