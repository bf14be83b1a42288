"""Runs many streams of one ONNX model, a frame at a time."""

import hashlib
import os
import weakref
from collections import deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike

from seqkern._adapter_api import Array, Formats, FrameRunner, Immutable, Precision, shares_of
from seqkern.convert._onnx_files import load_model
from seqkern.convert._onnx_graph import read_graph
from seqkern.convert._shared import listing
from seqkern.onnx._options import read_feeds
from seqkern.onnx._plan.check import check_plan
from seqkern.onnx._plan.planner import Plan, count_rows, walk_frame
from seqkern.onnx._plan.trace import FLOAT, Limits
from seqkern.onnx._session import check_precision

# A model past any of these is refused within about a second. A frame of that size takes
# milliseconds, so a session, with its threads, would serve it as well.
LIMITS = Limits(nodes=20_000, numbers=2**23, multiply_adds=2**28)
# The latest few plans outlive their models, if their files are no larger than this.
_KEPT_PLANS, _KEPT_BYTES = 4, 16 << 20


@dataclass(eq=False)
class _Planned:
    """A plan, and the counts that bound its speed."""

    runner: FrameRunner
    layers: dict[Hashable, Any]
    multiply_adds: int
    weights: int


# No lock guards these: threads that race only plan a model twice.
_planned: "weakref.WeakValueDictionary[Hashable, _Planned]" = weakref.WeakValueDictionary()
_latest: deque[_Planned] = deque(maxlen=_KEPT_PLANS)


