"""Reads an Arrow column, level by level. A column is an Array or a ChunkedArray."""

from typing import Any

import numpy as np
import pyarrow as pa

from seqkern._types import Array, Int64Array
from seqkern.ragged import Ragged, offsets_from_lengths

_VARIABLE_LISTS = pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType
_NUMBER_TYPE_IDS = frozenset(pa.from_numpy_dtype(np.dtype(code)).id for code in "?bhiqBHIQefd") | {
    pa.null().id
}
_PLAIN_TYPE_IDS = _NUMBER_TYPE_IDS | {pa.list_(pa.null(), size).id for size in (-1, 1)}
# Extension types that cannot be read as their storage: they add a shape, or its numbers are codes.
_KEEP_WRAPPED = "arrow.fixed_shape_tensor", "arrow.opaque", "pandas."


class _BadEntryError(Exception):
    """An entry of a column holds a fault, such as a null.

    As the error passes up through the levels, each sets `position` to its own entry that holds it.
    """

    def __init__(self, position: int, fault: str) -> None:
        self.position, self.fault = position, fault


def read_batch(source: Any) -> Ragged:
    """Turn a column of lists or tensors into a ragged batch, with a sequence for each entry."""
    column = source
    if not isinstance(column, pa.Array):
        column = source if isinstance(source, pa.ChunkedArray) else pa.chunked_array(source)
        chunks = [chunk for chunk in column.chunks if len(chunk)]
        column = chunks[0] if len(chunks) == 1 else column
    column, kind = _decoded(column)
    if column.null_count:
        raise ValueError(f"array[{_first_null(column)}] is null; drop or fill the nulls first")
    if isinstance(kind, pa.FixedShapeTensorType) and kind.shape:
        return _from_tensors(column)
    if isinstance(kind, pa.FixedSizeListType):
        offsets = np.arange(len(column) + 1, dtype=np.int64) * kind.list_size
        rows = _fixed_items(column, kind.list_size)
    elif isinstance(kind, _VARIABLE_LISTS):
        rows, offsets = _variable_items(column)
    else:
        raise TypeError(f"array must be one column of lists, not of {kind}")
    try:
        return Ragged(_to_array(rows), offsets)
    except _BadEntryError as bad:
        sequence = offsets.searchsorted(bad.position, side="right") - 1
        row = bad.position - offsets[sequence]
        raise ValueError(f"array[{sequence}] has {bad.fault} in row {row}") from None


def _from_tensors(column: Any) -> Ragged:
    """Make a batch in which each tensor is a sequence along its first axis."""
    try:
        tensors = _to_array(column)
    except _BadEntryError as bad:
        raise ValueError(f"array[{bad.position}] has {bad.fault}") from None
    count, length, *row_shape = tensors.shape
    offsets = np.arange(count + 1, dtype=np.int64) * length
    return Ragged(tensors.reshape(count * length, *row_shape), offsets)


def _to_array(column: Any) -> Array:
    """Convert a column to an array with one row for each entry."""
    column, kind = _decoded(column)
    if column.null_count:
        raise _BadEntryError(_first_null(column), "a null")
    if kind.id in _NUMBER_TYPE_IDS:
        return _numbers(column)
    if isinstance(kind, pa.FixedSizeListType):
        width = kind.list_size
        items = _fixed_items(column, width)
    elif isinstance(kind, _VARIABLE_LISTS):
        items, offsets = _variable_items(column)
        if len(column) == 0:  # no width to find, and an empty vector fits any
            return _to_array(items).reshape(0)
        width = _common_width(offsets)
    elif isinstance(kind, pa.FixedShapeTensorType):
        tensors = _to_array(_storage(column)).reshape(len(column), *kind.shape)
        axes = kind.permutation or range(len(kind.shape))
        return tensors.transpose(0, *(axis + 1 for axis in axes))
    else:
        raise TypeError(f"array must hold numbers, not {kind}")
    try:
        values = _to_array(items)
    except _BadEntryError as bad:
        bad.position //= width
        raise
    return values.reshape(len(column), width, *values.shape[1:])


