# Pools each sequence's rows into their sum, mean or maximum, and computes the gradients.
# A sequence's bits never depend on the rest of its batch.

from libc.math cimport INFINITY
from libc.stdint cimport int64_t
from libc.string cimport memset

from seqkern._base.arena cimport CACHE_LINE
from seqkern._base.platform cimport prefetch
from seqkern._base.prefetch cimport prefetch_row
from seqkern._simd.pool_table cimport MAX, MEAN, Bags, Pieces, PoolKernels, Spreading
from seqkern._simd.reductions cimport (
    column_of,
    combine,
    elements_for,
    fold_rows,
    load_padded,
    next_span,
    rows_share_vectors,
)
from seqkern._simd.sequence_softmax cimport softmax
from seqkern._simd.vector cimport (
    VLEN,
    first_equal,
    fma,
    if_equal,
    load,
    load_first,
    real,
    splat,
    store,
    store_first,
    total,
    vec,
)

cdef extern from * nogil:
    bint unlikely(bint condition)  # Cython defines it

cdef enum:
    # Terms of one running sum. The bands are then added up, so that float32 does not drift.
    BAND = 64
    # A row of up to this many vectors is pooled in registers, and a wider one in the first cache.
    REGISTERS = 8
    # Vectors of such a wide row that are pooled at once.
    SPAN = 256
    # Listed rows that share each load and store of those sums. Rows without an index go singly, so
    # that memory is read in order.
    GROUP = 2
    # Vectors of narrow rows taken at a turn, so that most sequences end at a predictable one.
    NARROW_TURN = 4

# The ways to pool a row, other than in a given number of registers.
cdef enum:
    NARROW = 0  # several rows share each vector
    IN_CACHE = -1

# Rows [first, stop) of a sequence, and how their result joins that of the rows before.
cdef struct Band:
    Py_ssize_t first
    Py_ssize_t stop
    bint continues
    real divisor


cdef inline const real* row_at(Bags bags, Py_ssize_t k) noexcept nogil:
    """Return row k of the batch, through the index if there is one."""
    if bags.index:
        k = bags.index[k]
        if unlikely(<size_t>k > <size_t>bags.last_value_row):  # changed since its check
            k = 0
    return <const real*>bags.values + k * bags.width


cdef inline size_t address_of(Bags bags, Py_ssize_t k) noexcept nogil:
    """Return the address of listed row k, which is unchecked and only for prefetching.

    Without an index, the hardware does better alone.
    """
    return <size_t>bags.values + <size_t>bags.index[k] * bags.width * sizeof(real)


cdef inline size_t upcoming_row(Bags bags, Py_ssize_t k) noexcept nogil:
    return address_of(bags, min(k + bags.rows_ahead, bags.rows - 1))


cdef inline void prefetch_number(size_t row, Py_ssize_t column) noexcept nogil:
    prefetch(<const void*>(row + column * sizeof(real)))


cdef inline vec weight_at(Bags bags, Py_ssize_t k) noexcept nogil:
    return splat((<const real*>bags.weights)[k] if bags.weights else 1)


cdef inline vec absorb(bint maximum, vec pooled, vec weight, vec v) noexcept nogil:
    """Add weight * v to a running sum, or take v into a running maximum."""
    return combine(True, pooled, v) if maximum else fma(weight, v, pooled)


cdef inline void pool_in_registers(
    Bags bags, bint maximum, Band band, int vectors, real* out
) noexcept nogil:
    """Pool one band of rows that are `vectors` vectors wide into `out`."""
    cdef vec pooled[REGISTERS]
    cdef vec weight
    cdef const real* row
    cdef size_t upcoming
    cdef Py_ssize_t k = band.first, ahead = min(bags.rows_ahead, bags.rows - band.stop)
    cdef int j
    for j in range(vectors):
        pooled[j] = splat(-INFINITY if maximum else 0)
    while True:  # a loop that might not run would make GCC spill the sums
        if ahead:
            upcoming = address_of(bags, k + ahead)
            for j in range(vectors):
                if j * sizeof(vec) % CACHE_LINE == 0:
                    prefetch_number(upcoming, j * VLEN)
            prefetch_number(upcoming, bags.width - 1)
        row, weight = row_at(bags, k), weight_at(bags, k)
        for j in range(vectors):
            pooled[j] = absorb(maximum, pooled[j], weight,
                               load(row + column_of(j, vectors, bags.width)) if vectors > 1
                               else load_first(row, bags.width))
        k += 1
        if k == band.stop:
            break
    if vectors > 1:
        finish_row(maximum, band, pooled, vectors, bags.width, out)
    else:
        finish_narrow(maximum, band, pooled[0], bags.width, out)


