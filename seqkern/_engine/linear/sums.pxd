from seqkern._base.arena cimport Arena
from seqkern._simd.table cimport Prefetch, Kernels

cdef enum:
    # A stretch is the blocks that add into one running sum. With more, float32 would drift.
    BLOCKS_PER_STRETCH = 256

# One thread's part of a weight's gradient, with rows padded to whole vectors.
cdef struct Sum:
    const Kernels* kernels
    Py_ssize_t rows
    Py_ssize_t width
    Py_ssize_t stride
    char* running  # over the blocks of this stretch
    char* settled  # over the stretches before; NULL if there can be none

# Rows [first, stop) of left.T @ right, where both have `count` rows. Strides count bytes.
cdef struct OuterProducts:
    Py_ssize_t count
    const char* left
    Py_ssize_t left_stride
    const char* right
    Py_ssize_t right_stride
    Py_ssize_t first
    Py_ssize_t stop
    char* panels  # room for `right`, padded
    const char* zeros  # a padded row
    Prefetch* prefetch  # or NULL

# `blocks` is always how many blocks the sum has taken so far.
cdef Py_ssize_t row_unit() noexcept nogil
cdef void lay_out(
    Sum* total, Arena* arena, const Kernels* kernels, Py_ssize_t rows, Py_ssize_t width,
    bint long_run, char* result,
) noexcept nogil
cdef void add_outer_products(
    const Sum* total, Py_ssize_t blocks, const OuterProducts* products
) noexcept nogil
cdef void add_block(const Sum* total, Py_ssize_t blocks, const char* block) noexcept nogil
cdef bint collect(
    const Sum* total, Py_ssize_t blocks, Py_ssize_t first, Py_ssize_t stop, char* result, bint begun
) noexcept nogil
