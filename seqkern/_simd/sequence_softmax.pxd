# Computes the softmax down each sequence's rows, and its gradient.

from libc.math cimport INFINITY

from seqkern._simd.pool_table cimport Softmax
from seqkern._simd.reductions cimport (
    column_of,
    elements_for,
    exp_nonpositive,
    fold_rows,
    load_padded,
    next_span,
    rows_share_vectors,
)
from seqkern._simd.vector cimport (
    VLEN,
    at_least,
    fma,
    load,
    load_first,
    real,
    splat,
    store,
    store_first,
    vec,
)

cdef enum:
    # Vectors of a row that are in hand at once: a page or more, for the hardware's prefetching.
    SPAN = 64
    # Rows that are read side by side, and terms of one uncompensated sum.
    BAND = 16

cdef enum Pass:
    FIND_LARGEST
    SUM_EXPONENTIALS
    SUM_PRODUCTS  # of probabilities and their gradients

cdef enum Layout:
    SHARED  # several rows in each vector
    PARTIAL  # a row in part of one vector
    WHOLE  # a row in whole vectors

# Some columns of one sequence. Where rows share vectors, it is one vector wide.
cdef struct Block:
    const real* source
    const real* grad
    real* out
    Py_ssize_t size  # from its first number to the sequence's end
    Py_ssize_t pitch  # from one row to the next, or one vector if rows share them
    Py_ssize_t columns

# What is known about one vector of columns.
cdef struct Totals:
    vec largest
    vec sum
    vec excess  # what rounding has added to the sum
    vec inverse  # of the sum


cdef inline Py_ssize_t vectors_in(Layout layout, Block b) noexcept nogil:
    return (b.columns + VLEN - 1) // VLEN if layout == WHOLE else 1


cdef inline int elements_at(Layout layout, Block b, Py_ssize_t at) noexcept nogil:
    """Return how many elements of the vector at `at` are in use, unless the layout is WHOLE."""
    return elements_for(b.size - at) if layout == SHARED else b.columns


cdef inline vec read(Layout layout, Block b, const real* array, Py_ssize_t at) noexcept nogil:
    return (load(array + at) if layout == WHOLE
            else load_first(array + at, elements_at(layout, b, at)))


cdef inline vec read_score(Layout layout, Block b, Py_ssize_t at) noexcept nogil:
    """Read a vector of scores. In a shared vector, rows past the sequence's end are -inf."""
    if layout == SHARED:
        return load_padded(b.source + at, elements_at(layout, b, at), -INFINITY)
    return read(layout, b, b.source, at)


cdef inline void sweep(Pass which, Layout layout, Block b, Totals* totals) noexcept nogil:
    """Make one pass down a block's rows, to update each column's largest score or its sum."""
    cdef Py_ssize_t vectors = vectors_in(layout, b), first = 0, stop, at, j
    cdef vec v, part
    cdef Totals* t
    while first < b.size:
        stop = min(first + BAND * b.pitch, b.size)
        for j in range(vectors):
            t, at = &totals[j], first + (column_of(j, vectors, b.columns) if layout == WHOLE else 0)
            part = t.largest if which == FIND_LARGEST else -t.excess
            while at < stop:
                if which == FIND_LARGEST:
                    part = at_least(part, read_score(layout, b, at))
                elif which == SUM_EXPONENTIALS:
                    part = part + exp_nonpositive(read_score(layout, b, at) - t.largest)
                else:
                    part = fma(read(layout, b, b.source, at), read(layout, b, b.grad, at), part)
                at += b.pitch
            if which == FIND_LARGEST:
                t.largest = part
            else:  # Kahan's summation
                v = t.sum + part
                t.sum, t.excess = v, (v - t.sum) - part
        first = stop


cdef inline void write_results(Layout layout, Block b, Totals* totals) noexcept nogil:
    """Write a block's softmax or its gradient, from the totals.

    It computes the exponentials again: reading back what partial stores have just written is
    slower.
    """
    cdef Py_ssize_t vectors = vectors_in(layout, b), first = 0, at, j
    cdef vec v
    if not b.grad:
        for j in range(vectors):
            totals[j].inverse = splat(1) / totals[j].sum
    while first < b.size:
        for j in range(vectors):
            at = first + (column_of(j, vectors, b.columns) if layout == WHOLE else 0)
            v = read(layout, b, b.source, at)
            if b.grad:
                v = v * (read(layout, b, b.grad, at) - totals[j].sum)
            else:
                v = exp_nonpositive(v - totals[j].largest) * totals[j].inverse
            if layout == WHOLE:
                store(b.out + at, v)
            else:
                store_first(b.out + at, v, elements_at(layout, b, at))
        first += b.pitch


cdef inline void softmax_block(
    Layout layout, Softmax job, Py_ssize_t first, Py_ssize_t stop, Py_ssize_t columns
) noexcept nogil:
    """Compute `columns` columns of one sequence, which lie in numbers [first, stop)."""
    cdef const real* grad = <const real*>job.grad + first if job.grad else NULL
    cdef Block b = Block(
        source=<const real*>job.source + first, grad=grad, out=<real*>job.out + first,
        size=stop - first, pitch=VLEN if layout == SHARED else job.width, columns=columns,
    )
    cdef Totals totals[SPAN]
    cdef Py_ssize_t j
    for j in range(vectors_in(layout, b)):
        totals[j].largest = splat(-INFINITY)
        totals[j].sum = totals[j].excess = totals[j].inverse = splat(0)
    if b.grad:
        sweep(SUM_PRODUCTS, layout, b, totals)
    else:
        sweep(FIND_LARGEST, layout, b, totals)
        if layout == SHARED:
            totals[0].largest = fold_rows(True, totals[0].largest, job.width)
        sweep(SUM_EXPONENTIALS, layout, b, totals)
    if layout == SHARED:
        totals[0].sum = fold_rows(False, totals[0].sum, job.width)
    write_results(layout, b, totals)


cdef inline void softmax(const Softmax* given, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
    cdef Softmax job = given[0]
    cdef Py_ssize_t sequence, start, end, column, columns
    for sequence in range(first, stop):
        start, end = job.offsets[sequence] * job.width, job.offsets[sequence + 1] * job.width
        if rows_share_vectors(job.width):
            softmax_block(SHARED, job, start, end, VLEN)
        elif job.width < VLEN:
            softmax_block(PARTIAL, job, start, end, job.width)
        else:
            column = 0
            while column < job.width and start < end:
                columns = next_span(job.width - column, SPAN)
                softmax_block(WHOLE, job, start + column, end, columns)
                column += columns
