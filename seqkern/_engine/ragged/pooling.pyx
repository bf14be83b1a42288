"""Pools each sequence's rows or takes their softmax, and finds the gradients of both.

A long sequence is pooled in pieces, whose results are then pooled in turn. That lets threads share
it and keeps float32 sums accurate. The cuts depend on the sequence alone, and so do its bits.
"""

from libc.string cimport memcpy, memset

from seqkern._base.arena cimport Arena, allocate, release, reserve
from seqkern._base.parallel cimport ChunkTask, run_interruptible_chunks, team_size
from seqkern._base.platform cimport FLUSH_TINY_RESULTS
from seqkern._base.status cimport DONE, OUT_OF_MEMORY
from seqkern._engine.ragged.batch cimport length_of
from seqkern._engine.ragged.rows cimport copy_row
from seqkern._engine.ragged.shares cimport count_positions, position_of, sequences_before
from seqkern._simd.pool_table cimport MAX, SUM, Pieces

# One core's pace at reading rows that are not in its own caches.
cdef double BYTES_PER_NANOSECOND = 48
# A piece is about one thread's turn of work, with enough rows that its result is small beside it.
cdef Py_ssize_t PIECE_BYTES = 256 * 1024
cdef Py_ssize_t LEAST_PIECE_ROWS = 64
# How far ahead to prefetch: enough to cover the latency of memory, yet little of the first cache.
cdef Py_ssize_t BYTES_AHEAD = 8192
# A prefetch costs as much as a load, and gains nothing on a table in the second cache.
cdef Py_ssize_t CACHED_TABLE_BYTES = 1 << 20

cdef struct Job:
    Pooling pooling
    Py_ssize_t row_bytes
    Py_ssize_t piece_rows
    char* out
    char* partial  # the result of a later piece that begins at row r is row r // piece_rows
    Spreading spreading
    Routing routing
    Softmax softmax


cdef double nanoseconds_to_read(
    const Kernels* kernels, const Batch* batch, Py_ssize_t width
) noexcept nogil:
    """Estimate the time that one thread takes to read a batch's rows and write one a sequence."""
    cdef double row = 0.1 + width * (kernels.itemsize / BYTES_PER_NANOSECOND)
    return batch.rows * row + batch.sequences * (row + 4)


