"""Decides which calls of a model's sessions run as plans, and keeps those plans.

The same feeds must give the same bits on every call. So shapes are decided when they are first
seen, by counts and never by a clock, and no decision is taken back.
"""

import os
import threading
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx

from seqkern._adapter_api import (
    Array,
    Count,
    FrameRunner,
    Precision,
    served_precision,
    shapes_of_arrays,
)
from seqkern.convert._onnx_graph import read_graph
from seqkern.onnx._accuracy import finer_of
from seqkern.onnx._plan.check import check_plan
from seqkern.onnx._plan.planner import Plan, count_rows, walk_frame
from seqkern.onnx._plan.trace import Limits
from seqkern.onnx._plan.walk import NodeError
from seqkern.onnx._rewrite import nodes_named, spared_nodes

# A larger model's time goes on reading its weights, which a plan does not speed up. The limit also
# bounds the copy of the model's bytes that is kept for planning.
MOST_PLANNED_BYTES = 16 << 20
# Past these, nothing is gained, or the first call would stall for more than about a second.
_LIMITS = Limits(nodes=5000, numbers=2**21, multiply_adds=2**24)
# Planning takes time for each number, and saves time for each node. Past this, it would not repay.
_NUMBERS_PER_FRAME, _NUMBERS_PER_NODE = 50_000, 3000
# The first two plans need not wait: one is for a warm-up, and one for the real shapes. A plan
# repays its making in about a thousand calls, so each further one waits for that many.
# _MOST_PLANS bounds memory.
_FREE_PLANS, _CALLS_PER_PLAN, _MOST_PLANS = 2, 1000, 8
# No new plan is made after this many failed tries, since each stalls a call.
_MOST_REFUSALS = 4
# Nor after this many unplanned shapes, since each must be remembered.
_MOST_SHAPES = 64
# What a run by nodes costs beside its layers, in nanoseconds; see `bench.compare plan_rule`.
_PER_RUN, _PER_NODE, _PER_NUMBER, _PER_MULTIPLY_ADD = 3000, 300, 0.1, 0.012
# A plan has one thread. A session's threads would at least halve a layer that takes this long.
_SHARED_NANOSECONDS = 15_000
# A layer takes no less time than reading its weights from the third cache.
_WEIGHTS_PER_NANOSECOND = {"full": 21, "int16": 42, "int8": 84}
_TOO_LARGE = "its nodes are large enough to run as fast by themselves"


class Rounding(NamedTuple):
    """Which nodes of a model may run in integers: those that are replaced and not spared."""

    precision: Precision = "full"
    replaced: Collection[str] = ()
    spared: Collection[str] = ()


def _describe(feeds: dict[str, Array], fixed: Collection[str] = ()) -> str:
    """Spell the feeds' shapes, or the values of the `fixed` ones, as a key of `verdicts`."""
    return ", ".join(
        f"{name} = {array.tolist()}" if name in fixed else f"{name} {array.shape}"
        for name, array in sorted(feeds.items())
    )


def estimate(plan: Plan, precision: Precision) -> tuple[float, float]:
    """Estimate the nanoseconds of a run by the session's nodes, and by a plan."""
    frame, by_plan = plan.frame, plan.nanoseconds
    by_nodes = _PER_RUN + _PER_NODE * frame.nodes + _PER_NUMBER * frame.numbers
    by_nodes += _PER_MULTIPLY_ADD * frame.trace.weighted_terms
    for binder, arithmetic in plan.layers:
        taken = served_precision(finer_of(precision, binder.coarsest))
        layer = max(arithmetic, binder.weights / _WEIGHTS_PER_NANOSECOND[taken])
        by_nodes += layer if layer < _SHARED_NANOSECONDS else layer / 2
        by_plan += layer - arithmetic
    return by_nodes, by_plan


