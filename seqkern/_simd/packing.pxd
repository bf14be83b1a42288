# Copies weights into panels.

from seqkern._simd.table cimport Panels, Strided
from seqkern._simd.tile cimport PANEL_COLUMNS
from seqkern._simd.vector cimport LANES, load, real, splat, store, vec


cdef inline bint pack(
    const Panels* panels, Py_ssize_t first, Py_ssize_t columns, const Strided* source
) noexcept nogil:
    """Fill `columns` columns from `first` on, then zeros to a whole vector. True if all finite."""
    cdef Py_ssize_t depth = panels.depth, step = source.depth_stride, gap = source.column_stride
    cdef Py_ssize_t block, column, panel, width, valid, k, j
    cdef const char* origin
    cdef real* target
    cdef real lanes[LANES]
    cdef vec poison = splat(0)
    for block in range((columns + LANES - 1) // LANES):
        column = first + block * LANES
        panel = column - column % PANEL_COLUMNS
        width = min(<Py_ssize_t>PANEL_COLUMNS, panels.columns - panel)
        valid = min(<Py_ssize_t>LANES, columns - block * LANES)
        origin = source.data + block * LANES * gap
        target = <real*>panels.data + panel * depth + column - panel
        if valid == LANES and gap == sizeof(real):
            for k in range(depth):
                store(target + k * width, load(<const real*>(origin + k * step)))
        elif valid == LANES:
            for k in range(depth):
                for j in range(LANES):
                    target[k * width + j] = (<const real*>(origin + k * step + j * gap))[0]
        else:
            for k in range(depth):
                store(target + k * width, splat(0))
                for j in range(valid):
                    target[k * width + j] = (<const real*>(origin + k * step + j * gap))[0]
        for k in range(depth):
            poison = poison + load(target + k * width) * splat(0)
    store(lanes, poison)
    for j in range(LANES):
        if lanes[j] != 0:
            return False
    return True
