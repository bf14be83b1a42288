from libc.stdint cimport int64_t, uint64_t

from seqkern._loops.indices cimport Selection
from seqkern._simd.table cimport Kernels

# In order of k: target[block, selection[k]] += factors[k] * source[block, source_rows[k]].
cdef struct Scatter:
    const Kernels* kernels
    Selection selection
    Py_ssize_t blocks
    Py_ssize_t width
    char* target
    const char* source
    const int64_t* source_rows  # NULL for k itself; else there is one block
    const char* factors  # NULL for `scale`
    double scale

# One bit per row of a table, and how many rows before these 64 are marked.
cdef struct Marks:
    uint64_t bits
    int64_t before

cdef void scatter_add(const Scatter* job) noexcept nogil
cdef void clear(char* data, Py_ssize_t size) noexcept nogil
cdef void touch_pages(char* zeros, Py_ssize_t size) noexcept nogil
cdef Py_ssize_t mark_rows(const Selection* selection, Marks* marks) noexcept nogil
cdef void rank_rows(
    const Selection* selection, const Marks* marks, int64_t* unique, int64_t* ranks
) noexcept nogil
