"""Constant matrix products give what ONNX Runtime's give."""

import numpy as np
import pytest

from onnx_models import helper, model, node

from .sessions import InferenceSession, InvalidArgument, checked_session, noise, options, run

K, N = 131, 147


def in_int16(proto, feeds, **keywords):
    """At that precision any product of these sizes is replaced, whatever its input's rank."""
    return checked_session(proto, feeds, 1e-3, precision="int16", **keywords)


def described(session):
    return [text.split(",")[0] for text in session._outcome.replaced.values()]


@pytest.mark.parametrize("shape", [(K,), (1, K), (0, K), (3, 0, K), (200, K), (2, 3, 4, K)])
@pytest.mark.parametrize("activation", ["Relu", "Sigmoid", "Tanh", "Softplus"])
def test_matmul_with_bias_and_activation(rng, shape, activation):
    nodes = [node("MatMul", "xW", "a"), node("Add", "Ba", "b"), node(activation, "b", "y")]
    proto = model(nodes, {"W": noise(rng, K, N) / 8, "B": noise(rng, N)}, "x", "y")
    session = in_int16(proto, {"x": noise(rng, *shape)}, threads=2)
    assert described(session) == ["MatMul + Add" + f" + {activation}" * (activation != "Softplus")]


@pytest.mark.parametrize("bias", [None, (), (1,), (N,), (1, N), (4, 1), (4, N)])
@pytest.mark.parametrize(
    "attributes", [{}, {"transB": 1, "alpha": 0.5, "beta": -2.0}, {"beta": 0.0}, {"transA": 1}]
)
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
def test_only_what_no_one_else_reads_is_fused(rng, rest, outputs, fused):
    stored = {"W": noise(rng, K, N) / 8, "B": noise(rng, N), "D": noise(rng, 1, 1, N)}
    proto = model([node("MatMul", "xW", "a"), *rest], stored, "xz", outputs)
    assert described(in_int16(proto, {"x": noise(rng, 4, K), "z": noise(rng, N)})) == [fused]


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
