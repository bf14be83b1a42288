"""Ragged batches from Arrow list columns."""

from typing import Any

import numpy as np

from seqkern._types import Array
from seqkern.ragged import Ragged, offsets_from_lengths


def from_arrow(array: Any) -> Ragged:
    """Turn an Arrow list column into a ragged batch. It needs the ``pyarrow`` package.

    Parameters
    ----------
    array : pyarrow.Array, pyarrow.ChunkedArray or a column that exports Arrow, such as Polars'
        One list per sequence, whose rows are numbers or fixed-size lists of them. It may be a
        slice. Nulls are refused.

    Returns
    -------
    values : (rows, ...) ndarray
        For a single chunk, a read-only view of Arrow's memory. Booleans are always copied.
    offsets : (B + 1,) int64 ndarray

    Examples
    --------
    >>> import pyarrow as pa
    >>> sk.from_arrow(pa.array([[9], [1, 2, 3], [], [4]])[1:])
    Ragged(values=array([1, 2, 3, 4]), offsets=array([0, 3, 3, 4]))
    """
    if not (hasattr(array, "__arrow_c_stream__") or hasattr(array, "__arrow_c_array__")):
        raise TypeError(
            f"array must be an Arrow column, not {type(array).__name__}; for lists, use concat"
        )
    import pyarrow as pa
    import pyarrow.compute as pc

    column = array if isinstance(array, pa.Array) else pa.chunked_array(array)
    row_shape = _row_shape(column.type)
    if column.null_count:
        raise ValueError(f"array[{_first_null(column)}] is null; drop or fill the nulls first")
    if isinstance(column, pa.ListArray | pa.LargeListArray) and len(column):
        bounds = column.offsets.to_numpy()
        offsets = np.subtract(bounds, bounds[0], dtype=np.int64)
    else:
        offsets = offsets_from_lengths(pc.list_value_length(column).to_numpy())
    flat = column
    for depth in range(1 + len(row_shape)):
        flat = pc.list_flatten(flat)
        if flat.null_count:
            row = _first_null(flat) // np.prod(row_shape[:depth], dtype=int)
            sequence = np.searchsorted(offsets, row, side="right") - 1
            raise ValueError(f"array[{sequence}] has a null in row {row - offsets[sequence]}")
    chunks = [chunk for chunk in getattr(flat, "chunks", [flat]) if len(chunk)]
    # Lists that are all empty have Arrow's null type.
    chunks = chunks or [pa.array([], pa.float64() if pa.types.is_null(flat.type) else flat.type)]
    parts = [chunk.to_numpy(zero_copy_only=False) for chunk in chunks]
    values: Array = parts[0] if len(parts) == 1 else np.concatenate(parts)
    return Ragged(values.reshape(offsets[-1], *row_shape), offsets)


def _first_null(column: Any) -> int:
    return int(column.is_null().index(True).as_py())


def _row_shape(column_type: Any) -> list[int]:
    """The shape of one row of a sequence. It refuses a type that is no ragged batch."""
    import pyarrow as pa

    lists = pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType
    if not isinstance(column_type, (*lists, pa.FixedSizeListType)):
        raise TypeError(f"array must be one column of lists, not of {column_type}")
    shape, entry = [], column_type.value_type
    while isinstance(entry, pa.FixedSizeListType):
        shape.append(entry.list_size)
        entry = entry.value_type
    if isinstance(entry, lists):
        raise TypeError(
            f"array has type {column_type}, whose rows may differ in width; fix it with "
            "array.cast(pa.large_list(pa.list_(pa.float32(), width)))"
        )
    kinds = pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_null
    if not any(is_kind(entry) for is_kind in kinds):
        raise TypeError(f"array must hold numbers, not {entry}")
    return shape
