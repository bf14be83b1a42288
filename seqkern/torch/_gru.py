"""The drop-in for ``torch.nn.GRU``."""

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
    offsets: _Offsets, directions: int, arrays: list[Any], training: bool
) -> tuple[tuple[Array, Array], Backward | None]:
    """`arrays` are x, h0, and then each GRU's four weights."""
    x, h0, *weights = arrays
    rows = x.size // max(1, x.shape[-1])
    # Prepared anew on every call: nothing reliably tells when a parameter has changed.
    cells = [
        _core.borrowing_cell(weights[4 * i : 4 * i + 4], i % directions == 1, rows)
        for i in range(len(weights) // 4)
    ]
    levels = [cells[first : first + directions] for first in range(0, len(cells), directions)]
    network = _core.Network(levels, True)
    if not training:
        return network.run(x, offsets, h0, None), None
    y, h, tape = _core.record(network, x, offsets, h0)

    def backward(grads: list[Array | None], needed: tuple[bool, ...]) -> Gradients:
        grad_x, grad_h0, by_cell = tape.backward(grads[0], grads[1], needed[0])
        return grad_x, grad_h0, *(gradient for four in by_cell for gradient in four)

    return (y, h), backward


class GRU(torch.nn.GRU):
    """``torch.nn.GRU`` for the CPU, with the same constructor, parameters, inputs and outputs.

    It also takes a ragged batch, as ``module(values, h0, offsets=offsets)``. `values` is then
    (rows, E), and the output has the same rows. It has no second derivative.

    Examples
    --------
    >>> import torch, seqkern.torch
    >>> gru = seqkern.torch.GRU(8, 16, num_layers=2, bidirectional=True)
    >>> y, h = gru(torch.randn(10, 8), offsets=[0, 7, 10])
    >>> y.shape, h.shape
    (torch.Size([10, 32]), torch.Size([4, 2, 16]))
    """

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        *,
        offsets: ArrayLike | Tensor | None = None,
    ) -> tuple[Any, Tensor]:
        """Run over whole sequences. D is 2 if the module is bidirectional, else 1.

        Parameters
        ----------
        input : (T, B, E), (T, E) or (rows, E) Tensor, or PackedSequence
            With ``batch_first``, (B, T, E) in place of (T, B, E).
        hx : (layers * D, B, H) Tensor, optional
            The first states, zeros by default. For a (T, E) `input`, (layers * D, H).
        offsets : (B + 1,) Tensor or array_like of int, optional
            Makes `input` the (rows, E) values of a ragged batch.

        Returns
        -------
        output : Tensor or PackedSequence
            Arranged like `input`, with rows of width D * H.
        h_n : (layers * D, B, H) Tensor, or (layers * D, H) for a (T, E) `input`

        Examples
        --------
        >>> import torch, seqkern.torch
        >>> gru = seqkern.torch.GRU(8, 16, batch_first=True)
        >>> output, h_n = gru(torch.randn(3, 5, 8), torch.zeros(1, 3, 16))
        >>> output.shape, h_n.shape
        (torch.Size([3, 5, 16]), torch.Size([1, 3, 16]))
        """
        if hx is not None and not isinstance(hx, Tensor):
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
            self._check(batch_of_one, hx[:, None] if hx is not None and hx.dim() else hx)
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

    def _check(self, input: Tensor, hx: Tensor | None, batch_sizes: Tensor | None = None) -> None:
        self.check_input(input, batch_sizes)
        if hx is not None:
            self.check_hidden_size(hx, self.get_expected_hidden_size(input, batch_sizes))

    def _drops_out(self) -> bool:
        return self.training and self.dropout > 0 and self.num_layers > 1

    def _run(self, x: Tensor, hx: Tensor | None, offsets: _Offsets) -> tuple[Tensor, Tensor]:
        directions = 2 if self.bidirectional else 1
        weights: list[Any] = []
        for names in self._all_weights:
            weights += [getattr(self, name) for name in names] + [None] * (4 - len(names))
        run = partial(differentiable, partial(_run_layers, offsets, directions), weights[0].dtype)
        if not self._drops_out():
            y, h = run(x, hx, *weights)
            return y, h
        if hx is not None and hx.shape[:1] != (self.num_layers * directions,):
            # The kernels see only a layer's slice of it.
            raise ValueError(
                f"h0 must have {self.num_layers * directions} layers, not shape {tuple(hx.shape)}"
            )
        states = []
        for first in range(0, self.num_layers * directions, directions):
            x = torch.nn.functional.dropout(x, self.dropout) if first else x
            h0 = None if hx is None else hx[first : first + directions]
            x, h = run(x, h0, *weights[4 * first : 4 * (first + directions)])
            states.append(h)
        return x, torch.cat(states)
