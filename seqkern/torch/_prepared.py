"""Weights that are prepared once, and again whenever they change."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqkern._types import Precision
from seqkern.dense import Dense
from seqkern.recurrent import GRU, LSTM, GRUStack, LSTMStack
from seqkern.torch._bridge import arithmetic_dtype, cast
from seqkern.torch._eager import Snapshot, as_array, as_arrays
from seqkern.torch._layers import Layers, row_layout, split_inputs
from seqkern.torch._operator import Inputs, Operator
from seqkern.torch._pytorch_layers import WEIGHT_KINDS


def make_stack(cell: str, directions: int, precision: Precision, arrays: Inputs) -> Any:
    kinds: Any = (LSTM, LSTMStack) if cell == "lstm" else (GRU, GRUStack)
    count, layers = len(WEIGHT_KINDS), []
    for i in range(len(arrays) // count):
        own = zip(WEIGHT_KINDS, arrays[i * count : (i + 1) * count], strict=True)
        weights = {kind: array for kind, array in own if array is not None}
        reverse = i % directions == 1
        layers.append(kinds[0](**weights, reverse=reverse, precision=precision, batch_first=False))
    return kinds[1](layers if directions == 1 else zip(layers[::2], layers[1::2], strict=True))


def make_dense(precision: Precision, arrays: Inputs) -> Dense:
    return Dense(arrays[0], arrays[1], precision=precision)


class PreparedWeights:
    """`make` turns arrays into a model. `names` are the parameters', or None where one lacks."""

    def __init__(
        self, make: Callable[[Inputs], Any], names: list[str | None], weights: Inputs
    ) -> None:
        self._make, self._names, self._lock = make, names, threading.Lock()
        self.snapshot = self._watch(self._model_from(weights), list(weights))

    def model_for(self, weights: Inputs) -> Any:
        weights, snapshot = list(weights), self.snapshot
        if snapshot.is_of(weights):
            return snapshot.model
        with self._lock, torch.no_grad():
            snapshot = self.snapshot
            same = all(map(_are_equal, weights, snapshot.copies))
            if not same or snapshot.watched or all(map(_can_watch, weights)):
                model = snapshot.model if same else self._model_from(weights)
                self.snapshot = self._watch(model, weights)
            return self.snapshot.model

    def _model_from(self, weights: Inputs) -> Any:
        return self._make(as_arrays([cast(w, arithmetic_dtype(weights[0])) for w in weights]))

    def _watch(self, model: Any, weights: list[Any]) -> Snapshot:
        watched = all(map(_can_watch, weights))
        clone = torch._lazy_clone if watched else torch.clone
        copies = [weight if weight is None else clone(weight.detach()) for weight in weights]
        engine = model._bound if isinstance(model, Dense) else model._network
        return Snapshot(model, engine, self._names, weights, copies, watched)


def _can_watch(weight: Tensor | None) -> bool:
    """Not if NumPy, a file or another process may write to its memory behind PyTorch's back."""
    return weight is None or (weight.untyped_storage().resizable() and not weight.is_shared())  # type: ignore[no-untyped-call]


def _are_equal(weight: Any, copy: Any) -> bool:
    if weight is None or copy is None or weight.dtype != copy.dtype:
        return weight is copy
    if _can_watch(weight) or weight.dtype != torch.float32:
        return torch.equal(weight, copy)
    # Several times quicker, but it counts as a write.
    return np.array_equal(as_array(weight), as_array(copy))


class PreparedLayers(Layers):
    """For inference only. The weights may be of any float type."""

    name = "prepared_layers"
    option_schema = ", str cell, int directions, Tensor prepared"

    def run(self, inputs: Inputs, save: bool, *options: Any) -> list[Tensor]:
        cell, _, prepared = options
        x, offsets, batch_sizes, states, weights = split_inputs(inputs, cell)
        layout, first = row_layout(as_array(offsets), as_array(batch_sizes)), as_arrays(states)
        state = first[0] if cell == "gru" or first[0] is None else tuple(first)
        y, final = prepared.model_for(weights)(as_array(x), layout, state)
        results = [y, final] if cell == "gru" else [y, *final]
        return [cast(torch.from_numpy(result), x.dtype) for result in results]


class PreparedLinear(Operator):
    """For inference only. Its inputs are x, weight and bias."""

    name = "prepared_linear"
    option_schema = ", Tensor prepared"

    def run(self, inputs: Inputs, save: bool, *options: Any) -> list[Tensor]:
        y = options[0].model_for(inputs[1:])(as_array(inputs[0]))
        return [cast(torch.from_numpy(y), inputs[0].dtype)]

    def empty_outputs(self, inputs: Inputs, save: bool, *options: Any) -> list[Tensor]:
        return [inputs[0].new_empty(*inputs[0].shape[:-1], inputs[1].shape[0])]


PREPARED_LAYERS, PREPARED_LINEAR = PreparedLayers(), PreparedLinear()
