# Offsets, and the calls that rearrange a ragged batch.

cimport cython

from seqkern._loops cimport layout
from seqkern._loops.batch cimport Batch, measure_offsets, sort_longest_first, sum_lengths
from seqkern._loops.layout cimport Rearrangement

# Bytes of a repeated fill value to copy at a time: a page, which stays in the first cache.
cdef Py_ssize_t FILL_BYTES = 4096


cdef inline int64_t* int64_data(ndarray array) noexcept:
    return <int64_t*>PyArray_BYTES(array)


@cython.final
cdef class Offsets:
    """Checked offsets. They are a private copy, so no later change can mislead a loop."""

    cdef ndarray given, array, step_offsets
    cdef Batch batch


cdef Offsets read_offsets(offsets, Py_ssize_t rows, str values_name):
    cdef Offsets result = Offsets.__new__(Offsets)
    result.given = as_array(offsets, "offsets", ValueError)
    cdef ndarray given = as_integers(result.given, "offsets", ValueError)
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
    shape.ndim = 0
    append(shape, rows)
    return extend(shape, like.shape + row_axis, like.ndim - row_axis)


cdef inline Rearrangement rearrangement(
    Offsets offsets, ndarray source, int row_axis, ndarray target
) noexcept:
    return Rearrangement(
        offsets.batch, bytes_from(source, row_axis), PyArray_BYTES(source), PyArray_BYTES(target)
    )


def offsets_from_lengths(lengths):
    cdef ndarray given = read_integers(lengths, "lengths", ValueError)
    if given.ndim != 1:
        raise ValueError(f"lengths must have shape (sequences,), not {shape_of(given)}")
    cdef ndarray offsets = new_vector(given.shape[0] + 1, INT64)
    cdef Py_ssize_t bad = sum_lengths(indices_of(given), given.shape[0], int64_data(offsets))
    if bad >= 0:
        reason = "is negative" if given[bad] < 0 else "takes the total past 64 bits"
        raise ValueError(f"{entry(given, 'lengths', bad)} {reason}")
    return offsets


def time_major_offsets(batch_sizes):
    """What a network takes in place of offsets, for rows that lie step by step."""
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
    result.step_offsets, result.batch.step_offsets = steps, at
    return result


def split(values, offsets):
    cdef ndarray rows = as_rows(values, "values")
    cdef Offsets bounds = read_offsets(offsets, rows.shape[0], "values")
    cdef const int64_t* at = bounds.batch.offsets
    return [rows[at[i]:at[i + 1]] for i in range(bounds.batch.sequences)]


def sequence_reverse(x, offsets, out):
    cdef ndarray given = as_rows(x, "x")
    cdef Offsets bounds = read_offsets(offsets, given.shape[0], "x")
    cdef ndarray source = as_plain(given)
    cdef Shape shape
    shape_with_rows(&shape, source.shape[0], source, 1)
    cdef ndarray target = output(out, &shape, source.descr)
    check_apart(target, "out", given, "x")
    check_apart(target, "out", bounds.given, "offsets")
    cdef Rearrangement job = rearrangement(bounds, source, 1, target)
    with nogil:
        layout.reverse(&job)
    return target if out is None else out


cdef ndarray repeated_fill(fill, ndarray values):
    """A run of `fill` in the type of `values`, or None if it is all zero bytes."""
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
    source = as_plain(source)
    cdef ndarray filler = repeated_fill(fill, source)
    cdef const char* fill_data = data_of(filler)
    cdef Py_ssize_t fill_bytes = 0 if filler is None else cnp.PyArray_NBYTES(filler)
    cdef Shape shape
    shape.ndim, shape.dims[0], shape.dims[1] = 2, bounds.batch.sequences, bounds.batch.longest
    extend(&shape, source.shape + 1, source.ndim - 1)
    cdef ndarray target = new_zeros_if_free(&shape, source.descr)
    cdef bint zeroed = cnp.PyArray_NBYTES(target) >= FRESH_BYTES
    cdef Rearrangement job = rearrangement(bounds, source, 1, target)
    with nogil:
        layout.pad(&job, fill_data, fill_bytes, zeroed)
    return target


def unpad(padded, lengths):
    cdef ndarray source = as_array(padded, "padded")
    if is_blank(source):
        source = source.reshape(0, 0)
    if source.ndim < 2:
        raise ValueError(f"padded must have shape (sequences, steps, ...), not {shape_of(source)}")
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
    with nogil:
        layout.unpad(&job, width)
    return target, offsets


def transpose_batch(values, str name, offsets, bint to_time_major):
    """Into or out of the time-major layout. Returns (values, step_offsets, order)."""
    cdef ndarray source = as_rows(values, name)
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
    with nogil:
        sort_longest_first(&job.batch, order_data, spare_data)
        layout.find_steps(&job.batch, order_data, step_data)
        layout.transpose(&job, order_data, step_data, to_time_major)
    return target, steps, order
