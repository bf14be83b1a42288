"""Ragged batches from Arrow list columns."""

import functools
from collections.abc import Callable
from typing import Any

from seqkern.ragged import Ragged


def from_arrow(array: Any) -> Ragged:
    """Turn an Arrow list column into a ragged batch. It needs the ``pyarrow`` package.

    Parameters
    ----------
    array : pyarrow.Array, pyarrow.ChunkedArray or a column that exports Arrow, such as Polars'
        One list per sequence, whose rows are numbers, lists of one width, or fixed-shape tensors.
        It may be a slice, and in any encoding. Decimals become float64, or int64 if they have no
        fraction digits. Nulls are refused.

    Returns
    -------
    values : (rows, ...) ndarray
        For a single chunk, a read-only view of Arrow's memory. Booleans and encoded columns are
        always copied.
    offsets : (B + 1,) int64 ndarray

    Examples
    --------
    >>> import pyarrow as pa
    >>> sk.from_arrow(pa.array([[9], [1, 2, 3], [], [4]])[1:])
    Ragged(values=array([1, 2, 3, 4]), offsets=array([0, 3, 3, 4]))
    """
    if not (hasattr(array, "__arrow_c_array__") or hasattr(array, "__arrow_c_stream__")):
        raise TypeError(
            f"array must be an Arrow column, not {type(array).__name__}; for lists, use concat"
        )
    return _reader()(array)


@functools.cache
def _reader() -> Callable[[Any], Ragged]:
    from seqkern._arrow_columns import read_batch  # it imports pyarrow, which is optional

    return read_batch
