"""Joins sequences, in any of the forms that users hold them, into a ragged batch."""

import numpy as np

cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int64_t
from numpy cimport PyArray_BYTES, ndarray

from seqkern._bind.offsets import offsets_from_lengths

from seqkern._bind.arguments cimport (
    as_plain,
    int64_data,
    is_blank,
    is_plain,
    refuse_results,
    shape_of,
)
from seqkern._bind.layout cimport join_pieces
from seqkern._bind.offsets cimport as_rows
from seqkern._bind.results cimport INT64, bytes_from, new_vector
from seqkern._engine.ragged.batch cimport ragged_batch

cnp.import_array()


cdef inline bint same_row_shape(ndarray a, ndarray b) noexcept:
    return a.ndim == b.ndim and cnp.PyArray_CompareLists(a.shape + 1, b.shape + 1, a.ndim - 1)


cdef tuple join_tokens(list sequences):
    """Join lists of Python integers quickly. Return None for anything else, or for no tokens."""
    cdef ndarray offsets = new_vector(len(sequences) + 1, INT64)
    cdef int64_t* bounds = int64_data(offsets)
    cdef Py_ssize_t i, row = 0
    cdef int overflow = 0
    bounds[0] = 0
    for i, sequence in enumerate(sequences):
        if type(sequence) is not list:
            return None
        bounds[i + 1] = bounds[i] + len(<list>sequence)
    cdef ndarray values = new_vector(bounds[len(sequences)], INT64)
    for i, sequence in enumerate(sequences):
        if len(<list>sequence) != bounds[i + 1] - bounds[i]:  # another thread has changed it
            return None
        for token in <list>sequence:
            if type(token) is not int:
                return None
            int64_data(values)[row] = PyLong_AsLongLongAndOverflow(token, &overflow)
            if overflow:
                return None
            row += 1
    return (values, offsets) if row else None


cdef tuple join_alike(list sequences):
    """Join plain arrays of numbers with one type and row shape. Return None for anything else."""
    cdef ndarray offsets = new_vector(len(sequences) + 1, INT64), part
    cdef ndarray starts = new_vector(len(sequences), INT64), first = sequences[0]
    cdef const char** start_data = <const char**>PyArray_BYTES(starts)
    cdef int64_t* bounds = int64_data(offsets)
    cdef Py_ssize_t i
    # Arrays with rows of no bytes can be so long that the sum of their lengths overflows.
    if not (first.ndim and cnp.PyArray_ISNUMBER(first) and bytes_from(first, 1)):
        return None
    bounds[0] = 0
    for i, sequence in enumerate(sequences):
        if not cnp.PyArray_CheckExact(sequence):
            return None
        part = <ndarray>sequence
        if not (cnp.PyArray_TYPE(part) == cnp.PyArray_TYPE(first) and is_plain(part)
                and same_row_shape(part, first)):
            return None
        start_data[i], bounds[i + 1] = PyArray_BYTES(part), bounds[i] + part.shape[0]
    return join_pieces(start_data, ragged_batch(bounds, len(sequences), 0), first, 1), offsets


cdef object unboxed(sequence):
    """Turn a sequence from a data frame or from Arrow into an array, or a list of rows.

    Data frames give nested lists as arrays of objects, and Arrow gives them as scalars.
    """
    if type(sequence).__module__.startswith("pyarrow") and hasattr(sequence, "as_py"):
        values = getattr(sequence, "values", None)
        return sequence.as_py() if values is None else unboxed(values.to_numpy(False))
    if type(sequence).__module__.startswith(("pandas", "polars")):
        sequence = np.asarray(sequence)
    if cnp.PyArray_CheckExact(sequence) and sequence.dtype == object and sequence.ndim == 1:
        if all([isinstance(row, (np.ndarray, list)) for row in sequence]):
            return [unboxed(row) for row in sequence]
    return sequence


cdef ndarray as_sequence(sequence, str name, Py_ssize_t number):
    if cnp.PyArray_CheckExact(sequence) and cnp.PyArray_ISNUMBER(sequence):
        if cnp.PyArray_NDIM(sequence):
            return <ndarray>sequence
    if sequence is None:
        raise TypeError(f"{name}[{number}] is None; drop it, or put [] for an empty sequence")
    return as_rows(unboxed(sequence), f"{name}[{number}]")


cdef tuple join_any(list sequences, str name):
    """Join sequences of any form by NumPy, or say what is wrong. This is the slow path."""
    cdef ndarray lengths = new_vector(len(sequences), INT64), part, first = None
    cdef list parts = []
    cdef bint all_integers = True
    cdef Py_ssize_t i
    # Converting may run any code, so nothing is measured until that is over.
    cdef list arrays = [as_sequence(sequence, name, i) for i, sequence in enumerate(sequences)]
    for i, part in enumerate(arrays):
        int64_data(lengths)[i] = len(part)
        if is_blank(part):
            if not parts and hasattr(sequences[i], "dtype"):
                first = part
            continue
        if not parts:
            first = part
        elif not same_row_shape(part, first):
            raise ValueError(f"{name}[{i}] has rows of shape "
                             f"{shape_of(part)[1:]}, but earlier ones {shape_of(first)[1:]}")
        elif cnp.PyArray_ISSTRING(part) != cnp.PyArray_ISSTRING(first):
            raise TypeError(f"{name}[{i}] has dtype {part.dtype}, but earlier ones {first.dtype}")
        all_integers &= cnp.PyArray_ISINTEGER(part)
        parts.append(part)
    values = np.concatenate(parts or [np.empty(0) if first is None else first])
    if parts and all_integers and values.dtype.kind == "f":
        raise TypeError(f"{name} mix uint64 with signed integers, and no integer type holds both")
    offsets = offsets_from_lengths(lengths)
    if len(values) != offsets[len(sequences)]:
        raise ValueError(f"{name} were reshaped during the call")
    return as_plain(values), offsets


def concat(sequences, str name="sequences"):
    refuse_results(sequences, name)
    cdef list items = [*sequences]
    cdef tuple joined = None
    if items:
        joined = join_alike(items) if cnp.PyArray_CheckExact(items[0]) else join_tokens(items)
    return joined or join_any(items, name)
