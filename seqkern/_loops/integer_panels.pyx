"""The int16 and int8 back ends: weights are scaled per column, and left rows as they come."""

from libc.math cimport fabs, isnan
from libc.stdint cimport int8_t

from seqkern._loops.memory cimport CACHE_LINE, Arena, reserve, round_up
from seqkern._loops.rows cimport copy_rows
from seqkern._simd.table cimport INT8, Quantizing, words_for


cdef Quantizing lay_out(const Panels* panels, Py_ssize_t rows, Arena* arena) noexcept nogil:
    cdef Quantizing q
    q.source, q.source_stride, q.rows, q.depth = NULL, 0, rows, panels.depth
    q.zero_point, q.least_extent = 0, 0
    q.word_stride = round_up(4 * words_for(panels.precision, panels.depth), CACHE_LINE)
    q.words = reserve(arena, rows * q.word_stride)
    q.steps = <float*>reserve(arena, rows * sizeof(float))
    q.spare = reserve(arena, (panels.depth + 32) * sizeof(float))
    return q


cdef Py_ssize_t workspace_bytes(const Panels* panels, Py_ssize_t rows) noexcept nogil:
    cdef Arena arena = Arena(NULL, 0)
    lay_out(panels, rows, &arena)
    return arena.position


cdef float largest_pair(const float* weights, Py_ssize_t depth) noexcept nogil:
    """The largest sum of two weights that will be neighbouring bytes. AVX2 adds their products
    in 16 bits, which cannot saturate if this, too, is scaled to 127."""
    cdef Py_ssize_t words = words_for(INT8, depth), half, k
    cdef float largest = 0
    for half in range(2):
        for k in range(2 * half * words, min((2 * half + 1) * words, depth - words)):
            largest = max(largest, fabs(weights[k] + weights[k + words]))
    return largest


cdef bint fill(
    const Kernels* kernels, const Panels* panels, Py_ssize_t first, Py_ssize_t columns,
    Strided source, char* workspace,
) noexcept nogil:
    """As Kernels.pack, for float32 whose columns are contiguous."""
    cdef Arena arena = Arena(NULL, <size_t>workspace)
    cdef Quantizing q = lay_out(panels, 1, &arena)
    cdef Py_ssize_t words = words_for(panels.precision, panels.depth), column, panel, width, k
    cdef bint finite = True
    for column in range(first, first + round_up(columns, kernels.lanes)):
        # Padding repeats the last column, whose results there are never read.
        q.source = source.data + min(column - first, columns - 1) * source.column_stride
        if panels.precision == INT8:
            q.least_extent = largest_pair(<const float*>q.source, panels.depth)
        kernels.quantize(panels.precision, &q)
        panel = column - column % kernels.panel_columns
        width = min(kernels.panel_columns, panels.columns - panel)
        copy_rows(panels.data + 4 * (panel * words + column - panel), 4 * width,
                  q.words, 4, words, 4)
        panels.steps[column], panels.offsets[column] = q.steps[0], 0
        finite &= not isnan(q.steps[0])
        if panels.precision == INT8:
            for k in range(4 * words):
                panels.offsets[column] -= kernels.zero_point * (<const int8_t*>q.words)[k]
    return finite


cdef void multiply(const Kernels* kernels, const Panels* panels, Product p) noexcept nogil:
    cdef Arena arena = Arena(NULL, <size_t>p.workspace)
    cdef Quantizing q = lay_out(panels, p.rows, &arena)
    q.source, q.source_stride = p.left, p.left_stride
    q.zero_point = kernels.zero_point if panels.precision == INT8 else 0
    kernels.quantize(panels.precision, &q)
    p.left, p.left_stride, p.left_steps = q.words, q.word_stride, q.steps
    kernels.multiply[<int>panels.precision](panels, &p)
