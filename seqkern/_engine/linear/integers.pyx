"""Multiplies in int16 and int8, with a bound on the error.

Weights are scaled per output, and rows as they come. Each input is first multiplied by the RMS of
its weights, so a feature's units do not matter. A row's rounding error is known before its product;
if that is over the bound, or most of the row rounds to zero, it takes the next finer format. So its
bits depend on it alone.

Most models never need the finer formats, so each is made when a row first takes it.
"""

from libc.math cimport exp2, fabs, ilogbf, isfinite, sqrt
from libc.stdint cimport int8_t, int32_t, int64_t, uint32_t
from libc.string cimport memset

from seqkern._base.arena cimport CACHE_LINE, allocate, allocate_lasting, release, reserve, round_up
from seqkern._base.once cimport claim, finish
from seqkern._base.platform cimport shared_add, shared_read
from seqkern._engine.linear.rounding cimport SUMS, Column, cancel_errors, scattering_stride, sum_of
from seqkern._engine.ragged.rows cimport copy_rows, put_rows, take_rows
from seqkern._simd.table cimport FULL, INT8, INT16, Quantizing, words_for

# The most RMS error in any one result, by precision. docs/numerics.md says how they were chosen.
cdef double[3] ERROR_BOUNDS = [0, 2e-3, 0.1]
# Smaller equalised weights count as zero: their RMS is 1, so no format could hold these.
cdef double LEAST_WEIGHT = 1e-9
# Independent rounding errors sum to within this many deviations, in all but one row of 400.
cdef double CHANCE = 3
# Equal numbers would round the same way, and their errors add up. So factors vary by this
# fraction.
cdef double JITTER = 0.08
# The pattern measures the mean size of the outputs' errors. This scales that to their RMS, with
# room to spare.
cdef double PATTERN_MARGIN = 1.5

cdef enum:
    # Rows that take a finer format together: a few tiles, in little scratch memory.
    RETRY_ROWS = 24
    SPARE_FACTORS = 32  # the zeros that Quantizing.factors ends with

# The scratch memory of a product in one integer format.
cdef struct Workspace:
    Quantizing job
    int64_t* retried  # the rows that are over the bound
    char* left  # RETRY_ROWS of those
    char* out  # and their results
    char* finer  # the workspace of the next format


cdef Quantizing lay_out_rows(
    const Formats* formats, Precision precision, Py_ssize_t rows, Arena* arena
) noexcept nogil:
    """Reserve memory for that many quantised rows, and describe the job of filling it."""
    cdef Py_ssize_t depth = formats.depth
    cdef Quantizing q
    q.rows, q.depth, q.factors, q.zero_point, q.least_extent = rows, depth, formats.factors, 0, 0
    q.word_stride = round_up(4 * words_for(precision, depth), CACHE_LINE)
    q.words = reserve(arena, rows * q.word_stride)
    q.scales = <float*>reserve(arena, rows * sizeof(float))
    q.is_within, q.error = reserve(arena, rows), NULL
    return q


cdef inline Workspace lay_out_workspace(
    const Formats* formats, Precision precision, Py_ssize_t rows, Arena* arena
) noexcept nogil:
    cdef Py_ssize_t retries = min(rows, <Py_ssize_t>RETRY_ROWS)
    cdef Workspace w
    w.job = lay_out_rows(formats, precision, rows, arena)
    w.retried = <int64_t*>reserve(arena, rows * sizeof(int64_t))
    w.left = reserve(arena, retries * formats.depth * sizeof(float))
    w.out = reserve(arena, retries * formats.columns * sizeof(float))
    w.finer = reserve(arena, 0)
    return w


cdef Py_ssize_t bounded_workspace(const Formats* formats, Py_ssize_t rows) noexcept nogil:
    """Return the bytes of workspace that multiply_bounded() needs for that many rows."""
    cdef Arena arena = Arena(NULL, 0)
    cdef int precision
    for precision in range(INT16, formats.coarsest + 1):
        lay_out_workspace(formats, <Precision>precision, rows, &arena)
    return arena.position


