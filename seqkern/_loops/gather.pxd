from seqkern._loops.indices cimport Selection

# target[block, k] = source[block, selection[k]], for rows of `row_bytes`.
cdef struct Gather:
    Selection selection
    Py_ssize_t blocks
    Py_ssize_t row_bytes
    const char* source
    char* target

cdef void gather(const Gather* job) noexcept nogil
