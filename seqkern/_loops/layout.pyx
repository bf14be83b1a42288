"""Reversal, padding and the time-major layout."""

from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from seqkern._loops.batch cimport length_of, sequence_at
from seqkern._loops.memory cimport CACHE_LINE
from seqkern._loops.platform cimport prefetch
from seqkern._loops.rows cimport copy_row, copy_rows, put_rows, run_copy, take_rows

ctypedef fused scalar:
    uint8_t
    uint16_t
    uint32_t
    uint64_t

cdef enum:
    # Scalars reversed at once. Most sequences fit, so the loop's end is seldom mispredicted.
    BURST = 32
    # Bytes to fetch ahead of a copy whose order the hardware cannot guess.
    LOOKAHEAD = 2048
    # Steps of one sequence to move before the next: their lines must stay in the cache meanwhile.
    STEP_BLOCK = 128

cdef struct Job:
    Rearrangement copy
    Py_ssize_t width
    const char* fill
    Py_ssize_t fill_bytes
    const int64_t* order
    const int64_t* step_offsets
    bint to_time_major


cdef inline void prefetch_span(const char* start, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t line
    for line in range((min(size, <Py_ssize_t>LOOKAHEAD) + CACHE_LINE - 1) // CACHE_LINE):
        prefetch(start + line * CACHE_LINE)


cdef inline void reverse_burst(scalar* target, const scalar* last) noexcept nogil:
    cdef scalar held[16]
    cdef int count = 16 // sizeof(scalar), part, i
    for part in range(BURST // count):
        for i in range(count):
            held[i] = last[-part * count - i]
        memcpy(target + part * count, held, 16)


cdef inline Py_ssize_t reverse_bursts(
    scalar* target, const scalar* last, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t done = 0
    while True:
        reverse_burst(target + done, last - done)
        done += BURST
        if done >= count:
            return done


cdef inline void reverse_sequences(
    Rearrangement job, Py_ssize_t row, Py_ssize_t stop, Py_ssize_t size, bint scalars
) noexcept nogil:
    cdef const int64_t* bounds = job.batch.offsets + sequence_at(&job.batch, row)
    cdef Py_ssize_t end, mirror
    cdef char* target
    cdef const char* last
    while row < stop:
        end, mirror = min(bounds[1], stop), bounds[0] + bounds[1] - 1
        target, last = job.target + row * size, job.source + (mirror - row) * size
        # A burst runs past the sequence; those that follow overwrite the excess.
        if scalars and end + BURST <= stop and mirror - end >= BURST:
            if size == 1:
                reverse_bursts(<uint8_t*>target, <const uint8_t*>last, end - row)
            elif size == 2:
                reverse_bursts(<uint16_t*>target, <const uint16_t*>last, end - row)
            elif size == 4:
                reverse_bursts(<uint32_t*>target, <const uint32_t*>last, end - row)
            else:
                reverse_bursts(<uint64_t*>target, <const uint64_t*>last, end - row)
        else:
            # Reading forwards and writing backwards is the faster way round.
            if end - row == bounds[1] - bounds[0]:
                copy_rows(job.target + (end - 1) * size, -size, job.source + row * size, size,
                          end - row, size)
            else:
                copy_rows(target, size, last, -size, end - row, size)
        row = end
        bounds += 1


cdef void reverse_rows(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    cdef Rearrangement job = (<Rearrangement*>task)[0]
    cdef Py_ssize_t size = job.row_bytes
    cdef bint aligned = (<size_t>job.source | <size_t>job.target) % size == 0
    if size == 4 and aligned:
        reverse_sequences(job, first, stop, 4, True)
    elif size == 8 and aligned:
        reverse_sequences(job, first, stop, 8, True)
    else:
        reverse_sequences(job, first, stop, size, size <= 2 and aligned)


cdef void reverse(const Rearrangement* job) noexcept nogil:
    run_copy(reverse_rows, <void*>job, job.batch.rows, job.row_bytes)


cdef void pad_rows(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    cdef Job* job = <Job*>task
    cdef const Batch* batch = &job.copy.batch
    cdef Py_ssize_t size = job.copy.row_bytes, sequence = first // job.width
    cdef Py_ssize_t step = first % job.width, count, kept, missing
    cdef char* target
    while first < stop:
        count = min(job.width - step, stop - first)
        kept = max(0, min(count, length_of(batch, sequence) - step))
        target = job.copy.target + first * size
        copy_row(target, job.copy.source + (batch.offsets[sequence] + step) * size, kept * size)
        target, missing = target + kept * size, (count - kept) * size
        if job.fill == NULL:
            memset(target, 0, missing)
        else:
            while missing > 0:
                copy_row(target, job.fill, min(missing, job.fill_bytes))
                target, missing = target + job.fill_bytes, missing - job.fill_bytes
        first, sequence, step = first + count, sequence + 1, 0


cdef void pad(const Rearrangement* copy, const char* fill, Py_ssize_t fill_bytes) noexcept nogil:
    """`fill` holds whole items to repeat, or is NULL for zeros."""
    cdef Job job
    job.copy, job.width, job.fill, job.fill_bytes = copy[0], copy.batch.longest, fill, fill_bytes
    run_copy(pad_rows, &job, copy.batch.sequences * job.width, copy.row_bytes)


cdef void unpad_rows(void* task, Py_ssize_t row, Py_ssize_t stop, int _thread) noexcept nogil:
    cdef Job* job = <Job*>task
    cdef const Batch* batch = &job.copy.batch
    cdef Py_ssize_t size = job.copy.row_bytes, sequence = sequence_at(batch, row), end
    cdef const char* padded
    while row < stop:
        end = min(batch.offsets[sequence + 1], stop)
        padded = job.copy.source + sequence * job.width * size
        if end < stop:
            prefetch_span(padded + job.width * size, length_of(batch, sequence + 1) * size)
        copy_row(job.copy.target + row * size, padded + (row - batch.offsets[sequence]) * size,
                 (end - row) * size)
        row, sequence = end, sequence + 1


cdef void unpad(const Rearrangement* copy, Py_ssize_t width) noexcept nogil:
    cdef Job job
    job.copy, job.width = copy[0], width
    run_copy(unpad_rows, &job, copy.batch.rows, copy.row_bytes)


cdef void find_steps(
    const Batch* batch, const int64_t* order, int64_t* step_offsets
) noexcept nogil:
    """Where each step begins in the time-major layout, given the sequences longest first."""
    cdef Py_ssize_t live = batch.sequences, step
    step_offsets[0] = 0
    for step in range(batch.longest):
        while length_of(batch, order[live - 1]) <= step:
            live -= 1
        step_offsets[step + 1] = step_offsets[step] + live


cdef void transpose_ranks(
    void* task, Py_ssize_t first, Py_ssize_t stop, int _thread
) noexcept nogil:
    cdef Job* job = <Job*>task
    cdef const Batch* batch = &job.copy.batch
    cdef Py_ssize_t size = job.copy.row_bytes, step = 0, rank, count, start, following
    while step < length_of(batch, job.order[first]):
        for rank in range(first, stop):
            count = min(length_of(batch, job.order[rank]) - step, <Py_ssize_t>STEP_BLOCK)
            if count <= 0:
                break
            start = (batch.offsets[job.order[rank]] + step) * size
            following = (batch.offsets[job.order[min(rank + 1, stop - 1)]] + step) * size
            if job.to_time_major:
                prefetch_span(job.copy.source + following, count * size)
                put_rows(job.copy.target + rank * size, size, job.step_offsets + step,
                         job.copy.source + start, size, count, size)
            else:
                prefetch_span(job.copy.target + following, count * size)
                take_rows(job.copy.target + start, size, job.copy.source + rank * size, size,
                          job.step_offsets + step, count, size)
        step += STEP_BLOCK


cdef void transpose(
    const Rearrangement* copy, const int64_t* order, const int64_t* step_offsets, bint to_time_major
) noexcept nogil:
    cdef Job job
    cdef Py_ssize_t sequences = copy.batch.sequences
    job.copy, job.order, job.step_offsets = copy[0], order, step_offsets
    job.to_time_major = to_time_major
    if copy.batch.rows:
        run_copy(transpose_ranks, &job, sequences,
                 (copy.batch.rows * copy.row_bytes + sequences - 1) // sequences)
