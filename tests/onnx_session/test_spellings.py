"""Stored products, however a graph spells them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx_models import helper, onnx, runtime
from support import needs_int16, optional, seeds

from .sessions import InferenceSession, checked_session, fixed_noise, noise, options, shaped_model

make_node = helper.make_node


def checked(nodes, x, tolerance=None, precision="full", **stored):
    model = shaped_model(nodes, {"x": x.shape}, {"y": None}, **stored)
    session = checked_session(
        onnx.load_from_string(model), {"x": x}, tolerance, precision=precision
    )
    assert "model" not in session.skipped
    return session


@pytest.mark.parametrize(
    ("equation", "x", "w"),
    [
        ("btgi,gih->btgh", (1, 2, 4, 8), (4, 8, 5)),
        ("fi,fio->o", (9, 2), (9, 2, 7)),
        ("...i,oi->...o", (2, 3, 8), (5, 8)),
        ("ib,io->ob", (8, 3), (8, 5)),
        ("bi,io", (3, 8), (8, 5)),
    ],
)
def test_einsum(equation, x, w):
    node = make_node("Einsum", ["x", "w"], ["y"], equation=equation)
    assert checked([node], fixed_noise(*x), w=fixed_noise(*w)).replaced == ["y"]


@given(seeds, st.data())
def test_any_einsum_gives_what_numpy_gives(rng, data):
    sizes = dict(zip("abcde", rng.integers(1, 4, 5), strict=True))
    first, second = (
        "".join(data.draw(st.lists(st.sampled_from("abcde"), min_size=1, unique=True)))
        for _ in "xw"
    )
    result = data.draw(st.lists(st.sampled_from(first + second), unique=True))
    equation = f"{first},{second}->{''.join(result)}"
    arrays = {n: noise(rng, *map(sizes.get, axes)) for n, axes in (("x", first), ("w", second))}
    names = data.draw(st.permutations("xw"))
    x, w = arrays[names[0]], arrays[names[1]]
    node = make_node("Einsum", ["xw"[names.index(n)] for n in "xw"], ["y"], equation=equation)
    session = InferenceSession(shaped_model([node], {"x": x.shape}, {"y": None}, w=w))
    assert not session.skipped
    if session.replaced:
        expected = np.einsum(equation, *(each.astype(float) for each in arrays.values()))
        np.testing.assert_allclose(session.run(None, {"x": x})[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("x", "w"), [((4, 1, 128), (4, 128, 160)), ((1, 128), (3, 128, 160)), ((128,), (1, 128, 160))]
)
def test_weights_of_three_axes(x, w):
    node = make_node("MatMul", ["x", "w"], ["y"])
    assert checked([node], fixed_noise(*x), 1e-3, "int16", w=fixed_noise(*w)).replaced == ["y"]


@pytest.mark.parametrize("swapped", [0, 1])
@needs_int16
def test_fused_matmul(swapped):
    node = make_node(
        "FusedMatMul", ["x", "w"], ["y"], domain="com.microsoft", alpha=0.5, transB=swapped
    )
    w = fixed_noise(160, 128) if swapped else fixed_noise(128, 160)
    assert checked([node], fixed_noise(2, 3, 128), 1e-3, "int16", w=w).replaced == ["y"]


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="this onnx has no opset 29")
@needs_int16
def test_gemm_of_any_rank():
    """ONNX Runtime refuses opset 29, so it gets the rewritten model under an older one."""
    x, w, b = fixed_noise(2, 3, 128), fixed_noise(128, 160), fixed_noise(160)
    node = make_node("Gemm", ["x", "w", "b"], ["y"], beta=2.0)
    model = onnx.load_from_string(shaped_model([node], {"x": x.shape}, {"y": None}, 29, w=w, b=b))
    graph = optional("seqkern.convert._onnx_graph").read_graph(model)
    outcome = optional("seqkern.onnx._rewrite").rewrite(graph, "int16", (), {})
    rewritten, chosen = onnx.load_from_string(outcome.model), options()
    rewritten.opset_import[0].version = 17
    optional("seqkern.onnx._options").register_operators(chosen)
    (y,) = runtime.InferenceSession(rewritten.SerializeToString(), chosen).run(None, {"x": x})
    np.testing.assert_allclose(y, x @ w + 2 * b, atol=1e-3)


@needs_int16
def test_gemms_that_share_a_weight_and_a_bias():
    nodes = [
        make_node("Gemm", ["x", "w", "b"], ["first"], beta=2.0),
        make_node("Gemm", ["x", "w"], ["t"], beta=2.0),
        make_node("Add", ["t", "b"], ["second"]),
        make_node("Concat", ["first", "second"], ["y"], axis=0),
    ]
    stored = {"w": fixed_noise(128, 128), "b": fixed_noise(128)}
    assert len(checked(nodes, fixed_noise(2, 128), 1e-3, "int16", **stored).replaced) == 2


def test_a_product_of_constants_is_left_for_onnx_runtime_to_fold():
    nodes = [make_node("MatMul", ["places", "w"], ["t"]), make_node("Add", ["t", "x"], ["y"])]
    stored = {"places": fixed_noise(1, 9, 128), "w": fixed_noise(128, 128)}
    assert checked(nodes, fixed_noise(1, 9, 128), None, "int8", **stored).replaced == []


def test_weights_behind_any_constant_nodes():
    nodes = [
        make_node("Sin", ["r"], ["s"]),
        make_node("Softsign", ["s"], ["R"]),
        make_node("GRU", ["x", "W", "R"], ["y"], hidden_size=8),
    ]
    stored = {"W": fixed_noise(1, 24, 4), "r": fixed_noise(1, 24, 8)}
    assert checked(nodes, fixed_noise(5, 2, 4), **stored).replaced == ["y"]


@pytest.mark.parametrize(
    "maker",
    [
        make_node("Softmax", ["a"], ["v"], axis=1),
        make_node("Unsqueeze", ["a"], ["v"], axes=[2, 0]),
        make_node("BatchNormalization", ["a", "s", "s", "s", "s"], ["v"]),
    ],
    ids=lambda node: node.op_type,
)
def test_constants_of_an_old_opset_are_onnx_runtimes(maker):
    nodes = [
        maker,
        make_node("Transpose", ["v"], ["t"]),
        make_node("Reshape", ["t", "shape"], ["w"]),
        make_node("MatMul", ["x", "w"], ["p"]),
        make_node("Tanh", ["p"], ["y"]),
    ]
    stored = {"a": fixed_noise(8, 2, 4), "s": np.float32([0.5, 2]), "shape": np.int64([8, 8])}
    model = shaped_model(nodes, {"x": [2, 3, 8]}, {"y": [2, 3, 8]}, 11, **stored)
    assert checked_session(onnx.load_from_string(model), {"x": fixed_noise(2, 3, 8)}).replaced


def test_axes_declared_as_minus_one():
    nodes = [
        make_node("Reshape", ["x", "rows"], ["flat"]),
        make_node("MatMul", ["flat", "w"], ["p"]),
        make_node("Tanh", ["p"], ["t"]),
        make_node("Shape", ["t"], ["shape"]),
        make_node("Cast", ["shape"], ["y"], to=1),
    ]
    stored = {"w": fixed_noise(8, 8), "rows": np.int64([-1, 1, 8])}
    session = InferenceSession(shaped_model(nodes, {"x": [-1, -1, 8]}, {"y": None}, **stored))
    assert session.replaced == ["p"]
    assert session.run(None, {"x": fixed_noise(2, 5, 8)})[0].tolist() == [10, 1, 8]


def test_a_model_that_ends_in_a_map():
    model = (
        optional("onnx.parser")
        .parse_model("""
        <ir_version: 8, opset_import: ["": 14, "ai.onnx.ml": 1]>
        g (float[T, 1, 1] x) => (seq(map(int64, float)) y) <float[1, 3, 1] w = {1, 2, 3}> {
            h = GRU <hidden_size = 1> (x, w, w)  rows = Flatten(h)
            y = ai.onnx.ml.ZipMap <classlabels_int64s = [7]> (rows) }""")
        .SerializeToString()
    )
    ours, theirs = InferenceSession(model), runtime.InferenceSession(model)
    assert ours.replaced == ["h"] and ours.get_outputs()[0].type == theirs.get_outputs()[0].type
    got, expected = (s.run(None, {"x": fixed_noise(2, 1, 1)})[0][1][7] for s in (ours, theirs))
    assert got == pytest.approx(expected, abs=1e-5)


@needs_int16
def test_a_fourier_transform_is_never_in_int8():
    angles = 2 * np.pi * np.outer(np.arange(256), np.arange(128)) / 256
    w = (np.hanning(256)[:, None] * np.cos(angles)).astype("f")
    node = make_node("MatMul", ["x", "w"], ["y"])
    assert checked([node], fixed_noise(2, 256), 1e-3, "int8", w=w).replaced == ["y"]


@needs_int16
def test_copies_of_a_weight_keep_their_own_bias_and_order():
    nodes = [
        make_node("Gemm", ["x", "w", "b"], ["first"]),
        make_node("Gemm", ["first", "copy", "b"], ["second"]),
        make_node("Gemm", ["second", "copy", "other"], ["third"]),
        make_node("Gemm", ["third", "w", "b"], ["y"], transB=1),
    ]
    w, b = fixed_noise(128, 128) / 3, fixed_noise(128)
    session = checked(nodes, fixed_noise(2, 128), 1e-3, "int16", w=w, copy=w, b=b, other=-b)
    assert len(session.replaced) == 4
