"""Reverses, joins and pads sequences, and moves them to and from the time-major layout."""

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memchr, memcpy, memset

from seqkern._base.arena cimport CACHE_LINE
from seqkern._base.platform cimport prefetch
from seqkern._base.prefetch cimport prefetch_row
from seqkern._engine.ragged.batch cimport length_of, sequence_at
from seqkern._engine.ragged.rows cimport (
    LONG_ROW,
    copy_row,
    copy_rows,
    put_rows,
    run_copy,
    take_rows,
)

cdef enum:
    # Scalars reversed at once. Most sequences fit, so the loop's end is seldom mispredicted.
    BURST = 32
    # The same where sequences are shorter than this on average, so that less is written twice.
    SHORT_BURST = 4
    # Bytes to prefetch ahead. Reversal reads each sequence backwards and then jumps forwards, which
    # the hardware's prefetcher cannot follow.
    LOOKAHEAD = 4096
    # Sequences to transpose together: a line of each must stay in the first cache between steps.
    GROUP = 256
    GROUP_BYTES = 16384
    # With fewer sequences than this at a step, it is quicker to follow each along its rows.
    THIN_STEP = 8

# A copy of separate sequences into one ragged batch.
cdef struct Joining:
    Rearrangement copy
    const char** starts  # of each sequence, or NULL if they lie `steps` rows apart in the source
    Py_ssize_t steps

cdef struct Transposition:
    Rearrangement copy
    const int64_t* order
    const int64_t* step_offsets
    bint to_time_major


cdef inline uint64_t mirror_word(uint64_t word, Py_ssize_t size) noexcept nogil:
    """Reverse the items of 1 or 2 bytes in a word. Baseline vectors cannot shuffle those."""
    word = word << 32 | word >> 32
    word = (word & 0x0000FFFF0000FFFFULL) << 16 | word >> 16 & 0x0000FFFF0000FFFFULL
    if size == 1:
        word = (word & 0x00FF00FF00FF00FFULL) << 8 | word >> 8 & 0x00FF00FF00FF00FFULL
    return word


