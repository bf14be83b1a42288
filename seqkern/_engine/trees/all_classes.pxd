from seqkern._base.status cimport Status
from seqkern._engine.trees.bitcode cimport Classifier
from seqkern._simd.tree_table cimport Plan

cdef enum:
    # Nodes packed at a time: whole panels on every target, and within the second cache.
    NODE_BLOCK = 192
    # Samples that one packing serves. More would make a task too long for Ctrl-C or for sharing.
    SAMPLE_BLOCK = 1024
    # Samples in one product: they stay in the cache while the panels pass over them.
    PRODUCT_ROWS = 96
    # Up to this many samples, reading the weights in place for each beats packing them once.
    FEW_SAMPLES = 4
    # Classes between two chances for Ctrl-C: about 50 ms, if each misses the cache a few times.
    CLASSES_PER_STEP = 1 << 17
    # What one such class costs.
    NANOSECONDS_PER_SLOW_CLASS = 400

cdef double nanoseconds_per_class(const Classifier* classifier, Py_ssize_t samples) noexcept nogil
cdef Py_ssize_t samples_at_once(
    const Classifier* classifier, Py_ssize_t samples, Py_ssize_t numbers_each
) noexcept nogil
cdef Status score_all_classes(
    const Classifier* classifier, Py_ssize_t samples, const Plan* plan, const char* gradients,
    char* out,
) noexcept nogil
