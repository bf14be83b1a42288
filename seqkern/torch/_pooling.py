"""Provides pooling and the sequence softmax under autograd."""

from collections.abc import Sequence
from typing import Any, get_args

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from seqkern import pooling
from seqkern.pooling import PoolMode
from seqkern.torch._arrays import as_arrays
from seqkern.torch._bridge import arithmetic_dtype, as_indices, cast, check_float, is_tracing
from seqkern.torch._operator import Inputs, Operator, can_be_sparse
from seqkern.torch._ragged import check_offsets, lengths_of, sequence_of_each_row


def _along_rows(column: Tensor, like: Tensor) -> Tensor:
    """Reshape one number per row so that it broadcasts against `like`."""
    return column.reshape(-1, *[1] * (like.dim() - 1)) if like.dim() > 1 else column


def _reduce(rows: Tensor, sequences: Tensor, count: int, how: str, initial: float) -> Tensor:
    """Reduce rows into `count` results. `sequences` says which result each row belongs to."""
    result = rows.new_full((count, *rows.shape[1:]), initial)
    index = _along_rows(sequences, rows).expand_as(rows)
    if how == "sum":
        return result.scatter_add(0, index, rows)
    return result.scatter_reduce(0, index, rows, how)


class _Pool(Operator):
    """Pools each sequence. Its inputs are values, offsets, weights and index."""

    name = "sequence_pool"
    option_schema = ", bool sparse, str mode"

    def run(self, inputs: Inputs, save: bool, *options: Any) -> list[Tensor]:
        values, offsets, weights, index = as_arrays(inputs)
        pooled = pooling.sequence_pool(values, offsets, options[1], weights=weights, index=index)
        return [torch.from_numpy(pooled)]

    def empty_outputs(self, inputs: Inputs, save: bool, *options: Any) -> list[Tensor]:
        return [inputs[0].new_empty(inputs[1].shape[0] - 1, *inputs[0].shape[1:])]

    def gradients(
        self, arrays: Inputs, saved: Inputs, grads: Inputs, needed: Sequence[bool], *options: Any
    ) -> Sequence[Any]:
        (values, offsets, weights, index), (sparse, mode) = arrays, options
        found = pooling.sequence_pool_grad(
            grads[0], values, offsets, mode, weights=weights, index=index, sparse=sparse
        )
        return found.values, None, found.weights

    def in_pytorch(self, inputs: Inputs, *options: Any) -> list[Tensor]:
        (rows, offsets, weights, index), (sparse, mode) = inputs, options
        offsets, count = offsets.to(rows.device), offsets.shape[0] - 1
        if index is not None:
            index = index.to(rows.device).flatten()
            if can_be_sparse(sparse) and rows.dim() == 2:
                rows = torch.nn.functional.embedding(index, rows, sparse=True)
            else:
                rows = rows.index_select(0, index)
        sequences = sequence_of_each_row(offsets, rows.shape[0])
        if mode == "max":
            return [_first_maxima(rows, sequences, count)]
        rows = rows if weights is None else rows * _along_rows(weights.flatten(), rows)
        sums = _reduce(rows, sequences, count, "sum", 0)
        return [sums if mode == "sum" else sums / _along_rows(lengths_of(offsets).clamp(1), rows)]


def _first_maxima(rows: Tensor, sequences: Tensor, count: int) -> Tensor:
    """Take each sequence's maximum from the first row that has it.

    PyTorch's own maximum would share the gradient among ties.
    """
    best = _reduce(rows.detach(), sequences, count, "amax", -torch.inf)
    # Counted from the end, so that 0 is free to stand for the zeros of an empty sequence.
    places = _along_rows(torch.arange(rows.shape[0], 0, -1, device=rows.device), rows)
    is_best = (rows == best[sequences]) | rows.isnan()
    first = _reduce(places * is_best, sequences, count, "amax", 0)
    return torch.cat([rows.new_zeros(1, *rows.shape[1:]), rows.flip(0)]).gather(0, first)


