from libc.stdint cimport int64_t

from seqkern._base.arena cimport Arena
from seqkern._base.parallel cimport Thread
from seqkern._base.status cimport Status
from seqkern._engine.linear.prefetcher cimport Prefetcher
from seqkern._engine.linear.matrix cimport Matrix
from seqkern._engine.ragged.batch cimport Batch
from seqkern._engine.rnn.layer cimport Layer
from seqkern._engine.rnn.schedule cimport Plan, Queue
from seqkern._simd.table cimport Prefetch, Product

# How threads divide one pass over a batch.
cdef struct Sharing:
    int shares  # each has scratch memory, and usually a thread
    bint prefetches  # whether the batch is so large that its rows are prefetched
    bint split_products  # if not, each share has whole sequences of its own
    Py_ssize_t lanes  # per share
    Py_ssize_t capacity  # visits in a block
    Queue queue
    char* exchange[2]  # for the parts of a split product; two, so that one barrier each is enough
    char* scratch
    Py_ssize_t scratch_bytes  # per share

# One share, and how far it has come. It lies at the start of that share's scratch memory.
cdef struct Share:
    Sharing* sharing
    Thread* thread
    Plan plan
    bint finished
    bint writes  # with split products, only one share writes what all have computed
    bint odd_step  # whether products take their panels last first
    Prefetcher prefetcher
    Prefetch* prefetch  # the prefetcher's, or NULL if the rows will be in the cache anyway
    Py_ssize_t layer_index  # forwards: the layer that is now running
    # the next step of the block
    Py_ssize_t step
    Py_ssize_t visit
    const int64_t* ended_lanes

# Returns True when the share is finished, or False as soon as must_return() says so.
ctypedef bint (*ShareTask)(Share* share) noexcept nogil

cdef void choose_sharing(
    Sharing* sharing, const Layer* layer, const Batch* batch, double row_nanoseconds,
    Py_ssize_t row_bytes, Py_ssize_t block_rows, Py_ssize_t least_rows,
) noexcept nogil
cdef void lay_out_sharing(
    Sharing* sharing, Arena* arena, const Batch* batch, Py_ssize_t scratch_bytes,
    Py_ssize_t widest_result,
) noexcept nogil
cdef void begin_share(Share* share, Sharing* sharing, int index) noexcept nogil
cdef Status run_shares(Sharing* sharing, ShareTask task, bint interruptible) noexcept nogil
cdef void multiply_shared(Share* share, const Matrix* matrix, Product* product) noexcept nogil


cdef inline char* scratch_of(const Sharing* sharing, int share) noexcept nogil:
    return sharing.scratch + share * sharing.scratch_bytes


cdef inline Py_ssize_t part_start(const Share* share, Py_ssize_t count, int later) noexcept nogil:
    """Return where this share's part of `count` items begins, or with later = 1, ends.

    Unless products are split, its part is all of them.
    """
    if share.sharing.split_products:
        return count * (share.thread.index + later) // share.thread.count
    return count * later
