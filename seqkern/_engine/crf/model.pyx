"""Lays a CRF's scores out for the passes along a chain."""

from libc.math cimport INFINITY

from seqkern._base.arena cimport reserve, round_up
from seqkern._simd.crf_table cimport TAG_UNIT

ctypedef fused real:
    float
    double


cdef void lay_out_scores(Scores* scores, Arena* arena, const Model* model) noexcept nogil:
    scores.tags = model.tags
    scores.pitch = round_up(model.tags, max(model.kernels.vlen, <Py_ssize_t>TAG_UNIT))
    cdef Py_ssize_t row = scores.pitch * model.kernels.itemsize
    scores.leaving = reserve(arena, scores.pitch * row)
    scores.arriving = reserve(arena, scores.pitch * row)
    scores.start, scores.end = reserve(arena, row), reserve(arena, row)
    scores.ceilings = reserve(arena, row)


cdef double copy_shifted(
    real* out, Py_ssize_t out_rows, const real* given, Py_ssize_t rows, const Scores* scores,
    bint* spoiled,
) noexcept nogil:
    """Copy rows less their largest number, which is returned, and pad them with -inf."""
    cdef Py_ssize_t tags = scores.tags, pitch = scores.pitch, i, j
    cdef real largest = -INFINITY
    cdef int usable = True
    for i in range(out_rows * pitch):
        out[i] = -INFINITY
    for i in range(rows):
        for j in range(tags):
            out[i * pitch + j] = given[i * tags + j] if given else 0
            usable &= out[i * pitch + j] < <real>INFINITY
    for i in range(rows * pitch):
        if out[i] > largest:
            largest = out[i]
    if largest == -INFINITY:
        largest = 0
    for i in range(rows * pitch):
        out[i] -= largest
    spoiled[0] |= not usable
    return largest


cdef Shifts fill(real* leaving, const Scores* s, const Model* model, bint scaled) noexcept nogil:
    cdef Shifts shifts
    cdef bint* spoiled = &shifts.spoiled
    cdef Py_ssize_t i, j
    shifts.spoiled = False
    shifts.transitions = copy_shifted(leaving, s.pitch, <const real*>model.transitions, s.tags, s,
                                      spoiled)
    shifts.start = copy_shifted(<real*>s.start, 1, <const real*>model.start, 1, s, spoiled)
    shifts.end = copy_shifted(<real*>s.end, 1, <const real*>model.end, 1, s, spoiled)
    if scaled:
        model.kernels.crf.exponentiate(s)
    for j in range(s.pitch):
        for i in range(s.pitch):
            (<real*>s.arriving)[j * s.pitch + i] = leaving[i * s.pitch + j]
    return shifts


cdef Shifts fill_scores(const Scores* scores, const Model* model, bint scaled) noexcept nogil:
    if model.kernels.itemsize == 4:
        return fill(<float*>scores.leaving, scores, model, scaled)
    return fill(<double*>scores.leaving, scores, model, scaled)
