from libc.stdint cimport int64_t

from seqkern._engine.trees.tree cimport Paths
from seqkern._simd.table cimport Kernels
from seqkern._simd.tree_table cimport Table

cdef enum:
    NO_LABEL = -1  # for a NaN sample, or a place that no class can fill

# The logistic regressions at a tree's nodes, and the samples they are applied to.
cdef struct Classifier:
    const Kernels* kernels
    Table weight
    const char* bias  # or NULL
    const char* x  # a row per sample

# What a walk does on each sample's path. `tmat` has a row per sample and a column per step.
cdef enum Operation:
    ADD_BIAS  # tmat += bias[node]
    SUBTRACT_BITS  # tmat -= bit
    SUM_WHERE_SET  # per_sample = scale * (tmat @ bit)
    ADD_PRODUCTS  # tmat += weight[node] @ x
    ADD_ROWS  # rows += tmat @ weight[node]
    LOSS  # per_sample = -log p; unless NULL, slopes = d/d logit and rows = d/dx

# One operation on all samples' paths. Of tmat, per_sample, rows and slopes, each operation uses
# only those that it names above.
cdef struct Walk:
    Operation operation
    Paths paths
    Classifier classifier
    char* tmat
    Py_ssize_t tmat_stride
    double scale
    char* per_sample
    char* rows  # like x
    char* slopes  # per entry of the paths


cdef inline double nanoseconds_per_node(const Classifier* classifier) noexcept nogil:
    """Estimate the time of one logit, if half the weight rows miss the near caches."""
    return 4 + classifier.weight.width * classifier.kernels.itemsize / 40.0


cdef void find_logits(
    const Classifier* classifier, Py_ssize_t sample, const int64_t* nodes, const int64_t* upcoming,
    Py_ssize_t count, char* logits,
) noexcept nogil
cdef bint has_nan(const Classifier* classifier, Py_ssize_t sample) noexcept nogil
cdef double walk_nanoseconds(const Walk* walk) noexcept nogil
cdef void walk_paths(const Walk* walk) noexcept nogil
