"""Multiplies matrices with SciPy's BLAS. No other module calls it.

Callers keep sizes and strides within a C int. Each product is cut into pieces that OpenBLAS runs on
the calling thread, because its own threads would fight ours.
"""

import ctypes
import os
from pathlib import Path

from cpython.pycapsule cimport PyCapsule_New
from scipy.linalg.cython_blas cimport dgemm, dgemv, sgemm, sgemv
from libc.stdint cimport int64_t

from seqkern._base.platform cimport shared_add, sleep_briefly

# The OpenBLAS kernels that have a small-matrix path, and the m * n * k up to which they take it.
SMALL_GEMM_CORES = ("skylakex", "cooperlake", "sapphirerapids")
cdef Py_ssize_t SMALL_GEMM = 1000000
# The others start threads above this m * n * k.
cdef Py_ssize_t SERIAL_GEMM = 262144
# The oldest OpenBLAS that SciPy ships starts threads for gemv at this m * n.
cdef Py_ssize_t SERIAL_GEMV = 9216
# OpenBLAS has a fixed pool of buffers, at least 50, and corrupts the heap when many more threads
# call it at once. This leaves some for the rest of the program.
cdef int64_t MOST_CALLERS = 32

# With GEMM_ROWS rows, a piece of this width has few enough results for the small gemm.
cdef Py_ssize_t GEMM_COLUMNS = 64

cdef int64_t callers = 0
cdef Blas blas


def openblas_core():
    """Name the kernels that SciPy's OpenBLAS chose, or return None if it uses another BLAS."""
    from scipy.linalg import cython_blas

    # NumPy loads a second OpenBLAS, so ask through SciPy's own module. Windows does not look in a
    # module's dependencies, so there ask the library that SciPy's wheel brings.
    module = Path(cython_blas.__file__)
    library = ctypes.CDLL(str(next(module.parents[2].glob("scipy.libs/*openblas*.dll"), module)))
    for name in ("scipy_openblas_get_corename", "openblas_get_corename"):
        if function := getattr(library, name, None):
            function.restype = ctypes.c_char_p
            return function().decode()
    return None


def blas_name():
    import scipy

    if core := openblas_core():
        return f"OpenBLAS ({core})"
    return scipy.show_config(mode="dicts")["Build Dependencies"]["blas"]["name"]


def forget_callers():
    global callers
    callers = 0


cdef void gemm(BlasProduct p) noexcept nogil:
    """Add a product to `out` with one call of sgemm or dgemm."""
    # BLAS is column-major, so it is asked for the transpose: right' @ left'.
    cdef bint by_rows = p.right.column_stride == p.itemsize
    cdef bint plain_left = p.left_depth_stride == p.itemsize
    cdef char* right_form = "N" if by_rows else "T"
    cdef char* left_form = "N" if plain_left else "T"
    cdef int m = p.columns, n = p.rows, k = p.depth, ldc = max(p.out_stride // p.itemsize, m)
    cdef int lda = (max(p.right.depth_stride // p.itemsize, m) if by_rows
                    else max(p.right.column_stride // p.itemsize, k))
    cdef int ldb = (max(p.left_stride // p.itemsize, k) if plain_left
                    else max(p.left_depth_stride // p.itemsize, n))
    cdef float one32 = 1
    cdef double one64 = 1
    if p.itemsize == 4:
        sgemm(right_form, left_form, &m, &n, &k, &one32, <float*>p.right.data, &lda,
              <float*>p.left, &ldb, &one32, <float*>p.out, &ldc)
    else:
        dgemm(right_form, left_form, &m, &n, &k, &one64, <double*>p.right.data, &lda,
              <double*>p.left, &ldb, &one64, <double*>p.out, &ldc)


cdef void add_by_piece(const BlasProduct* p) noexcept nogil:
    """Add a product by gemm, in pieces small enough that OpenBLAS starts no threads."""
    cdef Py_ssize_t height = min(p.rows, <Py_ssize_t>(GEMM_ROWS if blas.has_small_gemm else 64))
    cdef Py_ssize_t limit = SMALL_GEMM if blas.has_small_gemm else SERIAL_GEMM
    cdef Py_ssize_t band = limit // (height * GEMM_COLUMNS), across, along, down
    cdef Py_ssize_t row, column, top
    cdef BlasProduct piece = p[0]
    for across in range((p.columns + GEMM_COLUMNS - 1) // GEMM_COLUMNS):
        for along in range((p.depth + band - 1) // band):
            for down in range((p.rows + height - 1) // height):
                row, column, top = down * height, across * GEMM_COLUMNS, along * band
                piece.rows, piece.depth = min(height, p.rows - row), min(band, p.depth - top)
                piece.columns = min(<Py_ssize_t>GEMM_COLUMNS, p.columns - column)
                piece.left = p.left + row * p.left_stride + top * p.left_depth_stride
                piece.right.data = (
                    p.right.data + top * p.right.depth_stride + column * p.right.column_stride
                )
                piece.out = p.out + row * p.out_stride + column * p.itemsize
                gemm(piece)


cdef void add_by_row(BlasProduct p) noexcept nogil:
    """Add a product by gemv, row by row, in pieces small enough to start no threads.

    A line is a contiguous row or column of `right`, and a piece is some whole lines.
    """
    cdef bint by_rows = p.right.column_stride == p.itemsize
    cdef char* form = "N" if by_rows else "T"
    cdef Py_ssize_t stride = p.right.depth_stride if by_rows else p.right.column_stride
    cdef Py_ssize_t lines = p.depth if by_rows else p.columns, i
    cdef char* x
    cdef char* y
    cdef int m = p.columns if by_rows else p.depth, n, unit = 1
    cdef int lda = max(stride // p.itemsize, m)
    # OpenBLAS's kernels take four or eight lines at a time.
    cdef Py_ssize_t most = max(8, (SERIAL_GEMV - 1) // m // 8 * 8)
    cdef float one32 = 1
    cdef double one64 = 1
    while lines:
        n = min(lines, most)
        for i in range(p.rows):
            x, y = <char*>p.left + i * p.left_stride, p.out + i * p.out_stride
            if p.itemsize == 4:
                sgemv(form, &m, &n, &one32, <float*>p.right.data, &lda, <float*>x, &unit,
                      &one32, <float*>y, &unit)
            else:
                dgemv(form, &m, &n, &one64, <double*>p.right.data, &lda, <double*>x, &unit,
                      &one64, <double*>y, &unit)
        p.right.data += n * stride
        lines -= n
        if by_rows:
            p.left += n * p.itemsize
        else:
            p.out += n * p.itemsize


cdef void add_product(const BlasProduct* p) noexcept nogil:
    """Add a product to `out`, first waiting if MOST_CALLERS threads are already in BLAS."""
    while shared_add(&callers, 1) >= MOST_CALLERS:
        shared_add(&callers, -1)
        sleep_briefly()
    if p.left_depth_stride == p.itemsize and p.rows <= (1 if blas.has_small_gemm else GEMV_ROWS):
        add_by_row(p[0])
    else:
        add_by_piece(p)
    shared_add(&callers, -1)


blas.has_small_gemm = (openblas_core() or "").lower() in SMALL_GEMM_CORES
blas.add_product = add_product
table = PyCapsule_New(&blas, "seqkern.Blas", NULL)
if hasattr(os, "register_at_fork"):  # the callers of the moment do not exist in the child
    os.register_at_fork(after_in_child=forget_callers)