cdef Formats* reserve_formats(Arena* arena, Py_ssize_t depth) noexcept nogil:
    """Reserve the struct, and its factors behind it. Each format has memory of its own."""
    cdef Formats* formats = <Formats*>reserve(arena, sizeof(Formats))
    reserve(arena, (depth + SPARE_FACTORS) * sizeof(float))
    return formats


cdef void release_formats(Formats* formats) noexcept nogil:
    cdef int precision
    for precision in range(FULL, formats.coarsest + 1):
        release(&formats.formats[precision].memory)


cdef inline const float* weights_of(const Strided* block, Py_ssize_t column) noexcept nogil:
    return <const float*>(block.data + column * block.column_stride)


cdef bint find_factors(Formats* formats) noexcept nogil:
    """Set each input's factor to about the RMS of its weights. False if out of memory."""
    cdef Py_ssize_t depth = formats.depth, width = formats.width, column, k
    cdef Arena arena = Arena(NULL, depth * sizeof(double))
    cdef const float* weights
    cdef double jitter
    if not allocate(&arena):
        return False
    cdef double* squares = <double*>reserve(&arena, 0)
    memset(squares, 0, depth * sizeof(double))
    for column in range(formats.count * width):
        weights = weights_of(&formats.blocks[column // width], column % width)
        for k in range(depth):
            squares[k] += <double>weights[k] * weights[k]
    memset(formats.factors, 0, (depth + SPARE_FACTORS) * sizeof(float))
    formats.finite = True
    for k in range(depth):
        # Multiples of the golden ratio spread evenly, and so does any run or stride of them.
        jitter = 1 + JITTER * (<uint32_t>(k * 0x9E3779B9LL) / 4294967296.0 - 0.5)
        formats.factors[k] = <float>(sqrt(squares[k] / (formats.count * width)) * jitter)
        formats.finite &= isfinite(squares[k]) != 0
    release(&arena)
    return True


cdef float largest_pair(const float* weights, Py_ssize_t depth) noexcept nogil:
    """Return the largest absolute sum of two weights that will be neighbouring bytes.

    AVX2 adds their products in 16 bits, which cannot saturate if this sum, too, is scaled to 127.
    """
    cdef Py_ssize_t words = words_for(INT8, depth), half, k
    cdef float largest = 0
    for half in range(2):
        for k in range(2 * half * words, min((2 * half + 1) * words, depth - words)):
            largest = max(largest, fabs(weights[k] + weights[k + words]))
    return largest


cdef void find_importance(const Formats* formats, float* importance) noexcept nogil:
    """Set the weight of each input's errors to its factor, relative to the geometric mean.

    That assumes the inputs are alike before their factors. One whose factor is far from the mean is
    probably in other units, so the importance is kept between 0.5 and 2.
    """
    cdef Py_ssize_t count = 0, k
    cdef double exponents = 0
    for k in range(formats.depth):
        if formats.factors[k] > 0:
            exponents, count = exponents + ilogbf(formats.factors[k]) + 0.5, count + 1
    cdef double usual = exp2(exponents / max(count, 1))
    for k in range(formats.depth):
        importance[k] = <float>min(max(formats.factors[k] / usual, 0.5), 2)


cdef void widen_error_model(ErrorModel* error, const Column* c, double bound) noexcept nogil:
    """Make the model cover one more output."""
    # Rounding to a multiple of s leaves an error whose mean square is s^2 / 12.
    cdef double own_error = max(1 / 12.0, c.squared_error / c.depth) * c.scale * c.scale
    error.per_scale = max(error.per_scale, c.squares / (12 * bound * bound))
    error.per_squares = max(error.per_squares, own_error / (bound * bound))
    error.per_error = max(error.per_error, fabs(c.total) / (c.depth * bound))
    error.per_leaning = max(error.per_leaning, c.sizes / (c.depth * bound))


cdef void add_to_pattern(float* pattern, const Column* c, float share) noexcept nogil:
    """Add an output's weights, negated if they then agree better with the outputs before."""
    cdef float sums[SUMS]
    cdef Py_ssize_t blocks = round_up(c.depth, SUMS) // SUMS, block, k
    memset(sums, 0, sizeof(sums))
    for block in range(blocks):
        for k in range(SUMS):
            sums[k] += pattern[block * SUMS + k] * c.weights[block * SUMS + k]
    share = share if sum_of(sums) >= 0 else -share
    for k in range(c.depth):
        pattern[k] += share * c.weights[k]


cdef void fill_column(
    Formats* formats, Quantizing q, Column c, Py_ssize_t column, Py_ssize_t stride
) noexcept nogil:
    """Quantise one output's weights into the panels, and add them to the error model."""
    cdef const Kernels* kernels = formats.kernels
    cdef Format* made = &formats.formats[<int>c.precision]
    cdef const Panels* panels = &made.panels
    cdef Py_ssize_t words = words_for(c.precision, panels.depth), k
    cdef Py_ssize_t panel = column - column % kernels.panel_columns
    cdef Py_ssize_t width = min(kernels.panel_columns, panels.columns - panel)
    cdef Py_ssize_t padded = formats.columns // formats.count
    cdef double bound = ERROR_BOUNDS[<int>formats.coarsest]
    cdef int32_t total = 0
    if c.precision == INT8:
        q.least_extent = largest_pair(c.weights, panels.depth)
    kernels.quantize(c.precision, &q)
    c.scale = q.scales[0]
    # The seed leaves out the padding, which differs between targets.
    cancel_errors(&c, column // padded * formats.width + column % padded, stride)
    copy_rows(panels.data + 4 * (panel * words + column - panel), 4 * width, q.words, 4, words, 4)
    if c.precision == INT8:
        for k in range(4 * words):
            total += (<const int8_t*>q.words)[k]
    panels.scales[column], panels.offsets[column] = c.scale, -kernels.zero_point * total
    if column % padded < formats.width:
        widen_error_model(&made.error, &c, bound)
        add_to_pattern(<float*>made.error.pattern, &c,
                       <float>(PATTERN_MARGIN / (bound * formats.count * formats.width)))


cdef bint fill_integers(Formats* formats, Precision precision, float* pattern) noexcept nogil:
    """Round the weights into one integer format's panels. False if out of memory."""
    cdef Py_ssize_t depth = formats.depth, padded = formats.columns // formats.count, column, k
    cdef Arena arena = Arena(NULL, 0)
    cdef const float* rms = formats.factors
    cdef const float* weights
    cdef float* equalised
    cdef float* ones
    cdef float* importance
    cdef Quantizing q
    cdef Column c
    cdef Py_ssize_t stride = scattering_stride(depth)
    cdef int attempt
    for attempt in range(2):  # first with no memory, to learn the size
        equalised = <float*>reserve(&arena, round_up(depth, SUMS) * sizeof(float))
        ones = <float*>reserve(&arena, (depth + SPARE_FACTORS) * sizeof(float))
        importance = <float*>reserve(&arena, round_up(depth, SUMS) * sizeof(float))
        c.errors = <float*>reserve(&arena, round_up(depth, SUMS) * sizeof(float))
        q = lay_out_rows(formats, precision, 1, &arena)
        if attempt == 0 and not allocate(&arena):
            return False
    q.source, q.source_stride, q.factors = <char*>equalised, 0, ones
    for k in range(depth + SPARE_FACTORS):
        ones[k] = k < depth
    for k in range(depth, round_up(depth, SUMS)):
        equalised[k] = importance[k] = 0
    find_importance(formats, importance)
    c.precision, c.depth, c.words = precision, depth, q.words
    c.weights, c.importance = equalised, importance
    memset(pattern, 0, (depth + SPARE_FACTORS) * sizeof(float))
    formats.formats[<int>precision].error = ErrorModel(
        0, 0, 0, 0, CHANCE * sqrt(depth / 12.0), pattern
    )
    for column in range(formats.columns):
        # Padding repeats the last column, whose results there are never read.
        weights = weights_of(
            &formats.blocks[column // padded], min(column % padded, formats.width - 1)
        )
        for k in range(depth):
            equalised[k] = weights[k] / rms[k]
            equalised[k] = equalised[k] if rms[k] > 0 and fabs(equalised[k]) > LEAST_WEIGHT else 0
        fill_column(formats, q, c, column, stride)
    release(&arena)
    return True


cdef bint make_format(Formats* formats, Precision precision) noexcept nogil:
    """Allocate and fill one format. False if out of memory."""
    cdef Format* made = &formats.formats[<int>precision]
    cdef Py_ssize_t depth = formats.depth, columns = formats.columns
    cdef float* pattern
    cdef int attempt, i
    made.memory = Arena(NULL, 0)
    for attempt in range(2):  # first with no memory, to learn the size
        made.panels = Panels(
            data=reserve(&made.memory, 4 * words_for(precision, depth) * columns), depth=depth,
            columns=columns, scales=<float*>reserve(&made.memory, columns * sizeof(float)),
            offsets=<int32_t*>reserve(&made.memory, columns * sizeof(int32_t)),
        )
        pattern = <float*>reserve(&made.memory, (depth + SPARE_FACTORS) * sizeof(float))
        if attempt == 0 and not allocate_lasting(&made.memory):
            return False
    if precision == FULL:
        for i in range(formats.count):
            formats.kernels.pack(
                &made.panels, i * (columns // formats.count), formats.width, &formats.blocks[i]
            )
    elif not fill_integers(formats, precision, pattern):
        release(&made.memory)
        made.memory.allocation = NULL
        return False
    return True


cdef inline bint has_format(Formats* formats, Precision precision) noexcept nogil:
    """Make a format if no thread has yet. False if there is no memory for it."""
    cdef int64_t* state = &formats.formats[<int>precision].state
    if not claim(state):
        return True
    cdef bint made = make_format(formats, precision)
    finish(state, made)
    return made


cdef bint fill(
    Formats* formats, const Kernels* kernels, Precision coarsest, const Strided* blocks, int count,
    Py_ssize_t depth, Py_ssize_t width,
) noexcept nogil:
    """Make the first format that rows will take. False if out of memory.

    The weights must outlive the formats, and the caller must call release_formats().
    """
    cdef int i
    memset(formats, 0, sizeof(Formats))
    formats.kernels, formats.coarsest, formats.count = kernels, coarsest, count
    formats.depth, formats.width = depth, width
    formats.columns = count * round_up(width, kernels.vlen)
    formats.factors = <float*>(<char*>formats + round_up(sizeof(Formats), CACHE_LINE))
    for i in range(count):
        formats.blocks[i] = blocks[i]
    return find_factors(formats) and has_format(formats, coarsest if formats.finite else FULL)


cdef inline void count_rows(
    Formats* formats, Precision precision, const Product* p, Py_ssize_t rows
) noexcept nogil:
    """Add to the count of rows that were multiplied in that precision."""
    # Threads' stacks lie megabytes apart, so a hash of a stack address picks a thread's counter.
    cdef size_t counter = (<size_t>&rows >> 20) * 0x9E3779B1U % 0x100000000ULL >> 29
    if p.first == 0:  # a row that is multiplied in parts counts once
        shared_add(&formats.counts[counter % COUNTERS].rows[<int>precision], rows)


cdef int64_t rows_taken(const Formats* formats, Precision precision) noexcept nogil:
    """Count the rows that have been multiplied in that format."""
    cdef int64_t rows = 0
    cdef int i
    for i in range(COUNTERS):
        rows += shared_read(&formats.counts[i].rows[<int>precision])
    return rows


cdef void retry(
    Formats* formats, Precision precision, const Product* whole, const Workspace* w
) noexcept nogil:
    """Multiply the rows that are over the bound again, in the next finer format."""
    cdef Py_ssize_t count = 0, done = 0, row, skipped = whole.first * sizeof(float)
    cdef Product p = whole[0]
    for row in range(whole.rows):
        w.retried[count] = row
        count += not w.job.is_within[row]
    p.left, p.left_stride, p.workspace = w.left, formats.depth * sizeof(float), w.finer
    p.out, p.out_stride = w.out, formats.columns * sizeof(float)
    while done < count:
        p.rows = min(<Py_ssize_t>RETRY_ROWS, count - done)
        take_rows(w.left, p.left_stride, whole.left, whole.left_stride, w.retried + done, p.rows,
                  p.left_stride, False)
        multiply_in(formats, <Precision>(precision - 1), p)
        put_rows(whole.out + skipped, whole.out_stride, w.retried + done, w.out + skipped,
                 p.out_stride, p.rows, p.stop * sizeof(float) - skipped, False)
        done += p.rows


cdef void multiply_unpacked(const Formats* formats, const Product* p) noexcept nogil:
    """Multiply by the weights where they lie, slowly, when there is no memory for a format."""
    cdef Py_ssize_t padded = formats.columns // formats.count, row, column, k
    cdef const float* weights
    cdef const float* left
    cdef double total
    for row in range(p.rows):
        left = <const float*>(p.left + row * p.left_stride)
        for column in range(p.first, p.stop):
            total = (<const float*>p.start)[column]
            if column % padded < formats.width:
                weights = weights_of(&formats.blocks[column // padded], column % padded)
                for k in range(formats.depth):
                    total += <double>left[k] * weights[k]
            (<float*>(p.out + row * p.out_stride))[column] = <float>total


cdef void multiply_in(Formats* formats, Precision asked, Product p) noexcept nogil:
    """Multiply the rows in one format, and hand those over the bound to the next finer one."""
    cdef const Kernels* kernels = formats.kernels
    cdef Precision precision = kernels.served[<int>asked]
    cdef const Format* own = &formats.formats[<int>precision]
    if not has_format(formats, precision):
        count_rows(formats, FULL, &p, p.rows)
        multiply_unpacked(formats, &p)
        return
    if precision == FULL:
        count_rows(formats, FULL, &p, p.rows)
        kernels.multiply[<int>FULL](&own.panels, &p)
        return
    cdef Arena arena = Arena(NULL, <size_t>p.workspace)
    cdef Workspace w = lay_out_workspace(formats, precision, p.rows, &arena)
    cdef Product packed = p
    cdef Py_ssize_t row
    cdef int within = 0
    w.job.source, w.job.source_stride, w.job.error = p.left, p.left_stride, &own.error
    w.job.zero_point = kernels.zero_point if precision == INT8 else 0
    kernels.quantize(precision, &w.job)
    for row in range(p.rows):
        within += w.job.is_within[row]
    if within == 0:
        p.workspace = w.finer
        multiply_in(formats, <Precision>(precision - 1), p)
        return
    count_rows(formats, precision, &p, within)
    packed.left, packed.left_stride = w.job.words, w.job.word_stride
    packed.left_scales = w.job.scales
    kernels.multiply[<int>precision](&own.panels, &packed)
    if within < p.rows:
        retry(formats, precision, &p, &w)


cdef void multiply_bounded(Formats* formats, Precision first, const Product* p) noexcept nogil:
    """Multiply each row in the first format that suits it, from `first` on to finer ones.

    `start` must be a bias, and `out` apart from `left`.
    """
    multiply_in(formats, first if formats.finite else FULL, p[0])
