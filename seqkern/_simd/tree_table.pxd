# What a target offers the engine for trees. Conventions are as in table.pxd.

from libc.stdint cimport int64_t, uint32_t

# Contiguous rows of `width` numbers.
cdef struct Table:
    const char* data
    Py_ssize_t width

# One step of a pass from the root down, in place over one number per class. A node's number lies
# at `kept`, where its child for bit 0 takes over; its child for bit 1 begins at `added`.
cdef struct Split:
    uint32_t node
    uint32_t kept
    uint32_t added

# Up to vlen rows, each with a logit per node in and a log-probability per class out.
cdef struct Descent:
    char* rows
    Py_ssize_t samples
    Py_ssize_t classes
    const Split* splits
    char* scratch  # 3 * (classes + 1) vectors; for one sample, 3 * (classes + vlen) numbers

cdef struct TreeKernels:
    void (*dot_rows)(
        const Table*, const int64_t*, const int64_t*, Py_ssize_t, const char*, char*
    ) noexcept nogil
    void (*combine_rows)(
        const Table*, const int64_t*, Py_ssize_t, const char*, char*
    ) noexcept nogil
    void (*descend)(const Descent*) noexcept nogil
    void (*softplus)(const char*, Py_ssize_t, char*, char*, char*) noexcept nogil
