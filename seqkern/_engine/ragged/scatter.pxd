from libc.stdint cimport int64_t

from seqkern._base.status cimport Status
from seqkern._engine.ragged.indices cimport Selection
from seqkern._simd.table cimport Kernels

# In order of k: target[block, selection[k]] += factors[k] * source[block, source_rows[k]].
# After a failure of the selection, the target is incomplete.
cdef struct Scatter:
    const Kernels* kernels
    Selection selection
    Py_ssize_t blocks
    Py_ssize_t width
    char* target
    const char* source
    const int64_t* source_rows  # NULL for k itself; else there is one block
    const char* factors  # NULL for `scale`
    double scale

cdef Status scatter_add(const Scatter* job, bint finds_crowd=*) noexcept nogil
