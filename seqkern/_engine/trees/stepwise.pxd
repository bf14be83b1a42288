from seqkern._base.status cimport Status

ctypedef void (*Step)(void* job, Py_ssize_t item, Py_ssize_t step, char* scratch) noexcept nogil

# Independent items. Each takes its steps in order, and keeps its scratch memory between them.
cdef struct Work:
    Step step
    void* job
    Py_ssize_t items
    Py_ssize_t steps  # per item; each must take well under half a second
    Py_ssize_t scratch_bytes
    double usual_nanoseconds  # per item
    double most_nanoseconds

cdef Status run_work(Work work) noexcept nogil
