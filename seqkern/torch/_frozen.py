"""Defines the layers that freeze() makes: PyTorch's, with prepared weights beside the parameters.

What the prepared weights cannot serve, such as gradients or tracing, runs on the parameters.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from seqkern._adapter_api import Precision
from seqkern.torch._bridge import as_indices
from seqkern.torch._gru import GRU
from seqkern.torch._lstm import LSTM
from seqkern.torch._prepared import Prepared, run_prepared
from seqkern.torch._ragged import check_offsets
from seqkern.torch._recurrent import drops_out, join_packed, sort_states
from seqkern.torch._subclasses import Replacement


class _PrecisionOf:
    """Gives a frozen layer's `precision`. Unlike a property, it lets a subclass set its own."""

    def __get__(self, layer: "Frozen | None", kind: type) -> Any:
        return self if layer is None else _precision_of(layer)


def _precision_of(layer: "Frozen") -> Precision:
    return layer._seqkern_prepared.precision if layer._seqkern_prepared else "full"


class Frozen(Replacement):
    """The base of every frozen layer."""

    # This is None in a layer that freeze() never saw, such as one that a subclass's own code has
    # built. Its prefix avoids a clash with a subclass's attributes.
    _seqkern_prepared: Prepared | None = None
    precision: Precision = _PrecisionOf()  # type: ignore[assignment]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, precision={_precision_of(self)!r}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "precision" in state and "_seqkern_prepared" not in state:  # a pickle of format 2
            state["_seqkern_prepared"] = Prepared(state.pop("precision"))
        super().__setstate__(state)  # type: ignore[no-untyped-call]


def _pair_in(hx: Any) -> Any:
    """Unpack an LSTM's `hx` into (h, c). Return None for any other form, for PyTorch to refuse."""
    if hx is None:
        return None, None
    is_pair = isinstance(hx, (tuple, list)) and len(hx) == 2 and hx[0] is not None
    return tuple(hx) if is_pair else None


class _FrozenLayers(Frozen, nn.RNNBase):
    def forward(self, input: Any, hx: Any = None, *, offsets: Any = None) -> Any:
        states = (hx,) if self.mode == "GRU" else _pair_in(hx)
        if states is not None and not (self.training and drops_out(self)):
            if type(input) is Tensor or not isinstance(input, PackedSequence):
                if offsets is not None:
                    check_offsets(offsets := as_indices(offsets, "offsets"))
                results = run_prepared(self, (input, offsets, None, *states), self.batch_first)
                if results is not None:
                    return results if len(results) == 2 else (results[0], results[1:])
            elif offsets is None:
                inputs = input.data, None, input.batch_sizes, *sort_states(input, states)
                if (results := run_prepared(self, inputs, False)) is not None:
                    return join_packed(input, results)
        return super().forward(input, hx, offsets=offsets)


class FrozenGRU(_FrozenLayers, GRU):
    pass


class FrozenLSTM(_FrozenLayers, LSTM):
    pass


class FrozenGRUCell(Frozen, nn.GRUCell):
    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        results = run_prepared(self, (input, None, None, hx), False)
        return super().forward(input, hx) if results is None else results[0]


class FrozenLSTMCell(Frozen, nn.LSTMCell):
    def forward(self, input: Tensor, hx: Any = None) -> tuple[Tensor, Tensor]:
        states = _pair_in(hx)
        results = states and run_prepared(self, (input, None, None, *states), False)
        return super().forward(input, hx) if results is None else results


class FrozenLinear(Frozen, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        results = run_prepared(self, (input, None, None), False)
        return super().forward(input) if results is None else results[0]
