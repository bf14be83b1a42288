"""Decides which calls of a model's sessions run as plans, and keeps those plans.

The same feeds must give the same bits on every call. So shapes are decided when they are first
seen, by counts and never by a clock, and no decision is taken back.
"""

import os
import threading
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import onnx

from seqkern import _core
from seqkern._types import Array, Precision
from seqkern.convert._onnx_graph import read_graph
from seqkern.onnx._plan.check import check_plan
from seqkern.onnx._plan.planner import Plan, walk_frame
from seqkern.onnx._plan.trace import Limits, TooLargeError
from seqkern.onnx._rewrite import spared_nodes

# A larger model waits for its weights, which a plan does not change. Plans keep the model's bytes.
MOST_PLANNED_BYTES = 16 << 20
# Past these, nothing is gained, or the first call would stall for more than about a second.
_LIMITS = Limits(nodes=5000, numbers=2**21, multiply_adds=2**24)
# Two are free, for a warm-up and then the real shapes. A plan repays its making in about a thousand
# calls, so each further one waits for that many.
_FREE_PLANS, _CALLS_PER_PLAN, _MOST_PLANS = 2, 1000, 8
# A walk that finds the shapes too large stops early, and so costs less than a plan.
_MOST_REFUSALS = 4
_MOST_SHAPES = 64  # that are remembered as unplanned; after that, no new plan is made
# What a run by nodes costs beside its layers, in nanoseconds; see `bench.compare plan_rule`.
_PER_RUN, _PER_NODE, _PER_NUMBER, _PER_MULTIPLY_ADD = 3000, 300, 0.1, 0.012
# A plan has one thread. A session's threads would at least halve a layer that takes this long.
_SHARED_NANOSECONDS = 10_000

_lock = threading.RLock()


def _renew_lock() -> None:
    """A forked child lacks the thread that may hold it."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def _describe(feeds: dict[str, Array], fixed: Collection[str] = ()) -> str:
    return ", ".join(
        f"{name} = {array.tolist()}" if name in fixed else f"{name} {array.shape}"
        for name, array in sorted(feeds.items())
    )


def estimate(plan: Plan) -> tuple[float, float]:
    """Estimate the nanoseconds of a run by the session's nodes, and by a plan."""
    frame = plan.frame
    layers = sum(ns if ns < _SHARED_NANOSECONDS else ns / 2 for ns in plan.layer_nanoseconds)
    nodes = _PER_RUN + _PER_NODE * frame.nodes + _PER_NUMBER * frame.numbers
    return layers + nodes + _PER_MULTIPLY_ADD * frame.trace.weighted_terms, plan.nanoseconds


class SessionPlans:
    """The plans of one model. `has_defaults` says whether some inputs have stored values."""

    def __init__(
        self, model: bytes, precision: Precision, spared: Collection[str], has_defaults: bool
    ) -> None:
        self._model, self._precision, self._spared = model, precision, spared
        self._has_defaults = has_defaults
        self._runners: list[_core.FrameRunner] = []
        self._unplanned: set[frozenset[Any]] = set()  # the names and shapes of their feeds
        self._planned_calls = self._refusals = 0
        self._is_open = True  # to new plans
        self.verdicts: dict[str, str] = {}

    @classmethod
    def none(cls, reason: str) -> "SessionPlans":
        plans = cls(b"", "full", (), False)
        plans._close(reason)
        return plans

    def _close(self, reason: str) -> None:
        others = "other feeds" if self.verdicts else "all feeds"
        self._is_open, self.verdicts[others] = False, f"not planned: {reason}"

    def run(self, by_nodes: Callable[..., Any], names: Any, feeds: Any, options: Any) -> Any:
        """Do what InferenceSession.run does, by a plan or else `by_nodes`."""
        if not (self._runners or self._is_open) or not isinstance(feeds, dict):
            return by_nodes(names, feeds, options)
        # Run options may stop a run, or hold an adapter that replaces stored weights.
        if options is not None and (self._has_defaults or getattr(options, "terminate", True)):
            return by_nodes(names, feeds, options)
        own = feeds if type(feeds) is dict else dict(feeds)
        for runner in self._runners:
            if runner.fits(own):
                self._planned_calls += 1
                return runner.run(names, own) or by_nodes(names, feeds, options)
        results = by_nodes(names, feeds, options)  # first, since it raises for wrong feeds
        if self._is_open and all(isinstance(array, np.ndarray) for array in own.values()):
            shapes = frozenset([(name, array.shape) for name, array in own.items()])
            if shapes not in self._unplanned:
                with _lock:
                    self._decide(shapes, own)
        # Another thread may have made the plan meanwhile.
        for runner in self._runners:
            if runner.fits(own):
                return runner.run(names, own) or results
        return results

    def _decide(self, shapes: frozenset[Any], feeds: dict[str, Array]) -> None:
        is_decided = shapes in self._unplanned or any(each.fits(feeds) for each in self._runners)
        if is_decided or not self._is_open or not all(a.dtype.isnative for a in feeds.values()):
            return
        try:
            self._add_plan({name: np.array(array) for name, array in feeds.items()})
        except TooLargeError as error:
            self._unplanned.add(shapes)
            self.verdicts[_describe(feeds)] = f"not planned: {error}"
        except (ValueError, MemoryError) as error:
            self._close(str(error) or "there is no memory for a plan")
        if len(self._runners) == _MOST_PLANS:
            self._close(f"a model has at most {_MOST_PLANS} plans")
        elif self._refusals == _MOST_REFUSALS or len(self._unplanned) == _MOST_SHAPES:
            self._close("its shapes keep changing")

    def _add_plan(self, feeds: dict[str, Array]) -> None:
        if len(self._runners) >= _FREE_PLANS + self._planned_calls // _CALLS_PER_PLAN:
            raise TooLargeError("the model's plans had not yet repaid their making")
        graph = read_graph(onnx.load_from_string(self._model))
        try:
            frame = walk_frame(graph, feeds, {}, _LIMITS, spared_nodes(graph, self._spared))
            plan = Plan(frame)
            by_nodes, by_plan = estimate(plan)
            if by_plan > by_nodes:
                raise TooLargeError("its nodes are large enough to run as fast by themselves")
        except TooLargeError:
            self._refusals += 1
            raise
        check_plan(plan, self._model)
        self._runners = [*self._runners, plan.bind(self._precision)]
        steps = len(plan.program.steps)
        self.verdicts[_describe(feeds, frame.fixed)] = (
            f"planned: {frame.nodes} nodes in {steps} steps"
        )