cdef inline void reverse_burst(
    char* target, const char* end, Py_ssize_t size, int burst
) noexcept nogil:
    """Copy the `burst` scalars before `end`, last first."""
    cdef uint64_t words[2]
    cdef uint32_t items[4]
    cdef int part
    for part in range(burst * size // 16):
        end -= 16
        if size == 4:
            memcpy(items, end, 16)
            items[0], items[1], items[2], items[3] = items[3], items[2], items[1], items[0]
            memcpy(target + 16 * part, items, 16)
        else:
            memcpy(words, end, 16)
            words[0], words[1] = words[1], words[0]
            if size < 4:
                words[0], words[1] = mirror_word(words[0], size), mirror_word(words[1], size)
            memcpy(target + 16 * part, words, 16)


cdef inline void reverse_sequences(
    Rearrangement job, Py_ssize_t row, Py_ssize_t stop, Py_ssize_t size, int burst
) noexcept nogil:
    """Fill target rows [row, stop), each from its mirror image in its sequence.

    `burst` rows are reversed at once, and must make a multiple of 16 bytes. It is 0 unless the rows
    are scalars.
    """
    cdef const int64_t* bounds = job.batch.offsets + sequence_at(&job.batch, row)
    cdef Py_ssize_t end, mirror
    while row < stop:
        # Row i and row mirror - 1 - i change places.
        end, mirror = min(bounds[1], stop), bounds[0] + bounds[1]
        # A burst runs past the sequence; those that follow overwrite the excess.
        if burst and end + burst <= stop and mirror - end >= burst:
            while row < end:
                reverse_burst(job.target + row * size, job.source + (mirror - row) * size, size,
                              burst)
                row += burst
        while row < end:
            if size <= CACHE_LINE:
                prefetch(job.source + row * size + LOOKAHEAD)
                prefetch(job.target + row * size + LOOKAHEAD)
            elif size <= LONG_ROW:
                prefetch_row(job.source + row * size + LOOKAHEAD, size)
                prefetch_row(job.target + row * size + LOOKAHEAD, size)
            copy_row(job.target + row * size, job.source + (mirror - 1 - row) * size, size)
            row += 1
        row = end
        bounds += 1


cdef void reverse_rows(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    """Call reverse_sequences() with constant sizes, for which the compiler specialises it."""
    cdef Rearrangement job = (<Rearrangement*>task)[0]
    cdef bint short_sequences = job.batch.rows < SHORT_BURST * job.batch.sequences
    if job.row_bytes == 1:
        reverse_sequences(job, first, stop, 1, BURST)
    elif job.row_bytes == 2:
        reverse_sequences(job, first, stop, 2, BURST)
    elif job.row_bytes == 4 and short_sequences:
        reverse_sequences(job, first, stop, 4, SHORT_BURST)
    elif job.row_bytes == 4:
        reverse_sequences(job, first, stop, 4, BURST)
    elif job.row_bytes == 8 and short_sequences:
        reverse_sequences(job, first, stop, 8, SHORT_BURST)
    elif job.row_bytes == 8:
        reverse_sequences(job, first, stop, 8, BURST)
    else:
        reverse_sequences(job, first, stop, job.row_bytes, 0)


cdef void reverse(const Rearrangement* job) noexcept nogil:
    run_copy(reverse_rows, <void*>job, job.batch.rows, job.row_bytes)


cdef inline void copy_kept(
    const Padding* job, char* target, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    """Copy `count` source rows, from row `first` on, to consecutive rows of `target`."""
    cdef Py_ssize_t size = job.copy.row_bytes, item, i
    if job.columns == 0:
        copy_row(target, job.copy.source + first * size, count * size)
        return
    item = size // job.columns
    for i in range(count):
        copy_rows(target + i * size, item, job.copy.source + (first + i) * job.row_stride,
                  job.column_stride, job.columns, item)


cdef void pad_rows(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    """Fill rows [first, stop) of the padded target, from the source or with the fill."""
    cdef Padding* job = <Padding*>task
    cdef const Batch* batch = &job.copy.batch
    cdef Py_ssize_t size = job.copy.row_bytes, sequence = first // batch.longest
    cdef Py_ssize_t step = first % batch.longest, count, kept, missing
    cdef char* target
    while first < stop:
        count = min(batch.longest - step, stop - first)
        kept = max(0, min(count, length_of(batch, sequence) - step))
        target = job.copy.target + first * size
        copy_kept(job, target, batch.offsets[sequence] + step, kept)
        target, missing = target + kept * size, (count - kept) * size
        if job.fill:
            while missing > 0:
                copy_row(target, job.fill, min(missing, job.fill_bytes))
                target, missing = target + job.fill_bytes, missing - job.fill_bytes
        elif not job.zeroed:
            memset(target, 0, missing)
        first, sequence, step = first + count, sequence + 1, 0


cdef void pad(const Padding* job) noexcept nogil:
    cdef const Batch* batch = &job.copy.batch
    run_copy(pad_rows, <void*>job, batch.sequences * batch.longest, job.copy.row_bytes)


cdef inline const char* sequence_start(const Joining* job, Py_ssize_t sequence) noexcept nogil:
    if job.starts:
        return job.starts[sequence]
    return job.copy.source + sequence * job.steps * job.copy.row_bytes


cdef void join_rows(void* task, Py_ssize_t row, Py_ssize_t stop, int _thread) noexcept nogil:
    """Fill rows [row, stop) of the ragged target from the separate sequences."""
    cdef Joining* job = <Joining*>task
    cdef const Batch* batch = &job.copy.batch
    cdef Py_ssize_t size = job.copy.row_bytes, sequence = sequence_at(batch, row), end
    while row < stop:
        end = min(batch.offsets[sequence + 1], stop)
        if end < stop:
            prefetch_row(sequence_start(job, sequence + 1), length_of(batch, sequence + 1) * size)
        copy_row(job.copy.target + row * size,
                 sequence_start(job, sequence) + (row - batch.offsets[sequence]) * size,
                 (end - row) * size)
        row, sequence = end, sequence + 1


cdef void unpad(const Rearrangement* copy, Py_ssize_t steps) noexcept nogil:
    """Copy a batch that is padded to `steps` rows a sequence into a ragged one."""
    cdef Joining job = Joining(copy=copy[0], starts=NULL, steps=steps)
    run_copy(join_rows, &job, copy.batch.rows, copy.row_bytes)


cdef void concatenate(const Rearrangement* copy, const char** sequences) noexcept nogil:
    """Copy sequences that each lie in a place of their own into a ragged batch."""
    cdef Joining job = Joining(copy=copy[0], starts=sequences, steps=0)
    run_copy(join_rows, &job, copy.batch.rows, copy.row_bytes)


cdef Py_ssize_t count_runs(const Mask* mask) noexcept nogil:
    cdef const uint8_t* line
    cdef Py_ssize_t runs = 0, steps = mask.steps, sequence, step
    if steps == 0:
        return 0
    for sequence in range(mask.sequences):
        line = mask.keep + sequence * steps
        runs += line[0]
        for step in range(1, steps):
            runs += line[step] > line[step - 1]
    return runs


cdef inline Py_ssize_t find_byte(
    const uint8_t* line, int byte, Py_ssize_t step, Py_ssize_t steps
) noexcept nogil:
    """Return the first place of `byte` from `step` on, or else `steps`."""
    if step == steps or line[step] == byte:
        return step
    cdef const uint8_t* found = <const uint8_t*>memchr(line + step, byte, steps - step)
    return found - line if found else steps


cdef void find_runs(
    const Mask* mask, const char* padded, Py_ssize_t row_bytes, const char** run_starts,
    int64_t* run_offsets, int64_t* offsets,
) noexcept nogil:
    """Describe the runs as sequences for concatenate(), and find the true sequences' offsets."""
    cdef const uint8_t* line
    cdef Py_ssize_t run = 0, sequence, first, stop
    offsets[0] = run_offsets[0] = 0
    for sequence in range(mask.sequences):
        line = mask.keep + sequence * mask.steps
        first = find_byte(line, 1, 0, mask.steps)
        while first < mask.steps:
            stop = find_byte(line, 0, first + 1, mask.steps)
            run_starts[run] = padded + (sequence * mask.steps + first) * row_bytes
            run_offsets[run + 1] = run_offsets[run] + stop - first
            run += 1
            first = find_byte(line, 1, stop, mask.steps)
        offsets[sequence + 1] = run_offsets[run]


cdef void find_steps(
    const Batch* batch, const int64_t* order, int64_t* step_offsets
) noexcept nogil:
    """Find where each step begins in the time-major layout, given the sequences longest first."""
    cdef Py_ssize_t live = batch.sequences, step
    step_offsets[0] = 0
    for step in range(batch.longest):
        while length_of(batch, order[live - 1]) <= step:
            live -= 1
        step_offsets[step + 1] = step_offsets[step] + live


cdef inline void exchange(
    const Transposition* job, Py_ssize_t dense_row, Py_ssize_t listed_row, const int64_t* rows,
    Py_ssize_t count, bint take,
) noexcept nogil:
    """Copy between consecutive rows on one side and listed rows on the other."""
    cdef Py_ssize_t size = job.copy.row_bytes
    if take:
        take_rows(job.copy.target + dense_row * size, size, job.copy.source + listed_row * size,
                  size, rows, count, size, size > CACHE_LINE)
    else:
        put_rows(job.copy.target + listed_row * size, size, rows,
                 job.copy.source + dense_row * size, size, count, size, size > CACHE_LINE)


cdef void transpose_ranks(
    void* task, Py_ssize_t first, Py_ssize_t stop, int _thread
) noexcept nogil:
    """Transpose the sequences order[first:stop], a group at a time.

    A group goes step by step while at least THIN_STEP of it are live. The rest of each sequence is
    then copied along its rows.
    """
    cdef Transposition* job = <Transposition*>task
    cdef const Batch* batch = &job.copy.batch
    cdef const int64_t* steps = job.step_offsets
    cdef int64_t starts[GROUP]
    cdef Py_ssize_t group = max(THIN_STEP, min(GROUP, GROUP_BYTES // job.copy.row_bytes))
    cdef Py_ssize_t count, live, step, i
    while first < stop:
        live = count = min(group, stop - first)
        for i in range(count):
            starts[i] = batch.offsets[job.order[first + i]]
        step = 0
        while step < batch.longest:
            live = min(count, steps[step + 1] - steps[step] - first)
            if live < THIN_STEP:
                break
            exchange(job, steps[step] + first, step, starts, live, job.to_time_major)
            step += 1
        for i in range(live):
            exchange(job, starts[i] + step, first + i, steps + step,
                     length_of(batch, job.order[first + i]) - step, not job.to_time_major)
        first += count


cdef void transpose(
    const Rearrangement* copy, const int64_t* order, const int64_t* step_offsets, bint to_time_major
) noexcept nogil:
    """Copy a ragged batch to or from the time-major layout that find_steps() describes."""
    cdef Transposition job = Transposition(
        copy=copy[0], order=order, step_offsets=step_offsets, to_time_major=to_time_major
    )
    cdef Py_ssize_t sequences = copy.batch.sequences
    if copy.batch.rows:
        run_copy(transpose_ranks, &job, sequences,
                 (copy.batch.rows * copy.row_bytes + sequences - 1) // sequences)
