"""The one scatter-add, and the bookkeeping that makes its result sparse.

Each row of the target belongs to one thread, which adds to it in index order. So the sums
have the same bits at any thread count, with no locks and no partial copies.
"""

from libc.stdlib cimport qsort
from libc.string cimport memset

from seqkern._loops.indices cimport ROW_BUFFER, resolve
from seqkern._loops.memory cimport CACHE_LINE, NEAR_CACHE_BYTES
from seqkern._loops.rows cimport run_copy
from seqkern._loops.threads cimport run_chunks, team_size
from seqkern._simd.table cimport Additions

cdef enum:
    PAGE_BYTES = 4096
    # Indices sampled per owner to balance the ranges, which is good to about a tenth.
    SAMPLES_PER_OWNER = 64
    MOST_OWNERS = 32

# Every owner reads all the indices, at about this cost each.
cdef double NANOSECONDS_TO_SKIP = 2

cdef struct Job:
    Scatter scatter
    Py_ssize_t row_bytes
    bint cold
    int owners
    # Each owns one range of rows. Interleaved rows would have the threads fight over cache lines.
    int64_t bounds[MOST_OWNERS + 1]


cdef int compare_rows(const void* a, const void* b) noexcept nogil:
    cdef int64_t first = (<const int64_t*>a)[0], second = (<const int64_t*>b)[0]
    return (first > second) - (first < second)


cdef void divide_rows(Job* job) noexcept nogil:
    """Give the owners ranges that about equally many indices fall in."""
    cdef const Selection* selection = &job.scatter.selection
    cdef int64_t samples[MOST_OWNERS * SAMPLES_PER_OWNER]
    cdef int count = job.owners * SAMPLES_PER_OWNER, i
    cdef double place = 0
    for i in range(count):
        # Steps of the golden ratio never fall in with a period of the indices, such as a path's.
        place += 0.6180339887498949
        place -= <int>place
        samples[i] = resolve(selection, <Py_ssize_t>(place * selection.count), 1, &samples[i])[0]
    qsort(samples, count, sizeof(int64_t), compare_rows)
    job.bounds[0], job.bounds[job.owners] = 0, selection.rows
    for i in range(1, job.owners):
        job.bounds[i] = samples[i * SAMPLES_PER_OWNER]


