"""Binds the rearrangements of a ragged batch: splitting, reversal, padding, time-major order."""

import numpy as np

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t
from numpy cimport PyArray_BYTES

from seqkern._bind.indexing import gather
from seqkern._bind.offsets import offsets_from_lengths

from seqkern._bind.arguments cimport (
    as_array,
    as_plain,
    data_of,
    entry,
    int64_data,
    is_blank,
    is_native,
    is_plain,
    release_gil_for,
    shape_of,
    take_gil,
)
from seqkern._bind.offsets cimport Offsets, as_rows, read_offsets, shape_with_rows
from seqkern._bind.results cimport (
    FRESH_BYTES,
    INT64,
    Shape,
    bytes_from,
    check_apart,
    extend,
    new_array,
    new_vector,
    new_zeros_if_free,
    output,
)
from seqkern._engine.ragged cimport layout
from seqkern._engine.ragged.batch cimport ragged_batch, sort_longest_first
from seqkern._engine.ragged.layout cimport Mask, Padding, Rearrangement

cnp.import_array()

# Bytes of a repeated fill value to copy at a time: a page, which stays in the first cache.
cdef Py_ssize_t FILL_BYTES = 4096
# Strided rows this wide are cheaper to read in place than to pack first and then move.
cdef Py_ssize_t WIDE_ROW_BYTES = 256


cdef inline Rearrangement rearrangement(
    Offsets offsets, ndarray source, int row_axis, ndarray target
) noexcept:
    return Rearrangement(batch=offsets.batch, row_bytes=bytes_from(source, row_axis),
                         source=PyArray_BYTES(source), target=PyArray_BYTES(target))


cdef inline bint has_wide_strided_rows(ndarray array) except -1:
    return not is_plain(array) and is_native(array) and bytes_from(array, 1) >= WIDE_ROW_BYTES


cdef inline void* release_gil_to_fill(ndarray target, Py_ssize_t sequences) noexcept:
    return release_gil_for(cnp.PyArray_NBYTES(target) / 16.0 + 4.0 * sequences)


def split(values, offsets):
    cdef ndarray rows = as_rows(values, "values")
    cdef Offsets bounds = read_offsets(offsets, rows.shape[0], "values")
    cdef const int64_t* at = bounds.batch.offsets
    return [rows[at[i]:at[i + 1]] for i in range(bounds.batch.sequences)]


def sequence_reverse(x, offsets, out):
    cdef ndarray given = as_rows(x, "x")
    if out is None and has_wide_strided_rows(given):
        return gather(given, sequence_reverse(np.arange(given.shape[0]), offsets, None), 0, None)
    cdef Offsets bounds = read_offsets(offsets, given.shape[0], "x")
    cdef ndarray source = as_plain(given)
    cdef Shape shape
    shape_with_rows(&shape, source.shape[0], source, 1)
    cdef ndarray target = output(out, &shape, source.descr)
    check_apart(target, "out", given, "x")
    check_apart(target, "out", bounds.given, "offsets")
    cdef Rearrangement job = rearrangement(bounds, source, 1, target)
    cdef void* python = release_gil_to_fill(target, job.batch.sequences)
    layout.reverse(&job)
    take_gil(python)
    return target if out is None else out


