# Keeps a float32 scatter-add accurate in crowded rows: those that take thousands of additions.
#
# Such a row's additions go to a short partial sum, which is emptied into a float64 total about
# once in ROW_BUFFER of them. One sampled entry of each ROW_BUFFER both finds those rows and says
# when to empty which. The samples depend only on the indices, so threads do not change the bits.

from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.stdlib cimport calloc, free

from seqkern._base.arena cimport CACHE_LINE
from seqkern._engine.ragged.indices cimport ROW_BUFFER, Selection, row_at

cdef enum:
    # A row is crowded once it is sampled this often. It then takes some 6,000 additions, and a
    # plain sum is off by up to 1e-4.
    CROWDED_SAMPLES = 6

cdef struct Tally:
    int64_t row
    int64_t hits

# The crowded rows of one scatter-add, and their sums.
cdef struct Crowd:
    Py_ssize_t count  # of crowded rows; if it is 0, the other fields mean nothing
    int64_t* samples  # one row from each ROW_BUFFER entries
    int64_t* rows
    int32_t* slots  # rows[slots[row & mask]] == row, for just the crowded rows
    int64_t mask
    Py_ssize_t width
    Py_ssize_t spacing  # in rows, between partial sums, so that threads share no cache line
    double* totals  # (blocks, count, width); the partial sums follow in the same allocation
    float* partials  # (blocks, count, spacing, width)


cdef inline uint64_t scramble(uint64_t number, uint64_t size) noexcept nogil:
    """Hash `number` to a value below `size`, which must be under 2**32.

    The values never repeat in a cycle, so sampling cannot line up with a pattern in the indices.
    """
    number *= 0x9E3779B97F4A7C15ULL
    return (((number ^ number >> 32) * 0x9E3779B97F4A7C15ULL) >> 32) * size >> 32


cdef inline bint list_crowded(Crowd* crowd, const Selection* selection) noexcept nogil:
    """List the rows that are sampled often. False if memory ran out."""
    cdef Py_ssize_t count = selection.count // ROW_BUFFER, size = 4 * count, i, place
    cdef int64_t row
    crowd.samples = <int64_t*>calloc(2 * count + 2 * size, sizeof(int64_t))
    if not crowd.samples:
        return False
    crowd.rows = crowd.samples + count
    cdef Tally* tallies = <Tally*>(crowd.rows + count)  # a hash table
    for i in range(count):
        crowd.samples[i] = row = row_at(selection, i * ROW_BUFFER + scramble(i, ROW_BUFFER))
        place = scramble(row, size)
        while tallies[place].hits and tallies[place].row != row:
            place = (place + 1) % size
        tallies[place] = Tally(row=row, hits=tallies[place].hits + 1)
        if tallies[place].hits == CROWDED_SAMPLES:
            crowd.rows[crowd.count] = row
            crowd.count += 1
    return True


cdef inline bint assign_slots(Crowd* crowd) noexcept nogil:
    """Enter each crowded row in `slots`. False if two have the same bits under the mask."""
    cdef int slot
    for slot in range(crowd.count):
        crowd.slots[crowd.rows[slot] & crowd.mask] = slot
    for slot in range(crowd.count):
        if crowd.slots[crowd.rows[slot] & crowd.mask] != slot:
            return False
    return True


cdef inline bint find_crowd(
    Crowd* crowd, const Selection* selection, Py_ssize_t blocks, Py_ssize_t width, const char* table
) noexcept nogil:
    """Find the crowded rows, and allocate their sums. False if memory ran out.

    `crowd` must begin zeroed, and needs free_crowd() either way.
    """
    if selection.count < CROWDED_SAMPLES * ROW_BUFFER:
        return True
    if not list_crowded(crowd, selection):
        return False
    if crowd.count == 0:
        return True
    while not (crowd.slots and assign_slots(crowd)):  # it ends once the mask covers the table
        free(crowd.slots)
        crowd.mask = 2 * crowd.mask + 1
        crowd.slots = <int32_t*>calloc(crowd.mask + 1, sizeof(int32_t))
        if not crowd.slots:
            return False
    cdef Py_ssize_t row_bytes = width * sizeof(float), items = blocks * crowd.count * width
    crowd.width, crowd.spacing = width, 2 + CACHE_LINE // row_bytes
    crowd.totals = <double*>calloc(items * (2 + crowd.spacing) + 2 * width, sizeof(float))
    if not crowd.totals:
        return False
    # The partial sums lie a whole number of rows from the table, so a row number can name one.
    cdef char* start = <char*>(crowd.totals + items) + row_bytes
    crowd.partials = <float*>(start - (<Py_ssize_t>start - <Py_ssize_t>table) % row_bytes)
    return True


cdef inline void free_crowd(Crowd* crowd) noexcept nogil:
    free(crowd.samples)
    free(crowd.slots)
    free(crowd.totals)


cdef inline float* partial_of(const Crowd* crowd, Py_ssize_t block, int slot) noexcept nogil:
    return crowd.partials + (block * crowd.count + slot) * crowd.spacing * crowd.width


cdef inline double* total_of(const Crowd* crowd, Py_ssize_t block, int slot) noexcept nogil:
    return crowd.totals + (block * crowd.count + slot) * crowd.width


cdef inline void divert(
    Crowd crowd, Py_ssize_t block, const char* target, const int64_t* rows, Py_ssize_t count,
    int64_t* diverted,
) noexcept nogil:
    """Copy row numbers of the block at `target`, with crowded ones naming their partial sums."""
    cdef Py_ssize_t distance = <Py_ssize_t>partial_of(&crowd, block, 0) - <Py_ssize_t>target, i
    cdef int64_t first = distance // <Py_ssize_t>(crowd.width * sizeof(float)), row, slot
    for i in range(count):
        row = rows[i]
        slot = crowd.slots[row & crowd.mask]
        # Arithmetic, since a branch here would be mispredicted all the time.
        diverted[i] = row + (first + slot * crowd.spacing - row & -(crowd.rows[slot] == row))


cdef inline void empty_partial(const Crowd* crowd, Py_ssize_t block, int64_t row) noexcept nogil:
    """If `row` is crowded, move its partial sum into its float64 total."""
    cdef int slot = crowd.slots[row & crowd.mask]
    cdef float* partial = partial_of(crowd, block, slot)
    cdef double* total = total_of(crowd, block, slot)
    cdef Py_ssize_t k
    if crowd.rows[slot] == row:
        for k in range(crowd.width):
            total[k] += partial[k]
            partial[k] = 0


cdef inline void add_totals(
    const Crowd* crowd, Py_ssize_t block, char* target, int64_t first_row, int64_t stop_row
) noexcept nogil:
    """Add the sums of the crowded rows in [first_row, stop_row) to the block at `target`."""
    cdef float* row
    cdef Py_ssize_t k
    cdef int slot
    for slot in range(crowd.count):
        if first_row <= crowd.rows[slot] < stop_row:
            empty_partial(crowd, block, crowd.rows[slot])
            row = <float*>target + crowd.rows[slot] * crowd.width
            for k in range(crowd.width):
                row[k] = <float>(row[k] + total_of(crowd, block, slot)[k])
