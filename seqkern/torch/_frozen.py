"""The layers that freeze() makes: PyTorch's, with prepared weights beside their parameters.

Each first tries the short way, for plain tensors outside any compiler. What the prepared weights
cannot serve, such as gradients or tracing, runs on the parameters.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from seqkern._types import Precision
from seqkern.torch._bridge import (
    KERNEL_DTYPES,
    as_pytorch_module,
    kernels_can_serve,
    wants_gradients,
)
from seqkern.torch._gru import GRU
from seqkern.torch._layers import STATE_COUNTS
from seqkern.torch._lstm import LSTM
from seqkern.torch._operator import Handle, Inputs
from seqkern.torch._prepared import (
    PREPARED_LAYERS,
    PREPARED_LINEAR,
    PreparedWeights,
    make_dense,
    make_stack,
)
from seqkern.torch._pytorch_layers import WEIGHT_KINDS
from seqkern.torch._recurrent import Recurrent


class Frozen(torch.nn.Module):
    _pytorch_class: ClassVar[Any]
    precision: Precision

    def prepare(self, precision: Precision) -> None:
        self.precision, names = precision, self._weight_names()
        weights = [name and getattr(self, name) for name in names]
        self._prepared = Handle(PreparedWeights(self._maker(), names, weights))

    def _weight_names(self) -> list[str | None]:
        raise NotImplementedError

    def _maker(self) -> Any:
        raise NotImplementedError

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, precision={self.precision!r}"

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        del state["_prepared"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for weight in self.parameters():
            # torch.load's memory cannot be watched for changes.
            if not weight.untyped_storage().resizable() and not weight.is_shared():  # type: ignore[no-untyped-call]
                weight.data = weight.data.clone()
        self.prepare(self.precision)

    def __prepare_scriptable__(self) -> torch.nn.Module:
        return as_pytorch_module(self, self._pytorch_class)


def _can_use_prepared(tensors: Inputs) -> bool:
    return kernels_can_serve(tensors) and not wants_gradients(tensors)


def _can_use_prepared_as_they_are(tensors: Inputs) -> bool:
    dtype = tensors[0].dtype if isinstance(tensors[0], Tensor) else None
    return (
        _can_use_prepared(tensors)
        and dtype in KERNEL_DTYPES
        and all(tensor is None or tensor.dtype == dtype for tensor in tensors)
        and not torch.is_autocast_enabled("cpu")
    )


class _FrozenLayers(Frozen, Recurrent):
    def forward(self, input: Any, hx: Any = None, *, offsets: Any = None) -> Any:
        if offsets is None and not is_dynamo_compiling() and not (self.training and self.dropout):
            result = self._prepared.value.snapshot.call_layers(
                self._parameters, input, hx, self._cell == "lstm", self.batch_first
            )
            if result is not None:
                return result
        return self._forward(input, hx, offsets)

    def _weight_names(self) -> list[str | None]:
        return [
            next((name for name in names if name.startswith(kind)), None)
            for names in self._all_weights
            for kind in WEIGHT_KINDS
        ]

    def _maker(self) -> Any:
        return partial(make_stack, self._cell, 2 if self.bidirectional else 1, self.precision)

    def _run_layers(
        self, x: Tensor, offsets: Any, batch_sizes: Any, states: Inputs, weights: Inputs
    ) -> Sequence[Tensor]:
        inputs = [x, offsets, batch_sizes, *states, *weights]
        if self._drops_out() or not _can_use_prepared(inputs):
            return super()._run_layers(x, offsets, batch_sizes, states, weights)
        directions = 2 if self.bidirectional else 1
        return PREPARED_LAYERS.on_kernels(inputs, self._cell, directions, self._prepared)


class FrozenGRU(_FrozenLayers, GRU):
    pass


class FrozenLSTM(_FrozenLayers, LSTM):
    pass


class _FrozenCell(Frozen, torch.nn.RNNCellBase):
    _cell: ClassVar[str]

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        pair = self._cell == "lstm"
        if not is_dynamo_compiling():
            result = self._prepared.value.snapshot.call_cell(self._parameters, input, hx, pair)
            if result is not None:
                return result
        count = STATE_COUNTS[self._cell]
        states = [None] * count if hx is None else list(hx) if pair else [hx]
        weights = [self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh, None]
        if not (
            _can_use_prepared_as_they_are([input, *states, *weights])
            and input.dim() in (1, 2)
            and input.shape[-1] == self.input_size
            and (hx is None or [s.shape for s in states] == [self._state_shape(input)] * count)  # type: ignore[union-attr]
        ):
            return self._pytorch_class.forward(self, input, hx)
        # One step of one layer.
        x, *first = [t if t is None else t.reshape(1, -1, t.shape[-1]) for t in (input, *states)]
        inputs = [x, None, None, *first, *weights]
        _, *final = PREPARED_LAYERS.on_kernels(inputs, self._cell, 1, self._prepared)
        final = [state.view(self._state_shape(input)) for state in final]
        return (final[0], final[1]) if pair else final[0]

    def _state_shape(self, input: Tensor) -> tuple[int, ...]:
        return *input.shape[:-1], self.hidden_size

    def _weight_names(self) -> list[str | None]:
        return [*WEIGHT_KINDS[:-1], None]

    def _maker(self) -> Any:
        return partial(make_stack, self._cell, 1, self.precision)


class FrozenGRUCell(_FrozenCell, torch.nn.GRUCell):
    _cell = "gru"
    _pytorch_class = torch.nn.GRUCell


class FrozenLSTMCell(_FrozenCell, torch.nn.LSTMCell):
    _cell = "lstm"
    _pytorch_class = torch.nn.LSTMCell


class FrozenLinear(Frozen, torch.nn.Linear):
    _pytorch_class = torch.nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        if not is_dynamo_compiling():
            result: Tensor = self._prepared.value.snapshot.call_linear(self._parameters, input)
            if result is not None:
                return result
        inputs = [input, self.weight, self.bias]
        if _can_use_prepared_as_they_are(inputs) and input.shape[-1:] == self.weight.shape[1:]:
            return PREPARED_LINEAR.on_kernels(inputs, self._prepared)[0]
        return torch.nn.functional.linear(*inputs)

    def _weight_names(self) -> list[str | None]:
        return ["weight", "bias"]

    def _maker(self) -> Any:
        return partial(make_dense, self.precision)