cdef inline void absorb_rows(
    Bags bags, bint maximum, Py_ssize_t k, int count, Py_ssize_t column, Py_ssize_t columns,
    vec* pooled,
) noexcept nogil:
    """Take some columns of `count` rows, from row k on, into `pooled`."""
    cdef const real* rows[GROUP]
    cdef size_t upcoming[GROUP]
    cdef vec weights[GROUP]
    cdef vec v
    cdef Py_ssize_t last = (columns - 1) // VLEN, j
    cdef int i
    for i in range(count):
        rows[i], weights[i] = row_at(bags, k + i) + column, weight_at(bags, k + i)
        upcoming[i] = upcoming_row(bags, k + i) if bags.rows_ahead else 0
    for j in range(last):
        v = pooled[j]
        for i in range(count):
            if bags.rows_ahead:
                prefetch_number(upcoming[i], column + j * VLEN)
            v = absorb(maximum, v, weights[i], load(rows[i] + j * VLEN))
        pooled[j] = v
    for i in range(count):
        if bags.rows_ahead:
            prefetch_number(upcoming[i], column + last * VLEN)
            prefetch_number(upcoming[i], column + columns - 1)
        pooled[last] = absorb(maximum, pooled[last], weights[i], load(rows[i] + columns - VLEN))


