from libc.stdint cimport int64_t, uint8_t

from seqkern._engine.ragged.batch cimport Batch

# A copy of a ragged batch's rows into another arrangement.
cdef struct Rearrangement:
    Batch batch
    Py_ssize_t row_bytes
    const char* source
    char* target

# A copy of a ragged batch into (sequences, longest) rows, with the gaps filled.
cdef struct Padding:
    Rearrangement copy
    const char* fill  # whole items to repeat, or NULL for zeros
    Py_ssize_t fill_bytes
    bint zeroed  # whether the target holds zeros already
    # For a source that is a strided matrix. Otherwise `columns` is 0.
    Py_ssize_t columns
    Py_ssize_t row_stride
    Py_ssize_t column_stride

# 1 on the rows of a padded batch to keep, else 0. A run is a stretch of 1s within one sequence.
cdef struct Mask:
    const uint8_t* keep
    Py_ssize_t sequences
    Py_ssize_t steps

cdef void reverse(const Rearrangement* job) noexcept nogil
cdef void concatenate(const Rearrangement* job, const char** sequences) noexcept nogil
cdef void pad(const Padding* job) noexcept nogil
cdef void unpad(const Rearrangement* job, Py_ssize_t steps) noexcept nogil
cdef Py_ssize_t count_runs(const Mask* mask) noexcept nogil
cdef void find_runs(
    const Mask* mask, const char* padded, Py_ssize_t row_bytes, const char** run_starts,
    int64_t* run_offsets, int64_t* offsets,
) noexcept nogil
cdef void find_steps(const Batch* batch, const int64_t* order, int64_t* step_offsets) noexcept nogil
cdef void transpose(
    const Rearrangement* job, const int64_t* order, const int64_t* step_offsets, bint to_time_major
) noexcept nogil
