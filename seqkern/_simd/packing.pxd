# Copies weights into panels.

from seqkern._simd.table cimport Panels, Strided
from seqkern._simd.tile cimport PANEL_COLUMNS
from seqkern._simd.vector cimport VLEN, interleave, load, load_first, real, splat, store, vec

cdef enum:
    # Rows of a row-major source to read side by side: few enough for the hardware to follow.
    ROW_BAND = 8


cdef inline void transpose(vec* square) noexcept nogil:
    """Transpose a square of VLEN vectors in place."""
    cdef vec mixed[VLEN]
    cdef int i, done = 1
    while done < VLEN:
        for i in range(VLEN // 2):
            mixed[2 * i] = interleave(square[i], square[i + VLEN // 2], 0)
            mixed[2 * i + 1] = interleave(square[i], square[i + VLEN // 2], 1)
        for i in range(VLEN):
            square[i] = mixed[i]
        done *= 2


cdef inline vec pack_strip(
    real* target, Py_ssize_t width, Strided source, Py_ssize_t depth, Py_ssize_t columns
) noexcept nogil:
    """Copy up to one vector of columns. Returns zeros, with a NaN if a weight is not finite."""
    cdef Py_ssize_t step = source.depth_stride, gap = source.column_stride, k = 0, j
    cdef vec square[VLEN]
    cdef vec poison = splat(0)  # x - x and x * 0 are NaN unless x is finite
    if gap == sizeof(real):
        while k < depth:
            square[0] = load_first(<const real*>(source.data + k * step), columns)
            store(target + k * width, square[0])
            poison = poison + (square[0] - square[0])
            k += 1
    elif step == sizeof(real):
        while k + VLEN <= depth:
            for j in range(VLEN):
                square[j] = splat(0)
                if j < columns:
                    square[j] = load(<const real*>(source.data + j * gap) + k)
            transpose(square)
            for j in range(VLEN):
                store(target + (k + j) * width, square[j])
                poison = poison + (square[j] - square[j])
            k += VLEN
    while k < depth:
        store(target + k * width, splat(0))
        for j in range(columns):
            target[k * width + j] = (<const real*>(source.data + k * step + j * gap))[0]
            poison = poison + splat(target[k * width + j] * 0)
        k += 1
    return poison


cdef inline bint pack(
    const Panels* panels, Py_ssize_t first, Py_ssize_t columns, const Strided* source
) noexcept nogil:
    """Fill `columns` columns from `first` on, then zeros to a whole vector. True if all finite."""
    cdef Py_ssize_t depth = panels.depth, top = 0, done, column, panel, width
    cdef Py_ssize_t band = depth
    cdef Strided strip = source[0]
    cdef real checks[VLEN]
    cdef vec poison = splat(0)
    cdef int j
    if source.column_stride == sizeof(real) and columns > VLEN:
        band = ROW_BAND
    while top < depth:
        done = 0
        while done < columns:
            column = first + done
            panel = column - column % PANEL_COLUMNS
            width = min(<Py_ssize_t>PANEL_COLUMNS, panels.columns - panel)
            strip.data = source.data + top * source.depth_stride + done * source.column_stride
            poison = poison + pack_strip(
                <real*>panels.data + panel * depth + top * width + column - panel, width, strip,
                min(band, depth - top), min(<Py_ssize_t>VLEN, columns - done),
            )
            done += VLEN
        top += band
    store(checks, poison)
    for j in range(VLEN):
        if checks[j] != 0:
            return False
    return True
