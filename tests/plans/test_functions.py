"""The executor's functions, over the whole range of float32."""

import numpy as np
import pytest
import scipy.special

from plans.planning import parsed, run_planned

EDGES = np.float32([0, np.inf, np.nan, 1e-45, 1.1754944e-38, 3.4028235e38, 0.5, 1.5, 2.5, 88.72])
EVERY_SCALE = np.arange(0, 0x7F800000, 40_009, np.uint32).view(np.float32)
X = np.concatenate([EDGES, EVERY_SCALE, np.linspace(0, 110, 50_000, dtype="f")])
X = np.concatenate([X, -X])
# Each with its worst relative error. docs/numerics.md states them.
FUNCTIONS = {
    "Exp": (np.exp, 5e-6),
    "Log": (np.log, 3e-7),
    "Erf": (scipy.special.erf, 5e-7),
    "Softplus": (lambda x: np.logaddexp(x, 0), 5e-6),
    "Sin": (np.sin, 2e-7),
    "Atan": (np.arctan, 2e-7),
    "Floor": (np.floor, 0),
    "Ceil": (np.ceil, 0),
    "Round": (np.round, 0),
    "Abs": (np.abs, 0),
    "Sign": (np.sign, 0),
    "Relu": (lambda x: np.maximum(x, 0), 0),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function(name):
    function, error = FUNCTIONS[name]
    (got,) = run_planned(parsed(f"g (float[N] x) => (float[N] y) {{ y = {name} (x) }}"), {"x": X})
    with np.errstate(all="ignore"):
        expected = function(X.astype(float)).astype("f")
    # Below the normal numbers, only the absolute error is small.
    np.testing.assert_allclose(got, expected, rtol=error, atol=2e-38 if error else 0)
    if name in ("Floor", "Ceil", "Round", "Abs"):
        assert (np.signbit(got) == np.signbit(expected))[~np.isnan(X)].all()


@pytest.mark.parametrize("exponent", [2, 3, 0.5, -0.5, -1, 0.3, -1.7, 5, -2, 0])
def test_a_power(exponent):
    x = np.float32([0, 1e-6, 0.3, 1, 7, 1e5, -0.3, -7, np.inf, np.nan])
    model = parsed("g (float[N] x) => (float[N] y) { y = Pow (x, e) }", e=np.float32(exponent))
    with np.errstate(all="ignore"):
        expected = x.astype(float) ** float(np.float32(exponent))
    np.testing.assert_allclose(run_planned(model, {"x": x})[0], expected, rtol=5e-6)


@pytest.mark.parametrize("operator", ["ReduceMax", "ReduceMin"])
@pytest.mark.parametrize("axis", [0, 1])
def test_an_extreme_keeps_a_nan_wherever_it_is(operator, axis):
    x = np.where(np.eye(37, dtype=bool), np.float32(np.nan), np.float32(1))
    text = f"g (float[N, N] x) => (float[M, K] y) {{ y = {operator} <axes = [{axis}]> (x) }}"
    assert np.isnan(run_planned(parsed(text), {"x": x})[0]).all()
