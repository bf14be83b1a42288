"""Provides the drop-in for ``torch.nn.LSTM``."""

from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from seqkern.torch._recurrent import run_recurrent
from seqkern.torch._subclasses import Replacement


class LSTM(Replacement, torch.nn.LSTM):
    """``torch.nn.LSTM`` for the CPU, with the same constructor, parameters, inputs and outputs.

    It also takes a ragged batch, as ``module(values, (h0, c0), offsets=offsets)``.

    Examples
    --------
    >>> import torch, seqkern.torch
    >>> lstm = seqkern.torch.LSTM(8, 16, proj_size=4)
    >>> y, (h, c) = lstm(torch.randn(10, 8), offsets=[0, 7, 10])
    >>> y.shape, h.shape, c.shape
    (torch.Size([10, 4]), torch.Size([1, 2, 4]), torch.Size([1, 2, 16]))
    """

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: tuple[Tensor, Tensor] | None = None,
        *,
        offsets: ArrayLike | Tensor | None = None,
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
        """Run over whole sequences, as `GRU.forward` does, with a pair (h, c) for each state.

        Examples
        --------
        >>> import torch, seqkern.torch
        >>> output, (h_n, c_n) = seqkern.torch.LSTM(8, 16)(torch.randn(5, 3, 8))
        >>> output.shape, c_n.shape
        (torch.Size([5, 3, 16]), torch.Size([1, 3, 16]))
        """
        result = run_recurrent(self, input, hx, offsets)
        return super().forward(input, hx) if result is None else result
