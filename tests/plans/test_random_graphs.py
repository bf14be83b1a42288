"""Random graphs against ONNX Runtime, and random ways to update a state in place."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from plans.graphs import Graph
from plans.planning import assert_agree, parsed, plain_session, plan_of, run_planned
from support import assert_same, seeds


@given(seeds, st.sampled_from([2, 8, 10, 11, 50]))
def test_a_graph_gives_what_onnx_runtime_gives(seed, streams):
    graph = Graph(seed)
    model = graph.model()
    expected = plain_session(model).run(None, graph.feeds)
    assert_agree(run_planned(model, graph.feeds, streams), expected, 1e-4)


@given(seeds, st.sampled_from([40, 300, 2500]))
def test_states_may_take_each_others_runs_in_any_order(seed, size):
    rng = np.random.default_rng(seed)

    def runs():
        starts, lengths = rng.integers(4 * size, size=size), rng.integers(1, size // 2, size=size)
        is_near = rng.random(size) < 0.5  # a run that stays, or shifts over itself
        near = np.cumsum(lengths) - lengths + rng.integers(-3, 4, size) + size * rng.integers(2)
        pieces = zip(np.where(is_near, near, starts)[:20], lengths, strict=False)
        return np.resize(np.concatenate([s + np.arange(n) for s, n in pieces]) % (4 * size), size)

    indices = {"i": runs(), "j": runs(), "k": runs()}
    model = parsed(
        f"""g (float[{size}] a, float[{size}] b, float[{size}] x)
            => (float[{size}] next_a, float[{size}] next_b, float[{size}] y) {{
            sum = Add (a, x)  all = Concat <axis = 0> (a, b, x, sum)
            next_a = Gather (all, i)  next_b = Gather (all, j)  y = Gather (all, k) }}""",
        **indices,
    )
    states, x = rng.standard_normal((3, 2 * size), "f"), rng.standard_normal((3, size), "f")
    everything = np.hstack([states, x, states[:, :size] + x])
    plan = plan_of(model, dict.fromkeys("abx", x[0]), {"a": "next_a", "b": "next_b"})
    y = plan.bind("full").step_streams({"x": x}, states, [0, 1, 2])["y"]
    assert_same(y, everything[:, indices["k"]])
    assert_same(states, everything[:, np.r_[indices["i"], indices["j"]]])
