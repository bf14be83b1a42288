"""The converters that need no framework, on any names and options.

faults/test_arguments.py varies the shapes, types and strides of their arrays.
"""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqkern as sk
from reference import layouts
from support import assert_close, random_batch, seeds

E, H = 2, 3
PADDLE_ACTIVATIONS = ["identity", "sigmoid", "tanh", "relu"]
KINDS = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"]
NONSENSE = st.sampled_from(["False", "Tanh", 7, -1, 0.5, [True], {}, np.ones(2), np.tanh])


def draw(rng, *shapes):
    return [rng.uniform(-0.2, 0.2, shape) for shape in shapes]


def torch_state(rng, levels, biased):
    state, inputs = {}, E
    for level in levels:
        for suffix in level:
            arrays = draw(rng, (3 * H, inputs), (3 * H, H), *[3 * H] * 2 * biased)
            state |= {kind + suffix: array for kind, array in zip(KINDS, arrays, strict=False)}
        inputs = len(level) * H
    return state


torch_levels = st.just([[""]]) | st.builds(
    lambda layers, sides: [[f"_l{layer}{side}" for side in sides] for layer in range(layers)],
    st.sampled_from([1, 2, 3, 11]),
    st.sampled_from([[""], ["", "_reverse"]]),
)
torch_prefixes = st.sampled_from(["", "rnn.", "a_l1.", "gru_reverse.", "bias.", "(."])


@given(seeds, torch_levels, st.booleans(), st.permutations(range(2)), st.data())
def test_from_torch_finds_the_gru_under_any_prefix(rng, levels, biased, order, data):
    prefix = data.draw(torch_prefixes.filter(bool))
    other = data.draw(torch_prefixes.filter(lambda name: name != prefix))
    state, neighbour = torch_state(rng, levels, biased), torch_state(rng, [["_l0"]], True)
    parts = [(prefix, state), (other, neighbour | {"weight": None})]
    source = {parts[i][0] + k: v for i in order for k, v in parts[i][1].items()} | {0: None}
    x, offsets = random_batch(rng, [3, 0, 2], E, float)
    stack = sk.convert.from_torch(source, data.draw(st.sampled_from([prefix, prefix[:-1]])))
    y = stack(x, offsets).y
    for level in levels:
        sides = [[state[kind + suffix] for kind in KINDS[: 2 + 2 * biased]] for suffix in level]
        x = np.hstack([layouts.torch_gru(x, offsets, *w, reverse=i) for i, w in enumerate(sides)])
    assert_close(y, x)


@given(seeds, torch_levels, st.booleans(), torch_prefixes, st.data())
def test_from_torch_refuses_a_damaged_mapping(rng, levels, biased, prefix, data):
    source = {prefix + name: array for name, array in torch_state(rng, levels, biased).items()}
    key = data.draw(st.sampled_from(list(source)))
    damage = data.draw(st.sampled_from(["lost", "renamed", "copied", "stray", "value", "prefix"]))
    if damage == "stray":
        source[prefix + data.draw(st.sampled_from(["h0", "norm.weight", "weight"]))] = np.ones(H)
    if damage in ("renamed", "copied"):
        ending = data.draw(
            st.sampled_from(["_orig", "_l0", "00", "_reverse_", "\n", "_l" + "9" * 30])
        )
        source[key + ending] = source[key]
    if damage in ("lost", "renamed"):
        del source[key]
    if damage == "value":
        source[key] = data.draw(st.sampled_from([None, "w", {}, 1.0, [], [[1], [1, 2]], 1j]))
    if damage == "prefix":
        prefix = data.draw(st.sampled_from([prefix + "x", "x" + prefix, None, 0, b"rnn"]))
    with pytest.raises((ValueError, TypeError), match=r"source|prefix|_ih|_hh"):
        sk.convert.from_torch(source, prefix)


def assert_names_a_bad_option(data, convert, options, names):
    name = data.draw(st.sampled_from(names))
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        convert(**options | {name: data.draw(NONSENSE)})


keras_activations = st.sampled_from(
    [None, "linear", "sigmoid", "tanh", "relu", "keras2_hard_sigmoid"]
)
KERAS_OPTIONS = {
    "activation": keras_activations,
    "recurrent_activation": keras_activations | st.just("keras3_hard_sigmoid"),
    "reset_after": st.booleans(),
    "go_backwards": st.booleans(),
    "stateful": st.just(False),
    "units": st.just(H),
}


@given(
    seeds,
    st.sampled_from([[], [(3 * H,)], [(2, 3 * H)]]),
    st.integers(1, 2),
    st.fixed_dictionaries({}, optional=KERAS_OPTIONS),
    st.data(),
)
def test_from_keras_honours_or_refuses_each_option(rng, bias, directions, options, data):
    sides = [draw(rng, (E, 3 * H), (H, 3 * H), *bias) for _ in range(directions)]
    x, offsets = random_batch(rng, [3, 0, 2], E, float)

    def convert(**options):
        return sk.convert.from_keras(
            [array for side in sides for array in side], input_order=True, **options
        )

    if bias and options.get("reset_after") == (len(bias[0]) == 1):
        with pytest.raises(ValueError, match="the weights show reset_after"):
            convert(**options)
    elif not bias and "reset_after" not in options:
        with pytest.raises(ValueError, match="do not record reset_after"):
            convert(**options)
    elif "recurrent_activation" not in options and not options.get(
        "reset_after", bias != [(3 * H,)]
    ):
        with pytest.raises(ValueError, match="pass recurrent_activation='sigmoid'"):
            convert(**options)
    elif directions == 2 and options.get("go_backwards"):
        with pytest.raises(ValueError, match="go_backwards"):
            convert(**options)
    else:
        both = options, options | {"go_backwards": True}
        expected = [layouts.keras_gru(x, offsets, *w, **both[i]) for i, w in enumerate(sides)]
        assert_close(convert(**options)(x, offsets).y, np.hstack(expected))
        names = [*KERAS_OPTIONS, "use_bias", "merge_mode", "time_major", "batch_first", "peephole"]
        assert_names_a_bad_option(data, convert, options, names)


