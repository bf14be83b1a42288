from seqkern._engine.ragged.indices cimport Selection

# target[block, k] = source[block, selection[k]], for rows of `width` items. The target is
# contiguous and not empty; the source's strides count bytes. After a failure of the selection, the
# target is incomplete.
cdef struct Gather:
    Selection selection
    Py_ssize_t blocks
    Py_ssize_t width
    Py_ssize_t itemsize
    const char* source
    Py_ssize_t block_stride
    Py_ssize_t row_stride
    Py_ssize_t item_stride
    char* target

cdef void gather_rows(const Gather* job) noexcept nogil
