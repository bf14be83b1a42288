"""Provides the drop-in for ``torch.nn.GRU``."""

from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from seqkern.torch._recurrent import run_recurrent
from seqkern.torch._subclasses import Replacement


class GRU(Replacement, torch.nn.GRU):
    """``torch.nn.GRU`` for the CPU, with the same constructor, parameters, inputs and outputs.

    It also takes a ragged batch, as ``module(values, h0, offsets=offsets)``. `values` is then
    (rows, E), and the output has the same rows.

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
        result = run_recurrent(self, input, hx, offsets)
        return super().forward(input, hx) if result is None else result
