import numpy as np
import pytest
from scipy.special import expit

import seqkern as sk

EXACT = {"sigmoid": expit, "tanh": np.tanh}


def activate(name, x):
    """gru_unit returns its update gate, which under zero weights is f(input)."""
    rows = np.zeros((len(x), 3), x.dtype)
    rows[:, 0] = x
    zeros = np.zeros_like(rows)
    return sk.gru_unit(rows, zeros[:, :1], zeros[:1], gate_activation=name).gate[:, 0]


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize(("dtype", "bound"), [(np.float32, 3e-7), (np.float64, 6e-16)])
def test_error_bound(name, dtype, bound):
    small = np.geomspace(1e-30, 1, 50_000)
    x = np.concatenate([np.linspace(-25, 25, 500_001), small, -small]).astype(dtype)
    got, exact = activate(name, x), EXACT[name](x.astype(np.float64))
    assert np.abs(got - exact).max() <= bound
    assert np.abs(got).max() <= 1
    np.testing.assert_allclose(got, exact, rtol=8 * bound)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_saturation_is_exact_and_nan_stays(dtype):
    huge = np.array([800, 1e10, np.finfo(dtype).max, np.inf], dtype)
    for name, low in (("sigmoid", 0), ("tanh", -1), ("hard_sigmoid", 0)):
        assert (activate(name, np.array([40, *huge], dtype)) == 1).all()
        assert (activate(name, -huge) == low).all()
    for name in ("identity", "sigmoid", "tanh", "relu", "hard_sigmoid"):
        assert np.isnan(activate(name, np.array([np.nan, -np.nan], dtype))).all()


@pytest.mark.parametrize(("keeps", "bias"), [(True, 20), (False, -20)])
def test_a_closed_gate_holds_its_state(keeps, bias):
    zeros = np.zeros((3, 1), np.float32)
    gru = sk.GRU(zeros, zeros, [0, bias, 0], update_keeps_state=keeps)
    assert gru.final_state(np.ones((100_000, 1)), h0=[0.7]) == np.float32(0.7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_lstms_gates_close_and_open_exactly(dtype):
    def final(input_gate, forget_gate, c):
        zeros = np.zeros((4, 1), dtype)
        lstm = sk.LSTM(zeros, zeros, [input_gate, forget_gate, 50, 50])
        return lstm.final_state(np.ones((100_000, 1)), state=([0], [c]))

    assert final(-800, 50, 0.7).c == dtype(0.7)
    assert final(50, -800, 1e30).c == 1
    # The cell state counts the steps, and no clip or approximation holds it back.
    assert final(50, 50, 1e6) == (1, 1_100_000)
