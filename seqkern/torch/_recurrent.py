"""What the GRU and the LSTM share."""

from functools import partial
from typing import Any, TypeAlias

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from seqkern import _core
from seqkern._types import Array
from seqkern.torch._bridge import Backward, Gradients, as_array, differentiable

_Offsets: TypeAlias = ArrayLike | _core.Offsets | None


def _run_layers(
    cell: str, offsets: _Offsets, directions: int, arrays: list[Any], training: bool
) -> tuple[list[Array], Backward]:
    """`arrays` are x, the states, and then five weights for each layer and direction."""
    count = 2 if cell == "lstm" else 1
    call = cell, directions, arrays[1 + count :], arrays[0], offsets, arrays[1 : 1 + count]
    y, final, saved = _core.run_borrowed(*call, training)

    def backward(grads: list[Array | None], needed: tuple[bool, ...]) -> Gradients:
        assert saved is not None
        x, states, weights = _core.backward_borrowed(*call, saved, grads[0], grads[1:], needed[0])
        return x, *states, *weights

    return [y, *final], backward


class Recurrent(torch.nn.RNNBase):
    def _forward(self, input: Any, hx: Any, offsets: Any) -> tuple[Any, Any]:
        if hx is not None and not isinstance(hx[0] if self.mode == "LSTM" else hx, Tensor):
            raise TypeError(f"hx must be a Tensor, not {type(hx).__name__}; pass offsets by name")
        if isinstance(input, PackedSequence):
            if offsets is not None:
                raise ValueError("give a PackedSequence or offsets, not both")
            data, batch_sizes, order, ranks = input
            self._check(data, hx, batch_sizes)
            hx = None if hx is None else self.permute_hidden(hx, order)
            y, h = self._run(data, hx, _core.time_major_offsets(batch_sizes.numpy()))
            return PackedSequence(y, batch_sizes, order, ranks), self.permute_hidden(h, ranks)
        if offsets is not None:
            if input.dim() != 2:
                raise ValueError(
                    f"input must have shape (rows, {self.input_size}) when offsets are given, "
                    f"not {tuple(input.shape)}"
                )
            self.check_input(input[None], None)
            return self._run(input, hx, as_array(offsets))
        if input.dim() == 2:
            batch_of_one = input.unsqueeze(0 if self.batch_first else 1)
            self._check(batch_of_one, self._each(hx, lambda h: h[:, None] if h.dim() else h))
            return self._run(input, hx, None)
        if input.dim() != 3:
            raise ValueError(f"input must have 2 or 3 axes, not the shape {tuple(input.shape)}")
        self._check(input, hx)
        if self.batch_first and not self._drops_out():
            return self._run(input, hx, None)
        # PyTorch draws its dropout masks in time-major order, whatever batch_first says.
        x = input.transpose(0, 1) if self.batch_first else input
        steps, batch, _ = x.shape
        y, h = self._run(x.flatten(0, 1), hx, _core.time_major_offsets([batch] * steps))
        y = y.view(steps, batch, y.shape[1])
        return y.transpose(0, 1) if self.batch_first else y, h

    def _each(self, hx: Any, change: Any) -> Any:
        return hx if hx is None else tuple(map(change, hx)) if self.mode == "LSTM" else change(hx)

    def _check(self, input: Tensor, hx: Any, batch_sizes: Tensor | None = None) -> None:
        self.check_input(input, batch_sizes)
        if hx is not None:
            self.check_forward_args(input, hx, batch_sizes)

    def _drops_out(self) -> bool:
        return self.training and self.dropout > 0 and self.num_layers > 1

    def _run(self, x: Tensor, hx: Any, offsets: _Offsets) -> tuple[Tensor, Any]:
        directions, pair = 2 if self.bidirectional else 1, self.mode == "LSTM"
        states = [None] * (1 + pair) if hx is None else list(hx) if pair else [hx]
        weights: list[Any] = []
        for names in self._all_weights:
            found = {name.split("_l")[0]: getattr(self, name) for name in names}
            weights += map(found.get, ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"))
        kernel = partial(_run_layers, self.mode.lower(), offsets, directions)
        layers = self.num_layers * directions
        if any(h is not None and h.shape[:1] != (layers,) for h in states):
            raise ValueError(f"h0 must have {layers} layers")
        count, finals = directions if self._drops_out() else layers, []
        for first in range(0, layers, count):
            x = torch.nn.functional.dropout(x, self.dropout) if first else x
            initial = [None if h is None else h[first : first + count] for h in states]
            own = weights[5 * first : 5 * (first + count)]
            x, *final = differentiable(kernel, weights[0].dtype, x, *initial, *own)
            finals.append(final)
        joined = tuple(map(torch.cat, zip(*finals, strict=True)))
        return x, joined if pair else joined[0]
