"""Which products of a graph may take integers, and how a user sees that."""

import numpy as np
import pytest

from onnx_session.sessions import InferenceSession, fixed_noise, options
from plans.planning import StreamingModel, parsed
from support import needs_int8, needs_int16, served

N = 160
STORED = {"w": fixed_noise(N, N), "v": abs(fixed_noise(N, N)), "one": np.float32(1), "last": [-1]}
STORED |= {"two": np.float32(2), "third": np.float32(1 / 3), "pairs": [-1, 2], "twice": 2}


def first_formats(body, precision="int8", **stored):
    model = parsed(f"g (float[3, {N}] x) => (float[A, B] y) {{ {body} }}", **STORED | stored)
    session = InferenceSession(model, options(log_severity_level=3), precision=precision)
    session.run(None, {"x": fixed_noise(3, N)})
    return {name: next(iter(shares)) for name, shares in session.formats().items()}


MAGNIFIED = {
    "log": "a = Abs (p)  b = Add (a, one)  y = Log (b)",
    "magnitude": "r = Reshape (p, pairs)  s = Mul (r, r)  t = ReduceSum (s, last)  y = Sqrt (t)",
    "divisor": "y = Div (one, p)",
    "reciprocal": "y = Reciprocal (p)",
    "power": "a = Abs (p)  y = Pow (a, third)",
    "through a filter bank": "s = Pow (p, two)  m = MatMul (s, v)  y = Log (m)",
    "pairs made unit": "r = Reshape (p, pairs)  y = LpNormalization (r)",
    "a band's energy": "s = Mul (p, p)  t = ReduceSum (s, last)  y = Log (t)",
    "signed sum": "t = ReduceSum (p, last)  y = Div (one, t)",
    "sum of cubes": "e = Add (one, two)  c = Pow (p, e)  t = ReduceSum (c, last)  y = Div (one, t)",
    "into a scan": f"""a = Abs (p)  y = Scan (a) <num_scan_inputs = 1,
        body = b (float[{N}] r) => (float[{N}] u) {{ u = Log (r) }}>""",
    "into a loop's next turn": f"""e, y = Loop (twice, , x, x) <body = b (
        int64 i, bool c, float[3, {N}] r, float[3, {N}] k) => (
        bool d, float[3, {N}] a, float[3, {N}] u) {{
        d = Identity (c)  u = Log (r)  a = Abs (p) }}>""",
    "out of a branch": """yes = Equal (one, one)  c = If (yes) <
        then_branch = t () => (float[A, B] d) { d = Abs (p) },
        else_branch = e () => (float[A, B] f) { f = Relu (p) }>  y = Sqrt (c)""",
}
BOUNDED = {
    "dividend": "y = Div (p, two)",
    "square": "y = Pow (p, two)",
    "unit vectors": "y = LpNormalization (p)",
    "sigmoid": "s = Sigmoid (p)  y = Log (s)",
    "softmax": "s = Softmax (p)  y = Log (s)",
    "norm": "s = Mul (p, p)  m = ReduceMean <axes = [-1]> (s)  r = Sqrt (m)  y = Div (p, r)",
}


@pytest.mark.parametrize("precision", ["int16", "int8"])
@pytest.mark.parametrize("after", MAGNIFIED.values(), ids=MAGNIFIED)
def test_a_product_whose_small_results_matter_stays_in_float32(after, precision):
    assert set(first_formats(f"p = MatMul (x, w)  {after}", precision).values()) <= {"full"}


@pytest.mark.parametrize("after", BOUNDED.values(), ids=BOUNDED)
def test_any_other_takes_integers(after):
    assert first_formats(f"p = MatMul (x, w)  {after}") == {"p": served("int8")}


@needs_int16
def test_a_minor_product_is_not_worth_int8():
    body = "p = MatMul (x, w)  q = MatMul (p, wide)  y = Relu (q)"
    assert first_formats(body, wide=fixed_noise(N, 20 * N)) == {
        "p": "int16",
        "q": served("int8"),
    }


def test_a_state_is_followed_into_the_next_frame():
    row = f"float[1, {N}]"
    body = "p = MatMul (x, w)  t = Abs (p)  y = Log (s)"
    model = parsed(f"g ({row} x, {row} s) => ({row} y, {row} t) {{ {body} }}", **STORED)
    feeds = dict.fromkeys("xs", np.ones((1, N), "f"))
    streaming = StreamingModel(model, feeds, {"s": "t"}, precision="int8")
    assert streaming.formats() == {"p": {"full": 1}}


@needs_int8
def test_rows_count_whether_a_plan_or_the_nodes_ran_them():
    model = parsed(f"g (float[T, {N}] x) => (float[T, {N}] y) {{ y = MatMul (x, w) }}", **STORED)
    session = InferenceSession(model, options(log_severity_level=3), precision="int8")
    session.run(None, {"x": fixed_noise(1, N)})
    session.run(None, {"x": 1e9 * fixed_noise(9999, N)})
    assert session.formats() == {"y": pytest.approx({"int8": 0.001, "full": 0.999}, abs=1e-3)}
