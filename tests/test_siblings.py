"""All models answer to the same names, and other libraries' habits get errors that help."""

import typing

import numpy as np
import pytest

import seqkern as sk

E, H, P = 3, 4, 2


def models():
    gru = sk.GRU(np.ones((3 * H, E)), np.ones((3 * H, H)))
    lstm = sk.LSTM(np.ones((4 * H, E)), np.ones((4 * H, P)), weight_hr=np.ones((P, H)))
    both_ways = sk.GRUStack([(gru, sk.GRU(*gru.weights, reverse=True))])
    return [sk.Dense(np.ones((7, E))), gru, lstm, both_ways, sk.LSTMStack([lstm])]


def with_inputs():
    plain = [(model, np.ones((5, E))) for model in models()]
    return plain + [(model.with_embedding(np.ones((9, E))), [1] * 5) for model in models()[1:]]


@pytest.mark.parametrize(("model", "x"), with_inputs())
def test_every_model_has_an_output_size_and_a_precision(model, x):
    result = model(x)
    assert getattr(result, "y", result).shape == (5, model.output_size)
    assert (model.precision, model.with_precision("int16").precision) == ("full", "int16")
    for habit in "float32", "fp32", np.float32:
        with pytest.raises(ValueError, match="write precision='full'"):
            model.with_precision(habit)


def test_a_stack_of_mixed_precisions_has_none():
    gru = sk.GRU(np.ones((3, 1), "f"), np.ones((3, 1), "f"))
    assert sk.GRUStack([gru, gru.with_precision("int8")]).precision is None


@pytest.mark.parametrize("model", models())
def test_results_have_types_that_can_be_imported(model):
    pair = model.vjp(np.ones((5, E)))
    assert type(pair) is sk.ResultAndBackward
    gradients = pair.backward(np.ones((5, model.output_size)))
    assert getattr(sk, type(gradients).__name__) is type(gradients)


def test_every_public_call_returns_an_exported_type():
    named = {
        typing.get_origin(kind) or kind
        for owner in (sk, sk.GRU, sk.LSTM, sk.Dense)
        for name in dir(owner)
        if name[0] != "_" and hasattr(call := getattr(owner, name), "__code__")
        for kind in [call.__annotations__.get("return")]
    }
    tuples = [kind for kind in named if hasattr(kind, "_fields")]
    assert sk.Ragged in tuples and all(kind.__name__ in sk.__all__ for kind in tuples)


@pytest.mark.parametrize(("model", "x"), with_inputs()[1:])
@pytest.mark.parametrize("call", ["__call__", "final_state"])
def test_a_state_in_the_place_of_offsets(model, x, call):
    for rows in x, np.array([x, x]):
        state = model.final_state(rows)
        advice = r"state=\(h, c\)" if isinstance(state, tuple) else "h0=h0"
        with pytest.raises((TypeError, ValueError), match=rf"write model\(x, {advice}\)"):
            getattr(model, call)(rows, state)
    with pytest.raises(ValueError, match=r"^offsets must end"):
        model(x, [0, 1, 2, 3])
