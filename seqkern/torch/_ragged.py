"""Handles ragged batches with PyTorch's own operators, where the kernels cannot serve."""

from typing import NamedTuple

import torch
from torch import Tensor

from seqkern.torch._bridge import is_tracing
from seqkern.torch._internals import assert_in_graph, is_mapped


class Packing(NamedTuple):
    """A ragged batch as a PackedSequence arranges it: by step, longest sequence first."""

    places: Tensor  # of each row among the packed rows
    batch_sizes: Tensor
    ranks: Tensor  # of each sequence, with the empty ones last


def check_offsets(offsets: Tensor) -> None:
    """Check the shape of offsets, but not their values."""
    if offsets.dim() != 1 or (not is_tracing() and offsets.shape[0] == 0):
        raise ValueError(f"offsets must have shape (sequences + 1,), not {tuple(offsets.shape)}")


def lengths_of(offsets: Tensor) -> Tensor:
    return offsets[1:] - offsets[:-1]


def sequence_of_each_row(offsets: Tensor, rows: int) -> Tensor:
    """Find the sequence that each row belongs to.

    No shape here depends on a value, so a traced or exported program takes other offsets.
    """
    valid = (offsets[0] == 0) & (offsets[-1] == rows) & (lengths_of(offsets) >= 0).all()
    if not is_tracing() and not is_mapped(valid):
        assert_in_graph(valid, "offsets must start at 0, never fall and end at the row count")
    ends = offsets[1:]
    return offsets.new_zeros(rows + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)[:-1]


def packing_of(offsets: Tensor, rows: int) -> Packing:
    offsets = offsets.cpu()
    sequences = sequence_of_each_row(offsets, rows)
    steps = torch.arange(rows, device="cpu") - offsets[sequences]
    ranks = lengths_of(offsets).argsort(descending=True, stable=True).argsort()
    sizes = steps.bincount()
    return Packing((sizes.cumsum(0) - sizes)[steps] + ranks[sequences], sizes, ranks)
