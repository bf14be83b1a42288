"""Prepares a model for a session, once for all the sessions of the same bytes."""

import hashlib
import os
import weakref
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnxruntime
from onnx.external_data_helper import ExternalDataInfo

from seqkern._adapter_api import Precision
from seqkern.convert._onnx_files import external_file, external_tensors, load_external_data
from seqkern.convert._onnx_graph import read_graph
from seqkern.onnx._editing import FIRST_IR_WITH_DEFAULTS
from seqkern.onnx._options import CPU, Effects, Probe, describe_tensors, load_plainly, quiet_options
from seqkern.onnx._rewrite import Outcome, leave_alone, rewrite
from seqkern.onnx._session_plans import MOST_PLANNED_BYTES, Rounding, SessionPlans

Source = str | bytes  # a path, or a model's bytes
# The rewritten model goes to ONNX Runtime as one message, which cannot pass 2 GiB.
_MOST_BYTES = 2_000_000_000
# A server that makes a session for each call may hold none between calls. So the latest few models
# outlive their sessions, up to a size that covers streaming models and that no process will miss.
_KEPT_MODELS, _KEPT_BYTES = 8, 64 << 20
# Hashing a small model takes as long as loading it. So up to this size its bytes are kept, looked
# up by a sample of them, and then compared in full.
_COMPARED_BYTES, _SAMPLED_BYTES = 16 << 20, 1024


class Survey:
    """What is known of a model's bytes, whatever the options."""

    def __init__(self, content: bytes, identity: bytes) -> None:
        self.identity = identity  # the bytes themselves, or a large model's hash
        model = onnx.load_from_string(content)
        if not model.HasField("graph"):
            raise ValueError("it has no graph")
        self.probe = Probe(model)
        self.locations = sorted({ExternalDataInfo(t).location for t in external_tensors(model)})


@dataclass(eq=False)
class Prepared:
    """A model as its sessions load it."""

    outcome: Outcome
    plans: SessionPlans
    size: int = 0  # of its files, in bytes
    outputs: list[Any] = field(default_factory=list)  # the tensors, as ONNX Runtime reports them


# No lock guards these: threads that race only prepare a model twice, and no fork can hang on one.
_surveys: "weakref.WeakValueDictionary[bytes, Survey]" = weakref.WeakValueDictionary()
_prepared: "weakref.WeakValueDictionary[Hashable, Prepared]" = weakref.WeakValueDictionary()
_latest: list[Prepared] = []


class Request(NamedTuple):
    """What a session asks for, apart from its model and options."""

    precision: Precision
    spared: frozenset[str]  # the nodes that stay in float32
    disabled_optimizers: frozenset[str]
    reason_to_stay: str | None  # why the model must be loaded unchanged, if it must


def prepare(
    source: Source, options: onnxruntime.SessionOptions | None, request: Request
) -> Prepared:
    """Rewrite a model, or find it rewritten already. Raises if it cannot be read."""
    if isinstance(source, str) and not os.path.isfile(source):  # a pipe can be read only once
        raise ValueError("it is not a regular file")
    if isinstance(source, str) and os.path.getsize(source) > _MOST_BYTES:
        raise ValueError("it is over 2 GB")
    content = source if isinstance(source, bytes) else Path(source).read_bytes()
    survey = _survey_of(content)
    content = survey.identity if len(content) <= _COMPARED_BYTES else content  # one copy is kept
    reason = request.reason_to_stay
    effects = Effects() if options is None or reason else survey.probe.effects_of(options)
    files: list[str] = []
    try:
        if reason or effects.supplies_files:
            raise ValueError(reason or "sess_options supplies its external weights")
        if survey.locations and isinstance(source, bytes):
            raise ValueError("it has external data, which only its path would lead to")
        files = [external_file(location, str(source)) for location in survey.locations]
        if (size := len(content) + sum(map(os.path.getsize, files))) > _MOST_BYTES:
            raise ValueError("the model and its external data are over 2 GB")
    except (OSError, ValueError) as error:
        reason, files = str(error), []
    # A model that is neither changed nor planned runs as it is, so its external data is not hashed.
    key = survey, request, effects, reason
    if prepared := _prepared.get(key):
        return _keep(prepared)
    digests = tuple(map(_digest_file, files))
    if prepared := _prepared.get((key, digests)):
        return _keep(prepared)
    model = onnx.load_from_string(content)
    if reason:
        outcome = leave_alone(read_graph(model), reason)
    else:
        if files:
            load_external_data(model, str(source))
            if digests != tuple(map(_digest_file, files)):
                raise ValueError("its external data is being written")
        changeable = _changeable_initializers(model, effects)
        reason = _reason_not_to_plan(size, effects)
        whole = model.SerializeToString() if files and not reason else content
        outcome = rewrite(read_graph(model), request.precision, request.spared, changeable)
        rounding = Rounding(request.precision, outcome.replaced, request.spared)
    plans = SessionPlans.none(reason) if reason else SessionPlans(whole, rounding, bool(changeable))
    if outcome.replaced:
        outputs = _reported_outputs(source, options, request.disabled_optimizers)
        return _keep(_prepared.setdefault((key, digests), Prepared(outcome, plans, size, outputs)))
    if not reason:
        return _keep(_prepared.setdefault((key, digests), Prepared(outcome, plans, size)))
    return _keep(_prepared.setdefault(key, Prepared(outcome, plans, len(survey.identity))))


