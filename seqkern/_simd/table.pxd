# What a target offers the engine. There is one table per float type, so pointers are untyped.
# Strides count bytes; all other sizes count numbers.

from libc.stdint cimport int32_t, int64_t

from seqkern._simd.cell_table cimport Activation
from seqkern._simd.cells.gru_table cimport GruKernels
from seqkern._simd.cells.lstm_table cimport LstmKernels
from seqkern._simd.crf_table cimport CrfKernels
from seqkern._simd.optim_table cimport OptimKernels
from seqkern._simd.plan_table cimport PlanKernels
from seqkern._simd.pool_table cimport PoolKernels
from seqkern._simd.row_table cimport RowKernels
from seqkern._simd.tree_table cimport TreeKernels

cdef enum Precision:  # each is coarser than the one before
    FULL
    INT16
    INT8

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
    float* scales  # what one integer is worth
    int32_t* offsets  # what a sum starts from, to cancel the left side's zero point

# What a row's rounding costs in a matrix's worst output, as a share of the error bound.
cdef struct ErrorModel:
    # Independent roundings give a squared share of per_scale * scale^2 + per_squares * norm^2.
    float per_scale
    float per_squares
    # Roundings that lean one way add up. The next two are the cost of errors that sum to 1, spread
    # evenly over the row.
    float per_error  # from an output's sum of weights
    float per_leaning  # from the sum of their sizes, as if each weight's sign matched its error's
    float chance_leaning  # a sum of errors that independent roundings seldom pass
    # The pattern that the outputs' weights most share, padded as `factors` is. Its dot product with
    # a row's errors is what they cost by following it.
    const float* pattern

# Rows of float32 to be turned into packed integers.
cdef struct Quantizing:
    const char* source
    Py_ssize_t source_stride
    Py_ssize_t rows
    Py_ssize_t depth
    const float* factors  # each row is first multiplied by these; 32 zeros follow them
    int zero_point  # added to each integer
    float least_extent  # scale as if some entry were at least this large
    char* words  # out; each row is written in whole vectors
    Py_ssize_t word_stride
    float* scales  # out, per row: what one integer is worth
    const ErrorModel* error  # or NULL, if the rows are weights
    char* is_within  # out, per row, unless they are weights: whether it may stay in this format

# Prefetching for a product to do between its tiles, while any is left.
cdef struct Prefetch:
    Py_ssize_t left
    void (*prefetch_some)(Prefetch* prefetch) noexcept nogil

# out = start + left @ panels, in columns [first, stop). `first` begins a panel.
cdef struct Product:
    const char* left
    Py_ssize_t left_stride
    Py_ssize_t left_depth_stride
    Py_ssize_t rows
    const char* start
    Py_ssize_t start_stride  # 0 for a bias
    bint start_is_column  # one number for each row; only with a single float panel
    char* out
    Py_ssize_t out_stride
    Py_ssize_t first
    Py_ssize_t stop
    bint last_panel_first  # changes no result, only what is left in the cache
    bint add_to_out  # in floats only: add the finished sums to `out`; `start` must then be zeros
    char* workspace  # for integer panels
    const float* left_scales  # likewise; `left` is then packed words
    Prefetch* prefetch  # or NULL

# target = activation(source), which may be the same rows.
cdef struct Activating:
    Activation activation
    const char* source
    Py_ssize_t source_stride
    char* target
    Py_ssize_t target_stride
    Py_ssize_t rows
    Py_ssize_t width

# Column i of `matrix` is row rows[i] of `data`.
cdef struct Transposing:
    char* matrix  # `width` rows of `columns` numbers
    Py_ssize_t columns  # whole vectors
    char* data
    Py_ssize_t stride
    const int64_t* rows
    Py_ssize_t count
    Py_ssize_t width

ctypedef void (*ProductKernel)(const Panels* matrix, const Product* product) noexcept nogil

# The sizes and functions of one target, for one float type.
cdef struct Kernels:
    Py_ssize_t itemsize
    Py_ssize_t vlen  # numbers in a vector
    Py_ssize_t tile_rows
    Py_ssize_t panel_columns
    int zero_point  # what an int8 product wants added to its left side
    Precision served[3]  # for each precision, itself or the finer one that is faster on this target
    bint (*pack)(const Panels*, Py_ssize_t, Py_ssize_t, const Strided*) noexcept nogil
    void (*rows_to_columns)(const Transposing*) noexcept nogil
    void (*columns_to_rows)(const Transposing*) noexcept nogil
    void (*quantize)(Precision, const Quantizing*) noexcept nogil
    ProductKernel multiply[3]  # by precision
    ProductKernel multiply_by_dots
    void (*activate_rows)(const Activating*) noexcept nogil
    # Arguments: the activation, its results, their gradients, the target, and how many numbers.
    void (*activation_gradient)(
        Activation, const char*, const char*, char*, Py_ssize_t
    ) noexcept nogil
    GruKernels gru
    LstmKernels lstm
    RowKernels rows
    PoolKernels pooling
    CrfKernels crf
    OptimKernels optim
    TreeKernels trees
    PlanKernels plans  # float32 only


cdef inline Py_ssize_t words_for(Precision precision, Py_ssize_t depth) noexcept nogil:
    """Return the words that hold `depth` numbers: one float, two int16 or four int8 to each."""
    if precision == FULL:
        return depth
    return (depth + 3) // 4 if precision == INT8 else (depth + 1) // 2
