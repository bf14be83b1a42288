"""Puts seqkern's session under packages that make ONNX Runtime's themselves.

Those packages may have imported or subclassed the class already, so no name is rebound. The class's
own methods are wrapped. A plain session becomes one of seqkern's. One of a subclass keeps its
class, on which its package may rely, and only loads its model as seqkern's does.
"""

import functools
from contextlib import AbstractContextManager, suppress
from types import MappingProxyType
from typing import Any

from seqkern._adapter_api import Precision
from seqkern.onnx._session import InferenceSession, PlainSession, check_precision, load_rewritten

_NO_PLANS: Any = MappingProxyType({})
_active: list["_Installation"] = []  # the last one gives the precision


class _Installation(AbstractContextManager[None]):
    """One call of install(), which lasts until a ``with`` statement on it ends."""

    def __init__(self, precision: Precision) -> None:
        self.precision = precision

    def __enter__(self) -> None:
        return None

    def __exit__(self, *error: object) -> None:
        with suppress(ValueError):  # it was left before
            _active.remove(self)


def install(precision: Precision = "full") -> AbstractContextManager[None]:
    """Make every ``onnxruntime.InferenceSession`` that the process creates from now on seqkern's.

    That includes the sessions of other packages, and of their subclasses, whenever they were
    imported. Sessions that exist already stay as they are. Used in a ``with`` statement, it is
    undone on leaving, and the sessions made meanwhile stay seqkern's.

    Parameters
    ----------
    precision : {"full", "int16", "int8"}
        As for :class:`InferenceSession`.

    Examples
    --------
    >>> import onnx.parser, onnxruntime, seqkern.onnx
    >>> model = onnx.parser.parse_model('''
    ...     <ir_version: 8, opset_import: ["": 14]>
    ...     g (float[T, B, 1] x) => (float[T, 1, B, 1] y)
    ...     <float[1, 3, 1] w = {1, 2, 3}> { y = GRU <hidden_size = 1> (x, w, w) }''')
    >>> with seqkern.onnx.install():
    ...     session = onnxruntime.InferenceSession(model.SerializeToString())
    >>> session.replaced
    ['y']
    """
    check_precision(precision)
    _wrap_plain_session()
    _active.append(installation := _Installation(precision))
    return installation


@functools.cache
def _wrap_plain_session() -> None:
    """Wrap the methods of ONNX Runtime's session, once and for good.

    They are never unwrapped, since another package may wrap ours in turn. With no installation
    active, a new session behaves as a plain one.
    """
    plain_init, plain_create = PlainSession.__init__, PlainSession._create_inference_session
    plain_run = PlainSession.run

    @functools.wraps(plain_init)
    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        if (latest := _active[-1:]) and not isinstance(self, InferenceSession):
            if type(self) is PlainSession:
                self.__class__ = InferenceSession
            self._seqkern_precision = latest[0].precision
        plain_init(self, *arguments, **options)

    @functools.wraps(plain_create)
    def _create_inference_session(self: Any, *arguments: Any, **named: Any) -> None:
        if isinstance(self, InferenceSession) or "_seqkern_precision" not in vars(self):
            return plain_create(self, *arguments, **named)  # type: ignore[no-any-return]
        before = vars(self).get("_seqkern_prepared", InferenceSession._seqkern_prepared).outcome
        load_rewritten(self, functools.partial(plain_create, self), *arguments, **named)
        # Add `replaced`, `skipped` and `plans`, unless the subclass has its own of those names.
        for name, kind in ("replaced", list), ("skipped", dict):
            ours = kind(getattr(before, name))
            if not hasattr(type(self), name) and vars(self).get(name, ours) == ours:
                vars(self)[name] = kind(getattr(self._seqkern_prepared.outcome, name))
        is_ours = isinstance(vars(self).get("plans", _NO_PLANS), MappingProxyType)
        if is_ours and not hasattr(type(self), "plans"):
            vars(self)["plans"] = MappingProxyType(self._seqkern_plans.verdicts)

    @functools.wraps(plain_run)
    def run(self: Any, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        if isinstance(self, InferenceSession) or "_seqkern_plans" not in vars(self):
            return plain_run(self, output_names, input_feed, run_options)
        by_nodes = functools.partial(plain_run, self)
        return self._seqkern_plans.run(by_nodes, output_names, input_feed, run_options)

    PlainSession.__init__, PlainSession.run = __init__, run
    PlainSession._create_inference_session = _create_inference_session
