"""Constant matrix products give what ONNX Runtime's give."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx_models import helper, model, node, tensor
from support import assert_all_same, needs_int16, run_python, same_bits, seeds

from .sessions import InferenceSession, InvalidArgument, checked_session, noise, options, run

K, N = 131, 147


def in_int16(proto, feeds, **keywords):
    """At that precision any product of these sizes is replaced, whatever its input's rank."""
    return checked_session(proto, feeds, 1e-3, precision="int16", **keywords)


def described(session):
    return [text.split(",")[0] for text in session._seqkern_prepared.outcome.replaced.values()]


@pytest.mark.parametrize("shape", [(K,), (1, K), (0, K), (3, 0, K), (200, K), (2, 3, 4, K)])
@pytest.mark.parametrize("activation", ["Relu", "Sigmoid", "Tanh", "Softplus"])
@needs_int16
def test_matmul_with_bias_and_activation(rng, shape, activation):
    nodes = [node("MatMul", "xW", "a"), node("Add", "Ba", "b"), node(activation, "b", "y")]
    proto = model(nodes, {"W": noise(rng, K, N) / 8, "B": noise(rng, N)}, "x", "y")
    session = in_int16(proto, {"x": noise(rng, *shape)}, threads=2)
    assert described(session) == ["MatMul + Add" + f" + {activation}" * (activation != "Softplus")]


@pytest.mark.parametrize("bias", [None, (), (1,), (N,), (1, N), (4, 1), (4, N)])
@pytest.mark.parametrize(
    "attributes", [{}, {"transB": 1, "alpha": 0.5, "beta": -2.0}, {"beta": 0.0}, {"transA": 1}]
)
@needs_int16
def test_gemm(rng, bias, attributes):
    stored = {"W": noise(rng, *((N, K) if "transB" in attributes else (K, N)))}
    stored |= {} if bias is None else {"C": noise(rng, *bias)}
    proto = model([node("Gemm", ["x", *stored], "y", **attributes)], stored, "x", "y")
    x = noise(rng, *((K, 4) if "transA" in attributes else (4, K)))
    per_row = bias in ((4, 1), (4, N))
    session = in_int16(proto, {"x": x})
    assert session.replaced == ([] if per_row or "transA" in attributes else ["y"])
    assert session.skipped == {}


@pytest.mark.parametrize(
    ("rest", "outputs", "fused"),
    [
        ([node("Add", "aB", "y")], "ya", "MatMul"),
        ([node("Add", "aa", "y")], "y", "MatMul"),
        ([node("Add", "az", "y")], "y", "MatMul"),
        ([node("Add", "aD", "y")], "y", "MatMul"),
        ([node("Add", "aB", "b"), node("Relu", "b", "y")], "yb", "MatMul + Add"),
        (
            [node("Add", "aB", "b"), node("Sigmoid", "b", "c"), node("Mul", "bc", "y")],
            "y",
            "MatMul + Add",
        ),
        ([node("Tanh", "a", "b"), node("Add", "bB", "y")], "y", "MatMul + Tanh"),
    ],
)
@needs_int16
def test_only_what_no_one_else_reads_is_fused(rng, rest, outputs, fused):
    stored = {"W": noise(rng, K, N) / 8, "B": noise(rng, N), "D": noise(rng, 1, 1, N)}
    proto = model([node("MatMul", "xW", "a"), *rest], stored, "xz", outputs)
    assert described(in_int16(proto, {"x": noise(rng, 4, K), "z": noise(rng, N)})) == [fused]


@needs_int16
def test_layers_that_share_a_weight_keep_their_own_biases(rng):
    nodes = [node("MatMul", "xW", "a"), node("Add", "aB", "b"), node("MatMul", "bW", "c")]
    nodes += [node("Add", "cC", "d"), node("Gemm", "dWC", "y", transB=1)]
    stored = {"W": noise(rng, N, N) / 11, "B": noise(rng, N), "C": noise(rng, N)}
    proto = model(nodes, stored, "x", "y")
    assert in_int16(proto, {"x": noise(rng, 4, N)}).replaced == ["a", "c", "y"]


@pytest.mark.parametrize(
    "nodes",
    [
        [node("MatMul", "xz", "y")],
        [node("MatMul", "Az", "y")],
        [node("MatMul", "xS", "y")],
        [node("DequantizeLinear", "qs", "W"), node("MatMul", "xW", "y")],
    ],
)
def test_other_products_stay(rng, nodes):
    stored = {"A": noise(rng, N, K), "S": noise(rng, 2, K, N), "s": np.float32(0.1)}
    proto = model(nodes, stored | {"q": np.ones((K, N), np.int8)}, "xz", "y")
    assert in_int16(proto, {"x": noise(rng, 4, K), "z": noise(rng, K, N)}).replaced == []


@pytest.mark.parametrize(
    ("operator", "shape"), [("MatMul", (4, N)), ("MatMul", ()), ("Gemm", (K,))]
)
def test_a_bad_input_is_an_exception(rng, operator, shape):
    proto = model([node(operator, "xW", "y")], {"W": noise(rng, K, N)}, "x", "y")
    with pytest.raises(InvalidArgument, match=rf"the input must have shape \(.*, {K}\), not"):
        run(
            InferenceSession(proto, options(log_severity_level=4), precision="int8"),
            {"x": np.ones(shape, "f")},
        )


