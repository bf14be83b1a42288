"""Ragged batches: building them, taking them apart and rearranging their rows.

A ragged batch is two arrays. ``values`` holds the rows of all sequences end to end, and sequence
``i`` owns ``values[offsets[i]:offsets[i + 1]]``. These functions only copy, so they take any dtype
that holds no Python objects.
"""

from collections.abc import Iterable
from typing import NamedTuple

from numpy.typing import ArrayLike

from seqkern import _core
from seqkern._types import Array, Int64Array


class Ragged(NamedTuple):
    """The rows of all sequences, and the B + 1 boundaries between them."""

    values: Array
    offsets: Int64Array


class TimeMajor(NamedTuple):
    """Rows grouped by time step, the boundaries of the steps, and the sequences' order in each."""

    values: Array
    step_offsets: Int64Array
    order: Int64Array


def concat(sequences: Iterable[ArrayLike]) -> Ragged:
    """Join sequences into one ragged batch.

    Parameters
    ----------
    sequences : iterable of array_like, each (length, ...)
        All with the same row shape. An empty list takes the shape and dtype of the others. A
        pandas column of nested lists will do; `from_arrow` is quicker for Arrow and Polars.

    Returns
    -------
    values : (rows, ...) ndarray
    offsets : (B + 1,) int64 ndarray

    Examples
    --------
    >>> sk.concat([[1, 2, 3], [], [4]])
    Ragged(values=array([1, 2, 3, 4]), offsets=array([0, 3, 3, 4]))
    """
    return Ragged(*_core.concat(sequences))


def split(values: ArrayLike, offsets: ArrayLike) -> list[Array]:
    """Take a ragged batch apart, without copying.

    Parameters
    ----------
    values : (rows, ...) array_like
    offsets : (B + 1,) array_like of int

    Returns
    -------
    list of ndarray
        B views of `values`.

    Examples
    --------
    >>> sk.split([1, 2, 3, 4], [0, 3, 4])
    [array([1, 2, 3]), array([4])]
    """
    return _core.split(values, offsets)


def offsets_from_lengths(lengths: ArrayLike) -> Int64Array:
    """Turn sequence lengths into offsets.

    Parameters
    ----------
    lengths : (B,) array_like of whole numbers

    Returns
    -------
    (B + 1,) int64 ndarray

    Examples
    --------
    >>> sk.offsets_from_lengths([3, 0, 1])
    array([0, 3, 3, 4])
    """
    return _core.offsets_from_lengths(lengths)


def pad(values: ArrayLike, offsets: ArrayLike, fill: ArrayLike = 0) -> Array:
    """Copy a ragged batch into a rectangular array.

    Parameters
    ----------
    values : (rows, ...) array_like
    offsets : (B + 1,) array_like of int
    fill : scalar
        What follows each sequence. It must fit the dtype of `values`. For text, 0 means "".

    Returns
    -------
    (B, longest, ...) ndarray

    Examples
    --------
    >>> sk.pad([1, 2, 3, 4], [0, 3, 4], fill=-1)
    array([[ 1,  2,  3],
           [ 4, -1, -1]])
    """
    return _core.pad(values, offsets, fill)


def unpad(
    padded: ArrayLike, lengths: ArrayLike | None = None, *, mask: ArrayLike | None = None
) -> Ragged:
    """Copy the rows of a padded array that are not padding into a ragged batch.

    Parameters
    ----------
    padded : (B, steps, ...) array_like
    lengths : (B,) array_like of whole numbers, optional
        Keep the first ``lengths[i]`` rows of ``padded[i]``.
    mask : (B, steps) array_like, optional
        In place of `lengths`: true or 1 on the rows to keep, wherever the padding lies.

    Returns
    -------
    values : (rows, ...) ndarray
    offsets : (B + 1,) int64 ndarray

    Examples
    --------
    >>> sk.unpad([[1, 2, 3], [4, 0, 0]], [3, 1])
    Ragged(values=array([1, 2, 3, 4]), offsets=array([0, 3, 4]))
    >>> sk.unpad([[1, 2, 3], [0, 0, 4]], mask=[[1, 1, 1], [0, 0, 1]])
    Ragged(values=array([1, 2, 3, 4]), offsets=array([0, 3, 4]))
    """
    return Ragged(*_core.unpad(padded, lengths, mask))


def sequence_reverse(x: ArrayLike, offsets: ArrayLike, *, out: Array | None = None) -> Array:
    """Reverse the rows of each sequence. This operation is its own gradient.

    Parameters
    ----------
    x : (rows, ...) array_like
    offsets : (B + 1,) array_like of int
    out : ndarray, optional
        Receives the result. It must not overlap `x`.

    Returns
    -------
    (rows, ...) ndarray

    Examples
    --------
    >>> sk.sequence_reverse([1, 2, 3, 4, 5], [0, 3, 5])
    array([3, 2, 1, 5, 4])
    """
    return _core.sequence_reverse(x, offsets, out)


def to_time_major(x: ArrayLike, offsets: ArrayLike) -> TimeMajor:
    """Group rows by time step, longest sequence first, as PyTorch's ``PackedSequence`` does.

    Sequences of equal length keep their order. seqkern's own GRU does not need this layout.

    Parameters
    ----------
    x : (rows, ...) array_like
    offsets : (B + 1,) array_like of int

    Returns
    -------
    values : (rows, ...) ndarray
    step_offsets : (longest + 1,) int64 ndarray
        ``values[step_offsets[t]:step_offsets[t + 1]]`` is row ``t`` of each sequence that has one.
    order : (B,) int64 ndarray
        The sequences from longest to shortest.

    Examples
    --------
    >>> sk.to_time_major([10, 20, 21, 22], [0, 1, 4])
    TimeMajor(values=array([20, 10, 21, 22]), step_offsets=array([0, 2, 3, 4]), order=array([1, 0]))
    """
    return TimeMajor(*_core.transpose_batch(x, "x", offsets, True))


def from_time_major(values: ArrayLike, offsets: ArrayLike) -> Array:
    """Undo `to_time_major`.

    Parameters
    ----------
    values : (rows, ...) array_like
        Time-major rows, of any width.
    offsets : (B + 1,) array_like of int
        The offsets of the original batch, not the step offsets.

    Returns
    -------
    (rows, ...) ndarray

    Examples
    --------
    >>> sk.from_time_major([20, 10, 21, 22], [0, 1, 4])
    array([10, 20, 21, 22])
    """
    return _core.transpose_batch(values, "values", offsets, False)[0]