def _reason_not_to_plan(size: int, effects: Effects) -> str | None:
    if size > MOST_PLANNED_BYTES:
        return f"a model of over {MOST_PLANNED_BYTES >> 20} MB would not gain"
    if effects.supplied:
        return f"sess_options supplies its weight {min(effects.supplied)!r}"
    return None


def _survey_of(content: bytes) -> Survey:
    """Find the survey of those bytes, or make it."""
    identity = content if len(content) <= _COMPARED_BYTES else hashlib.sha256(content).digest()
    key = identity[:: len(identity) // _SAMPLED_BYTES + 1]
    if (survey := _surveys.get(key)) and survey.identity != identity:
        key = b"twin" + hashlib.sha256(content).digest()  # its sample is another model's
        survey = _surveys.get(key)
    if survey is None:
        survey = _surveys[key] = Survey(content, identity)
    return survey


def _digest_file(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _keep(prepared: Prepared) -> Prepared:
    """Hold a model among the latest, so that it outlives its sessions, and return it."""
    if prepared.size <= _KEPT_BYTES:
        kept = [*(each for each in _latest.copy() if each is not prepared), prepared][
            -_KEPT_MODELS:
        ]
        while sum(each.size for each in kept) > _KEPT_BYTES:
            del kept[0]
        _latest[:] = kept
    return prepared


def _changeable_initializers(model: onnx.ModelProto, effects: Effects) -> dict[str, str]:
    """Name the initializers that may take another value than the file's, each with the reason."""
    graph = model.graph
    stored = {t.name for t in (*graph.initializer, *(s.values for s in graph.sparse_initializer))}
    fed = {value.name for value in graph.input if model.ir_version >= FIRST_IR_WITH_DEFAULTS}
    return {
        name: f"its weight {name!r} is also a graph input, which any run may override; "
        "remove it from the graph's inputs"
        for name in fed & stored
    } | {name: f"sess_options supplies its weight {name!r}" for name in effects.supplied}


def _reported_outputs(
    source: Source, options: onnxruntime.SessionOptions | None, disabled: frozenset[str]
) -> list[Any]:
    """Ask ONNX Runtime for the original's outputs: it infers no shape through our nodes.

    That also raises for a model that it finds malformed, which a rewrite might hide.
    """
    try:
        original = load_plainly(source, quiet_options(options), ready=False)
    except Exception:  # the copy lacks the program's own custom operators
        if options is None:
            raise
        original = load_plainly(source, options, ready=False)
    with suppress(Exception):  # it has no kernel for some nodes that seqkern runs
        original.initialize_session([CPU], [{}], set(disabled))
    tensors = {v.name: v for v in original.outputs_meta if v.type.startswith("tensor(")}
    return describe_tensors(list(tensors.values()))
