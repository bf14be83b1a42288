"""Measures, searches and sorts the sequences of a ragged batch."""

from libc.stdint cimport INT64_MAX, uint64_t
from libc.string cimport memset

from seqkern._engine.ragged.indices cimport index_at

cdef enum:
    DIGIT_BITS = 8  # most batches then sort in one pass, with counts that are quick to clear
    DIGITS = 1 << DIGIT_BITS


cdef Py_ssize_t measure_offsets(
    Indices given, Py_ssize_t count, int64_t* copy, Batch* batch
) noexcept nogil:
    """Copy the offsets and describe them in `batch`. Returns where they first fall, or -1."""
    cdef int64_t previous = index_at(given, 0), offset
    cdef uint64_t longest = 0
    cdef Py_ssize_t i
    copy[0] = previous
    for i in range(1, count):
        copy[i] = offset = index_at(given, i)
        if offset < previous:
            return i
        longest = max(longest, <uint64_t>offset - <uint64_t>previous)
        previous = offset
    batch[0] = ragged_batch(copy, count - 1, longest)
    return -1


cdef Py_ssize_t sum_lengths(Indices lengths, Py_ssize_t count, int64_t* offsets) noexcept nogil:
    """Turn lengths into offsets.

    Returns the position of the first length that is negative or overflows the sum, or -1.
    """
    cdef int64_t total = 0, length
    cdef Py_ssize_t i
    offsets[0] = 0
    for i in range(count):
        length = index_at(lengths, i)
        if length < 0 or length > INT64_MAX - total:
            return i
        total += length
        offsets[i + 1] = total
    return -1


cdef Py_ssize_t sequence_at(const Batch* batch, Py_ssize_t row) noexcept nogil:
    """Find the sequence that owns `row`."""
    cdef Py_ssize_t low = 0, high = batch.sequences, middle
    while high - low > 1:
        middle = (low + high) // 2
        if first_row(batch, middle) <= row:
            low = middle
        else:
            high = middle
    return low


cdef void sort_longest_first(const Batch* batch, int64_t* order, int64_t* spare) noexcept nogil:
    """List the sequences in `order`, longest first, by a stable radix sort.

    `order` and the scratch memory `spare` each hold one number per sequence.
    """
    cdef Py_ssize_t places[DIGITS]
    cdef Py_ssize_t i, digit, total
    cdef int passes = 1, turn, shift
    cdef int64_t sequence
    while passes * DIGIT_BITS < 64 and batch.longest >> passes * DIGIT_BITS:
        passes += 1
    if passes % 2:  # so that the last pass writes to the caller's `order`
        order, spare = spare, order
    for turn in range(passes):
        shift = turn * DIGIT_BITS
        memset(places, 0, sizeof(places))
        for i in range(batch.sequences):
            places[length_of(batch, i) >> shift & DIGITS - 1] += 1
        total = 0
        for digit in range(min(batch.longest >> shift, DIGITS - 1), -1, -1):
            places[digit], total = total, total + places[digit]
        for i in range(batch.sequences):
            sequence = order[i] if turn else i
            digit = length_of(batch, sequence) >> shift & DIGITS - 1
            spare[places[digit]] = sequence
            places[digit] += 1
        order, spare = spare, order