cdef ndarray repeated_fill(fill, ndarray values):
    """Repeat `fill` in the type of `values` to FILL_BYTES. Return None if its bytes are all zero.
    """
    if type(fill) is int and fill == 0:
        return None
    dtype = values.dtype
    cdef ndarray wanted = np.asarray(fill) if type(fill) is int else as_array(fill, "fill")
    if wanted.ndim:
        raise ValueError(f"fill must be a scalar, not of shape {shape_of(wanted)}")
    strict = dtype.kind in "fc" and type(fill) is not int
    try:
        with np.errstate(all="raise", under="ignore"):
            item = wanted.astype(dtype, casting="same_kind" if strict else "unsafe")
        held = dtype.kind in "fc" or item == wanted or (item != item and wanted != wanted)
    except (TypeError, ValueError, ArithmeticError):
        held = False
    if not held:
        raise ValueError(f"fill = {fill!r} does not fit the values' dtype, {dtype}")
    return np.full(1 + FILL_BYTES // dtype.itemsize, item) if any(item.tobytes()) else None


def pad(values, offsets, fill):
    cdef ndarray source = as_rows(values, "values")
    cdef Offsets bounds = read_offsets(offsets, source.shape[0], "values")
    cdef Padding job
    job.columns = 0
    if source.ndim == 2 and has_wide_strided_rows(source):
        job.columns = source.shape[1]
        job.row_stride, job.column_stride = source.strides[0], source.strides[1]
    else:
        source = as_plain(source)
    cdef ndarray filler = repeated_fill(fill, source)
    job.fill, job.fill_bytes = data_of(filler), 0 if filler is None else cnp.PyArray_NBYTES(filler)
    cdef Shape shape
    shape.ndim, shape.dims[0], shape.dims[1] = 2, bounds.batch.sequences, bounds.batch.longest
    extend(&shape, source.shape + 1, source.ndim - 1)
    cdef ndarray target = new_zeros_if_free(&shape, source.descr)
    job.zeroed = cnp.PyArray_NBYTES(target) >= FRESH_BYTES
    job.copy = rearrangement(bounds, source, 1, target)
    cdef void* python = release_gil_to_fill(target, bounds.batch.sequences)
    layout.pad(&job)
    take_gil(python)
    return target


def unpad(padded, lengths, mask):
    if (lengths is None) == (mask is None):
        raise TypeError("unpad needs either lengths or mask, and not both")
    cdef ndarray source = as_array(padded, "padded")
    if is_blank(source):
        source = source.reshape(0, 0)
    if source.ndim < 2:
        raise ValueError(f"padded must have shape (sequences, steps, ...), not {shape_of(source)}")
    if mask is not None:
        return keep_masked(source, read_mask(mask, source))
    if getattr(lengths, "ndim", 1) == 2:
        raise ValueError(f"lengths must have shape (sequences,), not {tuple(lengths.shape)}; "
                         "pass a mask as mask=")
    offsets = offsets_from_lengths(lengths)
    cdef Offsets bounds = read_offsets(offsets, offsets[len(offsets) - 1], "values")
    cdef Py_ssize_t width = source.shape[1]
    if bounds.batch.sequences != source.shape[0]:
        raise ValueError(f"lengths has {bounds.batch.sequences} entries, "
                         f"but padded has {source.shape[0]} sequences")
    if bounds.batch.longest > width:
        found = np.diff(offsets)
        raise ValueError(f"{entry(found, 'lengths', np.argmax(found > width))} "
                         f"exceeds the {width} steps of padded")
    source = as_plain(source)
    cdef Shape shape
    shape_with_rows(&shape, bounds.batch.rows, source, 2)
    cdef ndarray target = new_array(&shape, source.descr)
    cdef Rearrangement job = rearrangement(bounds, source, 2, target)
    cdef void* python = release_gil_to_fill(target, job.batch.sequences)
    layout.unpad(&job, width)
    take_gil(python)
    return target, offsets


cdef ndarray read_mask(mask, ndarray padded):
    """Check a mask, and return a private, contiguous copy whose bytes are 0 and 1."""
    cdef ndarray given = as_array(mask, "mask")
    if is_blank(given) and padded.shape[0] == 0:
        given = given.reshape(0, padded.shape[1])
    if not (given.ndim == 2 and cnp.PyArray_CompareLists(given.shape, padded.shape, 2)):
        raise ValueError(f"mask must have shape {shape_of(padded)[:2]}, the sequences and steps of "
                         f"padded, not {shape_of(given)}")
    if cnp.PyArray_ISBOOL(given):  # through bytes, since a view can hold a True that is not 1
        return given.view(np.uint8).astype(np.bool_, "C")
    if not cnp.PyArray_ISNUMBER(given) or cnp.PyArray_ISCOMPLEX(given):
        raise TypeError(f"mask must hold booleans or real numbers, not {given.dtype}")
    cdef ndarray keep = given.astype(np.bool_, "C")
    if np.count_nonzero(keep) != np.count_nonzero(given == 1):
        raise ValueError("mask must be 1 on the rows to keep and 0 on padding, "
                         f"but {entry(given, 'mask', np.argmax(keep != given))}")
    return keep


cdef tuple keep_masked(ndarray padded, ndarray keep):
    """Copy each run of rows that `keep` marks, and return (values, offsets)."""
    cdef ndarray source = as_plain(padded), offsets = new_vector(keep.shape[0] + 1, INT64)
    cdef Mask mask = Mask(
        keep=<const uint8_t*>PyArray_BYTES(keep), sequences=keep.shape[0], steps=keep.shape[1]
    )
    cdef void* python = release_gil_to_fill(keep, mask.sequences)
    cdef Py_ssize_t runs = layout.count_runs(&mask)
    take_gil(python)
    cdef ndarray starts = new_vector(runs, INT64), bounds = new_vector(runs + 1, INT64)
    cdef const char** start_data = <const char**>PyArray_BYTES(starts)
    cdef const char* source_data = PyArray_BYTES(source)
    cdef int64_t* bound_data = int64_data(bounds)
    cdef int64_t* offset_data = int64_data(offsets)
    cdef Py_ssize_t row_bytes = bytes_from(source, 2)
    python = release_gil_to_fill(keep, runs)
    layout.find_runs(&mask, source_data, row_bytes, start_data, bound_data, offset_data)
    take_gil(python)
    return join_pieces(start_data, ragged_batch(bound_data, runs, 0), source, 2), offsets


cdef ndarray join_pieces(const char** starts, Batch pieces, ndarray like, int row_axis):
    """Copy runs of rows end to end into a new array.

    Run i begins at starts[i] and is as long as sequence i of `pieces`. A row has the dtype of
    `like`, and its axes from `row_axis` on.
    """
    cdef Shape shape
    shape_with_rows(&shape, pieces.rows, like, row_axis)
    cdef Rearrangement job = Rearrangement(
        batch=pieces, row_bytes=bytes_from(like, row_axis), source=NULL, target=NULL
    )
    cdef ndarray values = new_array(&shape, like.descr)
    job.target = PyArray_BYTES(values)
    cdef void* python = release_gil_to_fill(values, pieces.sequences)
    layout.concatenate(&job, starts)
    take_gil(python)
    return values


def transpose_batch(values, str name, offsets, bint to_time_major):
    """Move rows into or out of the time-major layout. Return (values, step_offsets, order)."""
    cdef ndarray source = as_rows(values, name)
    if has_wide_strided_rows(source):
        rows, *rest = transpose_batch(np.arange(source.shape[0]), name, offsets, to_time_major)
        return gather(source, rows, 0, None), *rest
    cdef Offsets bounds = read_offsets(offsets, source.shape[0], name)
    source = as_plain(source)
    cdef Shape shape
    shape_with_rows(&shape, source.shape[0], source, 1)
    cdef ndarray target = new_array(&shape, source.descr)
    cdef ndarray steps = new_vector(bounds.batch.longest + 1, INT64)
    cdef ndarray order = new_vector(bounds.batch.sequences, INT64)
    cdef ndarray spare = new_vector(bounds.batch.sequences, INT64)
    cdef Rearrangement job = rearrangement(bounds, source, 1, target)
    cdef int64_t* order_data = int64_data(order)
    cdef int64_t* spare_data = int64_data(spare)
    cdef int64_t* step_data = int64_data(steps)
    cdef void* python = release_gil_to_fill(target, job.batch.sequences + job.batch.longest)
    sort_longest_first(&job.batch, order_data, spare_data)
    layout.find_steps(&job.batch, order_data, step_data)
    layout.transpose(&job, order_data, step_data, to_time_major)
    take_gil(python)
    return target, steps, order
