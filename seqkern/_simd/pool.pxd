# Sums and maxima of each sequence's rows, and their gradients.
# A sequence's bits never depend on the rest of its batch.

from libc.math cimport INFINITY
from libc.stdint cimport int64_t
from libc.string cimport memset

from seqkern._base.arena cimport CACHE_LINE
from seqkern._base.platform cimport prefetch
from seqkern._simd.pool_table cimport MAX, MEAN, Bags, Pieces, PoolKernels, Spreading
from seqkern._simd.reductions cimport (
    combine,
    fold_rows,
    lanes_for,
    load_padded,
    rows_share_vectors,
)
from seqkern._simd.sequence_softmax cimport softmax
from seqkern._simd.vector cimport (
    VLEN,
    fma,
    if_equal,
    if_less,
    load,
    load_first,
    real,
    splat,
    store,
    store_first,
    total,
    vec,
)

cdef enum:
    # Terms of one running sum. The bands are then added up, so that float32 does not drift.
    BAND = 64
    # Vectors of a row that are pooled side by side, which hides the latency of an addition.
    STRIP = 4
    # With a strip from each, about as many cache lines as one core can wait for.
    ROWS_AHEAD = 16

# Rows [first, stop) of a sequence, and how their result joins that of the rows before.
cdef struct Band:
    Py_ssize_t first
    Py_ssize_t stop
    bint continues
    real divisor


cdef inline const real* row_at(Bags bags, Py_ssize_t k) noexcept nogil:
    return <const real*>bags.values + (bags.index[k] if bags.index else k) * bags.width


cdef inline const real* upcoming_row(Bags bags, Py_ssize_t k) noexcept nogil:
    return row_at(bags, min(k + ROWS_AHEAD, bags.rows - 1))


cdef inline void pool_strip(
    Bags bags, bint maximum, Band band, Py_ssize_t column, int vectors, real* out
) noexcept nogil:
    """Only the last of the vectors may be partial."""
    cdef vec pooled[STRIP]
    cdef vec v
    cdef real one = 1
    cdef const real* weight = <const real*>bags.weights + band.first if bags.weights else &one
    cdef const real* row
    cdef const real* upcoming
    cdef Py_ssize_t k = band.first, weight_step = bags.weights != NULL
    cdef int j, last = vectors - 1, lanes = lanes_for(bags.width - column - last * VLEN)
    for j in range(vectors):
        pooled[j] = splat(-INFINITY if maximum else 0)
    while True:  # a loop that might not run would make GCC spill the sums
        row, upcoming = row_at(bags, k) + column, upcoming_row(bags, k) + column
        prefetch(upcoming + last * VLEN + lanes - 1)
        for j in range(vectors):
            if j * sizeof(vec) % CACHE_LINE == 0:
                prefetch(upcoming + j * VLEN)
            v = load(row + j * VLEN) if j < last else load_first(row + j * VLEN, lanes)
            pooled[j] = (combine(True, pooled[j], v) if maximum
                         else fma(splat(weight[0]), v, pooled[j]))
        weight += weight_step
        k += 1
        if k == band.stop:
            break
    for j in range(vectors):
        finish(maximum, band, pooled[j], out + column + j * VLEN, VLEN if j < last else lanes)


cdef inline void finish(bint maximum, Band band, vec pooled, real* out, int lanes) noexcept nogil:
    if band.continues:
        pooled = combine(maximum, load_first(out, lanes), pooled)
    if not maximum and band.divisor != 1:
        pooled = pooled / splat(band.divisor)
    store_first(out, pooled, lanes)


cdef inline void pool_wide(Bags bags, bint maximum, Band band, real* out) noexcept nogil:
    cdef Py_ssize_t column = 0
    while bags.width - column > (STRIP - 1) * VLEN:
        pool_strip(bags, maximum, band, column, STRIP, out)
        column += STRIP * VLEN
    if bags.width - column > 2 * VLEN:
        pool_strip(bags, maximum, band, column, 3, out)
    elif bags.width - column > VLEN:
        pool_strip(bags, maximum, band, column, 2, out)
    elif bags.width > column:
        pool_strip(bags, maximum, band, column, 1, out)


cdef inline void pool_narrow(Bags bags, bint maximum, Band band, real* out) noexcept nogil:
    """For rows that share vectors. With weights, a row is one number."""
    cdef const real* values = <const real*>bags.values
    cdef Py_ssize_t at = band.first * bags.width, stop = band.stop * bags.width
    cdef vec pooled = splat(-INFINITY if maximum else 0), v
    cdef int lanes
    while at < stop:
        lanes = lanes_for(stop - at)
        v = load_padded(values + at, lanes, -INFINITY) if maximum else load_first(values + at, lanes)
        if not maximum and bags.weights:
            v = v * load_first(<const real*>bags.weights + at, lanes)
        pooled = combine(maximum, pooled, v)
        at += VLEN
    finish(maximum, band, fold_rows(maximum, pooled, bags.width), out, bags.width)


