# Moves listed rows into the columns of a matrix, and back.

from seqkern._simd.packing cimport transpose
from seqkern._simd.table cimport Transposing
from seqkern._simd.vector cimport VLEN, load, load_first, real, splat, store, store_first, vec


cdef inline real* row_of(const Transposing* t, Py_ssize_t column) noexcept nogil:
    return <real*>(t.data + t.rows[column] * t.stride)


cdef inline void square_to_columns(
    const Transposing* t, Py_ssize_t first, Py_ssize_t top, int numbers
) noexcept nogil:
    """Transpose `numbers` numbers, from `top` on, of VLEN listed rows from `first` on."""
    cdef vec square[VLEN]
    cdef real* target = <real*>t.matrix + top * t.columns + first
    cdef int i
    for i in range(VLEN):
        square[i] = load_first(row_of(t, min(first + i, t.count - 1)) + top, numbers)
    transpose(square)
    for i in range(VLEN):
        if i < numbers:
            store(target + i * t.columns, square[i])


cdef inline void square_to_rows(
    const Transposing* t, Py_ssize_t first, Py_ssize_t top, int numbers
) noexcept nogil:
    """Copy a square back, as the inverse of square_to_columns()."""
    cdef vec square[VLEN]
    cdef const real* source = <const real*>t.matrix + top * t.columns + first
    cdef int i
    for i in range(VLEN):
        square[i] = load(source + i * t.columns) if i < numbers else splat(0)
    transpose(square)
    for i in range(VLEN):
        if first + i < t.count:
            store_first(row_of(t, first + i) + top, square[i], numbers)


cdef inline void move_square(
    const Transposing* t, Py_ssize_t first, Py_ssize_t top, int numbers, bint to_rows
) noexcept nogil:
    if to_rows:
        square_to_rows(t, first, top, numbers)
    else:
        square_to_columns(t, first, top, numbers)


cdef inline void move_squares(Transposing t, bint to_rows) noexcept nogil:
    cdef Py_ssize_t across, down, numbers
    for across in range((t.count + VLEN - 1) // VLEN):
        for down in range((t.width + VLEN - 1) // VLEN):
            numbers = min(<Py_ssize_t>VLEN, t.width - down * VLEN)
            if 2 * numbers == VLEN:  # a common width; as a constant, it spares half the shuffles
                move_square(&t, across * VLEN, down * VLEN, VLEN // 2, to_rows)
            else:
                move_square(&t, across * VLEN, down * VLEN, numbers, to_rows)


cdef inline void rows_to_columns(const Transposing* job) noexcept nogil:
    """Copy the listed rows into columns. The last row also fills the rest of its vector."""
    move_squares(job[0], False)


cdef inline void columns_to_rows(const Transposing* job) noexcept nogil:
    move_squares(job[0], True)
