from seqkern._loops.batch cimport Batch
from seqkern._loops.gru_layer cimport Layer
from seqkern._loops.matmul cimport Matrix
from seqkern._loops.memory cimport Arena
from seqkern._loops.schedule cimport Plan, Queue
from seqkern._loops.threads cimport Member
from seqkern._simd.table cimport Product

# How threads share one run over a batch.
cdef struct Staff:
    int threads
    bint crew
    Py_ssize_t lanes  # per thread
    Py_ssize_t capacity  # visits in a block
    double row_nanoseconds
    Queue queue
    char* exchange[2]  # a crew's results; two, so that one meeting per product is enough
    char* scratch
    Py_ssize_t scratch_bytes  # per thread

# One thread's part in it.
cdef struct Hand:
    Staff* staff
    Member* me
    Plan plan
    bint writes  # in a crew, only one member writes what all have computed
    bint odd_step

cdef void choose_staff(
    Staff* staff, const Layer* layer, const Batch* batch, double row_nanoseconds,
    Py_ssize_t block_rows, Py_ssize_t least_rows,
) noexcept nogil
cdef void lay_out_staff(
    Staff* staff, Arena* arena, const Layer* layer, const Batch* batch, Py_ssize_t scratch_bytes
) noexcept nogil
cdef Arena scratch_of(const Staff* staff, int member) noexcept nogil
cdef void join(Hand* hand, Staff* staff, Member* me, int share, int shares) noexcept nogil
cdef bint next_block(Hand* hand) noexcept nogil
cdef void multiply_together(Hand* hand, const Matrix* matrix, Product product) noexcept nogil
