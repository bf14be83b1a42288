"""Reads the offsets or lengths that say where a ragged batch's sequences lie."""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from seqkern._bind.arguments cimport as_array, as_integers, entry, indices_of, int64_data, shape_of
from seqkern._bind.results cimport INT64, append, extend, new_vector
from seqkern._engine.ragged.batch cimport measure_offsets, sum_lengths

cnp.import_array()


@cython.final
cdef class Offsets:
    """Checked offsets. They are a private copy, so no later change can mislead a loop."""


cdef ndarray as_counts(ndarray array, value, str name):
    """Convert `array`, which was made from `value`, to integer counts of rows.

    They may be whole floats, such as the sums of a mask, unless so large as to have been rounded.
    """
    if not cnp.PyArray_ISFLOAT(array) or cnp.PyArray_SIZE(array) == 0:
        return as_integers(array, name, ValueError)
    # A bfloat16 tensor has become float32 by now.
    dtype = getattr(value, "dtype", array.dtype)
    exact = 2.0 ** (8 if "bfloat16" in str(dtype) else min(np.finfo(array.dtype).nmant + 1, 53))
    array = array.astype(np.float64)
    if (fractions := array != np.floor(array)).any():
        raise TypeError(f"{name} must hold integers, but {entry(array, name, fractions.argmax())}")
    if (rounded := abs(array) >= exact).any():
        raise ValueError(f"{entry(array, name, rounded.argmax())} may have been rounded, since "
                         f"{dtype} skips whole numbers past {exact:.0f}; count in integers")
    return array.astype(INT64)


cdef Offsets read_offsets(offsets, Py_ssize_t rows, str values_name):
    cdef Offsets result = Offsets.__new__(Offsets)
    result.given = as_array(offsets, "offsets", ValueError)
    cdef ndarray given = as_counts(result.given, offsets, "offsets")
    if given.ndim != 1 or given.shape[0] == 0:
        raise ValueError(f"offsets must have shape (sequences + 1,), not {shape_of(given)}")
    result.array = new_vector(given.shape[0], INT64)
    cdef int64_t* copy = int64_data(result.array)
    cdef Py_ssize_t fall = measure_offsets(indices_of(given), given.shape[0], copy, &result.batch)
    if copy[0] != 0:
        raise ValueError(f"offsets must start at 0, but offsets[0] = {copy[0]}; "
                         "for lengths, use offsets_from_lengths")
    if fall >= 0:
        raise ValueError(f"offsets must not fall, but offsets[{fall}] = {copy[fall]} "
                         f"follows {copy[fall - 1]}")
    if result.batch.rows != rows:
        raise ValueError(f"offsets must end at len({values_name}) = {rows}, "
                         f"but offsets[{result.batch.sequences}] = {result.batch.rows}")
    return result


cdef ndarray as_rows(values, str name):
    cdef ndarray array = as_array(values, name)
    if array.ndim == 0:
        raise ValueError(f"{name} must have an axis of rows, but is the scalar {array}")
    return array


cdef int shape_with_rows(Shape* shape, Py_ssize_t rows, ndarray like, int row_axis) except -1:
    """Set `shape` to `rows`, followed by the axes of `like` from `row_axis` on."""
    shape.ndim = 0
    append(shape, rows)
    return extend(shape, like.shape + row_axis, like.ndim - row_axis)


def offsets_from_lengths(lengths):
    cdef ndarray given = as_counts(as_array(lengths, "lengths", ValueError), lengths, "lengths")
    if given.ndim != 1:
        raise ValueError(f"lengths must have shape (sequences,), not {shape_of(given)}")
    cdef ndarray offsets = new_vector(given.shape[0] + 1, INT64)
    cdef Py_ssize_t bad = sum_lengths(indices_of(given), given.shape[0], int64_data(offsets))
    if bad >= 0:
        reason = "is negative" if given[bad] < 0 else "takes the total past 64 bits"
        raise ValueError(f"{entry(given, 'lengths', bad)} {reason}")
    return offsets


def time_major_offsets(batch_sizes):
    """Turn a PackedSequence's batch_sizes into Offsets for its rows, which lie step by step."""
    cdef ndarray steps = offsets_from_lengths(batch_sizes)
    cdef const int64_t* at = int64_data(steps)
    cdef Py_ssize_t count = steps.shape[0] - 1, step, rank = 0
    if count == 0:
        raise ValueError("the input has no steps")
    for step in range(1, count):
        if at[step + 1] - at[step] > at[step] - at[step - 1]:
            raise ValueError(f"batch_sizes must not rise, but does at step {step}")
    cdef ndarray lengths = new_vector(at[1], INT64)
    for step in range(count, 0, -1):
        while rank < at[step] - at[step - 1]:
            int64_data(lengths)[rank] = step
            rank += 1
    cdef Offsets result = read_offsets(offsets_from_lengths(lengths), at[count], "x")
    result.step_offsets, result.batch.step_offsets, result.batch.time_major = steps, at, True
    return result
