"""Products in int16 and int8, with a bound on their error.

Weights are scaled per output, and rows as they come. Each input is first multiplied by the RMS of
its weights, so a feature's units do not matter. A row's rounding error is known before its product;
if that is over the bound, the row takes the next finer format. So its bits depend on it alone.
"""

from libc.math cimport fabs, sqrt
from libc.stdint cimport int8_t, int32_t, int64_t
from libc.string cimport memset

from seqkern._base.arena cimport CACHE_LINE, reserve, round_up
from seqkern._engine.ragged.rows cimport copy_rows, put_rows, take_rows
from seqkern._simd.table cimport FULL, INT8, INT16, Quantizing, words_for

# The most RMS error in any one result, by precision. docs/numerics.md says how they were chosen.
cdef double[3] ERROR_BOUNDS = [0, 2e-3, 0.1]
# Smaller equalised weights count as zero: their RMS is 1, so no format could hold these.
cdef double LEAST_WEIGHT = 1e-9

cdef enum:
    # Rows that take a finer format together: a few tiles, in little scratch memory.
    RETRY_ROWS = 24

cdef struct Workspace:
    Quantizing job
    int64_t* retried  # the rows that are over the bound
    char* left  # RETRY_ROWS of those
    char* out  # and their results
    char* finer  # the workspace of the next format


cdef Quantizing lay_out_rows(
    const Formats* formats, Precision precision, Py_ssize_t rows, Arena* arena
) noexcept nogil:
    cdef Py_ssize_t depth = formats.panels[<int>FULL].depth
    cdef Quantizing q
    q.rows, q.depth, q.factors, q.zero_point, q.least_extent = rows, depth, formats.factors, 0, 0
    q.word_stride = round_up(4 * words_for(precision, depth), CACHE_LINE)
    q.words = reserve(arena, rows * q.word_stride)
    q.scales = <float*>reserve(arena, rows * sizeof(float))
    q.squares = <float*>reserve(arena, rows * sizeof(float))
    return q


cdef inline Workspace lay_out_workspace(
    const Formats* formats, Precision precision, Py_ssize_t rows, Arena* arena
) noexcept nogil:
    cdef const Panels* panels = &formats.panels[<int>FULL]
    cdef Py_ssize_t retries = min(rows, <Py_ssize_t>RETRY_ROWS)
    cdef Workspace w
    w.job = lay_out_rows(formats, precision, rows, arena)
    w.retried = <int64_t*>reserve(arena, rows * sizeof(int64_t))
    w.left = reserve(arena, retries * panels.depth * sizeof(float))
    w.out = reserve(arena, retries * panels.columns * sizeof(float))
    w.finer = reserve(arena, 0)
    return w


cdef Py_ssize_t bounded_workspace(const Formats* formats, Py_ssize_t rows) noexcept nogil:
    cdef Arena arena = Arena(NULL, 0)
    cdef int precision
    for precision in range(INT16, formats.coarsest + 1):
        lay_out_workspace(formats, <Precision>precision, rows, &arena)
    return arena.position


cdef void lay_out(Formats* formats, Arena* arena) noexcept nogil:
    """Add the integer formats to one whose float32 panels are laid out."""
    cdef Panels full = formats.panels[<int>FULL]
    cdef Arena one_row = Arena(NULL, 0)
    cdef int precision
    for precision in range(INT16, formats.coarsest + 1):
        formats.panels[precision] = Panels(
            data=reserve(arena, 4 * words_for(<Precision>precision, full.depth) * full.columns),
            depth=full.depth, columns=full.columns,
            scales=<float*>reserve(arena, full.columns * sizeof(float)),
            offsets=<int32_t*>reserve(arena, full.columns * sizeof(int32_t)),
        )
    formats.factors = <float*>reserve(arena, (full.depth + 32) * sizeof(float))
    reserve(&one_row, full.depth * sizeof(double))
    reserve(&one_row, full.depth * sizeof(float))
    lay_out_rows(formats, INT16, 1, &one_row)
    formats.scratch = reserve(arena, one_row.position)


cdef inline const float* weights_of(const Strided* block, Py_ssize_t column) noexcept nogil:
    return <const float*>(block.data + column * block.column_stride)


