from libc.stdint cimport int64_t

from seqkern._base.status cimport Status
from seqkern._engine.ragged.scatter cimport Scatter
from seqkern._engine.trees.tree cimport Paths

cdef enum:
    # Terms in one running float32 sum. Equal terms, the worst case, drift by up to 2e-5 in as many.
    RUN = 1024

# out = source, with each sample's numbers multiplied by its factor.
cdef struct Scaling:
    Py_ssize_t itemsize
    Py_ssize_t samples
    const int64_t* offsets  # where each sample's numbers begin; NULL if each has `width`
    Py_ssize_t width
    const char* factors
    const char* source
    char* out

cdef void list_owners(const Paths* paths, int64_t* samples) noexcept nogil
cdef void scale_samples(Scaling job) noexcept nogil
cdef Status add_in_runs(const Scatter* job, Py_ssize_t stretch) noexcept nogil
