"""Small random ONNX graphs, by a session and as streams, beside ONNX Runtime."""

from functools import partial

import numpy as np
import onnxruntime

import seqkern.onnx

from ..onnx_session import options
from ..plan_rule import draw_model
from .draws import Draw, Rng, spread


def sessions(rng: Rng, threads: int) -> Draw:
    (name, model, feeds), chosen = draw_model(rng), options(threads)
    chosen.log_severity_level = 3
    kinds = seqkern.onnx.InferenceSession, onnxruntime.InferenceSession
    ours, theirs = (kind(model, chosen) for kind in kinds)
    ours.run(None, feeds)  # which may make a plan
    calls = {"InferenceSession.run": [partial(each.run, None, feeds) for each in (ours, theirs)]}
    count = spread(rng, min(64, 1e5 / feeds["x0"].size))
    # Only a small frame is worth a StreamingModel, and a session's plan tells one.
    if any(verdict.startswith("planned") for verdict in ours.plans.values()):
        streaming, states = seqkern.onnx.StreamingModel(model, feeds, {}), np.zeros((count, 0), "f")
        frames = {"x0": np.repeat(feeds["x0"][None], count, 0)}
        calls["StreamingModel.step_streams"] = [
            partial(streaming.step_streams, frames, states, np.arange(count)),
            lambda: [theirs.run(None, feeds) for _ in range(count)],
        ]
    return f"{name}, or {count} streams of it", calls