cdef inline Additions additions(const Job* job, Py_ssize_t block, Py_ssize_t first) noexcept nogil:
    """The additions of one block from entry `first` on, with their target rows still to be set."""
    cdef const Scatter* s = &job.scatter
    cdef Additions a = Additions(
        s.target + block * s.selection.rows * job.row_bytes, s.source, s.width, 0, NULL,
        NULL, NULL, NULL, s.scale, job.cold,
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
    cdef Py_ssize_t i, found = 0
    cdef uint64_t low = bounds[0], span = bounds[1] - bounds[0]
    for i in range(count):
        kept[found], entries[found] = rows[i], i
        found += <uint64_t>rows[i] - low < span
    return found


cdef void add_part(void* task, Py_ssize_t part, Py_ssize_t stop, int _thread) noexcept nogil:
    """A part is one owner's share of one block. High rows, usually the slowest, go first."""
    cdef const Job* job = <const Job*>task
    cdef const Selection* selection = &job.scatter.selection
    cdef int64_t buffer[ROW_BUFFER]
    cdef int64_t kept[ROW_BUFFER]
    cdef int64_t entries[ROW_BUFFER]
    cdef Py_ssize_t first, count, resolved = -1, block = part // job.owners
    cdef Py_ssize_t owner = part % job.owners
    cdef const int64_t* rows = NULL
    cdef Additions a
    for _ in range(part, stop):
        first = 0
        while first < selection.count:
            count = min(<Py_ssize_t>ROW_BUFFER, selection.count - first)
            if first != resolved:
                rows, resolved = resolve(selection, first, count, buffer), first
            a = additions(job, block, first)
            a.target_rows, a.count = rows, count
            if job.owners > 1:
                a.target_rows, a.entries = kept, entries
                a.count = keep_owned(
                    &job.bounds[job.owners - 1 - owner], rows, count, kept, entries
                )
            job.scatter.kernels.add_rows(&a)
            first += count
        owner += 1
        if owner == job.owners:
            block, owner = block + 1, 0


cdef void scatter_add(const Scatter* scatter) noexcept nogil:
    cdef Job job
    job.scatter, job.row_bytes = scatter[0], scatter.width * scatter.kernels.itemsize
    if job.row_bytes == 0 or scatter.selection.count == 0 or scatter.blocks == 0:
        return
    job.cold = scatter.selection.rows * job.row_bytes > NEAR_CACHE_BYTES
    cdef double each = 0.5 + (job.row_bytes + CACHE_LINE * job.cold) / 24.0
    cdef Py_ssize_t count = scatter.blocks * scatter.selection.count
    # Threads pay later than for a copy, as the target's lines must move between caches.
    cdef int threads = team_size(count * each / 3, count)
    cdef double most = min(each / NANOSECONDS_TO_SKIP, <double>MOST_OWNERS)
    job.owners = max(1, min(<int>most, threads // scatter.blocks))
    if job.owners > 1:
        # Rare rows miss the cache, so equal counts are not equal times. More ranges even that out.
        job.owners = max(job.owners, min(<int>most // 2, 2 * job.owners))
        divide_rows(&job)
    cdef Py_ssize_t parts = scatter.blocks * job.owners
    run_chunks(add_part, &job, parts, 1 + parts // (8 * threads), min(threads, parts))


cdef void clear_range(void* data, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    memset(<char*>data + first, 0, stop - first)


cdef void clear(char* data, Py_ssize_t size) noexcept nogil:
    run_copy(clear_range, data, size, 1)


cdef void touch_range(void* data, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    cdef Py_ssize_t page
    for page in range(first, stop):
        (<char*>data)[page * PAGE_BYTES] = 0


cdef void touch_pages(char* zeros, Py_ssize_t size) noexcept nogil:
    """Fault pages in by writing. An addition reads first, which would fault each page twice."""
    cdef Py_ssize_t pages = size // PAGE_BYTES
    # A chunk spans a few huge pages, so that two threads seldom wait for the same one.
    run_chunks(touch_range, zeros, pages, 2048, team_size(pages * 200.0, pages // 2048))


cdef inline int64_t count_bits(uint64_t bits) noexcept nogil:
    bits -= bits >> 1 & 0x5555555555555555ULL
    bits = (bits & 0x3333333333333333ULL) + (bits >> 2 & 0x3333333333333333ULL)
    return (bits + (bits >> 4) & 0x0F0F0F0F0F0F0F0FULL) * 0x0101010101010101ULL >> 56


cdef Py_ssize_t mark_rows(const Selection* selection, Marks* marks) noexcept nogil:
    """Fill zeroed marks for the selection's table. Returns how many different rows it names."""
    cdef int64_t buffer[ROW_BUFFER]
    cdef const int64_t* rows
    cdef Py_ssize_t first = 0, count, i, total = 0
    while first < selection.count:
        count = min(<Py_ssize_t>ROW_BUFFER, selection.count - first)
        rows = resolve(selection, first, count, buffer)
        for i in range(count):
            marks[rows[i] >> 6].bits |= 1ULL << (rows[i] & 63)
        first += count
    for i in range((selection.rows + 63) // 64):
        marks[i].before = total
        total += count_bits(marks[i].bits)
    return total


cdef struct Ranking:
    const Selection* selection
    const Marks* marks
    int64_t* ranks


cdef void rank_range(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    cdef Ranking job = (<Ranking*>task)[0]
    cdef const int64_t* rows = resolve(job.selection, first, stop - first, job.ranks + first)
    cdef Marks marks
    cdef Py_ssize_t i
    for i in range(stop - first):
        marks = job.marks[rows[i] >> 6]
        job.ranks[first + i] = marks.before + count_bits(marks.bits & (1ULL << (rows[i] & 63)) - 1)


cdef void rank_rows(
    const Selection* selection, const Marks* marks, int64_t* unique, int64_t* ranks
) noexcept nogil:
    """List the marked rows in `unique`, and give each entry's place in that list in `ranks`."""
    cdef Ranking job = Ranking(selection, marks, ranks)
    cdef Py_ssize_t word
    cdef uint64_t bits
    for word in range((selection.rows + 63) // 64):
        bits = marks[word].bits
        while bits:
            unique[0] = 64 * word + count_bits((bits - 1) & ~bits)
            unique += 1
            bits &= bits - 1
    run_copy(rank_range, &job, selection.count, 32)  # a rank takes as long as copying 32 bytes
