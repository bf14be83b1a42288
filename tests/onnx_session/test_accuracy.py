"""Which products of a graph may take integers, and how a user sees that."""

import numpy as np
import pytest

from onnx_session.sessions import InferenceSession, fixed_noise, options
from plans.planning import parsed

N = 160
STORED = {"w": fixed_noise(N, N), "v": abs(fixed_noise(N, N)), "one": np.float32(1), "last": [-1]}
STORED |= {"two": np.float32(2), "third": np.float32(1 / 3), "pairs": [-1, 2]}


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
    "out of a branch": """yes = Equal (one, one)  c = If (yes) <
        then_branch = t () => (float[A, B] d) { d = Abs (p) },
        else_branch = e () => (float[A, B] f) { f = Relu (p) }>  y = Sqrt (c)""",
}
BOUNDED = {
    "dividend": "y = Div (p, two)",
    "square": "y = Pow (p, two)",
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
    assert first_formats(f"p = MatMul (x, w)  {after}") == {"p": "int8"}


def test_a_minor_product_is_not_worth_int8():
    body = "p = MatMul (x, w)  q = MatMul (p, wide)  y = Relu (q)"
    assert first_formats(body, wide=fixed_noise(N, 20 * N)) == {"p": "int16", "q": "int8"}
