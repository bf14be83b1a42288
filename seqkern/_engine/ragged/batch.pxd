from libc.stdint cimport int64_t

from seqkern._engine.ragged.indices cimport Indices

# Which rows belong to which sequence.
cdef struct Batch:
    const int64_t* offsets  # NULL if all sequences are `longest` long
    Py_ssize_t sequences
    Py_ssize_t rows
    Py_ssize_t longest
    # Only the recurrent engine heeds these, which say that sequences do not lie end to end.
    bint time_major
    const int64_t* step_offsets  # where each step begins, if time-major with offsets
    const int64_t* row_order  # or NULL: the caller's row for each of the batch's


cdef inline Batch uniform_batch(Py_ssize_t sequences, Py_ssize_t length) noexcept nogil:
    return Batch(offsets=NULL, sequences=sequences, rows=sequences * length, longest=length,
                 time_major=False, step_offsets=NULL, row_order=NULL)


cdef inline Batch ragged_batch(
    const int64_t* offsets, Py_ssize_t sequences, Py_ssize_t longest
) noexcept nogil:
    return Batch(offsets=offsets, sequences=sequences, rows=offsets[sequences], longest=longest,
                 time_major=False, step_offsets=NULL, row_order=NULL)


cdef inline bint is_mapped(const Batch* batch) noexcept nogil:
    """True if the caller's rows are not simply the sequences end to end."""
    return batch.time_major or batch.row_order != NULL


cdef inline int64_t first_row(const Batch* batch, Py_ssize_t sequence) noexcept nogil:
    return batch.offsets[sequence] if batch.offsets else sequence * batch.longest


cdef inline int64_t length_of(const Batch* batch, Py_ssize_t sequence) noexcept nogil:
    return first_row(batch, sequence + 1) - first_row(batch, sequence)


cdef Py_ssize_t measure_offsets(
    Indices given, Py_ssize_t count, int64_t* copy, Batch* batch
) noexcept nogil
cdef Py_ssize_t sum_lengths(Indices lengths, Py_ssize_t count, int64_t* offsets) noexcept nogil
cdef Py_ssize_t sequence_at(const Batch* batch, Py_ssize_t row) noexcept nogil
cdef void sort_longest_first(const Batch* batch, int64_t* order, int64_t* spare) noexcept nogil