def _numbers(column: Any) -> Array:
    if len(column) == 0 and pa.types.is_null(column.type):  # as under lists that are all empty
        return np.empty(0)
    values: Array = column.to_numpy(zero_copy_only=False)
    return values


def _fixed_items(column: Any, width: int) -> Any:
    """Return the items of all the fixed-size lists, end to end."""
    if isinstance(column, pa.Array):  # flatten() is a compute call, and several times slower
        return _part(column.values, column.offset * width, len(column) * width)
    return pa.chunked_array([chunk.flatten() for chunk in column.chunks], column.type.value_type)


def _variable_items(column: Any) -> tuple[Any, Int64Array]:
    """Return the items of all the lists end to end, and the lists' offsets into them."""
    if isinstance(column, (pa.ListArray, pa.LargeListArray)) and len(column):
        bounds = column.offsets.to_numpy()
        offsets, start = bounds.astype(np.int64), bounds.item(0)
        if start:
            offsets -= start
        return _part(column.values, start, offsets.item(-1)), offsets
    import pyarrow.compute as pc  # slow to import, and a single chunk does not need it

    return pc.list_flatten(column), offsets_from_lengths(pc.list_value_length(column).to_numpy())


def _part(array: Any, start: int, count: int) -> Any:
    return array if count == len(array) else array.slice(start, count)


def _common_width(offsets: Int64Array) -> int:
    widths = offsets[1:] - offsets[:-1]
    width = widths.item(0)
    if (others := widths != width).any():
        first = int(others.argmax())
        raise _BadEntryError(first, f"a list of width {widths[first]} after ones of width {width}")
    return width


def _decoded(column: Any) -> tuple[Any, Any]:
    """Have Arrow turn the outermost level into plain lists or numbers, and give its type."""
    kind = column.type
    if kind.id in _PLAIN_TYPE_IDS:
        return column, kind
    if pa.types.is_decimal(kind):
        return _decoded(_from_decimals(column))
    if isinstance(kind, pa.BaseExtensionType) and not kind.extension_name.startswith(_KEEP_WRAPPED):
        stored = _storage(column)
        return _decoded(stored.cast(pa.bool_()) if kind.extension_name == "arrow.bool8" else stored)
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        chunks = [_expanded(chunk) for chunk in getattr(column, "chunks", [column])]
        if len(chunks) != 1:
            return _decoded(pa.chunked_array(chunks, None if chunks else kind.value_type))
        return _decoded(chunks[0])
    return column, kind


def _from_decimals(column: Any) -> Any:
    kind = column.type
    if kind.scale > 0:
        return column.cast(pa.float64())
    try:  # Arrow casts no narrower decimal straight to integers
        return column.cast(pa.decimal256(kind.precision, kind.scale)).cast(pa.int64())
    except pa.ArrowInvalid:
        raise ValueError("array has a whole number beyond int64; cast it to float64") from None


def _expanded(array: Any) -> Any:
    """Decode a dictionary or run-end array. A cast does that for only some types of value."""
    if isinstance(array, pa.DictionaryArray):
        values, positions = array.dictionary, array.indices
    else:
        rows = np.arange(array.offset, array.offset + len(array))
        values, positions = array.values, array.run_ends.to_numpy().searchsorted(rows, "right")
    # Arrow's take() refuses run-end encoded values.
    return (_expanded(values) if pa.types.is_run_end_encoded(values.type) else values).take(
        positions
    )


def _storage(column: Any) -> Any:
    if isinstance(column, pa.Array):
        return column.storage
    return pa.chunked_array([chunk.storage for chunk in column.chunks], column.type.storage_type)


def _first_null(column: Any) -> int:
    return int(column.is_null().index(True).as_py())