cdef inline void pool_in_cache(
    Bags bags, bint maximum, Band band, Py_ssize_t column, Py_ssize_t columns, real* out
) noexcept nogil:
    """Pool some columns of one band of wide rows, with the running results in memory.

    Taking strips of columns in registers instead would defeat the hardware's prefetching.
    """
    cdef vec pooled[SPAN]
    cdef Py_ssize_t k = band.first, j
    for j in range((columns + VLEN - 1) // VLEN):
        pooled[j] = splat(-INFINITY if maximum else 0)
    while k + GROUP <= band.stop and bags.index:
        absorb_rows(bags, maximum, k, GROUP, column, columns, pooled)
        k += GROUP
    while k < band.stop:
        absorb_rows(bags, maximum, k, 1, column, columns, pooled)
        k += 1
    finish_row(maximum, band, pooled, (columns + VLEN - 1) // VLEN, columns, out + column)


cdef inline vec finished(bint maximum, Band band, vec before, vec pooled) noexcept nogil:
    """Join a band's result to that of the bands before it, and divide at the end of a mean."""
    if band.continues:
        pooled = combine(maximum, before, pooled)
    return pooled if maximum or band.divisor == 1 else pooled / splat(band.divisor)


cdef inline void finish_narrow(
    bint maximum, Band band, vec pooled, int count, real* out
) noexcept nogil:
    cdef vec before = load_first(out, count) if band.continues else pooled
    store_first(out, finished(maximum, band, before, pooled), count)


cdef inline void finish_row(
    bint maximum, Band band, const vec* pooled, Py_ssize_t vectors, Py_ssize_t width, real* out
) noexcept nogil:
    # The last vector may overlap the one before, so it is read first.
    cdef vec last = load(out + width - VLEN) if band.continues else splat(0), before
    cdef Py_ssize_t j
    for j in range(vectors - 1):
        before = load(out + j * VLEN) if band.continues else last
        store(out + j * VLEN, finished(maximum, band, before, pooled[j]))
    store(out + width - VLEN, finished(maximum, band, last, pooled[vectors - 1]))


cdef inline bint is_narrow(Bags bags) noexcept nogil:
    """True if a sequence can be read a vector of several rows at a time."""
    return (rows_share_vectors(bags.width) and not bags.index
            and (bags.width == 1 or not bags.weights))


cdef inline vec load_narrow(Bags bags, bint maximum, Py_ssize_t start, int count) noexcept nogil:
    """Load and weigh `count` numbers. The other elements change no sum or maximum."""
    if maximum:
        return load_padded(<const real*>bags.values + start, count, -INFINITY)
    cdef vec v = load_first(<const real*>bags.values + start, count)
    return v * load_first(<const real*>bags.weights + start, count) if bags.weights else v


cdef inline void pool_short(Bags bags, bint maximum, Pieces pieces, real* out) noexcept nogil:
    """Pool whole sequences that each fit in one vector. The bits are those of pool_narrow()."""
    cdef Band band = Band(first=0, stop=0, continues=False, divisor=1)
    cdef Py_ssize_t sequence, length
    cdef vec v
    for sequence in range(pieces.first, pieces.stop):
        length = bags.offsets[sequence + 1] - bags.offsets[sequence]
        if length:
            v = load_narrow(bags, maximum, bags.offsets[sequence] * bags.width, length * bags.width)
            v = combine(maximum, splat(-INFINITY if maximum else 0), v)
            band.divisor = length if bags.mode == MEAN else 1
            finish_narrow(maximum, band, fold_rows(maximum, v, bags.width), bags.width, out)
        out += bags.width


cdef inline vec pool_narrow(Bags bags, bint maximum, Band band) noexcept nogil:
    """Pool one band of rows that share vectors. Each element gets its column's result."""
    cdef Py_ssize_t at = band.first * bags.width, stop = band.stop * bags.width, start
    cdef vec pooled = splat(-INFINITY if maximum else 0)
    cdef vec parts[NARROW_TURN]
    cdef int j
    while at < stop:
        for j in range(NARROW_TURN):
            start = min(at + j * VLEN, stop)
            parts[j] = load_narrow(bags, maximum, start, elements_for(stop - start))
        pooled = combine(maximum, pooled, combine(maximum, combine(maximum, parts[0], parts[1]),
                                                  combine(maximum, parts[2], parts[3])))
        at += NARROW_TURN * VLEN
    return fold_rows(maximum, pooled, bags.width)


cdef inline void pool_pieces(
    Bags bags, bint maximum, int vectors, Pieces pieces, real* out
) noexcept nogil:
    """Pool each piece that has rows into a row of `out`, a band at a time.

    `vectors` is NARROW, IN_CACHE, or how many registers a row takes.
    """
    cdef Py_ssize_t rows = BAND * (VLEN // bags.width if vectors == NARROW else 1)
    cdef Py_ssize_t sequence, stop, length, column, columns
    cdef Band band
    for sequence in range(pieces.first, pieces.stop):
        length = bags.offsets[sequence + 1] - bags.offsets[sequence]
        band.first, band.continues = bags.offsets[sequence] + pieces.skip, False
        stop = band.first + min(length - pieces.skip, pieces.most_rows)
        while band.first < stop:
            band.stop = min(band.first + rows, stop)
            band.divisor = length if bags.mode == MEAN and band.stop == stop else 1
            if vectors == NARROW:
                finish_narrow(maximum, band, pool_narrow(bags, maximum, band), bags.width, out)
            elif vectors == IN_CACHE:
                column = 0
                while column < bags.width:
                    columns = next_span(bags.width - column, SPAN)
                    pool_in_cache(bags, maximum, band, column, columns, out)
                    column += columns
            else:
                pool_in_registers(bags, maximum, band, vectors, out)
            band.first, band.continues = band.stop, True
        out += bags.width


cdef inline void pool_any_width(Bags bags, bint maximum, Pieces pieces, real* out) noexcept nogil:
    if is_narrow(bags) and pieces.most_rows * bags.width <= VLEN:
        pool_short(bags, maximum, pieces, out)
    elif is_narrow(bags):
        pool_pieces(bags, maximum, NARROW, pieces, out)
    elif bags.width <= VLEN:
        pool_pieces(bags, maximum, 1, pieces, out)
    elif bags.width <= 2 * VLEN:
        pool_pieces(bags, maximum, 2, pieces, out)
    elif bags.width <= 3 * VLEN:
        pool_pieces(bags, maximum, 3, pieces, out)
    elif bags.width <= 4 * VLEN:
        pool_pieces(bags, maximum, 4, pieces, out)
    elif bags.width <= 5 * VLEN:
        pool_pieces(bags, maximum, 5, pieces, out)
    elif bags.width <= 6 * VLEN:
        pool_pieces(bags, maximum, 6, pieces, out)
    elif bags.width <= 7 * VLEN:
        pool_pieces(bags, maximum, 7, pieces, out)
    elif bags.width <= REGISTERS * VLEN:
        pool_pieces(bags, maximum, REGISTERS, pieces, out)
    else:
        pool_pieces(bags, maximum, IN_CACHE, pieces, out)


cdef inline void pool(const Bags* bags, const Pieces* pieces, char* out) noexcept nogil:
    cdef Py_ssize_t size = bags.width * sizeof(real), sequence
    # Empty sequences are zeroed first, since a call in the pooling loops would spill registers.
    for sequence in range(pieces.first, pieces.stop):
        if bags.offsets[sequence] == bags.offsets[sequence + 1]:
            memset(out + (sequence - pieces.first) * size, 0, size)
    if bags.mode == MAX:
        pool_any_width(bags[0], True, pieces[0], <real*>out)
    else:
        pool_any_width(bags[0], False, pieces[0], <real*>out)


cdef inline void scale_row(
    real* out, const real* row, real factor, Py_ssize_t width
) noexcept nogil:
    cdef Py_ssize_t at = 0
    if width < VLEN:
        store_first(out, splat(factor) * load_first(row, width), width)
        return
    while at + VLEN < width:
        store(out + at, splat(factor) * load(row + at))
        at += VLEN
    store(out + width - VLEN, splat(factor) * load(row + width - VLEN))


cdef inline real dot(Bags bags, Py_ssize_t k, const real* other) noexcept nogil:
    """Return the dot product of row k with `other`."""
    cdef const real* row = row_at(bags, k)
    cdef Py_ssize_t at = 0, width = bags.width
    cdef vec sums = splat(0)
    if bags.rows_ahead:
        prefetch_row(<const char*>upcoming_row(bags, k), width * sizeof(real))
    while at + VLEN < width:
        sums = fma(load(row + at), load(other + at), sums)
        at += VLEN
    return total(fma(load_first(row + at, width - at), load_first(other + at, width - at), sums))


cdef inline void spread_narrow(
    Bags bags, Spreading job, const real* grad, real factor, Py_ssize_t at, Py_ssize_t stop
) noexcept nogil:
    """Do spread()'s work on numbers [at, stop) of the batch, where rows share vectors."""
    cdef vec repeated = fold_rows(False, load_first(grad, bags.width), bags.width), factors
    cdef int count
    while at < stop:
        count, factors = elements_for(stop - at), splat(factor)
        if bags.weights:
            factors = load_first(<const real*>bags.weights + at, count)
            store_first(<real*>job.grad_weights + at,
                        repeated * load_first(<const real*>bags.values + at, count), count)
        store_first(<real*>job.grad_rows + at, repeated * factors, count)
        at += VLEN


cdef inline void spread(
    const Bags* given, const Pieces* pieces, const Spreading* spreading
) noexcept nogil:
    """Spread the gradient of each sequence's sum or mean over its rows and their weights."""
    cdef Bags bags = given[0]
    cdef Spreading job = spreading[0]
    cdef Py_ssize_t sequence, first, stop, length, k
    cdef const real* grad
    cdef real factor
    for sequence in range(pieces.first, pieces.stop):
        length = bags.offsets[sequence + 1] - bags.offsets[sequence]
        first = bags.offsets[sequence] + pieces.skip
        grad = <const real*>job.grad + sequence * bags.width
        factor = 1.0 / length if bags.mode == MEAN and length else 1
        stop = first + min(length - pieces.skip, pieces.most_rows)
        if job.grad_rows and is_narrow(bags):
            spread_narrow(bags, job, grad, factor, first * bags.width, stop * bags.width)
            continue
        for k in range(first, stop):
            if job.grad_rows:
                scale_row(<real*>job.grad_rows + k * bags.width, grad,
                          (<const real*>bags.weights)[k] if bags.weights else factor, bags.width)
            if job.grad_weights:
                (<real*>job.grad_weights)[k] = dot(bags, k, grad)


cdef inline vec if_reaches(vec v, vec maxima, vec yes, vec no) noexcept nogil:
    """Choose `yes` where v equals the maximum or is NaN, which counts as the maximum."""
    return if_equal(v, v, if_equal(v, maxima, yes, no), yes)


cdef inline Py_ssize_t find_scalar(
    const real* values, Py_ssize_t first, Py_ssize_t stop, real maximum
) noexcept nogil:
    """Return the first place in [first, stop) that holds the maximum, or else `first`."""
    cdef Py_ssize_t at = first
    cdef int element
    while at < stop:
        element = first_equal(splat(0), if_reaches(load_first(values + at, elements_for(stop - at)),
                                                   splat(maximum), splat(0), splat(1)))
        if element < elements_for(stop - at):
            return at + element
        at += VLEN
    return first


cdef inline void find_maxima(
    const Bags* given, Py_ssize_t sequence, const char* pooled, int64_t* rows
) noexcept nogil:
    """Find, for each column, the first row of the sequence that holds its maximum.

    The search goes back from the last row, so that an earlier one always takes over. It counts
    places within a band, so that a float holds them exactly.
    """
    cdef Bags bags = given[0]
    cdef const real* maxima = <const real*>pooled
    cdef Py_ssize_t start = bags.offsets[sequence], stop = bags.offsets[sequence + 1]
    cdef Py_ssize_t column, first, k
    cdef real places[VLEN]
    cdef vec wanted, place, here
    cdef int count, element
    if bags.width == 1 and not bags.index:
        rows[0] = find_scalar(<const real*>bags.values, start, stop, maxima[0])
        return
    for column in range(bags.width):
        rows[column] = start  # even if the caller changes the values meanwhile
    while stop > start:
        first, column = max(start, stop - BAND), 0
        while column < bags.width:
            count = elements_for(bags.width - column)
            wanted, place, here = load_first(maxima + column, count), splat(-1), splat(stop - first)
            for k in range(stop - 1, first - 1, -1):
                here = here - splat(1)
                place = if_reaches(load_first(row_at(bags, k) + column, count), wanted, here, place)
            store(places, place)
            for element in range(count):
                k = <int>places[element]
                rows[column + element] = rows[column + element] if k < 0 else first + k
            column += VLEN
        stop = first


cdef inline void list_kernels(PoolKernels* kernels) noexcept nogil:
    kernels.pool = pool
    kernels.spread = spread
    kernels.find_maxima = find_maxima
    kernels.softmax = softmax