class StreamingModel(Immutable):
    """An ONNX model that takes a frame and states, planned once to run for thousands of streams.

    The whole frame runs on seqkern, in up to ``seqkern.get_num_threads()`` threads. A stream's
    results do not depend on the other streams, their number or the thread count.

    Parameters
    ----------
    model : path-like, bytes or onnx.ModelProto
    feeds : mapping of str to ndarray
        Those of one stream's first call to ONNX Runtime. They fix the shapes, the first state, and
        every input that a step leaves out.
    states : mapping of str to str
        Each state's input, and the output that replaces it. It may be empty.
    precision : {"full", "int16", "int8"}
        Of the larger products and recurrent layers.

    Raises
    ------
    ValueError
        If the model cannot be planned. It names the node and the reason.

    Examples
    --------
    >>> import onnx.parser, seqkern.onnx
    >>> model = onnx.parser.parse_model('''
    ...     <ir_version: 8, opset_import: ["": 14]>
    ...     g (float[1, 2] x, float[1, 2] sum) => (float[1, 2] y, float[1, 2] next) {
    ...         next = Add (sum, x)
    ...         y = Mul (next, next)
    ...     }''')
    >>> zeros = np.zeros((1, 2), np.float32)
    >>> squares = seqkern.onnx.StreamingModel(model, {"x": zeros, "sum": zeros}, {"sum": "next"})
    >>> states = np.tile(squares.initial_state, (1000, 1))
    >>> squares.step_streams({"x": [[1, 2], [3, 4], [1, 1]]}, states, [7, 9, 7])["y"][:, 0]
    array([[ 1.,  4.],
           [ 9., 16.],
           [ 4.,  9.]], dtype=float32)
    >>> states[7]
    array([2., 3.], dtype=float32)
    """

    __slots__ = (
        "_feeds",
        "_initial_state",
        "_model",
        "_planned",
        "_precision",
        "_runner",
        "_states",
    )

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes | onnx.ModelProto,
        feeds: Mapping[str, ArrayLike],
        states: Mapping[str, str],
        *,
        precision: Precision = "full",
    ) -> None:
        check_precision(precision)
        for name, given in ("feeds", feeds), ("states", states):
            if not isinstance(given, Mapping):
                raise TypeError(f"{name} must be a dict by input name, not {type(given).__name__}")
        proto = load_model(model)
        if not proto.HasField("graph"):
            raise ValueError("model has no graph")
        self._model, self._precision = proto.SerializeToString(), precision
        self._feeds, self._states = read_feeds(proto, dict(feeds)), dict(states)
        _check_states(proto, self._feeds, self._states)
        # Only integers and booleans can decide shapes or branches.
        arrays = [
            (name, a.dtype, a.shape, a.dtype != FLOAT and a.tobytes())
            for name, a in self._feeds.items()
        ]
        key = hashlib.sha256(self._model).digest(), precision, *self._states.items(), *arrays
        self._planned = _planned.get(key) or _planned.setdefault(key, self._plan(proto))
        if len(self._model) <= _KEPT_BYTES and self._planned not in _latest.copy():
            _latest.append(self._planned)
        self._runner = self._planned.runner.with_defaults(self._feeds)
        self._initial_state = b"".join(self._feeds[name].tobytes() for name in self._states)

    def _plan(self, proto: onnx.ModelProto) -> _Planned:
        """Plan the model, check the plan against ONNX Runtime, and prepare its weights."""
        graph = read_graph(proto)
        try:
            plan = Plan(frame := walk_frame(graph, self._feeds, self._states, LIMITS))
            check_plan(plan, self._model)
        except ValueError as error:
            raise ValueError(f"model cannot be planned: {error}") from None
        layers: dict[Hashable, Any] = {}
        return _Planned(
            plan.bind(self._precision, layers), layers, frame.trace.multiply_adds, plan.weights
        )

    @property
    def initial_state(self) -> Array:
        """A read-only float32 vector: the states in `feeds`, in the order of `states`."""
        return np.frombuffer(self._initial_state, np.float32)

    @property
    def precision(self) -> Precision:
        """The constructor's `precision`."""
        return self._precision

    def formats(self) -> Formats:
        """Give for each product the share of its rows that each format has taken, as in a session.

        Examples
        --------
        >>> import onnx.parser, seqkern.onnx
        >>> model = onnx.parser.parse_model('''
        ...     <ir_version: 8, opset_import: ["": 14]>
        ...     g (float[1] x) => (float[2] y) <float[1, 2] w = {1, 2}> { y = MatMul (x, w) }''')
        >>> seqkern.onnx.StreamingModel(model, {"x": [0]}, {}, precision="int8").formats()
        {'y': {'full': 1.0}}
        """
        return shares_of(count_rows(self._planned.layers))

    def step_streams(
        self, inputs: Mapping[str, ArrayLike], states: Array, streams: ArrayLike
    ) -> dict[str, Array]:
        """Advance some of many stored states in place, each by a frame.

        Parameters
        ----------
        inputs : mapping of str to array_like
            Each is (rows, *its shape in `feeds`), and its other axes of size 1 may be left out. An
            input that is not given has its value from `feeds` in every row.
        states : (streams, len(initial_state)) float32 ndarray
        streams : (rows,) array_like of int
            Row ``k`` advances stream ``streams[k]``. A repeated stream takes its rows in order.

        Returns
        -------
        dict of str to ndarray
            The outputs that are not states, by name, as (rows, *their shape).

        Raises
        ------
        IndexError
            If an integer is out of range for the table that it indexes, or is 2**23 or more in
            size. No state is changed then.

        Examples
        --------
        >>> import onnx.parser, seqkern.onnx
        >>> model = onnx.parser.parse_model('''
        ...     <ir_version: 8, opset_import: ["": 14]>
        ...     g (float[1] x, float[1] last) => (float[1] change, float[1] next) {
        ...         change = Sub (x, last)
        ...         next = Identity (x)
        ...     }''')
        >>> zero = np.zeros(1, np.float32)
        >>> delta = seqkern.onnx.StreamingModel(model, {"x": zero, "last": zero}, {"last": "next"})
        >>> delta.step_streams({"x": [5, 7]}, np.zeros((3, 1), np.float32), [2, 2])
        {'change': array([[5.],
               [2.]], dtype=float32)}
        """
        if type(inputs) is not dict:
            if not isinstance(inputs, Mapping):
                raise TypeError(f"inputs must be a dict by name, not {type(inputs).__name__}")
            inputs = dict(inputs)
        return self._runner.step_streams(inputs, states, streams)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "model": self._model,
            "feeds": {name: array.copy() for name, array in self._feeds.items()},
            "states": dict(self._states),
            "precision": self._precision,
        }

    def __repr__(self) -> str:
        inputs = [name for name in self._feeds if name not in self._states]
        sizes = {"inputs": inputs, "state_size": len(self.initial_state)}
        return self._describe(sizes, {"precision": self._precision})


def _check_states(model: onnx.ModelProto, feeds: dict[str, Array], states: dict[str, str]) -> None:
    """Raise unless each state is a float32 feed, and is replaced by one of the model's outputs."""
    outputs = [value.name for value in model.graph.output]
    for name, output in states.items():
        if name not in feeds:
            raise ValueError(f"states has {name!r}, which is not among the feeds {listing(feeds)}")
        if output not in outputs:
            raise ValueError(f"states has {output!r}, but the outputs are {listing(outputs)}")
        if feeds[name].dtype != FLOAT:
            raise ValueError(
                f"the state {name!r} is {feeds[name].dtype}, not float32; leave it out of states, "
                f"and pass {output!r} back as an input"
            )
