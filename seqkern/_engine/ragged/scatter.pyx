"""Adds rows into selected rows of a table: the scatter-add of the whole engine.

Each row of the target has one owner, a thread that adds to it in index order. So the sums
have the same bits at any thread count, with no locks and no partial copies.
"""

from libc.stdint cimport uint64_t
from libc.stdlib cimport qsort
from libc.string cimport memset

from seqkern._base.arena cimport CACHE_LINE
from seqkern._base.parallel cimport run_chunks, team_size
from seqkern._base.prefetch cimport NEAR_CACHE_BYTES
from seqkern._base.status cimport DONE, OUT_OF_MEMORY
from seqkern._engine.ragged.crowded cimport (
    Crowd,
    add_totals,
    divert,
    empty_partial,
    find_crowd,
    free_crowd,
)
from seqkern._engine.ragged.indices cimport ROW_BUFFER, resolve, row_at
from seqkern._simd.row_table cimport Additions

cdef enum:
    # Indices sampled per owner to balance the ranges, which is good to about a tenth.
    SAMPLES_PER_OWNER = 64
    MOST_OWNERS = 32

# Every owner reads all the indices, at about this cost each.
cdef double NANOSECONDS_TO_SKIP = 2

cdef struct Job:
    Scatter scatter
    Py_ssize_t row_bytes
    bint cold
    Crowd crowd
    int owners
    # Owner i has rows [bounds[i], bounds[i + 1]). Interleaved rows would share cache lines.
    int64_t bounds[MOST_OWNERS + 1]


cdef int compare_rows(const void* a, const void* b) noexcept nogil:
    cdef int64_t first = (<const int64_t*>a)[0], second = (<const int64_t*>b)[0]
    return (first > second) - (first < second)


cdef void divide_rows(Job* job) noexcept nogil:
    """Give each owner a range of rows, such that about equally many indices fall in each."""
    cdef const Selection* selection = &job.scatter.selection
    cdef int64_t samples[MOST_OWNERS * SAMPLES_PER_OWNER]
    cdef int count = job.owners * SAMPLES_PER_OWNER, i
    cdef double place = 0
    for i in range(count):
        # Steps of the golden ratio never fall in with a period of the indices, such as a path's.
        place += 0.6180339887498949
        place -= <int>place
        samples[i] = row_at(selection, <Py_ssize_t>(place * selection.count))
    qsort(samples, count, sizeof(int64_t), compare_rows)
    for i in range(1, job.owners):
        job.bounds[i] = samples[i * SAMPLES_PER_OWNER]


cdef inline Additions additions(const Job* job, Py_ssize_t block, Py_ssize_t first) noexcept nogil:
    """Describe one block's additions from entry `first` on, leaving the count and rows unset."""
    cdef const Scatter* s = &job.scatter
    cdef Py_ssize_t block_bytes = s.selection.rows * job.row_bytes
    cdef Additions a = Additions(
        target=s.target + block * block_bytes, source=s.source, width=s.width, count=0,
        target_rows=NULL, entries=NULL, source_rows=NULL, factors=NULL, scale=s.scale,
        cold=job.cold, blocks=1, block_stride=block_bytes,
    )
    if s.source_rows:
        a.source_rows = s.source_rows + first
    else:
        a.source += (block * s.selection.count + first) * job.row_bytes
    if s.factors:
        a.factors = s.factors + first * s.kernels.itemsize
    return a


cdef inline Py_ssize_t keep_owned(
    const int64_t* bounds, const int64_t* rows, Py_ssize_t count, int64_t* kept, int64_t* entries
) noexcept nogil:
    """List the rows in [bounds[0], bounds[1]) and their entries. Returns how many."""
    cdef Py_ssize_t i, found = 0
    cdef uint64_t low = bounds[0], span = bounds[1] - bounds[0]
    for i in range(count):
        kept[found], entries[found] = rows[i], i
        found += <uint64_t>rows[i] - low < span
    return found