cdef Job new_job(const Pooling* pooling) noexcept nogil:
    cdef Job job
    memset(&job, 0, sizeof(job))
    job.pooling, job.row_bytes = pooling[0], pooling.bags.width * pooling.kernels.itemsize
    job.piece_rows = max(LEAST_PIECE_ROWS, PIECE_BYTES // max(job.row_bytes, 64))
    if pooling.bags.index and pooling.bags.last_value_row * job.row_bytes > CACHED_TABLE_BYTES:
        job.pooling.bags.rows_ahead = 2 + BYTES_AHEAD // max(job.row_bytes, 256)
    return job


cdef Status run(ChunkTask task, Job* job, double reads, bint flush) noexcept nogil:
    """Run a task over all positions. It takes about as long as reading the rows `reads` times."""
    cdef const Batch* batch = &job.pooling.batch
    cdef Py_ssize_t count = count_positions(batch)
    cdef double work = reads * nanoseconds_to_read(
        job.pooling.kernels, batch, job.pooling.bags.width
    )
    if count == 0 or job.row_bytes == 0:
        return DONE
    return run_interruptible_chunks(task, job, count, work / count, team_size(work, count),
                                    FLUSH_TINY_RESULTS if flush else 0)


cdef void take_pieces(const Job* job, const Pieces* pieces) noexcept nogil:
    """Pool some pieces, or spread the gradient over them if the job has no `out`."""
    cdef const Pooling* p = &job.pooling
    cdef Py_ssize_t slot = (p.batch.offsets[pieces.first] + pieces.skip) // job.piece_rows
    if not job.out:
        p.kernels.pooling.spread(&p.bags, pieces, &job.spreading)
    elif pieces.skip:
        p.kernels.pooling.pool(&p.bags, pieces, job.partial + slot * job.row_bytes)
    else:
        p.kernels.pooling.pool(&p.bags, pieces, job.out + pieces.first * job.row_bytes)


cdef void visit_pieces(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    """Take the pieces that begin in a range of positions."""
    cdef const Job* job = <const Job*>task
    cdef const Batch* batch = &job.pooling.batch
    cdef Py_ssize_t rows = job.piece_rows, sequence, start
    cdef Pieces later, leading = Pieces(
        first=sequences_before(batch, first), stop=sequences_before(batch, stop), skip=0,
        most_rows=min(rows, batch.longest),
    )
    take_pieces(job, &leading)
    if batch.longest <= rows:
        return
    for sequence in range(max(leading.first - 1, 0), leading.stop):
        start = position_of(batch, sequence)
        later = Pieces(first=sequence, stop=sequence + 1, skip=rows, most_rows=rows)
        if start + rows < first:
            later.skip = (first - start + rows - 1) // rows * rows
        while later.skip < min(length_of(batch, sequence), stop - start):
            take_pieces(job, &later)
            later.skip += rows


cdef void join_pieces(const Job* job, Py_ssize_t sequence) noexcept nogil:
    """Pool the results of a long sequence's pieces into its row of `out`.

    The first piece's result is copied to the row of `partial` before the others. That row may be an
    earlier sequence's, so the sequences must be joined in order.
    """
    cdef const Batch* batch = &job.pooling.batch
    cdef char* out = job.out + sequence * job.row_bytes
    cdef int64_t slots[2]
    slots[0] = batch.offsets[sequence] // job.piece_rows
    slots[1] = slots[0] + (length_of(batch, sequence) + job.piece_rows - 1) // job.piece_rows
    memcpy(job.partial + slots[0] * job.row_bytes, out, job.row_bytes)
    cdef Bags results = Bags(
        mode=MAX if job.pooling.bags.mode == MAX else SUM, values=job.partial,
        width=job.pooling.bags.width, offsets=&slots[0], rows=slots[1], index=NULL,
        last_value_row=slots[1] - 1, rows_ahead=0, weights=NULL,
    )
    cdef Pieces whole = Pieces(first=0, stop=1, skip=0, most_rows=slots[1])
    job.pooling.kernels.pooling.pool(&results, &whole, out)


cdef Status pool(const Pooling* pooling, char* out) noexcept nogil:
    cdef Job job = new_job(pooling)
    cdef Arena arena = Arena(NULL, 0)
    cdef Py_ssize_t sequence
    job.out = out
    if pooling.batch.longest <= job.piece_rows or job.row_bytes == 0:
        return run(visit_pieces, &job, 1, False)
    reserve(&arena, (pooling.batch.rows // job.piece_rows + 1) * job.row_bytes)
    if not allocate(&arena):
        return OUT_OF_MEMORY
    job.partial = reserve(&arena, 0)
    cdef Status status = run(visit_pieces, &job, 1, False)
    if status == DONE:
        for sequence in range(pooling.batch.sequences):
            if length_of(&pooling.batch, sequence) > job.piece_rows:
                join_pieces(&job, sequence)
    release(&arena)
    return status


cdef Status spread(const Pooling* pooling, Spreading spreading) noexcept nogil:
    """Spread the gradient of each sequence's sum or mean over its rows and weights."""
    cdef Job job = new_job(pooling)
    job.spreading = spreading
    if job.row_bytes == 0 and spreading.grad_weights:
        memset(spreading.grad_weights, 0, pooling.batch.rows * pooling.kernels.itemsize)
    return run(visit_pieces, &job, 3, False)


cdef void route_range(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    """Route the gradients of the sequences that begin in a range of positions.

    `amounts` first holds the maxima, until the gradients replace them.
    """
    cdef const Job* job = <const Job*>task
    cdef const Pooling* p = &job.pooling
    cdef Routing r = job.routing
    cdef Py_ssize_t width = p.bags.width, size = job.row_bytes, sequence, column, row
    cdef int64_t* places
    cdef Pieces whole = Pieces(first=sequences_before(&p.batch, first), skip=0,
                               stop=sequences_before(&p.batch, stop), most_rows=p.batch.longest)
    p.kernels.pooling.pool(&p.bags, &whole, r.amounts + whole.first * size)
    for sequence in range(whole.first, whole.stop):
        places = r.places + sequence * width
        if length_of(&p.batch, sequence) == 0:  # it adds its zeros to the first number
            memset(places, 0, width * sizeof(int64_t))
            continue
        p.kernels.pooling.find_maxima(&p.bags, sequence, r.amounts + sequence * size, places)
        copy_row(r.amounts + sequence * size, r.grad + sequence * size, size)
        for column in range(width):
            row = r.target_rows[places[column]] if r.target_rows else places[column]
            places[column] = row * width + column


cdef Status route_maxima(const Pooling* pooling, Routing routing) noexcept nogil:
    """List the additions that send each maximum's gradient to the first row that holds it."""
    cdef Job job = new_job(pooling)
    job.routing = routing
    return run(route_range, &job, 3, False)


cdef void label_rows(const Batch* batch, int64_t* sequences) noexcept nogil:
    """Write each row's sequence."""
    cdef Py_ssize_t sequence, row
    for sequence in range(batch.sequences):
        for row in range(batch.offsets[sequence], batch.offsets[sequence + 1]):
            sequences[row] = sequence


cdef void softmax_range(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    cdef const Job* job = <const Job*>task
    cdef const Batch* batch = &job.pooling.batch
    job.pooling.kernels.pooling.softmax(
        &job.softmax, sequences_before(batch, first), sequences_before(batch, stop)
    )


cdef Status softmax(const Kernels* kernels, const Batch* batch, Softmax softmax) noexcept nogil:
    cdef Pooling shape
    memset(&shape, 0, sizeof(shape))
    shape.kernels, shape.batch, shape.bags.width = kernels, batch[0], softmax.width
    cdef Job job = new_job(&shape)
    job.softmax = softmax
    return run(softmax_range, &job, 4, True)
