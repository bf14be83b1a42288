from libc.stdint cimport int64_t, uint8_t

from seqkern._base.status cimport Status
from seqkern._engine.ragged.batch cimport Batch
from seqkern._simd.crf_table cimport Model
from seqkern._simd.table cimport Kernels

cdef enum Method:
    BEST_PATH  # Viterbi decoding
    SCALED_SUMS  # sums over paths, as probabilities that are rescaled at each step
    LOG_SUMS  # the same sums as logarithms; for float64 only

# A batch to solve, with its inputs and results. The results that are not NULL are computed.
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
    double* transition_counts  # (tags, tags) += the weighted, expected count of each transition
    # Which sequences this method could not do. They get NaN, -inf or tags of -1, and no counts.
    uint8_t* lost
    int64_t lost_count

cdef double estimate_nanoseconds(const Problem* problem) noexcept nogil
cdef Status solve(Problem* problem) noexcept nogil
cdef void finish_gradients(const Problem* problem, double* start, double* end) noexcept nogil
