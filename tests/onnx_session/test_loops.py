"""A Loop or Scan of plain cells becomes a recurrent node, and any other is named."""

import numpy as np
import pytest

from onnx_models import onnx
from support import optional

from .sessions import checked_session, fixed_noise, noise

parser = optional("onnx.parser")
E, H = 5, 8

# Each reads `row` and the states, and gives `h_new`, and for an LSTM `c_new`.
LSTM = """
    a = MatMul(row, W)  b = MatMul(h, R)  ab = Add(a, b)  s = Add(ab, B)
    si, sf, sc, so = Split <axis = 1> (s)
    i = GATE(si)  f = GATE(sf)  o = GATE(so)  g = Tanh(sc)
    fc = Mul(f, c)  ig = Mul(i, g)  c_new = Add(fc, ig)  t = Tanh(c_new)  h_new = Mul(o, t)"""
GRU = """
    a0 = MatMul(row, W)  a = Add(a0, B)  b = MatMul(h, R)
    az, ar, an = Split <axis = 1> (a)  bz, br, bn = Split <axis = 1> (b)
    sz = Add(az, bz)  z = GATE(sz)  sr = Add(ar, br)  r = GATE(sr)
    rb = Mul(r, bn)  sn = Add(an, rb)  g = Tanh(sn)
    zh = Mul(z, h)  rest = Sub(one, z)  zg = Mul(rest, g)  h_new = Add(zh, zg)"""
GATES = ["Sigmoid", "HardSigmoid", "HardSigmoid <alpha = 0.1666667>"]


