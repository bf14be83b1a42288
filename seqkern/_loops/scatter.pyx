"""The one scatter-add, and the bookkeeping that makes its result sparse.

Each number of the target belongs to one thread, which adds to it in index order. So the sums
have the same bits at any thread count, with no locks and no partial copies.
"""

from libc.stdint cimport uint32_t
from libc.string cimport memset

from seqkern._loops.indices cimport ROW_BUFFER, resolve
from seqkern._loops.memory cimport CACHE_LINE, NEAR_CACHE_BYTES, round_up
from seqkern._loops.rows cimport run_copy
from seqkern._loops.threads cimport run_chunks, team_size
from seqkern._simd.table cimport Additions

# Narrow rows are owned a page at a time, so that threads seldom write to one cache line.
cdef Py_ssize_t PAGE_BYTES = 4096
# Rows with this much for each owner are split by columns, which balances any indices.
cdef Py_ssize_t STRIP_BYTES = 1024
# Every owner reads all the indices, at about this cost each.
cdef double NANOSECONDS_TO_SKIP = 2

cdef struct Job:
    Scatter scatter
    Py_ssize_t row_bytes
    bint cold
    int owners
    int shift
    Py_ssize_t strip  # columns per owner, or 0 if they own rows


cdef inline Additions additions(const Job* job, Py_ssize_t block, Py_ssize_t first) noexcept nogil:
    """The additions of one block from entry `first` on, with their target rows still to be set."""
    cdef const Scatter* s = &job.scatter
    cdef Additions a = Additions(
        s.target + block * s.selection.rows * job.row_bytes, s.source, s.width, s.width, 0, NULL,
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
    const Job* job, uint64_t owner, const int64_t* rows, Py_ssize_t count, int64_t* kept,
    int64_t* entries,
) noexcept nogil:
    cdef Py_ssize_t i, found = 0
    cdef uint64_t owners = job.owners
    cdef uint32_t mixed
    cdef int shift = job.shift
    for i in range(count):
        kept[found], entries[found] = rows[i], i
        # Fibonacci hashing spreads neighbouring runs, such as frequent tokens, over the owners.
        mixed = <uint32_t>(rows[i] >> shift) * 2654435769U
        found += mixed * owners >> 32 == owner
    return found


cdef void add_part(void* task, Py_ssize_t part, Py_ssize_t stop, int _thread) noexcept nogil:
    """A part is one owner's share of one block."""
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
            if job.strip:
                a.width = max(0, min(job.strip, a.pitch - owner * job.strip))
                a.target += owner * job.strip * job.scatter.kernels.itemsize
                a.source += owner * job.strip * job.scatter.kernels.itemsize
            elif job.owners > 1:
                a.target_rows, a.entries = kept, entries
                a.count = keep_owned(job, owner, rows, count, kept, entries)
            job.scatter.kernels.add_rows(&a)
            first += count
        owner += 1
        if owner == job.owners:
            block, owner = block + 1, 0


cdef void scatter_add(const Scatter* scatter) noexcept nogil:
    cdef Job job = Job(scatter[0], scatter.width * scatter.kernels.itemsize, False, 1, 0, 0)
    if job.row_bytes == 0 or scatter.selection.count == 0 or scatter.blocks == 0:
        return
    job.cold = scatter.selection.rows * job.row_bytes > NEAR_CACHE_BYTES
    cdef double each = 0.5 + (job.row_bytes + CACHE_LINE * job.cold) / 24.0
    cdef Py_ssize_t count = scatter.blocks * scatter.selection.count
    cdef int threads = team_size(count * each, count)
    if scatter.blocks < threads:
        job.owners = max(1, <int>min(each / NANOSECONDS_TO_SKIP, threads // scatter.blocks))
        # Wide rows share only their end lines, and single rows balance the threads best.
        while job.row_bytes < 4 * CACHE_LINE and job.row_bytes << job.shift < PAGE_BYTES:
            job.shift += 1
        if job.row_bytes >= job.owners * STRIP_BYTES:
            job.strip = round_up((scatter.width + job.owners - 1) // job.owners, 16)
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
