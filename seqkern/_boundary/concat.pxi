# Joins separate sequences into a ragged batch.

from cpython.long cimport PyLong_AsLongLongAndOverflow


cdef inline bint same_row_shape(ndarray a, ndarray b) noexcept:
    return a.ndim == b.ndim and cnp.PyArray_CompareLists(a.shape + 1, b.shape + 1, a.ndim - 1)


cdef tuple join_tokens(list sequences):
    """For lists of Python integers, else None."""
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
    """For contiguous arrays of numbers with one type and row shape, else None."""
    cdef ndarray offsets = new_vector(len(sequences) + 1, INT64), part
    cdef ndarray starts = new_vector(len(sequences), INT64), first = sequences[0]
    cdef const char** start_data = <const char**>PyArray_BYTES(starts)
    cdef int64_t* bounds = int64_data(offsets)
    cdef Py_ssize_t i
    # Rows of no bytes could add up past 64 bits.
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
    cdef Batch batch = Batch(bounds, len(sequences), bounds[len(sequences)], 0, NULL)
    cdef Shape shape
    shape_with_rows(&shape, batch.rows, first, 1)
    cdef Rearrangement job = Rearrangement(batch, bytes_from(first, 1), NULL, NULL)
    cdef ndarray values = new_array(&shape, first.descr)
    job.target = PyArray_BYTES(values)
    with nogil:
        layout.concatenate(&job, start_data)
    return values, offsets


cdef tuple join_any(list sequences, str name):
    cdef ndarray lengths = new_vector(len(sequences), INT64), part, first = None
    cdef list parts = []
    cdef bint all_integers = True
    cdef Py_ssize_t i
    for i, sequence in enumerate(sequences):
        if cnp.PyArray_CheckExact(sequence) and cnp.PyArray_ISNUMBER(sequence) and (
            cnp.PyArray_NDIM(sequence)
        ):
            part = <ndarray>sequence
        else:
            part = as_rows(sequence, f"{name}[{i}]")
        int64_data(lengths)[i] = part.shape[0]
        if is_blank(part):
            if hasattr(sequence, "dtype") and not parts:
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
    return as_plain(values), offsets_from_lengths(lengths)


def concat(sequences, str name="sequences"):
    refuse_results(sequences, name)
    cdef list items = [*sequences]
    cdef tuple joined = None
    if items:
        joined = join_alike(items) if cnp.PyArray_CheckExact(items[0]) else join_tokens(items)
    return joined or join_any(items, name)