@given(
    seeds,
    st.sampled_from([[], [4 * H]]),
    st.fixed_dictionaries({}, optional=KERAS_OPTIONS),
)
def test_from_keras_honours_an_lstms_options(rng, bias, options):
    weights = draw(rng, (E, 4 * H), (H, 4 * H), *bias)
    x, offsets = random_batch(rng, [3, 0, 2], E, float)
    if "reset_after" in options:
        with pytest.raises(ValueError, match="options for a Keras LSTM: 'reset_after'"):
            sk.convert.from_keras(weights, **options)
    elif "recurrent_activation" not in options:
        with pytest.raises(ValueError, match="pass recurrent_activation="):
            sk.convert.from_keras(weights, **options)
    else:
        lstm = sk.convert.from_keras(weights, input_order=True, **options)
        assert_close(lstm(x, offsets).y, layouts.keras_lstm(x, offsets, *weights, **options))


@pytest.mark.parametrize("blocks", [3, 4])
@pytest.mark.parametrize("biased", [False, True])
def test_from_keras_takes_no_stacked_layers_for_two_directions(rng, blocks, biased):
    def convert(*inputs, **options):
        bias = [(2, 3 * H) if blocks == 3 else 4 * H] * biased
        layers = [draw(rng, (size, blocks * H), (H, blocks * H), *bias) for size in inputs]
        options |= {"reset_after": True} if blocks == 3 else {"recurrent_activation": "sigmoid"}
        return sk.convert.from_keras([array for each in layers for array in each], **options)

    with pytest.raises(ValueError, match=r"fits both .* merge_mode='concat'"):
        convert(H, H)
    with pytest.raises(ValueError, match="fits two stacked layers"):
        convert(E, H, merge_mode="concat")
    assert convert(H, H, merge_mode="concat")(np.ones((5, H))).y.shape == (5, 2 * H)
    assert convert(E, E)(np.ones((5, E))).y.shape == (5, 2 * H)


@given(seeds, st.lists(st.integers(0, 3), max_size=7))
def test_from_keras_refuses_arrays_in_any_other_order(rng, order):
    arrays = draw(rng, (E, 3 * H), (H, 3 * H), (3 * H,), (H, 5 * H))
    kernels = [[first, 1, *bias] for first in (0, 1) for bias in ([], [2])]
    source = [arrays[i] for i in order]
    options = {"reset_after": False, "recurrent_activation": "sigmoid"}
    options |= {"merge_mode": "concat"} if len(order) > 3 else {}
    if order in kernels or order in [2 * each for each in kernels]:
        assert sk.convert.from_keras(source, **options).input_size == len(source[0])
    # An (E, 3H) kernel with E = 2 is also a bias for reset_after.
    elif 0 not in order[2::3]:
        with pytest.raises(
            ValueError, match=r"source|kernel|bias|input_size|reset_after|activation"
        ):
            sk.convert.from_keras(source, **options)


@pytest.mark.parametrize(
    ("bad", "error"), [(np.ones((2, 9), complex), TypeError), ([[1], [1, 2]], ValueError)]
)
def test_errors_name_the_callers_array(bad, error):
    with pytest.raises(error, match=r"source\[0\]"):
        sk.convert.from_keras([bad, np.ones((3, 9))])
    with pytest.raises(error, match="fc_weight"):
        sk.convert.from_paddle(np.ones((3, 9)), None, bad)


PADDLE_OPTIONS = {
    "is_reverse": st.booleans(),
    "origin_mode": st.booleans(),
    "gate_activation": st.sampled_from(PADDLE_ACTIVATIONS),
    "activation": st.sampled_from(PADDLE_ACTIVATIONS),
}
paddle_biases = st.sampled_from([None, (3 * H,), (1, 3 * H)])


@given(
    seeds,
    st.tuples(paddle_biases, paddle_biases),
    st.fixed_dictionaries({}, optional=PADDLE_OPTIONS),
    st.data(),
)
def test_from_paddle_honours_or_refuses_each_option(rng, bias_shapes, options, data):
    weight, fc_weight = draw(rng, (H, 3 * H), (E, 3 * H))
    bias, fc_bias = (shape and draw(rng, shape)[0] for shape in bias_shapes)
    x, offsets = random_batch(rng, [3, 0, 2], E, float)

    def convert(**options):
        return sk.convert.from_paddle(weight, bias, fc_weight, fc_bias, **options)

    expected = layouts.paddle_gru(x, offsets, weight, bias, fc_weight, fc_bias, **options)
    numbers = {
        k: np.int8(PADDLE_ACTIVATIONS.index(v))
        for k, v in options.items()
        if v in PADDLE_ACTIVATIONS
    }
    for spelling in (options, options | numbers):
        assert_close(convert(**spelling)(x, offsets).y, expected)
    assert_names_a_bad_option(data, convert, options, list(PADDLE_OPTIONS))