class _Softmax(Operator):
    """Computes a softmax down each sequence. Its inputs are scores and offsets."""

    name = "sequence_softmax"
    reads_results = True

    def run(self, inputs: Inputs, save: bool, *options: Any) -> list[Tensor]:
        return [torch.from_numpy(pooling.sequence_softmax(*as_arrays(inputs)))]

    def empty_outputs(self, inputs: Inputs, save: bool, *options: Any) -> list[Tensor]:
        return [inputs[0].new_empty(inputs[0].shape)]

    def gradients(
        self, arrays: Inputs, saved: Inputs, grads: Inputs, needed: Sequence[bool], *options: Any
    ) -> Sequence[Any]:
        return [pooling.sequence_softmax_grad(grads[0], saved[0], arrays[1])]

    def in_pytorch(self, inputs: Inputs, *options: Any) -> list[Tensor]:
        scores, offsets = inputs
        count = offsets.shape[0] - 1
        sequences = sequence_of_each_row(offsets.to(scores.device), scores.shape[0])
        best = _reduce(scores.detach(), sequences, count, "amax", -torch.inf)
        odds = (scores - best[sequences]).exp()
        return [odds / _reduce(odds, sequences, count, "sum", 0)[sequences]]


_POOL, _SOFTMAX = _Pool(), _Softmax()
_MODES = get_args(PoolMode)


def _read_batch(rows: Tensor, name: str, offsets: Any) -> tuple[Tensor, Tensor]:
    check_float(rows, name)
    if rows.dim() == 0:
        raise ValueError(f"{name} must have shape (rows, ...), not ()")
    offsets = as_indices(offsets, "offsets")
    check_offsets(offsets)
    return cast(rows, arithmetic_dtype(rows)), offsets


def sequence_pool(
    values: Tensor,
    offsets: Tensor | ArrayLike,
    mode: PoolMode = "sum",
    *,
    weights: Tensor | None = None,
    index: Tensor | ArrayLike | None = None,
    sparse: bool = False,
) -> Tensor:
    """Reduce each sequence's rows to one, as `seqkern.sequence_pool` does, under autograd.

    Parameters
    ----------
    values : (rows, ...) Tensor
    offsets : (B + 1,) Tensor or array_like of int
    mode : {"sum", "mean", "max"}
        A tied maximum sends its gradient to the first row.
    weights : (rows,) or (rows, 1) Tensor, optional
        A factor for each row of a sum, such as its attention.
    index : (rows,) Tensor or array_like of int, optional
        Makes an embedding bag: `values` is a table, and row ``k`` is ``values[index[k]]``.
    sparse : bool
        Give that table a sparse gradient.

    Returns
    -------
    (B, ...) Tensor
        Of the type of `values`, with zeros for an empty sequence.

    Examples
    --------
    >>> import torch, seqkern.torch
    >>> seqkern.torch.sequence_pool(torch.tensor([1.0, 2.0, 4.0]), [0, 2, 2, 3], "mean")
    tensor([1.5000, 0.0000, 4.0000])
    """
    rows, offsets = _read_batch(values, "values", offsets)
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {_MODES}, not {mode!r}")
    if index is not None:
        index = as_indices(index, "index", IndexError)
    elif sparse:
        raise ValueError("sparse needs an index")
    if weights is not None:
        if mode != "sum":
            raise ValueError(f"weights need the mode 'sum', not {mode!r}")
        check_float(weights, "weights")
        count = (rows if index is None else index).shape[:1]
        if not is_tracing() and weights.shape != count and weights.shape != (*count, 1):
            raise ValueError(f"weights must have shape {tuple(count)}, not {tuple(weights.shape)}")
    inputs = [rows, offsets, cast(weights, rows.dtype), index]
    pooled: Tensor = cast(_POOL.call_sparse(inputs, sparse, mode)[0], values.dtype)
    return pooled


def sequence_softmax(scores: Tensor, offsets: Tensor | ArrayLike) -> Tensor:
    """Compute a softmax down each sequence's rows, as `seqkern.sequence_softmax`, under autograd.

    Parameters
    ----------
    scores : (rows, ...) Tensor
    offsets : (B + 1,) Tensor or array_like of int

    Returns
    -------
    Tensor
        Of the shape and type of `scores`.

    Examples
    --------
    >>> import torch, seqkern.torch
    >>> seqkern.torch.sequence_softmax(torch.tensor([1.0, 1.0, 7.0]), [0, 2, 3])
    tensor([0.5000, 0.5000, 1.0000])
    """
    probs: Tensor = cast(_SOFTMAX(_read_batch(scores, "scores", offsets))[0], scores.dtype)
    return probs
