"""Runs a frozen layer on prepared weights, which are made once, and again after any change."""

import threading
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from seqkern._adapter_api import Precision
from seqkern.torch._bridge import KERNEL_DTYPES, arithmetic_dtype, cast, cast_each
from seqkern.torch._internals import is_any_autocast_on, weight_names_of
from seqkern.torch._layers import LAYERS, STATE_COUNTS
from seqkern.torch._lowering import bfloat16_work, product_dtype, result_dtypes, types_agree
from seqkern.torch._operator import Handle, Inputs, Operator
from seqkern.torch._pytorch_layers import WEIGHT_KINDS
from seqkern.torch._recurrent import weights_of
from seqkern.torch._route import INFERENCE, ON_KERNELS, choose_route
from seqkern.torch._snapshot import Snapshot


class _Latest:
    """Holds the last snapshot of a layer's weights."""

    def __init__(self) -> None:
        self.snapshot: Snapshot | None = None
        self._lock = threading.RLock()

    def update(self, kind: str, directions: int, names: str, weights: list[Any]) -> Snapshot:
        """Get a snapshot of those weights: the last one, unless they have changed."""
        with self._lock:
            if self.snapshot is None or not self.snapshot.is_of(weights):
                self.snapshot = Snapshot(kind, directions, names.split(), weights, self.snapshot)
            return self.snapshot


class Prepared(Handle[_Latest]):
    """A frozen layer's precision and prepared weights. A pickle or copy has only the precision."""

    def __init__(self, precision: Precision) -> None:
        super().__init__(_Latest())
        self.precision = precision

    def __reduce__(self) -> tuple[Any, ...]:
        return Prepared, (self.precision,)


def _own_weights(layer: Any) -> list[Any]:
    """Get a layer's weights, as a Snapshot takes them."""
    if isinstance(layer, nn.RNNBase):
        return weights_of(layer)
    if isinstance(layer, nn.Linear):
        return [layer.weight, layer.bias]
    return [layer.weight_ih, layer.weight_hh, layer.bias_ih, layer.bias_hh, None]


def _describe(layer: Any) -> tuple[str, int, str]:
    """Give a Snapshot's kind, directions and names, in types that a compiled graph can hold."""
    if isinstance(layer, nn.RNNBase):
        return layer.mode.lower(), 2 if layer.bidirectional else 1, " ".join(weight_names_of(layer))
    if isinstance(layer, nn.Linear):
        return "linear", 1, "weight bias"
    kind = "lstm_cell" if isinstance(layer, nn.LSTMCell) else "gru_cell"
    return kind, 1, " ".join(WEIGHT_KINDS[:4])


def _are_stored(weights: Inputs) -> bool:
    """True if all are parameters. Pruning and weight_norm compute theirs anew for each call."""
    return all([weight is None or isinstance(weight, nn.Parameter) for weight in weights])


def can_be_prepared(layer: Any) -> bool:
    weights = _own_weights(layer)
    return _are_stored(weights) and choose_route(weights) in ON_KERNELS and types_agree(weights)


def prepare(layer: Any, precision: Precision) -> Prepared:
    """Prepare a layer's weights now, so that its first call need not."""
    prepared = Prepared(precision)
    snapshot = prepared.value.update(*_describe(layer), _own_weights(layer))
    snapshot.prepare(_precision_for_half(precision) if snapshot.is_half else precision)
    return prepared


def run_prepared(layer: Any, inputs: tuple[Any, ...], batch_first: bool) -> tuple[Any, ...] | None:
    """Run a frozen layer on x, offsets, batch_sizes and any states, as Snapshot.run does.

    None means that the call must run on the parameters.
    """
    if (prepared := layer._seqkern_prepared) is None:
        return None
    snapshot = None if is_dynamo_compiling() else prepared.value.snapshot
    if snapshot is not None and snapshot.stands_for(layer):
        # These weights have been through choose_route() before.
        weights, tensors, is_half = snapshot.weights, inputs, snapshot.is_half
    else:
        snapshot, weights = None, _own_weights(layer)
        if not _are_stored(weights):
            return None
        tensors, is_half = (*inputs, *weights), weights[0].dtype not in KERNEL_DTYPES
    precision, work, dtypes = prepared.precision, None, None
    if is_lowered := is_half or is_any_autocast_on():
        work = bfloat16_work(layer, inputs, weights, _precision_for_half(precision))
    if choose_route(tensors, work) is not INFERENCE:
        return None
    if is_lowered:
        if not types_agree([inputs[0], *inputs[3:], *weights]):
            return None
        if product_dtype(inputs[0]) not in KERNEL_DTYPES:
            precision = _precision_for_half(precision)
        dtypes, inputs = result_dtypes(layer, inputs), _widened(*inputs)
    if snapshot is not None:
        results = snapshot.run(inputs, batch_first, precision)
    else:
        options = *_describe(layer), batch_first, precision, prepared
        results = tuple(_FROZEN.call_by(INFERENCE, [*inputs, *weights], *options)) or None
    return results if dtypes is None or results is None else cast_each(results, dtypes)


def _precision_for_half(precision: Precision) -> Precision:
    """Choose the precision for a call in half precision.

    "full" becomes int16, which is more exact than half precision, and as fast.
    """
    return "int16" if precision == "full" else precision


def _widened(x: Tensor, offsets: Any, batch_sizes: Any, *states: Any) -> tuple[Any, ...]:
    """Cast x and the states to the type that the kernels compute in."""
    dtype = arithmetic_dtype(x)
    return cast(x, dtype), offsets, batch_sizes, *[cast(state, dtype) for state in states]


class _Frozen(Operator):
    """Runs a frozen layer in a compiled graph, or when its snapshot may be out of date.

    Its inputs are those of Snapshot.run and then the weights, which it prepares again if they
    changed.
    """

    name = "frozen"
    option_schema = (
        ", str kind, int directions, str names, bool batch_first, str precision, Tensor prepared"
    )

    def run(self, inputs: Inputs, save: bool, *options: Any) -> list[Tensor]:
        kind, directions, names, batch_first, precision, latest = options
        count = 3 + STATE_COUNTS.get(kind.removesuffix("_cell"), 0)
        snapshot = latest.update(kind, directions, names, list(inputs[count:]))
        return list(snapshot.run(tuple(inputs[:count]), batch_first, precision) or ())

    def _registered_run(self, tensors: Inputs, given: Inputs, save: bool, *options: Any) -> Inputs:
        if results := super()._registered_run(tensors, given, save, *options):
            return results
        found = ", ".join(f"{tuple(tensor.shape)} {tensor.dtype}" for tensor in tensors)
        raise RuntimeError(f"a frozen layer's input, states and weights do not fit: {found}")

    def empty_outputs(self, inputs: Inputs, save: bool, *options: Any) -> list[Tensor]:
        kind, directions, _, batch_first = options[:4]
        x = inputs[0]
        if kind == "linear":
            return [x.new_empty(*x.shape[:-1], inputs[3].shape[0])]
        cell = kind.removesuffix("_cell")
        weights = inputs[3 + STATE_COUNTS[cell] :]
        if cell != kind:
            return [x.new_empty(*x.shape[:-1], weights[1].shape[1]) for _ in inputs[3:-5]]
        batch_first = batch_first and x.dim() == 3
        x = x.transpose(0, 1) if batch_first else x
        y, *final = LAYERS.empty_outputs([x, *inputs[1:]], False, cell, directions)
        return [y.transpose(0, 1) if batch_first else y, *final]


_FROZEN = _Frozen()
