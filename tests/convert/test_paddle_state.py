"""The state and outputs are real Paddle's, from paddle_state/record.py."""

import numpy as np
import pytest

import seqkern as sk
from support import TESTS, assert_close, optional

convert = sk.convert.from_paddle_state
with np.load(TESTS / "convert/paddle_state/model.npz") as file:
    X = file["x"]
    STATE, OUTPUTS = (
        {key.partition("/")[2]: file[key] for key in file if key.startswith(kind)}
        for kind in ("state/", "y/")
    )


def rows_of(model, x=X):
    return model(x) if isinstance(model, sk.Dense) else model(x).y


def without(*endings):
    return {key: value for key, value in STATE.items() if not key.endswith(endings)}


@pytest.mark.parametrize("name", OUTPUTS)
def test_each_layer_matches_paddle(name):
    own = {k.removeprefix(f"{name}."): v for k, v in STATE.items() if k.startswith(f"{name}.")}
    pickled = {key: ("its name", value) for key, value in STATE.items()}
    for arguments in (
        (STATE, name),
        (STATE, f"{name}."),
        (own | {"StructuredToParameterName@@": {}},),
        (pickled, name),
    ):
        assert_close(rows_of(convert(*arguments)), OUTPUTS[name])
    halves = {key: (value.view("u4") >> 16).astype("u2") for key, value in STATE.items()}
    assert_close(rows_of(convert(halves, name)), OUTPUTS[name], 3e-2)


def test_time_major_input():
    y = rows_of(convert(STATE, "gru", batch_first=False), X.swapaxes(0, 1))
    assert_close(y.swapaxes(0, 1), OUTPUTS["gru"])


@pytest.mark.parametrize(
    ("state", "prefix", "message"),
    [
        (STATE, "rnn", "recurrent weights under 'both.', 'cell.', 'gru.'.*other weights under 'sq"),
        ({"model": STATE, "epoch": 1}, "gru", "only 'model', 'epoch'; pass one of those"),
        (STATE | {"gru.h0": X}, "gru", "'gru.h0', which a plain layer does not"),
        (STATE | {"wide.scale": X}, "wide", "'wide.scale', which a plain layer does not"),
        (STATE | {"cell.weight_ih": X[0]}, "cell", "several layers"),
        (without("1.cell.weight_ih"), "lstm", "lacks its weight_ih"),
        ({k: v for k, v in STATE.items() if ".0." not in k}, "lstm", "lacks some levels"),
        ({k: v for k, v in STATE.items() if "_bw" not in k}, "gru", "or directions"),
        ({k: v for k, v in STATE.items() if "cell" not in k}, "gru", "use from_torch"),
    ],
)
def test_refused_states(state, prefix, message):
    with pytest.raises(ValueError, match=message):
        convert(state, prefix)


def test_each_framework_is_sent_to_its_own_converter():
    square = {key: STATE[key] for key in ("square.weight", "square.bias")}
    for state, prefix in (
        (STATE, "square"),
        (STATE, "gru"),
        ({"model": STATE}, "square"),
        (square | {"StructuredToParameterName@@": {}}, "square"),
        (square | {"norm._variance": X}, "square"),
        ({key: ("its name", value) for key, value in square.items()}, "square"),
        ({"weight": np.ones((3, 5)), "bias": np.ones(5)}, ""),
    ):
        with pytest.raises(ValueError, match="use from_paddle_state"):
            sk.convert.from_torch(state, prefix)
    with pytest.raises(ValueError, match="use from_torch"):
        convert(state := optional("torch").nn.Linear(2, 2).state_dict())
    state = {f"fc.{key}": value for key, value in state.items()} | {"n._variance": state["bias"]}
    assert isinstance(sk.convert.from_torch(state, "fc"), sk.Dense)
