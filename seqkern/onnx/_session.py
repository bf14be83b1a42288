"""Defines the session, which has ONNX Runtime load a rewritten model in the original's place."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import onnx
import onnxruntime
from onnxruntime.capi import onnxruntime_inference_collection

from seqkern._adapter_api import Formats, Precision, counts_of, shares_of
from seqkern.convert._shared import listing
from seqkern.dense import Dense
from seqkern.onnx._library import POOL_THREADS
from seqkern.onnx._options import pool_threads, reason_to_stay, register_operators
from seqkern.onnx._prepared import Prepared, Request, prepare
from seqkern.onnx._rewrite import Outcome
from seqkern.onnx._session_plans import SessionPlans

# From its own module, since programs put other things in place of onnxruntime.InferenceSession.
PlainSession: Any = onnxruntime_inference_collection.InferenceSession
# What a stack adds to a weight's name. A node's two directions count as one.
_DIRECTION = re.compile(r"(?<=\.weight_..)_l0(_reverse)?$")


def check_precision(precision: Precision) -> None:
    """Raise for an unknown precision, as a layer would, even if no node will use it."""
    Dense([[0.0]], precision=precision)


class InferenceSession(PlainSession):  # type: ignore[misc]
    """An ``onnxruntime.InferenceSession`` whose GRU and LSTM nodes run on seqkern.

    So do its stored matrix products and 1-D convolutions, where that is faster. Every other node is
    ONNX Runtime's. seqkern's nodes run on the session's own threads, and never take the GIL. A
    small model, such as a frame of a denoiser, runs wholly on seqkern, as one plan. Sessions of the
    same model share their prepared weights and their plans.

    Parameters
    ----------
    path_or_bytes : path-like, bytes or onnx.ModelProto
        It is not changed.
    sess_options, providers, provider_options, **options
        As for ONNX Runtime.
    precision : {"full", "int16", "int8"}
        Of the replaced nodes. The integer precisions are faster and approximate, and need no
        calibration.
    full_precision : collection of str
        The names of nodes that stay in float32, whatever `precision` is.

    Examples
    --------
    >>> import onnx.parser, seqkern.onnx
    >>> model = onnx.parser.parse_model('''
    ...     <ir_version: 8, opset_import: ["": 14]>
    ...     g (float[T, B, 1] x) => (float[T, 1, B, 1] y)
    ...     <float[1, 3, 1] w = {1, 2, 3}> { y = GRU <hidden_size = 1> (x, w, w) }''')
    >>> session = seqkern.onnx.InferenceSession(model)
    >>> session.replaced, session.skipped
    (['y'], {})
    >>> session.run(None, {"x": np.ones((5, 2, 1), np.float32)})[0].shape
    (5, 1, 2, 1)
    """

    # Other packages subclass the session, so these names must be unlike theirs.
    _seqkern_precision: Precision = "full"
    _seqkern_spared: frozenset[str] = frozenset()
    _seqkern_plans = SessionPlans.none("the session has no model yet")
    _seqkern_prepared = Prepared(Outcome(), _seqkern_plans)

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | onnx.ModelProto,
        sess_options: onnxruntime.SessionOptions | None = None,
        providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        precision: Precision = "full",
        full_precision: Collection[str] = (),
        **options: Any,
    ) -> None:
        check_precision(precision)
        spared = frozenset(full_precision)
        if isinstance(full_precision, str) or not all(isinstance(name, str) for name in spared):
            raise TypeError(f"full_precision must be a list of nodes' names: {full_precision!r}")
        self._seqkern_precision, self._seqkern_spared = precision, spared
        if isinstance(path_or_bytes, onnx.ModelProto):
            path_or_bytes = path_or_bytes.SerializeToString()
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **options)
        names = self._seqkern_prepared.outcome.names
        if names is not None and (unknown := spared - names):
            raise ValueError(f"full_precision: the model has no node {listing(sorted(unknown))}")

    @property
    def replaced(self) -> list[str]:
        """The names of the nodes that run on seqkern. An unnamed node goes by its first output."""
        return list(self._seqkern_prepared.outcome.replaced)

    @property
    def skipped(self) -> dict[str, str]:
        """Why each recurrent node that stays with ONNX Runtime does so, by name."""
        return dict(self._seqkern_prepared.outcome.skipped)

    @property
    def plans(self) -> dict[str, str]:
        """Whether :meth:`run` plans the feeds that it has seen, and if not why, by their shapes."""
        return dict(self._seqkern_plans.verdicts)

    def formats(self) -> Formats:
        """Give for each product on seqkern the share of its rows that each format has taken.

        A product goes by its node's name, and a recurrent node's two by their weights after that.
        In a plan, nodes with equal weights count as the first of them. The counts are of all
        sessions that share the model's weights.

        Examples
        --------
        >>> import onnx.parser, seqkern.onnx
        >>> session = seqkern.onnx.InferenceSession(onnx.parser.parse_model('''
        ...     <ir_version: 8, opset_import: ["": 14]>
        ...     g (float[T, B, 1] x) => (float[T, 1, B, 1] y)
        ...     <float[1, 3, 1] w = {1, 2, 3}> { y = GRU <hidden_size = 1> (x, w, w) }'''))
        >>> session.formats()["y.weight_hh"]
        {'full': 1.0}
        """
        engines = self._seqkern_prepared.outcome.engines.items()
        counts = (count for name, own in engines for each in own for count in counts_of(name, each))
        by_nodes = [(_DIRECTION.sub("", name), first, taken) for name, first, taken in counts]
        if (planned := self._seqkern_plans.counts()) is None:
            return shares_of(by_nodes)
        return shares_of(planned + [count for count in by_nodes if any(count[2].values())])

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        """As ONNX Runtime's. A small model runs as one plan, made when its shapes are first seen.

        Examples
        --------
        >>> import onnx.parser, seqkern.onnx
        >>> session = seqkern.onnx.InferenceSession(onnx.parser.parse_model('''
        ...     <ir_version: 8, opset_import: ["": 14]>
        ...     g (float[N] x) => (float[N] y) { square = Mul (x, x)  y = Add (square, x) }'''))
        >>> session.run(None, {"x": np.float32([1, 2, 3])})
        [array([ 2.,  6., 12.], dtype=float32)]
        >>> session.plans
        {'x (3,)': 'planned: 2 nodes in 3 steps'}
        """
        return self._seqkern_plans.run(super().run, output_names, input_feed, run_options)

    def _create_inference_session(self, *arguments: Any, **named: Any) -> None:
        """Load the model. ONNX Runtime calls this at first, and whenever the providers change."""
        load_rewritten(self, super()._create_inference_session, *arguments, **named)


def load_rewritten(
    session: Any,
    load: Callable[..., None],
    providers: Any,
    provider_options: Any,
    disabled_optimizers: Any = None,
) -> None:
    """Have ONNX Runtime's `load` read the rewritten model, while the session shows the original.

    If nothing is replaced, or the rewrite fails, it reads the original.
    """
    path, content, options = session._model_path, session._model_bytes, session._sess_options
    chosen = options or onnxruntime.SessionOptions()
    try:
        request = Request(
            session._seqkern_precision,
            getattr(session, "_seqkern_spared", frozenset()),
            frozenset(disabled_optimizers or ()),
            reason_to_stay(chosen, providers or ()),
        )
        prepared = prepare(os.fsdecode(path) if path else content, options, request)
        if prepared.outcome.replaced:
            register_operators(chosen)
            session._model_path, session._model_bytes = None, prepared.outcome.model
            session._sess_options = chosen
            token = POOL_THREADS.set(pool_threads(chosen))
            try:
                load(providers, provider_options, disabled_optimizers)
            finally:
                POOL_THREADS.reset(token)
                session._model_path, session._model_bytes = path, content
    except Exception as error:  # ONNX Runtime has its own errors, and a format of its own
        session._sess_options = options
        reason = f"seqkern cannot read it: {error}"
        prepared = Prepared(Outcome(skipped={"model": reason}), SessionPlans.none(reason))
    if not prepared.outcome.replaced:
        load(providers, provider_options, disabled_optimizers)
    reported = {output.name: output for output in prepared.outputs}
    session._outputs_meta = [reported.get(each.name, each) for each in session._outputs_meta]
    session._seqkern_prepared, session._seqkern_plans = prepared, prepared.plans
    if chosen.enable_profiling:
        session._seqkern_plans = SessionPlans.none("a profile has to show the nodes")
