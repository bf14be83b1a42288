"""Advances some of many stored states, each by the rows that name it."""

from libc.stdint cimport uint64_t
from libc.string cimport memset

from seqkern._base.arena cimport Arena, allocate, release, reserve
from seqkern._base.status cimport OUT_OF_MEMORY
from seqkern._engine.ragged.batch cimport Batch, ragged_batch
from seqkern._engine.rnn.forward cimport run_forward
from seqkern._simd.cell_table cimport MOST_STATES

# The rows of a batch, grouped by stream.
cdef struct Groups:
    Py_ssize_t count
    int64_t* streams  # per group
    int64_t* offsets  # per group, and one more
    int64_t* group_of_row
    int64_t* row_order
    int64_t* table  # a hash table of group numbers, -1 where empty


cdef void lay_out_groups(Groups* groups, Arena* arena, Py_ssize_t rows, int bits) noexcept nogil:
    groups.streams = <int64_t*>reserve(arena, rows * sizeof(int64_t))
    groups.offsets = <int64_t*>reserve(arena, (rows + 1) * sizeof(int64_t))
    groups.group_of_row = <int64_t*>reserve(arena, rows * sizeof(int64_t))
    groups.row_order = <int64_t*>reserve(arena, rows * sizeof(int64_t))
    groups.table = <int64_t*>reserve(arena, sizeof(int64_t) << bits)


cdef void find_groups(Groups* g, const int64_t* streams, Py_ssize_t rows, int bits) noexcept nogil:
    """Leaves each group's size in the offset that will be its end."""
    cdef Py_ssize_t row
    cdef uint64_t place
    memset(g.table, -1, sizeof(int64_t) << bits)
    g.count = 0
    for row in range(rows):
        # Multiplying by 2^64 over the golden ratio spreads any regular pattern of numbers.
        place = <uint64_t>streams[row] * 0x9E3779B97F4A7C15ULL >> (64 - bits)
        while g.table[place] >= 0 and g.streams[g.table[place]] != streams[row]:
            place = (place + 1) & ((1ULL << bits) - 1)
        if g.table[place] < 0:
            g.table[place], g.streams[g.count], g.offsets[g.count + 1] = g.count, streams[row], 0
            g.count += 1
        g.group_of_row[row] = g.table[place]
        g.offsets[g.table[place] + 1] += 1


cdef Batch as_sequences(Groups* g, Py_ssize_t rows, bint reverse) noexcept nogil:
    """Each group is a sequence, which a layer of that direction walks in the caller's order."""
    cdef Py_ssize_t total = 0, longest = 0, i, row
    g.offsets[0] = 0
    for i in range(g.count):
        longest = max(longest, g.offsets[i + 1])
        g.offsets[i + 1], total = total, total + g.offsets[i + 1]
    for i in range(rows):
        row = rows - 1 - i if reverse else i
        g.row_order[g.offsets[g.group_of_row[row] + 1]] = row
        g.offsets[g.group_of_row[row] + 1] += 1
    cdef Batch batch = ragged_batch(g.offsets, g.count, longest)
    batch.row_order = g.row_order
    return batch


cdef Status run_streams(Forward run, const int64_t* streams) noexcept nogil:
    """`run` has one row for each sequence, and states for all the streams there are."""
    cdef Py_ssize_t rows = run.batch.rows
    cdef Arena arena = Arena(NULL, 0)
    cdef Groups groups
    cdef int bits = 1, i
    while <Py_ssize_t>1 << bits < 4 * rows:  # a table that is mostly empty has few collisions
        bits += 1
    lay_out_groups(&groups, &arena, rows, bits)
    if not allocate(&arena):
        return OUT_OF_MEMORY
    lay_out_groups(&groups, &arena, rows, bits)
    find_groups(&groups, streams, rows, bits)
    if groups.count < rows:
        run.batch = as_sequences(&groups, rows, run.layers.reverse)
    for i in range(MOST_STATES):
        run.initial[i].places = run.final[i].places = groups.streams
    cdef Status status = run_forward(&run)
    release(&arena)
    return status
