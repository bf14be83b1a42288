from libc.stdint cimport int64_t, uint8_t

from seqkern._base.status cimport Status
from seqkern._engine.ragged.batch cimport Batch
from seqkern._simd.crf_table cimport Model
from seqkern._simd.table cimport Kernels

cdef enum Method:
    BEST_PATH
    SCALED_SUMS
    LOG_SUMS  # for float64 only

# The results that are not NULL are computed.
cdef struct Problem:
    const Kernels* kernels
    Method method
    Model model
    Batch batch
    const char* emissions
    const int64_t* labels  # the true tags, for a loss or a gradient
    const char* weights  # the gradient of each loss; NULL for ones
    int64_t* path
    char* totals  # per sequence: the best path's score, or the loss
    char* marginals  # with labels, the gradient of the emissions
    double* moves  # (tags, tags) += the weighted, expected count of each move
    # Which sequences this method could not do. Their results are NaN or -1, and add no moves.
    uint8_t* lost
    int64_t lost_count

cdef double estimate_nanoseconds(const Problem* problem) noexcept nogil
cdef Status solve(Problem* problem) noexcept nogil
cdef void finish_gradients(const Problem* problem, double* start, double* end) noexcept nogil
