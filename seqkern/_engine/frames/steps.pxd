from libc.stdint cimport int32_t, int64_t

from seqkern._simd.table cimport Kernels

cdef enum StepKind:
    COPY
    ELEMENTWISE
    RARE_FUNCTION
    GATHER
    TRANSPOSE
    PRODUCT
    RECURRENCE
    LOOKUP

cdef enum:
    MEMORY = -1  # in place of a port: the stream's own memory

cdef enum:
    STRIP = 8  # a multiple of this many streams fills the strips of every target

# The first words of the steps that _simd/plan_table.pxd does not describe. Strides count numbers.

# A copy of some runs, which follow. Between two ports they are moved in order, and may overlap.
cdef struct Copy:
    int32_t source_port
    int32_t target_port
    int32_t runs

# A dense layer, without its activation. The rows of its result are padded to whole vectors.
cdef struct Dense:
    int32_t rows
    int32_t left
    int32_t row_stride
    int32_t depth_stride
    int32_t out
    int32_t has_blocks  # whether zero weights keep several products apart

# Some sequences of one length, through a layer. Their lanes already hold the first states.
cdef struct Recurrence:
    int32_t length
    int32_t sequences
    int32_t inputs  # W x + b, as padded rows: each time's rows follow those of the time before
    int32_t lanes
    int32_t out  # padded rows likewise; unused if the length is 1, since the lanes hold them
    int32_t saturates_nan
    int32_t begins_at_zero  # so that the first product's result is its bias

# A lookup of rows in a stored table. The address of each index follows. With a width of 0, it only
# checks the indices.
cdef struct Lookup:
    int32_t indices
    int32_t table
    int32_t rows
    int32_t width
    int32_t out
    int32_t out_stride

cdef struct Step:
    StepKind kind
    const int32_t* words
    const void* layer  # a DenseLayer for a product, or a Layer for a recurrence
    # Places in a stream's state that later steps will need. With thousands of streams, a state
    # comes from main memory, and the arithmetic can hide that wait.
    const int32_t* prefetched
    Py_ssize_t prefetched_count

cdef struct FramePlan:
    const Kernels* kernels
    const Step* steps
    Py_ssize_t step_count
    const float* stored
    Py_ssize_t memory  # numbers for each stream
    int state_port
    Py_ssize_t largest_group
    Py_ssize_t workspace  # bytes that the products of a group need
    double nanoseconds  # a rough cost of one frame

# One of the caller's arrays, with a row for each frame or for each stream.
cdef struct Port:
    float* data
    Py_ssize_t stride
    const int64_t* row_of_frame  # or NULL if frame k has row k

# What happened while a group ran its steps.
cdef struct Outcome:
    # Whether it met a number that is not finite, where runtimes may differ on what follows.
    bint is_tainted
    int64_t failure  # if an index was out of range, its frame * step_count + its step; or else -1

cdef Py_ssize_t scratch_bytes(const FramePlan* plan, Py_ssize_t streams) noexcept nogil
cdef Outcome run_steps(
    const FramePlan* plan, const Port* ports, const int64_t* frames, Py_ssize_t count,
    char* scratch,
) noexcept nogil
