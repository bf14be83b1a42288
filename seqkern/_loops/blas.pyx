"""The only user of SciPy's BLAS. Matrices are row-major, and strides count bytes.

Callers keep sizes and strides within a C int. Each call is cut into pieces that OpenBLAS runs on
the calling thread, because its own threads would fight ours.
"""

from scipy.linalg.cython_blas cimport ddot, dgemm, dgemv, sdot, sgemm, sgemv

# OpenBLAS's AVX-512 kernels neither repack nor start threads up to this m * n * k.
cdef Py_ssize_t SMALL_GEMM = 1000000
# The oldest OpenBLAS that SciPy ships starts threads for gemv at this m * n.
cdef Py_ssize_t SMALL_GEMV = 9216
# OpenBLAS starts threads for a dot product above 10,000 elements.
cdef Py_ssize_t SMALL_DOT = 8192


cdef void add_product(
    Py_ssize_t itemsize, Py_ssize_t rows, Py_ssize_t depth, Py_ssize_t columns,
    const char* left, Py_ssize_t left_stride, Py_ssize_t left_step, const char* right,
    Py_ssize_t right_stride, char* out, Py_ssize_t out_stride,
) noexcept nogil:
    """out += left @ right. `left` steps along its depth by `left_step`, and may be a transpose."""
    cdef int m = columns, n, k = depth
    cdef char* form = "N" if left_step == itemsize else "T"
    cdef int lda = right_stride // itemsize, ldb = max(left_stride, left_step) // itemsize
    cdef int ldc = out_stride // itemsize
    cdef Py_ssize_t most = max(1, SMALL_GEMM // (depth * columns))
    cdef Py_ssize_t pieces = (rows + most - 1) // most
    cdef float one32 = 1
    cdef double one64 = 1
    while pieces:
        n = rows // pieces
        # BLAS is column-major, so it is asked for the transpose: right' @ left'.
        if itemsize == 4:
            sgemm("N", form, &m, &n, &k, &one32, <float*>right, &lda, <float*>left, &ldb,
                  &one32, <float*>out, &ldc)
        else:
            dgemm("N", form, &m, &n, &k, &one64, <double*>right, &lda, <double*>left, &ldb,
                  &one64, <double*>out, &ldc)
        left += n * left_stride
        out += n * out_stride
        rows -= n
        pieces -= 1


cdef void add_product_by_row(
    Py_ssize_t itemsize, Py_ssize_t rows, Py_ssize_t depth, Py_ssize_t columns,
    const char* left, Py_ssize_t left_stride, Strided right, char* out, Py_ssize_t out_stride,
) noexcept nogil:
    """out += left @ right with no repacking. One of right's strides is the item size."""
    cdef bint by_rows = right.column_stride == itemsize
    cdef char* form = "N" if by_rows else "T"
    cdef Py_ssize_t stride = right.depth_stride if by_rows else right.column_stride
    cdef Py_ssize_t lines = depth if by_rows else columns, i
    cdef char* x
    cdef char* y
    cdef int m = columns if by_rows else depth, n, unit = 1
    cdef int lda = max(stride // itemsize, m)
    # OpenBLAS's kernels take four or eight lines at a time.
    cdef Py_ssize_t most = max(8, (SMALL_GEMV - 1) // m // 8 * 8)
    cdef float one32 = 1
    cdef double one64 = 1
    while lines:
        n = min(lines, most)
        for i in range(rows):
            x, y = <char*>left + i * left_stride, out + i * out_stride
            if itemsize == 4:
                sgemv(form, &m, &n, &one32, <float*>right.data, &lda, <float*>x, &unit,
                      &one32, <float*>y, &unit)
            else:
                dgemv(form, &m, &n, &one64, <double*>right.data, &lda, <double*>x, &unit,
                      &one64, <double*>y, &unit)
        right.data += n * stride
        lines -= n
        if by_rows:
            left += n * itemsize
        else:
            out += n * itemsize


cdef double dot(Py_ssize_t itemsize, Py_ssize_t count, const char* a, const char* b) noexcept nogil:
    cdef double result = 0
    cdef int n, unit = 1
    while count:
        n = min(count, SMALL_DOT)
        if itemsize == 4:
            result += sdot(&n, <float*>a, &unit, <float*>b, &unit)
        else:
            result += ddot(&n, <double*>a, &unit, <double*>b, &unit)
        a, b, count = a + n * itemsize, b + n * itemsize, count - n
    return result
