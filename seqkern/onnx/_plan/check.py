"""Checks a new plan against ONNX Runtime, on seeded noise."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnxruntime

from seqkern._adapter_api import Array, FrameRunner
from seqkern.onnx._options import load_plainly, quiet_options
from seqkern.onnx._plan.planner import Frame, Plan
from seqkern.onnx._plan.trace import FLOAT

# A share of an output's largest number. Rounding stays far below, and a misread operator far above.
_TOLERANCE = 1e-3
# ONNX Runtime's sigmoid and tanh are about this far off near their limits.
_LEAST_TOLERANCE = 1e-6


def _trials(feeds: Mapping[str, Array], integers: Collection[str]) -> Iterator[dict[str, Array]]:
    """Yield feeds of positive noise, which roots and logarithms can take, and then of both signs.

    The `integers` get small random values, since a warm-up's are often all zero. Other integer and
    boolean feeds keep theirs.
    """
    rng = np.random.default_rng(0)
    for low in 0.1, -1:
        floats = {n: rng.uniform(low, 1, a.shape) for n, a in feeds.items() if a.dtype == FLOAT}
        drawn = floats | {name: rng.integers(3, size=feeds[name].shape) for name in integers}
        yield {name: np.asarray(drawn.get(name, a), a.dtype) for name, a in feeds.items()}


def _results(
    frame: Frame, runner: FrameRunner, session: Any, feeds: dict[str, Array]
) -> list[tuple[str, Array, Array]]:
    """Run both, and give each output's name, the plan's numbers and ONNX Runtime's."""
    names, state = [*frame.outputs, *dict(frame.next_states)], frame.state_of(feeds)[None]
    expected = session.run(names, feeds, None)
    rows = runner.step_streams({name: feeds[name][None] for name in frame.inputs}, state, [0])
    got = {name: each[0, ...] for name, each in rows.items()}
    got.update(
        zip((name for name, _ in frame.next_states), frame.split_state(state[0]), strict=True)
    )
    return [(name, got[name], theirs) for name, theirs in zip(names, expected, strict=True)]


def check_plan(plan: Plan, model: bytes) -> None:
    """Raise a ValueError unless the plan, in float32, gives what the unchanged model gives."""
    frame, runner = plan.frame, plan.bind("full")
    trials: list[list[tuple[str, Array, Array]]] = []
    given = frame.inputs | frame.states | frame.fixed
    options = quiet_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    try:
        session = load_plainly(model, options)
        integers = [name for name, array in frame.inputs.items() if array.dtype != FLOAT]
        for varied in [integers, []] if integers else [[]]:
            with suppress(Exception):  # noise can put an index out of range
                for feeds in _trials(given, varied):
                    trials.append(_results(frame, runner, session, feeds))
        trials = trials or [_results(frame, runner, session, given)]
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        raise ValueError(f"its plan cannot be checked, since a trial fails: {error}") from None
    if not any(np.isfinite(theirs).any() for trial in trials for *_, theirs in trial):
        raise ValueError("it gives no numbers by which to check its plan")
    for results in zip(*trials, strict=True):
        if not _agree([(ours, theirs) for _, ours, theirs in results]):
            raise ValueError(f"its plan differs from ONNX Runtime in {results[0][0]!r}")


def _agree(trials: list[tuple[Array, Array]]) -> bool:
    """True if the plan and ONNX Runtime agree on one output, over all trials.

    Runtimes differ in how far a NaN spreads, so places with a NaN are not compared. Such a place
    fails only if, in every trial, the plan gives NaN there and ONNX Runtime does not.
    """
    ours, theirs = trials[0]
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if theirs.dtype != FLOAT:  # only in the first trial, since an integer hides a NaN
        return bool((ours == theirs).all())
    for ours, theirs in trials:
        is_number = ~(np.isnan(ours) | np.isnan(theirs))
        largest = float(np.abs(theirs[np.isfinite(theirs)]).max(initial=0))
        tolerance = _TOLERANCE * largest + _LEAST_TOLERANCE
        if not np.allclose(ours[is_number], theirs[is_number].astype(float), 0, tolerance):
            return False
    return not np.all([np.isnan(ours) & ~np.isnan(theirs) for ours, theirs in trials], 0).any()
