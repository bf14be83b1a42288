"""The session's rule for planning a model, against the path that it does not take."""

import itertools
from functools import partial

import numpy as np
import onnx.parser
import onnxruntime

import seqkern.onnx
from seqkern.convert._onnx_graph import read_graph
from seqkern.onnx import _session_plans as policy
from seqkern.onnx._plan.planner import Plan, walk_frame
from seqkern.onnx._streaming import LIMITS

from ..timing import Table, duration, geometric_mean, race
from .onnx_session import options

MODELS, LISTED = 120, 12
# A name, the nodes of one layer from x to y, the input's shape, and the shapes of its weights.
Family = tuple[str, str, tuple[int, ...], dict[str, tuple[int, ...]]]


def draw_family(rng: np.random.Generator) -> Family:
    def size(most: int) -> int:
        return int(np.exp(rng.uniform(0, np.log(most + 1))))

    rows, width, batch, channels = size(300), 3 + size(500), size(16), 1 + size(64)
    square, filters = (width, width), (channels, channels, 3)
    cell = f"<hidden_size = {width}> (x, w, w)  y = Squeeze (z, one)"
    families: list[Family] = [
        ("dense", "z = MatMul (x, w)  y = Relu (z)", (rows, width), {"w": square}),
        ("GRU", f"z = GRU {cell}", (rows, batch, width), {"w": (1, 3 * width, width)}),
        ("LSTM", f"z = LSTM {cell}", (rows, batch, width), {"w": (1, 4 * width, width)}),
        (
            "conv",
            "z = Conv <pads = [1, 1]> (x, w)  y = Relu (z)",
            (1, channels, width),
            {"w": filters},
        ),
        (
            "conv 2-D",
            "z = Conv <pads = [1, 1, 1, 1]> (x, w)  y = Relu (z)",
            (1, channels, batch, rows),
            {"w": (*filters, 3)},
        ),
        (
            "depthwise",
            f"y = Conv <pads = [2, 2], group = {channels}> (x, w)",
            (1, channels, width),
            {"w": (channels, 1, 5)},
        ),
        ("gate", "z = Sigmoid (x)  y = Mul (x, z)", (rows, width), {}),
        ("transpose", "z = Transpose (x)  y = Neg (z)", (rows, width), {}),
        ("sine", "y = Sin (x)", (rows, width), {}),
        ("norm", "y = LayerNormalization (x, w)", (rows, width), {"w": (width,)}),
        (
            "attention",
            "t = Transpose (x)  s = MatMul (x, t)  z = Softmax (s)  y = MatMul (z, x)",
            (rows, channels),
            {},
        ),
    ]
    return families[rng.integers(len(families))]


def draw_model(rng: np.random.Generator) -> tuple[str, bytes, dict[str, np.ndarray]]:
    """Draw a few layers of one family, and their feeds."""
    (name, layer, shape, weights), layers = draw_family(rng), int(rng.choice([1, 2, 6]))
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]>'
        f"g (float{list(shape)} x0) => (float{['?'] * len(shape)} x{layers}) {{}}".replace("'", "")
    )
    stored = {"one": np.array([1])}
    for i in range(layers):
        names = {"x": f"x{i}", "y": f"x{i + 1}", "one": "one"}
        for node in onnx.parser.parse_graph(f"g () => () {{ {layer} }}").node:
            for values in node.input, node.output:
                values[:] = [names.get(each, f"{each}{i}") for each in values]
            model.graph.node.append(node)
        stored |= {f"{n}{i}": rng.standard_normal(s, "f") / 20 for n, s in weights.items()}
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, stored.values(), stored))
    feeds = {"x0": rng.standard_normal(shape, "f")}
    return f"{layers} x {name} {shape}", model.SerializeToString(), feeds


def choices(threads: int) -> Table:
    table, losses, rows = Table("Planned or not: the rule's worst choices"), [], []
    chosen = options(threads)
    chosen.log_severity_level = 3
    for name, model, feeds in map(draw_model, itertools.repeat(np.random.default_rng(0))):
        try:
            plan = Plan(walk_frame(read_graph(onnx.load_from_string(model)), feeds, {}, LIMITS))
        except ValueError:
            continue
        session = seqkern.onnx.InferenceSession(model, chosen)
        session.run(None, feeds)
        is_planned = any(verdict.startswith("planned") for verdict in session.plans.values())
        nodes = partial(onnxruntime.InferenceSession.run, session, None, feeds)
        calls = {"nodes": nodes, "plan": partial(plan.bind("full").run, None, feeds)}
        seconds = race(calls, rounds=3, budget=0.01, settle=0.02 * (threads > 1))
        losses.append(seconds["plan" if is_planned else "nodes"] / min(seconds.values()))
        row = {"model": name, "taken": "plan" if is_planned else "nodes"}
        row |= {way: duration(each) for way, each in seconds.items()}
        row["estimates"] = ", ".join(duration(ns / 1e9) for ns in policy.estimate(plan, "full"))
        rows.append(row | {"loss": f"{losses[-1]:.2f}x"})
        if len(rows) == MODELS:
            break
    worst = [rows[i] for i in np.argsort(losses)[::-1]]
    table.rows = worst[:LISTED]
    planned = [loss for loss, row in zip(losses, rows, strict=True) if row["taken"] == "plan"]
    table.note = (
        f"Of {MODELS} models, {len(planned)} are planned, and the worst of those takes "
        f"{max(planned):.2f}x its nodes' time. The mean loss is {geometric_mean(losses):.2f}x."
    )
    return table
