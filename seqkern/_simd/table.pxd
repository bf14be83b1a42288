# What a target offers the loops. There is one table per float type, so pointers are untyped.
# Strides count bytes; all other sizes count numbers.

from libc.stdint cimport int32_t, int64_t, uint32_t


cdef enum Activation:  # Paddle's numbering
    IDENTITY
    SIGMOID
    TANH
    RELU

cdef enum Precision:
    FULL
    INT16
    INT8

cdef struct GateRule:
    Py_ssize_t hidden
    Py_ssize_t padded  # hidden, rounded up to whole vectors
    bint reset_after
    bint update_keeps_state
    Activation gate_activation
    Activation activation
    double clip  # infinity for none
    # A projected row holds W x + b for the three gates, in any order and with no gap between them.
    Py_ssize_t projected_width  # 3 * hidden, rounded up to whole vectors
    Py_ssize_t reset_at, update_at, candidate_at

# A lane is the working row of one running sequence: these slots, each `padded` wide.
cdef enum Slot:
    RESET
    UPDATE
    MIXED  # what the reset gate acts on: Un h + cn if reset_after, else its result r * h
    CANDIDATE
    STATE
    LANE_SLOTS

# A matrix as it lies in the caller's memory.
cdef struct Strided:
    const char* data
    Py_ssize_t depth_stride
    Py_ssize_t column_stride

# A (depth, columns) matrix cut into panels of `panel_columns`, each stored whole and row by row.
# The last may be narrower. `columns` is a whole number of vectors. To multiply, depth >= 1.
cdef struct Panels:
    char* data
    Py_ssize_t depth
    Py_ssize_t columns
    # Integer panels hold words_for(depth) rows of packed words, and per column:
    Precision precision
    float* steps  # what one integer is worth
    int32_t* offsets  # what a sum starts from, to cancel the left side's zero point

# Rows of float32 to be scaled to packed integers.
cdef struct Quantizing:
    const char* source
    Py_ssize_t source_stride
    Py_ssize_t rows
    Py_ssize_t depth
    int zero_point  # added to each integer
    float least_extent  # scale as if some entry were at least this large
    char* words  # out; each row is written in whole vectors
    Py_ssize_t word_stride
    float* steps  # out, per row: what one integer is worth
    char* spare  # room for depth + 32 numbers

# out = start + left @ panels, in columns [first, stop). `first` begins a panel.
cdef struct Product:
    const char* left
    Py_ssize_t left_stride
    Py_ssize_t left_step  # along the depth
    Py_ssize_t rows
    const char* start
    Py_ssize_t start_stride  # 0 for a bias
    char* out
    Py_ssize_t out_stride
    Py_ssize_t first
    Py_ssize_t stop
    bint last_panel_first  # changes no result, only what is left in the cache
    bint add_to_out  # add the finished sums to `out`; `start` must then be zeros
    char* workspace  # for integer panels
    const float* left_steps  # likewise; `left` is then packed words

# One step of the backward pass, on `count` lanes. Rows are `padded` wide unless stated.
cdef struct BackStep:
    Py_ssize_t count
    const char* saved  # the forward pass's lanes by row of the batch, without padding
    const int64_t* rows
    Py_ssize_t rows_known  # at least `count`; later ones are fetched ahead
    const char* grad_y
    const char* previous  # the state before the step
    # Two rows per lane: the state's gradient, updated but for the recurrent product; and, unless
    # reset_after, that of r * h.
    char* lanes
    # Out: the gradients of W x + b, without padding. If reset_after, those of U h + c follow after
    # 3 * padded + lanes numbers. With candidate_only, just the candidate's, at the row's start.
    char* gates
    Py_ssize_t gate_stride
    char* bias_sums  # four rows, added to: reset, update, the candidate's input and recurrent terms

# Contiguous rows of `width` numbers.
cdef struct Table:
    const char* data
    Py_ssize_t width

# In order of i: target[target_rows[i]] += factors[e] * source[source_rows[e]], e = entries[i].
# A NULL list counts up from 0, and NULL factors are all `scale`.
cdef struct Additions:
    char* target
    const char* source
    Py_ssize_t width
    Py_ssize_t count
    const int64_t* target_rows
    const int64_t* entries
    const int64_t* source_rows
    const char* factors
    double scale
    bint cold  # fetch the target's rows ahead
    # The same again for further blocks, whose source rows follow these.
    Py_ssize_t blocks
    Py_ssize_t block_stride  # of the target

# One step of a pass from the root down, in place over one number per class. A node's number lies
# at `kept`, where its child for bit 0 takes over; its child for bit 1 begins at `added`.
cdef struct Split:
    uint32_t node
    uint32_t kept
    uint32_t added

# Up to a vector's lanes of rows, each with a logit per node in and a log-probability per class out.
cdef struct Descent:
    char* rows
    Py_ssize_t samples
    Py_ssize_t classes
    const Split* splits
    char* scratch  # 3 * (classes + 1) vectors; for one sample, 3 * (classes + lanes) numbers

ctypedef void (*ProductKernel)(const Panels* matrix, const Product* product) noexcept nogil
ctypedef void (*GateKernel)(
    const GateRule* rule, const char* projected, char* lanes, Py_ssize_t count
) noexcept nogil

cdef struct Kernels:
    Py_ssize_t itemsize
    Py_ssize_t lanes
    Py_ssize_t tile_rows
    Py_ssize_t panel_columns
    int zero_point  # what an int8 product wants added to its left side
    bint (*pack)(const Panels*, Py_ssize_t, Py_ssize_t, const Strided*) noexcept nogil
    void (*quantize)(Precision, const Quantizing*) noexcept nogil
    ProductKernel multiply[3]  # by precision
    double (*spin_fma)(Py_ssize_t) noexcept nogil
    GateKernel open_gates
    GateKernel update_state
    void (*step_back)(const GateRule*, const BackStep*, bint) noexcept nogil
    void (*add_to_row)(char*, const char*, Py_ssize_t) noexcept nogil
    void (*dot_rows)(
        const Table*, const int64_t*, const int64_t*, Py_ssize_t, const char*, char*
    ) noexcept nogil
    void (*combine_rows)(
        const Table*, const int64_t*, Py_ssize_t, const char*, char*
    ) noexcept nogil
    bint (*maybe_outside)(const void*, bint, Py_ssize_t, int64_t, int64_t) noexcept nogil
    void (*descend)(const Descent*) noexcept nogil
    void (*add_rows)(const Additions*) noexcept nogil
    void (*softplus)(const char*, Py_ssize_t, char*, char*, char*) noexcept nogil


cdef inline Py_ssize_t words_for(Precision precision, Py_ssize_t depth) noexcept nogil:
    if precision == FULL:
        return depth
    return (depth + 3) // 4 if precision == INT8 else (depth + 1) // 2