cdef inline void pool_pieces(
    Bags bags, bint maximum, bint narrow, Pieces pieces, real* out
) noexcept nogil:
    cdef Py_ssize_t sequence, stop, length, rows = BAND * (VLEN // bags.width if narrow else 1)
    cdef Band band
    for sequence in range(pieces.first, pieces.stop):
        length = bags.offsets[sequence + 1] - bags.offsets[sequence]
        band.first, band.continues = bags.offsets[sequence] + pieces.skip, False
        stop = band.first + min(length - pieces.skip, pieces.most_rows)
        if length == 0:
            memset(out, 0, bags.width * sizeof(real))
        while band.first < stop:
            band.stop = min(band.first + rows, stop)
            band.divisor = length if bags.mode == MEAN and band.stop == stop else 1
            if narrow:
                pool_narrow(bags, maximum, band, out)
            else:
                pool_wide(bags, maximum, band, out)
            band.first, band.continues = band.stop, True
        out += bags.width


cdef inline void pool(const Bags* bags, const Pieces* pieces, char* out) noexcept nogil:
    cdef bint narrow = (rows_share_vectors(bags.width) and not bags.index
                        and (bags.width == 1 or not bags.weights))
    if bags.mode == MAX and narrow:
        pool_pieces(bags[0], True, True, pieces[0], <real*>out)
    elif bags.mode == MAX:
        pool_pieces(bags[0], True, False, pieces[0], <real*>out)
    elif narrow:
        pool_pieces(bags[0], False, True, pieces[0], <real*>out)
    else:
        pool_pieces(bags[0], False, False, pieces[0], <real*>out)


cdef inline void scale_row(
    real* out, const real* row, real factor, Py_ssize_t width
) noexcept nogil:
    cdef Py_ssize_t at = 0
    while at + VLEN < width:
        store(out + at, splat(factor) * load(row + at))
        at += VLEN
    store_first(out + at, splat(factor) * load_first(row + at, width - at), width - at)


cdef inline real dot(
    const real* row, const real* upcoming, const real* other, Py_ssize_t width
) noexcept nogil:
    cdef Py_ssize_t at = 0
    cdef vec sums = splat(0)
    while at + VLEN < width:
        prefetch(upcoming + at)
        sums = fma(load(row + at), load(other + at), sums)
        at += VLEN
    prefetch(upcoming + width - 1)
    return total(fma(load_first(row + at, width - at), load_first(other + at, width - at), sums))


cdef inline void spread(
    const Bags* given, const Pieces* pieces, const Spreading* spreading
) noexcept nogil:
    cdef Bags bags = given[0]
    cdef Spreading job = spreading[0]
    cdef Py_ssize_t sequence, first, length, k
    cdef const real* grad
    cdef real factor
    for sequence in range(pieces.first, pieces.stop):
        length = bags.offsets[sequence + 1] - bags.offsets[sequence]
        first = bags.offsets[sequence] + pieces.skip
        grad = <const real*>job.grad + sequence * bags.width
        factor = 1.0 / length if bags.mode == MEAN and length else 1
        for k in range(first, first + min(length - pieces.skip, pieces.most_rows)):
            if job.grad_rows:
                scale_row(<real*>job.grad_rows + k * bags.width, grad,
                          (<const real*>bags.weights)[k] if bags.weights else factor, bags.width)
            if job.grad_weights:
                (<real*>job.grad_weights)[k] = dot(
                    row_at(bags, k), upcoming_row(bags, k), grad, bags.width
                )


cdef inline void find_maxima(const Bags* given, Py_ssize_t sequence, int64_t* rows) noexcept nogil:
    cdef Bags bags = given[0]
    cdef Py_ssize_t column = 0, first, stop = bags.offsets[sequence + 1], k
    cdef real places[VLEN]
    cdef vec best, place, here, v
    cdef int lanes, lane
    while column < bags.width:
        lanes, first = lanes_for(bags.width - column), bags.offsets[sequence]
        best = splat(-INFINITY)
        while first < stop:
            # Places are counted in floats, and so within a stretch. -1 keeps an earlier one.
            place, here = splat(0 if first == bags.offsets[sequence] else -1), splat(0)
            for k in range(first, min(first + BAND * BAND, stop)):
                prefetch(upcoming_row(bags, k) + column)
                v = load_first(row_at(bags, k) + column, lanes)
                place = if_equal(v, v, if_less(best, v, here, place),
                                 if_equal(best, best, here, place))
                best, here = combine(True, best, v), here + splat(1)
            store(places, place)
            for lane in range(lanes):
                if places[lane] >= 0:
                    rows[column + lane] = first + <int>places[lane]
            first += BAND * BAND
        column += VLEN


cdef inline void list_kernels(PoolKernels* kernels) noexcept nogil:
    kernels.pool = pool
    kernels.spread = spread
    kernels.find_maxima = find_maxima
    kernels.softmax = softmax
