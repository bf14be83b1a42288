from libc.stdint cimport int64_t, uint64_t

from seqkern._engine.ragged.indices cimport Selection

# The marks of 64 rows of a table, one bit each, and how many earlier rows are marked.
cdef struct Marks:
    uint64_t bits
    int64_t before

cdef Py_ssize_t mark_rows(const Selection* selection, Marks* marks) noexcept nogil
cdef void rank_rows(
    const Selection* selection, const Marks* marks, int64_t* unique, int64_t* ranks
) noexcept nogil
cdef Py_ssize_t rank_sorted(int64_t* rows, int64_t* order, Py_ssize_t count) noexcept nogil