def loop_model(cell, operator="Loop", masked=False, change=("", "")):
    """As Keras exports it: the loop carries its weights unchanged."""
    states = "hc" if "c_new" in cell else "h"
    gates, row = 2 + len(states), f"float[B, {H}]"
    ends = "".join(
        f" {s}_out = " + (f"Where(keep, {s}_new, {s})" if masked else f"Identity({s}_new)")
        for s in states
    )
    inner = ", ".join(f"{row} {s}" for s in states) + f", float[{H}, {gates * H}] R"
    after = ", ".join(f"{row} {s}_out" for s in states)
    after += f", float[{H}, {gates * H}] R_out, {row} step"
    firsts = ", ".join(f"{s}0" for s in states) + ", R0"
    lasts = ", ".join(f"{s}_last" for s in states) + ", R_last, y"
    body = f"{cell} {ends} R_out = Identity(R)  step = Identity(h_out)".replace(*change)
    if operator == "Loop":
        node = f"""Loop(n, go, {firsts}) <body = step (int64 k, bool more, {inner})
            => (bool again, {after}) {{
            again = Identity(more)  row = Gather(x, k)  keep = Gather(mask, k) {body} }}>"""
    else:
        node = f"""Scan({firsts}, x, mask) <num_scan_inputs = 2, body = step (
            {inner}, float[B, {E}] row, bool[B, 1] keep) => ({after}) {{ {body} }}>"""
    model = parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 15]>
        g (float[T, B, {E}] x, bool[T, B, 1] mask, int64 n, {row} h0, {row} c0)
        => (float[T, B, {H}] y, {", ".join(f"{row} {s}_last" for s in states)})
        <bool go = {{1}}, float one = {{1}}> {{ {lasts} = {node} }}""")
    model.graph.node[0].name = "loop"
    for name, shape in {"W": (E, gates * H), "R0": (H, gates * H), "B": (gates * H,)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(fixed_noise(*shape), name))
    return model


def feeds(rng, rounds=6):
    arrays = {"x": noise(rng, 6, 3, E), "mask": rng.random((6, 3, 1)) < 0.6, "n": np.array(rounds)}
    return arrays | {"h0": noise(rng, 3, H), "c0": noise(rng, 3, H)}


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("operator", ["Loop", "Scan"])
@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("cell", [GRU, LSTM], ids=["GRU", "LSTM"])
def test_a_plain_cell(rng, cell, gate, operator, masked):
    session = checked_session(loop_model(cell.replace("GATE", gate), operator, masked), feeds(rng))
    assert (session.replaced, session.skipped) == (["loop"], {})


@pytest.mark.parametrize("rounds", [1, 4])
def test_a_loop_that_ends_before_its_input(rng, rounds):
    assert checked_session(loop_model(GRU.replace("GATE", "Sigmoid")), feeds(rng, rounds)).replaced


@pytest.mark.parametrize(
    ("cell", "old", "new"),
    [
        (GRU, "Sub(one, z)", "Sub(one, r)"),
        (GRU, "Add(an, rb)", "Mul(an, rb)"),
        (GRU, "Tanh(sn)", "Softsign(sn)"),
        (GRU, "r = GATE(sr)", "r = Tanh(sr)"),
        (GRU, "g = Tanh(sn)", "u = Relu(sn)  g = Min(u, one, z)"),
        (LSTM, "Mul(f, c)", "Mul(f, h)"),
        (LSTM, "Tanh(c_new)", "Tanh(c)"),
        (LSTM, "MatMul(h, R)", "MatMul(c, R)"),
        (LSTM, "Add(fc, ig)", "Mul(fc, ig)"),
    ],
    ids=lambda text: text[-16:],
)
def test_any_other_cell_stays_and_is_named(rng, cell, old, new):
    model = loop_model(cell.replace(old, new).replace("GATE", "Sigmoid"))
    session = checked_session(model, feeds(rng))
    assert "loop" not in session.replaced and "inside a Loop, and " in session.skipped["loop"]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("step = Identity(h_out)", "step = Where(keep, g, h)", "other than its cell's output"),
        ("Where(keep, h_new, h)", "Where(keep, h_new, g)", "no state that a masked step leaves"),
    ],
    ids=["output", "masked state"],
)
def test_a_plain_cell_in_another_loop_stays(rng, old, new, reason):
    model = loop_model(GRU.replace("GATE", "Sigmoid"), masked=True, change=(old, new))
    session = checked_session(model, feeds(rng))
    assert "loop" not in session.replaced and reason in session.skipped["loop"]


def test_a_stale_rank_of_a_carried_value(rng):
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["": 15]>
        g (float[2, 1, 8] x, int64 n) => (float[N, 2, 1, 8] y) {
            go = Constant <value = bool {1}> ()
            last, y = Loop(n, go, x) <body = step (int64 k, bool more, float[1, 8] h)
                => (bool again, float[A, B, 8] new, float[A, B, 8] out) {
                again = Identity(more)  new = Neg(h)
                out = Einsum <equation = "...i,ij->...j"> (h, W) }>
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(fixed_noise(8, 8), "W"))
    assert checked_session(model, {"x": noise(rng, 2, 1, 8), "n": np.array(2)}).replaced


def test_a_loop_broadcasts_its_steps_states_and_mask(rng):
    arrays = feeds(rng)
    arrays |= {"x": arrays["x"][:, :1], "h0": arrays["h0"][:1]}
    model = loop_model(GRU.replace("GATE", "Sigmoid"), masked=True)
    for value in (*model.graph.node[0].attribute[0].g.input, *model.graph.input):
        for dim in value.type.tensor_type.shape.dim:
            dim.ClearField("dim_param")
    assert checked_session(model, arrays).replaced == ["loop"]


@pytest.mark.parametrize("gap", ["zero", "previous"])
@pytest.mark.parametrize(("most", "bound"), [(6, 6), (6, 3), (2, 5), (6, 0)])
def test_a_counted_and_masked_loop_as_keras_writes_it(rng, most, bound, gap):
    row = f"float[B, {H}]"
    model = parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 15]>
        g (float[T, B, {E}] x, bool[T, B, 1] mask, int64 n, int64 bound, {row} h0)
        => (float[N, B, {H}] y, {row} h_last, int64 rounds)
        <bool go = {{1}}, float one = {{1}}, float zero = {{0}},
         int64 i0 = {{0}}, int64 i1 = {{1}}> {{
            shape = Shape(h0)  zeros = Expand(zero, shape)
            rounds, h_last, out_last, y = Loop(n, go, i0, h0, zeros) <body = step (
                int64 k, bool more, int64 time, {row} h, {row} previous)
                => (bool again, int64 later, {row} h_out, {row} out, {row} step) {{
                row = Gather(x, time)  keep = Gather(mask, time)  {GRU.replace("GATE", "Sigmoid")}
                later = Add(time, i1)  again = Less(later, bound)
                h_out = Where(keep, h_new, h)  out = Where(keep, h_new, {gap})
                step = Identity(out) }}>
        }}""")
    for name, shape in {"W": (E, 3 * H), "R": (H, 3 * H), "B": (3 * H,)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(fixed_noise(*shape), name))
    session = checked_session(model, feeds(rng, most) | {"bound": np.array(bound)}, 2e-5)
    assert (session.replaced, session.skipped) == (["rounds"], {})
