"""Holds a new plan against ONNX Runtime, on seeded noise."""

from collections.abc import Iterator, Mapping

import numpy as np
import onnxruntime

from seqkern._types import Array
from seqkern.onnx._options import load_plainly, quiet_options
from seqkern.onnx._plan.planner import Plan
from seqkern.onnx._plan.trace import FLOAT

# Of an output's largest number. Rounding stays far below it, and a misread operator far above.
_TOLERANCE = 1e-3
# ONNX Runtime's sigmoid and tanh are about this far off near their limits.
_LEAST_TOLERANCE = 1e-6


def _trials(feeds: Mapping[str, Array]) -> Iterator[dict[str, Array]]:
    """Noise of both signs, and then positive noise, which roots and logarithms can take."""
    rng = np.random.default_rng(0)
    for low in -1, 0.1:
        yield {
            name: np.asarray(rng.uniform(low, 1, a.shape), FLOAT) if a.dtype == FLOAT else a
            for name, a in feeds.items()
        }


def check_plan(plan: Plan, model: bytes) -> None:
    """Raise a ValueError unless the plan, in float32, gives what the unchanged model gives."""
    frame, runner, compared = plan.frame, plan.bind("full"), False
    options = quiet_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    names = [*frame.outputs, *(name for name, _ in frame.next_states)]
    try:
        session = load_plainly(model, options)
        trials = list(_trials(frame.inputs | frame.states | frame.fixed))
        answers = [session.run(names, feeds, None) for feeds in trials]
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        raise ValueError(f"ONNX Runtime cannot run it, to check its plan: {error}") from None
    for feeds, expected in zip(trials, answers, strict=True):
        state = frame.state_of(feeds)[None]
        try:
            rows = runner.step_streams({n: feeds[n][None] for n in frame.inputs}, state, [0])
        except IndexError as error:
            raise ValueError(f"its plan fails on a trial: {error}") from None
        got = [each[0] for each in rows.values()] + frame.split_state(state[0])
        # Zero weights that keep two groups apart turn an infinity in one into NaN in the other.
        overflows = not all(np.isfinite(each).all() for each in expected)
        for name, ours, theirs in zip(names, got, expected, strict=True):
            if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
                raise ValueError(f"its plan gives {name!r} another shape or type than ONNX Runtime")
            counts = ~(np.isnan(ours) | np.isnan(theirs)) | (not overflows)
            if not _agree(np.asarray(ours)[counts], theirs[counts]):
                raise ValueError(f"its plan differs from ONNX Runtime in {name!r}")
            compared |= bool(counts.any())
    if not compared:
        raise ValueError("it gives no numbers by which to check its plan")


def _agree(ours: Array, theirs: Array) -> bool:
    if theirs.dtype != FLOAT:
        return bool((ours == theirs).all())
    largest = float(np.abs(theirs[np.isfinite(theirs)]).max(initial=0))
    return np.allclose(ours, theirs.astype(float), 0, _TOLERANCE * largest + _LEAST_TOLERANCE)
