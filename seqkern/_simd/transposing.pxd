# Moves listed rows into the columns of a matrix, and back.

from seqkern._simd.packing cimport transpose
from seqkern._simd.table cimport Transposing
from seqkern._simd.vector cimport VLEN, load, load_first, real, store, store_first, vec


cdef inline real* row_of(const Transposing* t, Py_ssize_t column) noexcept nogil:
    return <real*>(t.data + t.rows[column] * t.stride)


cdef inline void square_to_columns(
    const Transposing* t, Py_ssize_t first, Py_ssize_t top, int numbers, int most
) noexcept nogil:
    """`most` is a constant, so that the compiler drops the shuffles that only later rows need."""
    cdef vec square[VLEN]
    cdef int i
    for i in range(VLEN):
        square[i] = load_first(row_of(t, min(first + i, t.count - 1)) + top, numbers)
    transpose(square)
    for i in range(most):
        if i < numbers:
            store(<real*>t.matrix + (top + i) * t.columns + first, square[i])


cdef inline void rows_to_columns(const Transposing* job) noexcept nogil:
    """The rest of the last vector of columns repeats the last row."""
    cdef Transposing t = job[0]
    cdef Py_ssize_t across, down, numbers
    for across in range((t.count + VLEN - 1) // VLEN):
        for down in range((t.width + VLEN - 1) // VLEN):
            numbers = min(<Py_ssize_t>VLEN, t.width - down * VLEN)
            if 2 * numbers <= VLEN:
                square_to_columns(&t, across * VLEN, down * VLEN, numbers, VLEN // 2)
            else:
                square_to_columns(&t, across * VLEN, down * VLEN, numbers, VLEN)


cdef inline void columns_to_rows(const Transposing* job) noexcept nogil:
    cdef Transposing t = job[0]
    cdef Py_ssize_t across, down, first, top, numbers
    cdef vec square[VLEN]
    cdef int i
    for across in range((t.count + VLEN - 1) // VLEN):
        for down in range((t.width + VLEN - 1) // VLEN):
            first, top = across * VLEN, down * VLEN
            numbers = min(<Py_ssize_t>VLEN, t.width - top)
            for i in range(VLEN):
                square[i] = load(<real*>t.matrix + (top + min(i, numbers - 1)) * t.columns + first)
            transpose(square)
            for i in range(VLEN):
                if first + i < t.count:
                    store_first(row_of(&t, first + i) + top, square[i], numbers)
