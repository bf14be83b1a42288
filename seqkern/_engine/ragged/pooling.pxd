from libc.stdint cimport int64_t

from seqkern._base.status cimport Status
from seqkern._engine.ragged.batch cimport Batch
from seqkern._simd.pool_table cimport Bags, Softmax, Spreading
from seqkern._simd.table cimport Kernels

cdef struct Pooling:
    const Kernels* kernels
    Batch batch
    Bags bags

# The gradient of a maximum, as one addition per sequence and column into a flat array.
cdef struct Routing:
    const char* grad  # a row per sequence
    const int64_t* target_rows  # for each row of the batch; NULL for itself
    int64_t* places  # out: where each addition goes in the flat array
    char* amounts  # out: what it adds

cdef double nanoseconds_to_read(
    const Kernels* kernels, const Batch* batch, Py_ssize_t width
) noexcept nogil
cdef Status pool(const Pooling* pooling, char* out) noexcept nogil
cdef Status spread(const Pooling* pooling, Spreading spreading) noexcept nogil
cdef Status route_maxima(const Pooling* pooling, Routing routing) noexcept nogil
cdef void label_rows(const Batch* batch, int64_t* sequences) noexcept nogil
cdef Status softmax(const Kernels* kernels, const Batch* batch, Softmax softmax) noexcept nogil
