# Sorts the rows of a call by the stream that each names, in time linear in the rows.

from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memset

from seqkern._base.arena cimport Arena, reserve

# The rows of a call, grouped by stream.
cdef struct ByStream:
    Py_ssize_t count  # of the streams that are named
    int64_t* streams  # those, in the order of their first rows
    int64_t* offsets  # into row_order: one for each of those, and one more
    int64_t* row_order
    int64_t* place_of_row  # among `streams`
    int64_t* table  # a hash table of such places, -1 where empty
    int bits  # of an index into the table


cdef inline void lay_out_by_stream(ByStream* s, Arena* arena, Py_ssize_t rows) noexcept nogil:
    s.bits = 1
    while <Py_ssize_t>1 << s.bits < 4 * rows:  # a table that is mostly empty has few collisions
        s.bits += 1
    s.streams = <int64_t*>reserve(arena, rows * sizeof(int64_t))
    s.offsets = <int64_t*>reserve(arena, (rows + 1) * sizeof(int64_t))
    s.row_order = <int64_t*>reserve(arena, rows * sizeof(int64_t))
    s.place_of_row = <int64_t*>reserve(arena, rows * sizeof(int64_t))
    s.table = <int64_t*>reserve(arena, sizeof(int64_t) << s.bits)


cdef inline void find_streams(ByStream* s, const int64_t* streams, Py_ssize_t rows) noexcept nogil:
    """List the streams that the rows name, and leave stream i's row count in offsets[i + 1]."""
    cdef Py_ssize_t row
    cdef uint64_t index
    memset(s.table, -1, sizeof(int64_t) << s.bits)
    s.count = 0
    for row in range(rows):
        # Multiplying by 2^64 over the golden ratio spreads any regular pattern of numbers.
        index = <uint64_t>streams[row] * 0x9E3779B97F4A7C15ULL >> (64 - s.bits)
        while s.table[index] >= 0 and s.streams[s.table[index]] != streams[row]:
            index = (index + 1) & ((1ULL << s.bits) - 1)
        if s.table[index] < 0:
            s.table[index], s.streams[s.count], s.offsets[s.count + 1] = s.count, streams[row], 0
            s.count += 1
        s.place_of_row[row] = s.table[index]
        s.offsets[s.table[index] + 1] += 1


cdef inline Py_ssize_t order_rows(ByStream* s, Py_ssize_t rows, bint reverse) noexcept nogil:
    """After find_streams(), fill the offsets and the order. Returns the most rows of any stream."""
    cdef Py_ssize_t total = 0, longest = 0, i, row
    s.offsets[0] = 0
    for i in range(s.count):
        longest = max(longest, s.offsets[i + 1])
        s.offsets[i + 1], total = total, total + s.offsets[i + 1]
    for i in range(rows):
        row = rows - 1 - i if reverse else i
        s.row_order[s.offsets[s.place_of_row[row] + 1]] = row
        s.offsets[s.place_of_row[row] + 1] += 1
    return longest
