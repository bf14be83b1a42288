from seqkern._base.status cimport Status
from seqkern._engine.trees.bitcode cimport Classifier
from seqkern._simd.tree_table cimport Plan

# Where the gradients go. They are shaped as in the classifier, and begin as zeros.
cdef struct Gradients:
    char* x
    char* weight
    char* bias  # or NULL

cdef Status find_all_gradients(
    const Classifier* classifier, Py_ssize_t samples, const Plan* plan, const char* grad_log_probs,
    Gradients out,
) noexcept nogil
