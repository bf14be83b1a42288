from seqkern._simd.optim_table cimport Update
from seqkern._simd.table cimport Kernels

# One parameter's part in a step.
cdef struct Part:
    const Kernels* kernels
    Update update
    Py_ssize_t first_block  # set by count_blocks

# One step of an optimiser, over all its parameters.
cdef struct Step:
    Part* parts
    Py_ssize_t count
    Py_ssize_t blocks  # set by count_blocks, as is the estimate of the time
    double nanoseconds

cdef void count_blocks(Step* step) noexcept nogil
cdef double gradient_norm(const Step* step, double* block_norms) noexcept nogil
cdef void update(const Step* step) noexcept nogil
