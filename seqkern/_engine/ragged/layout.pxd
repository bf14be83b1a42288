from libc.stdint cimport int64_t

from seqkern._engine.ragged.batch cimport Batch

# A copy of a ragged batch's rows into another arrangement.
cdef struct Rearrangement:
    Batch batch
    Py_ssize_t row_bytes
    const char* source
    char* target

cdef void reverse(const Rearrangement* job) noexcept nogil
cdef void concatenate(const Rearrangement* job, const char** sequences) noexcept nogil
cdef void pad(
    const Rearrangement* job, const char* fill, Py_ssize_t fill_bytes, bint zeroed
) noexcept nogil
cdef void unpad(const Rearrangement* job, Py_ssize_t width) noexcept nogil
cdef void find_steps(const Batch* batch, const int64_t* order, int64_t* step_offsets) noexcept nogil
cdef void transpose(
    const Rearrangement* job, const int64_t* order, const int64_t* step_offsets, bint to_time_major
) noexcept nogil