class SessionPlans:
    """The plans of one model. `has_defaults` says whether some inputs have stored values."""

    def __init__(self, model: bytes, rounding: Rounding, has_defaults: bool) -> None:
        self._model, self._rounding, self._has_defaults = model, rounding, has_defaults
        self._runners: list[FrameRunner] = []
        self._layers: dict[Hashable, Any] = {}  # prepared weights, which the plans share
        self._unplanned: set[Hashable] = set()  # the names and shapes of their feeds
        self._planned_calls = self._refusals = 0
        self._is_open = True  # to new plans
        self._locks: dict[int, threading.RLock] = {}  # by process: a fork may leave one held
        self.verdicts: dict[str, str] = {}

    @classmethod
    def none(cls, reason: str) -> "SessionPlans":
        """Make the plans of a model that is never planned."""
        plans = cls(b"", Rounding(), False)
        plans._close(reason)
        return plans

    def _close(self, reason: str) -> None:
        """Stop making plans, and record why. Those already made go on running."""
        others = "other feeds" if self.verdicts else "all feeds"
        self._is_open, self.verdicts[others] = False, f"not planned: {reason}"

    def counts(self) -> list[Count] | None:
        """Count the rows of the plans' products by format, if there is any plan."""
        return count_rows(self._layers) if self._runners else None

    def verdict_on(self, feeds: dict[str, Array]) -> tuple[bool, str]:
        """Say whether feeds that have been run have a plan, and give the words for that."""
        for runner in self._runners:
            if runner.fits(feeds):
                return True, self.verdicts[_describe(feeds, runner.fixed_names())]
        return False, self.verdicts.get(_describe(feeds)) or [*self.verdicts.values()][-1]

    def run(self, by_nodes: Callable[..., Any], names: Any, given: Any, options: Any) -> Any:
        """Do what InferenceSession.run does, by a plan or else `by_nodes`."""
        feeds = given if type(given) is dict else isinstance(given, Mapping) and dict(given)
        # Run options may stop a run, or hold an adapter that replaces stored weights.
        needs_nodes = options is not None and (
            self._has_defaults or getattr(options, "terminate", True)
        )
        if needs_nodes or not feeds:
            return by_nodes(names, given, options)
        for runner in self._runners:
            if runner.fits(feeds):
                self._planned_calls += 1
                return runner.run(names, feeds) or by_nodes(names, given, options)
        results = by_nodes(names, given, options)  # first, since it raises for wrong feeds
        if self._is_open:
            shapes = shapes_of_arrays(feeds)
            if shapes is None:
                self.verdicts["feeds that are not arrays"] = "not planned: pass NumPy arrays"
            elif shapes not in self._unplanned:
                with self._locks.setdefault(os.getpid(), threading.RLock()):
                    self._decide(shapes, feeds)
        for runner in self._runners:  # this thread or another may have made one meanwhile
            if runner.fits(feeds):
                return runner.run(names, feeds) or results
        return results

    def _decide(self, shapes: Hashable, feeds: dict[str, Array]) -> None:
        """Make a plan for those feeds, or record for good that their shapes get none."""
        is_decided = shapes in self._unplanned or any(each.fits(feeds) for each in self._runners)
        if is_decided or not self._is_open:
            return
        reason = "the model's plans had not yet repaid their making"
        if len(self._runners) < _FREE_PLANS + self._planned_calls // _CALLS_PER_PLAN:
            try:
                self._add_plan({name: np.array(array) for name, array in feeds.items()})
                reason = ""
            except Exception as error:  # the nodes have run, so nothing may fail the call
                reason = str(error) or type(error).__name__
                self._refusals += 1
                if isinstance(error, NodeError) and all(array.size for array in feeds.values()):
                    return self._close(reason)  # other shapes are taken to fail at that node too
        if reason:
            self._unplanned.add(shapes)
            self.verdicts[_describe(feeds)] = f"not planned: {reason}"
        if len(self._runners) == _MOST_PLANS:
            self._close(f"a model has at most {_MOST_PLANS} plans")
        elif self._refusals == _MOST_REFUSALS or len(self._unplanned) == _MOST_SHAPES:
            self._close("its shapes keep changing")

    def _add_plan(self, feeds: dict[str, Array]) -> None:
        """Plan those feeds, or raise a ValueError with the reason not to."""
        graph = read_graph(onnx.load_from_string(self._model))
        for node in graph.graph.all_nodes():
            if node.op_type == "DequantizeLinear":
                raise NodeError(node, "it is quantised, for ONNX Runtime's own integer kernels")
        precision, replaced, spared = self._rounding
        rounded = nodes_named(graph, () if precision == "full" else replaced)
        rounded -= spared_nodes(graph, spared)
        frame = walk_frame(graph, feeds, {}, _LIMITS, set(graph.graph.all_nodes()) - rounded)
        if frame.trace.numbers > _NUMBERS_PER_FRAME + _NUMBERS_PER_NODE * frame.nodes:
            raise ValueError(_TOO_LARGE)
        by_nodes, by_plan = estimate(plan := Plan(frame), precision)
        if by_plan > by_nodes:
            raise ValueError(_TOO_LARGE)
        check_plan(plan, self._model)
        runner, steps = plan.bind(precision, self._layers), len(plan.program.steps)
        self.verdicts[_describe(feeds, frame.fixed)] = (
            f"planned: {frame.nodes} nodes in {steps} steps"
        )
        self._runners = [*self._runners, runner]
