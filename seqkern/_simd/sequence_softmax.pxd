# Softmax down each sequence's rows, and its gradient.

from libc.math cimport INFINITY

from seqkern._simd.pool_table cimport Softmax
from seqkern._simd.reductions cimport (
    exp_nonpositive,
    fold_rows,
    lanes_for,
    load_padded,
    rows_share_vectors,
)
from seqkern._simd.vector cimport VLEN, at_least, fma, load_first, real, splat, store_first, vec

cdef enum:
    # Vectors of a row that are in hand at once: a page or more, for the hardware's prefetching.
    SPAN = 64
    # Rows that are read side by side, and terms of one uncompensated sum.
    BAND = 16

cdef enum Pass:
    FIND_LARGEST
    EXPONENTIATE  # and sum
    NORMALISE
    SUM_PRODUCTS  # of probabilities and their gradients
    DIFFERENTIATE

# Some columns of one sequence. Where rows share vectors, it is one vector wide.
cdef struct Block:
    const real* source
    const real* grad
    real* out
    Py_ssize_t size  # from its first number to the sequence's end
    Py_ssize_t pitch
    Py_ssize_t columns

# What is known about one vector of columns.
cdef struct Totals:
    vec largest
    vec sum
    vec excess  # what rounding has added to the sum


cdef inline void sweep(Pass which, Block b, Totals* totals, Py_ssize_t vectors) noexcept nogil:
    cdef Py_ssize_t first = 0, stop, at, j
    cdef vec v, part, factor
    cdef Totals t
    cdef int lanes
    while first < b.size:
        stop = min(first + BAND * b.pitch, b.size)
        for j in range(vectors):
            t, part, at = totals[j], splat(0), first + j * VLEN
            factor = splat(1) / t.sum
            while at < stop:
                lanes = lanes_for(min(b.columns - j * VLEN, stop - at))
                if which == FIND_LARGEST:
                    t.largest = at_least(t.largest, load_padded(b.source + at, lanes, -INFINITY))
                elif which == EXPONENTIATE:
                    v = exp_nonpositive(load_padded(b.source + at, lanes, -INFINITY) - t.largest)
                    store_first(b.out + at, v, lanes)
                    part = part + v
                elif which == NORMALISE:
                    store_first(b.out + at, load_first(b.out + at, lanes) * factor, lanes)
                elif which == SUM_PRODUCTS:
                    v = load_first(b.grad + at, lanes)
                    part = fma(v, load_first(b.source + at, lanes), part)
                else:
                    v = load_first(b.grad + at, lanes) - t.sum
                    store_first(b.out + at, v * load_first(b.source + at, lanes), lanes)
                at += b.pitch
            if which == EXPONENTIATE or which == SUM_PRODUCTS:  # Kahan's summation
                part = part - t.excess
                v = t.sum + part
                t.sum, t.excess = v, (v - t.sum) - part
            totals[j] = t
        first = stop


cdef inline void softmax_block(Block b, Py_ssize_t shared_width) noexcept nogil:
    """`shared_width` is that of rows that share vectors, or else 0."""
    cdef Totals totals[SPAN]
    cdef Py_ssize_t vectors = 1 if shared_width else (b.columns + VLEN - 1) // VLEN, j
    for j in range(vectors):
        totals[j] = Totals(largest=splat(-INFINITY), sum=splat(0), excess=splat(0))
    if b.grad:
        sweep(SUM_PRODUCTS, b, totals, vectors)
    else:
        sweep(FIND_LARGEST, b, totals, vectors)
        if shared_width:
            totals[0].largest = fold_rows(True, totals[0].largest, shared_width)
        sweep(EXPONENTIATE, b, totals, vectors)
    if shared_width:
        totals[0].sum = fold_rows(False, totals[0].sum, shared_width)
    if b.grad:
        sweep(DIFFERENTIATE, b, totals, vectors)
    else:
        sweep(NORMALISE, b, totals, vectors)


cdef inline Block block_at(
    Softmax job, Py_ssize_t first, Py_ssize_t stop, Py_ssize_t pitch, Py_ssize_t columns
) noexcept nogil:
    cdef const real* grad = <const real*>job.grad + first if job.grad else NULL
    return Block(source=<const real*>job.source + first, grad=grad, out=<real*>job.out + first,
                 size=stop - first, pitch=pitch, columns=columns)


cdef inline void softmax(const Softmax* given, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
    cdef Softmax job = given[0]
    cdef Py_ssize_t sequence, start, end, column, columns
    for sequence in range(first, stop):
        start, end = job.offsets[sequence] * job.width, job.offsets[sequence + 1] * job.width
        if job.width > 0 and rows_share_vectors(job.width):
            softmax_block(block_at(job, start, end, VLEN, VLEN), job.width)
            continue
        column = 0
        while column < job.width and start < end:
            columns = min(job.width - column, SPAN * VLEN)
            softmax_block(block_at(job, start + column, end, job.width, columns), 0)
            column += columns
