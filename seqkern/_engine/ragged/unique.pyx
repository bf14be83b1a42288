"""Finds the distinct rows of a selection, with a bitmap of the table or by sorting.

The selection must be private, since it is read twice.
"""

from seqkern._engine.ragged.indices cimport ROW_BUFFER, resolve
from seqkern._engine.ragged.rows cimport run_copy


cdef inline int64_t count_bits(uint64_t bits) noexcept nogil:
    bits -= bits >> 1 & 0x5555555555555555ULL
    bits = (bits & 0x3333333333333333ULL) + (bits >> 2 & 0x3333333333333333ULL)
    return (bits + (bits >> 4) & 0x0F0F0F0F0F0F0F0FULL) * 0x0101010101010101ULL >> 56


cdef Py_ssize_t mark_rows(const Selection* selection, Marks* marks) noexcept nogil:
    """Mark the selected rows in `marks`, which must begin zeroed. Returns how many are distinct."""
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


cdef Py_ssize_t rank_sorted(int64_t* rows, int64_t* order, Py_ssize_t count) noexcept nogil:
    """Replace each row by its rank among the distinct rows, and return how many those are.

    `order` comes in as the permutation that sorts the rows, and leaves as the list of distinct
    rows.
    """
    cdef Py_ssize_t found = 0, i, entry
    cdef int64_t previous = -1
    for i in range(count):
        entry = order[i]
        found += rows[entry] != previous
        order[found - 1] = previous = rows[entry]
        rows[entry] = found - 1
    return found