@pytest.mark.parametrize(
    ("precision", "shape", "outputs", "biased", "gains"),
    [
        ("full", (2, 3, K), N, True, True),
        ("full", (2, 3, 4), 4, True, True),
        ("full", (2, 3, K), N, False, False),
        ("full", (3, K), N, True, False),
        ("int8", (3, K), N, False, True),
        ("int8", (3, 16), 16, True, False),
        ("int8", (3, 8), 4096, False, False),
    ],
)
def test_a_product_is_replaced_only_where_that_gains(rng, precision, shape, outputs, biased, gains):
    nodes = [node("MatMul", "xW", "a"), node("Add", "aB", "y") if biased else node("Abs", "a", "y")]
    stored = {"W": noise(rng, shape[-1], outputs) / 11, "B": noise(rng, outputs)}
    proto = model(nodes, stored, [], "y")
    proto.graph.input.append(helper.make_tensor_value_info("x", 1, ["batch", *shape[1:]]))
    tolerance = None if precision == "full" else 0.03
    session = checked_session(proto, {"x": noise(rng, *shape)}, tolerance, precision=precision)
    assert session.replaced == ["a"] * gains


def test_a_product_stays_on_a_cpu_that_would_run_it_in_float32_anyway(rng, monkeypatch):
    proto = model([node("MatMul", "xW", "y")], {"W": noise(rng, K, N)}, [], "y")
    proto.graph.input.append(helper.make_tensor_value_info("x", 1, ["batch", K]))
    monkeypatch.setattr("seqkern.onnx._products.served_precision", lambda asked: "full")
    assert checked_session(proto, {"x": noise(rng, 3, K)}, precision="int8").replaced == []


def convolution(rng, outputs, channels, steps, biased=True, after=(), **attributes):
    stored = {"W": noise(rng, outputs, channels, steps) / np.float32(np.sqrt(channels * steps))}
    stored |= {"B": noise(rng, outputs)} if biased else {}
    nodes = [node("Conv", ["x", *stored], "a" if after else "y", "conv", **attributes), *after]
    return model(nodes, stored, "x", "y")


@given(seeds, st.data())
def test_any_convolution(rng, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    channels, steps = pick((1, 97), (3, 33), (18, 5), (49, 2))
    hop, before, after = pick(1, 2, steps), *map(int, rng.integers(0, steps, 2) * pick(0, 1))
    rest = pick([], [node("Relu", "a", "y")], [node("Softplus", "a", "y")])
    proto = convolution(
        rng,
        pick(8, 13, 42),
        channels,
        steps,
        pick(False, True),
        rest,
        strides=[hop],
        pads=[before, after],
    )
    length = max(1, steps - before - after) + pick(0, 1, 3, 40, 211) * pick(1, hop)
    feeds = {"x": noise(rng, pick(1, 2, 31), channels, length)}
    assert checked_session(proto, feeds, threads=pick(1, 3)).replaced == ["conv"]


@same_bits
def test_a_convolution_gives_the_same_bits_on_any_threads_and_its_node_in_any_batch(rng, way):
    proto, x = convolution(rng, 64, 64, 5, pads=[2, 2]), noise(rng, 9, 64, 50)
    alone, team = (InferenceSession(proto, options(n), precision="int8") for n in (1, 3))
    one_by_one = np.concatenate([run(alone, {"x": each[None]})[0] for each in x])
    (together,) = run(team, {"x": x})
    assert_all_same(run(alone, {"x": x}), together)
    assert_all_same(run(team, {"x": x[:1]}), one_by_one[:1])
    if way == "nodes":
        assert_all_same([together], one_by_one)
    else:  # one sequence may get a plan, which sums and rounds a window in another order
        assert np.sqrt(np.mean((together - one_by_one) ** 2)) < 0.015 * together.std()
    assert run(team, {"x": x[:0]})[0].shape == (0, 64, 50)


def test_a_filter_bank_stays_in_float32(rng):
    proto, feeds = convolution(rng, 80, 1, 251, strides=[10]), {"x": noise(rng, 1, 1, 999)}
    assert checked_session(proto, feeds, precision="int8").replaced == ["conv"]


def test_overlapping_windows_on_blas():
    test = f"{__file__}::test_a_filter_bank_stays_in_float32"
    run_python("-m", "pytest", "-p", "no:cacheprovider", test, SEQKERN_MATMUL="blas")


def test_what_is_added_along_a_convolutions_steps_is_no_bias(rng):
    proto = convolution(rng, 16, 32, 3, False, [node("Add", "aC", "y")])
    proto.graph.initializer.append(tensor(noise(rng, 16), "C"))
    assert described(checked_session(proto, {"x": noise(rng, 2, 32, 18)})) == ["Conv"]


@pytest.mark.parametrize(
    ("outputs", "steps", "attributes"),
    [
        (16, 3, {"dilations": [2]}),
        (16, 3, {"group": 2}),
        (16, 3, {"auto_pad": "SAME_UPPER"}),
        (16, 3, {"strides": [4]}),
        (16, 3, {"pads": [3, 0]}),
        (16, 1, {}),
        (1, 3, {}),
        (256, 3, {}),
    ],
)
def test_other_convolutions_stay(rng, outputs, steps, attributes):
    proto = convolution(rng, outputs, 64, steps, **attributes)
    x = noise(rng, 2, 64 * attributes.get("group", 1), 9)
    assert checked_session(proto, {"x": x}).replaced == []


@pytest.mark.parametrize("shape", [(2, 32, 2), (2, 31, 9), (32, 9), (2, 32, 9, 1)])
def test_a_bad_signal_is_an_exception(rng, shape):
    session = InferenceSession(convolution(rng, 16, 32, 3), options(log_severity_level=4))
    with pytest.raises(InvalidArgument, match=r"must have shape \(signals, 32, 3 or more\)"):
        run(session, {"x": np.ones(shape, "f")})
