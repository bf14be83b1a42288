# Declares the table through which BLAS is called.
#
# blas.pyx imports SciPy, which takes longer than most programs spend in seqkern. So nothing
# cimports its functions: matrix.pyx imports it on first need, and finds them in this table.

from seqkern._simd.table cimport Strided

# out += left @ right, for row-major `left` and `out`. Strides count bytes.
cdef struct BlasProduct:
    Py_ssize_t itemsize
    Py_ssize_t rows
    Py_ssize_t depth
    Py_ssize_t columns
    const char* left
    Py_ssize_t left_stride
    Py_ssize_t left_depth_stride  # the item size, unless `left` is a transpose
    Strided right  # one of its strides is the item size
    char* out
    Py_ssize_t out_stride

cdef enum:
    # The most columns in a BlasProduct. Threads split a product only at multiples of this, so they
    # make the same calls, and change no bit.
    BLAS_COLUMNS = 128
    # The most rows for gemv, which reads the weights once for each. With more, packing is quicker.
    GEMV_ROWS = 4
    # The most rows for a gemm that does not pack. OpenBLAS has one for up to 1,200 results.
    GEMM_ROWS = 16

cdef struct Blas:
    bint has_small_gemm  # a gemm for small matrices, which neither packs nor starts threads
    void (*add_product)(const BlasProduct* product) noexcept nogil
