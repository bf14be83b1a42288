# What a target offers the engine for linear-chain CRFs. Conventions are as in table.pxd.

from libc.stdint cimport int64_t

cdef enum:
    # Rows of tags are padded to a multiple of this and of a vector, for the outer products.
    TAG_UNIT = 4

# The caller's scores. `start` and `end` are NULL for zeros.
cdef struct Model:
    Py_ssize_t tags
    const char* transitions
    const char* start
    const char* end

# What was subtracted from each part of a model, or NaN if it has a NaN or +inf.
cdef struct Shifts:
    double transitions
    double start
    double end

# A model's scores, in rows of `pitch` numbers. The transitions, the start and the end have each had
# their largest subtracted, and padding is -inf. For the scaled sums, they are then exponentiated.
cdef struct Scores:
    Py_ssize_t tags
    Py_ssize_t pitch
    char* leaving  # [from, to]
    char* arriving  # [to, from]
    char* start
    char* end
    char* ceilings  # for the scaled sums: each column's largest, by which it has been divided
    Shifts shifts

# One sequence, with what its forward pass leaves for its pass back.
cdef struct Chain:
    const Scores* scores
    const char* emissions
    Py_ssize_t length
    bint lost  # out: there is no path, or a NaN, or this method is not accurate enough
    # `states` and `extras` have a row of `pitch` numbers for each step: of the whole sequence if
    # `keeps_steps`, or else of one call. Each pass says what it stores in them.
    bint keeps_steps
    char* states  # it has one more row, before the first
    char* extras
    char* carried  # one row, between the steps of the pass back
    char* peaks  # out: the largest emission at each step of this call
    double log_total  # out: over all paths, with the peaks subtracted too
    int64_t* path  # out, for decoding
    char* marginals  # out: times `weight`
    double weight
    # NULL, or shaped like `leaving`: += weight * each transition's expected count. The scaled sums
    # add that divided by `leaving`.
    double* transition_counts

# Takes steps [first, stop). The pass back takes the last range first.
ctypedef void (*ChainPass)(Chain* chain, Py_ssize_t first, Py_ssize_t stop) noexcept nogil

cdef struct CrfKernels:
    void (*prepare)(Scores*, const Model*, bint scaled) noexcept nogil
    ChainPass sum_forward
    ChainPass sum_backward
    ChainPass best_forward
    ChainPass best_backward
