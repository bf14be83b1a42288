from seqkern._base.arena cimport Arena
from seqkern._simd.crf_table cimport Scores
from seqkern._simd.table cimport Kernels

# The caller's scores. `start` and `end` are NULL for zeros.
cdef struct Model:
    const Kernels* kernels
    Py_ssize_t tags
    const char* transitions
    const char* start
    const char* end

# What was subtracted from each part of the scores.
cdef struct Shifts:
    double transitions
    double start
    double end
    bint spoiled  # some score is NaN or +inf

cdef void lay_out_scores(Scores* scores, Arena* arena, const Model* model) noexcept nogil
cdef Shifts fill_scores(const Scores* scores, const Model* model, bint scaled) noexcept nogil