cdef void add_share(const Job* job, Py_ssize_t block, int owner) noexcept nogil:
    """Do the additions that fall in one owner's rows of one block."""
    cdef const Selection* selection = &job.scatter.selection
    cdef int64_t buffer[ROW_BUFFER]
    cdef int64_t kept[ROW_BUFFER]
    cdef int64_t entries[ROW_BUFFER]
    cdef const Crowd* crowd = &job.crowd
    cdef int64_t low = job.bounds[owner], stop = job.bounds[owner + 1]
    cdef Py_ssize_t first = 0
    cdef Additions a
    while first < selection.count:
        a = additions(job, block, first)
        a.count = min(<Py_ssize_t>ROW_BUFFER, selection.count - first)
        a.target_rows = resolve(selection, first, a.count, buffer)
        if not a.target_rows:
            return
        if job.owners > 1:
            a.count = keep_owned(&job.bounds[owner], a.target_rows, a.count, kept, entries)
            a.target_rows, a.entries = kept, entries
        if crowd.count:
            divert(crowd[0], block, a.target, a.target_rows, a.count, kept)
            a.target_rows = kept
        job.scatter.kernels.rows.add_rows(&a)
        if crowd.count and first + ROW_BUFFER <= selection.count:
            if low <= crowd.samples[first // ROW_BUFFER] < stop:
                empty_partial(crowd, block, crowd.samples[first // ROW_BUFFER])
        first += ROW_BUFFER
    add_totals(crowd, block, additions(job, block, 0).target, low, stop)


cdef void add_parts(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    """Do parts [first, stop), each of which is one owner's share of one block.

    High rows, which are usually the slowest, go first.
    """
    cdef const Job* job = <const Job*>task
    cdef const Selection* selection = &job.scatter.selection
    cdef int64_t buffer[ROW_BUFFER]
    cdef Py_ssize_t part
    cdef Additions a
    if job.owners == 1 and selection.count <= ROW_BUFFER:
        a = additions(job, first, 0)
        a.target_rows = resolve(selection, 0, selection.count, buffer)
        a.count, a.blocks = selection.count, stop - first
        if a.target_rows:
            job.scatter.kernels.rows.add_rows(&a)
    else:
        for part in range(first, stop):
            add_share(job, part // job.owners, job.owners - 1 - part % job.owners)


cdef void run_job(Job* job) noexcept nogil:
    """Divide the target's rows among the threads, and do the additions."""
    cdef const Scatter* scatter = &job.scatter
    job.cold = scatter.selection.rows * job.row_bytes > NEAR_CACHE_BYTES
    cdef bint far = scatter.blocks * scatter.selection.rows * job.row_bytes > NEAR_CACHE_BYTES
    cdef double each = 0.5 + (job.row_bytes + CACHE_LINE * far) / 24.0
    cdef Py_ssize_t count = scatter.blocks * scatter.selection.count
    # Within one block, threads pay later than for a copy, as each must read all the indices.
    cdef int threads = team_size(count * each / (3 if scatter.blocks == 1 else 1), count)
    cdef double most = min(each / NANOSECONDS_TO_SKIP, <double>MOST_OWNERS)
    job.owners = max(1, min(<int>most, threads // scatter.blocks))
    if scatter.selection.failures:  # owners might each see other indices, if those are refilled
        job.owners = 1
    if job.owners > 1:
        # Rare rows miss the cache, so equal counts are not equal times. More ranges even that out.
        job.owners = max(job.owners, min(<int>most // 2, 2 * job.owners))
        divide_rows(job)
    job.bounds[0], job.bounds[job.owners] = 0, scatter.selection.rows
    cdef Py_ssize_t parts = scatter.blocks * job.owners
    run_chunks(add_parts, job, parts, 1 + parts // (8 * threads), min(threads, parts))


cdef Status scatter_add(const Scatter* scatter, bint finds_crowd=True) noexcept nogil:
    """Do the additions, or none if memory runs out. Only finding crowded rows needs any."""
    cdef Job job
    cdef Status status = DONE
    job.scatter, job.row_bytes = scatter[0], scatter.width * scatter.kernels.itemsize
    if job.row_bytes == 0 or scatter.selection.count == 0 or scatter.blocks == 0:
        return DONE
    memset(&job.crowd, 0, sizeof(Crowd))
    if finds_crowd and scatter.kernels.itemsize == sizeof(float) and not find_crowd(
        &job.crowd, &scatter.selection, scatter.blocks, scatter.width, scatter.target
    ):
        status = OUT_OF_MEMORY
    else:
        run_job(&job)
    free_crowd(&job.crowd)
    return status
