from libc.stdint cimport int64_t

from seqkern._loops.indices cimport Indices

# Which rows belong to which sequence.
cdef struct Batch:
    const int64_t* offsets  # NULL if all sequences are `longest` long
    Py_ssize_t sequences
    Py_ssize_t rows
    Py_ssize_t longest
    # NULL, or where each step begins in arrays that are time-major. Only the GRU loops heed it.
    const int64_t* step_offsets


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