cdef void find_rms(
    const Strided* blocks, int count, Py_ssize_t width, Py_ssize_t depth, double* rms
) noexcept nogil:
    """Of each input's weights."""
    cdef const float* weights
    cdef Py_ssize_t column, k
    memset(rms, 0, depth * sizeof(double))
    for column in range(count * width):
        weights = weights_of(&blocks[column // width], column % width)
        for k in range(depth):
            rms[k] += <double>weights[k] * weights[k]
    for k in range(depth):
        rms[k] = <float>sqrt(rms[k] / (count * width))


cdef float largest_pair(const float* weights, Py_ssize_t depth) noexcept nogil:
    """The largest sum of two weights that will be neighbouring bytes. AVX2 adds their products
    in 16 bits, which cannot saturate if this, too, is scaled to 127."""
    cdef Py_ssize_t words = words_for(INT8, depth), half, k
    cdef float largest = 0
    for half in range(2):
        for k in range(2 * half * words, min((2 * half + 1) * words, depth - words)):
            largest = max(largest, fabs(weights[k] + weights[k + words]))
    return largest


cdef void fill_column(
    const Kernels* kernels, Formats* formats, Precision precision, Quantizing q, Py_ssize_t column
) noexcept nogil:
    cdef const Panels* panels = &formats.panels[<int>precision]
    cdef ErrorModel* error = &formats.errors[<int>precision]
    cdef Py_ssize_t words = words_for(precision, panels.depth), k
    cdef Py_ssize_t panel = column - column % kernels.panel_columns
    cdef Py_ssize_t width = min(kernels.panel_columns, panels.columns - panel)
    # Rounding to a multiple of s leaves an error whose mean square is s^2 / 12.
    cdef double allowed = 12 * ERROR_BOUNDS[<int>formats.coarsest] ** 2
    cdef int32_t total = 0
    if precision == INT8:
        q.least_extent = largest_pair(<const float*>q.source, panels.depth)
    kernels.quantize(precision, &q)
    copy_rows(panels.data + 4 * (panel * words + column - panel), 4 * width, q.words, 4, words, 4)
    for k in range(4 * words if precision == INT8 else 0):
        total += (<const int8_t*>q.words)[k]
    panels.scales[column], panels.offsets[column] = q.scales[0], -kernels.zero_point * total
    error.per_scale = max(error.per_scale, q.squares[0] / allowed)
    error.per_squares = max(error.per_squares, q.scales[0] * q.scales[0] / allowed)


cdef void fill(
    const Kernels* kernels, Formats* formats, const Strided* blocks, int count, Py_ssize_t width
) noexcept nogil:
    """From finite float32 weights whose columns are contiguous."""
    cdef Py_ssize_t depth = formats.panels[<int>FULL].depth, padded = round_up(width, kernels.vlen)
    cdef Arena arena = Arena(NULL, <size_t>formats.scratch)
    cdef double* rms = <double*>reserve(&arena, depth * sizeof(double))
    cdef float* equalised = <float*>reserve(&arena, depth * sizeof(float))
    cdef Quantizing q = lay_out_rows(formats, INT16, 1, &arena)
    cdef const float* weights
    cdef Py_ssize_t column, k
    cdef int precision
    q.source, q.source_stride = <char*>equalised, 0
    find_rms(blocks, count, width, depth, rms)
    memset(formats.errors, 0, sizeof(formats.errors))
    for k in range(depth + 32):
        formats.factors[k] = k < depth  # the weights themselves come equalised
    for column in range(count * padded):
        # Padding repeats the last column, whose results there are never read.
        weights = weights_of(&blocks[column // padded], min(column % padded, width - 1))
        for k in range(depth):
            equalised[k] = weights[k] / rms[k]
            equalised[k] = equalised[k] if rms[k] > 0 and fabs(equalised[k]) > LEAST_WEIGHT else 0
        for precision in range(INT16, formats.coarsest + 1):
            fill_column(kernels, formats, <Precision>precision, q, column)
    for k in range(depth):
        formats.factors[k] = rms[k]


cdef inline bint is_within(ErrorModel error, const Quantizing* q, Py_ssize_t row) noexcept nogil:
    """False for NaN too."""
    cdef float scale = q.scales[row]
    return error.per_scale * scale * scale + error.per_squares * q.squares[row] <= <float>1


cdef void retry(
    const Kernels* kernels, const Formats* formats, Precision precision, const Product* whole,
    const Workspace* w,
) noexcept nogil:
    """Multiply the rows that are over the bound again, in the next finer format."""
    cdef const Panels* panels = &formats.panels[<int>FULL]
    cdef Py_ssize_t count = 0, done = 0, row, skipped = whole.first * sizeof(float)
    cdef Product p = whole[0]
    for row in range(whole.rows):
        w.retried[count] = row
        count += not is_within(formats.errors[<int>precision], &w.job, row)
    p.left, p.left_stride, p.workspace = w.left, panels.depth * sizeof(float), w.finer
    p.out, p.out_stride = w.out, panels.columns * sizeof(float)
    while done < count:
        p.rows = min(<Py_ssize_t>RETRY_ROWS, count - done)
        take_rows(w.left, p.left_stride, whole.left, whole.left_stride, w.retried + done, p.rows,
                  p.left_stride, False)
        multiply_in(kernels, formats, <Precision>(precision - 1), p)
        put_rows(whole.out + skipped, whole.out_stride, w.retried + done, w.out + skipped,
                 p.out_stride, p.rows, p.stop * sizeof(float) - skipped, False)
        done += p.rows


cdef void multiply_in(
    const Kernels* kernels, const Formats* formats, Precision precision, Product p
) noexcept nogil:
    if precision == FULL:
        kernels.multiply[<int>FULL](&formats.panels[<int>FULL], &p)
        return
    cdef Arena arena = Arena(NULL, <size_t>p.workspace)
    cdef Workspace w = lay_out_workspace(formats, precision, p.rows, &arena)
    cdef Product packed = p
    cdef Py_ssize_t row
    cdef int within = 0
    w.job.source, w.job.source_stride = p.left, p.left_stride
    w.job.zero_point = kernels.zero_point if precision == INT8 else 0
    kernels.quantize(precision, &w.job)
    for row in range(p.rows):
        within += is_within(formats.errors[<int>precision], &w.job, row)
    if within == 0:
        p.workspace = w.finer
        multiply_in(kernels, formats, <Precision>(precision - 1), p)
        return
    packed.left, packed.left_stride = w.job.words, w.job.word_stride
    packed.left_scales = w.job.scales
    kernels.multiply[<int>precision](&formats.panels[<int>precision], &packed)
    if within < p.rows:
        retry(kernels, formats, precision, &p, &w)


cdef void multiply_bounded(
    const Kernels* kernels, const Formats* formats, const Product* p
) noexcept nogil:
    """`start` must be a bias, and `out` apart from `left`."""
    multiply_in(kernels, formats, formats.coarsest, p[0])
