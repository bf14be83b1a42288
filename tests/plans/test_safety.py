"""No model or plan, however damaged, reaches outside its memory. `.ci/checked` would see that."""

import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx_models import onnx
from plans.graphs import Graph
from plans.models import denoiser
from plans.planning import StreamingModel, parsed, plan_of
from support import seeds

ODD_INTEGERS = [-1, 0, 1, 2, -3, 17, 1000, 2**31 - 1, -(2**31)]


def run_if_it_binds(plan, precision="full"):
    try:
        runner = plan.bind(precision)
    except ValueError as error:
        assert "outside its memory" in str(error)
        return False
    with contextlib.suppress(IndexError):
        runner.step_streams(
            {}, np.tile(plan.frame.state_of(plan.frame.states), (9, 1)), np.arange(9)
        )
    return True


@given(seeds, st.sampled_from(["full"] * 5 + ["int8"]))
def test_a_plan_with_a_wrong_word_is_refused_or_stays_in_its_memory(seed, precision):
    graph, rng = Graph(seed), np.random.default_rng(seed)
    plan = plan_of(graph.model(), graph.feeds) if precision == "full" else plan_of(*denoiser())
    assert run_if_it_binds(plan, precision)
    for step in plan.program.steps:
        # The first words say how many follow.
        for place in rng.integers(min(8, len(step.words))), rng.integers(len(step.words)):
            right = step.words[place]
            step.words[place] = rng.choice([*ODD_INTEGERS, right + 1, plan.memory - 1])
            run_if_it_binds(plan, precision)
            step.words[place] = right


def test_every_kind_of_step_has_its_addresses_checked(rng):
    model = parsed(
        """g (float[16, 1, 16] x, int64[1] token) => (float[A, B, C, D] y) {
            turned = Transpose <perm = [2, 1, 0]> (x)  row = Gather (table, token)  z = Sin (row)
            sum = Sum (x, turned, z)  y = GRU <hidden_size = 16> (sum, w, w) }""",
        table=rng.standard_normal((5, 16), "f"),
        w=rng.standard_normal((1, 48, 16), "f"),
    )
    plan = plan_of(model, {"x": np.ones((16, 1, 16), "f"), "token": np.array([2])})
    first_address = {"copy": 4, "gather": 1, "transpose": 1, "product": 1, "recurrence": 2}
    kinds = set()
    for step in plan.program.steps:
        right = step.words[place := first_address.get(step.kind, -1)]
        for wrong in -1, plan.memory:
            step.words[place] = wrong
            assert not run_if_it_binds(plan)
        step.words[place] = right
        kinds.add(step.kind)
    assert len(kinds - {"transpose"}) == 7  # short vectors are picked


@given(seeds, st.sampled_from([*ODD_INTEGERS, 2**62, -(2**63)]))
def test_a_model_with_a_wrong_integer_is_refused_or_runs(seed, wrong):
    graph, rng = Graph(seed), np.random.default_rng(seed)
    for name, array in graph.stored.items():
        if array.dtype == np.int64 and array.size and rng.random() < 0.2:
            graph.stored[name].flat[rng.integers(array.size)] = wrong
        elif array.ndim and rng.random() < 0.05:
            graph.stored[name] = array[..., 1:]
    model = graph.model()
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.type == onnx.AttributeProto.INT and rng.random() < 0.2:
            attribute.i = wrong
        elif attribute.ints and rng.random() < 0.2:
            attribute.ints[rng.integers(len(attribute.ints))] = wrong
    try:
        plan = plan_of(model, graph.feeds)
    except ValueError as error:
        assert "node" in str(error) or "a frame has over" in str(error)
    else:
        assert run_if_it_binds(plan)


def loop(rounds, body):
    return f"""y = Loop ({rounds}, yes, x) <body = b (int64 i, bool go, float[N] a)
        => (bool more, float[N] next) {{ more = Identity (go)  {body} }}>"""


VAST = {
    "expand": "y = Expand (x, vast)",
    "tile": "y = Tile (x, long)",
    "pad": "y = Pad (x, pads)",
    "constant": "c = ConstantOfShape (vast)  y = Add (x, c)",
    "range": "r = Range (zero, huge, one)  y = Gather (x, r)",
    "outer product": "a = Tile (x, some)  b = Reshape (a, column)  y = Mul (a, b)",
    "product": "a = Tile (x, some)  b = Reshape (a, column)  c = Transpose (b)  y = MatMul (b, c)",
    "pool": """a = Reshape (x, cube)
        y = MaxPool <kernel_shape = [2000000000], pads = [1999999999, 1999999999]> (a)""",
    "transposed": "a = Reshape (x, cube)  y = ConvTranspose <strides = [1000000000]> (a, a)",
    "doubling": loop("huge", "next = Concat <axis = 0> (a, a)"),
    "long loop": loop("huge", "next = Neg (a)"),
    "endless loop": loop("unbounded", "next = Identity (a)"),
}


@pytest.mark.parametrize("body", VAST.values(), ids=VAST)
def test_vast_shapes_and_loops_are_refused_before_anything_runs_them(body):
    stored = {"vast": [10**6, 10**6, 4], "long": [2**61], "pads": [2**62, 2**62], "some": [10**5]}
    stored |= {
        "zero": 0,
        "one": 1,
        "huge": 10**15,
        "yes": True,
        "column": [-1, 1],
        "cube": [1, 1, 4],
    }
    model = parsed(f"g (float[4] x) => (float[N] y) {{ {body} }}", **stored)
    if (inputs := model.graph.node[-1].input)[0] == "unbounded":
        inputs[0] = ""  # which ONNX 1.17 cannot parse
    with pytest.raises(ValueError, match=r"cannot be planned: .* over [\d,]+ (numbers|nodes|mul)"):
        StreamingModel(model, {"x": np.ones(4, "f")}, {})
