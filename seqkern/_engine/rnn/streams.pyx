"""Advances some of many stored states, each by the rows that name it."""

from seqkern._base.arena cimport Arena, allocate, release
from seqkern._base.status cimport OUT_OF_MEMORY
from seqkern._engine.ragged.batch cimport ragged_batch
from seqkern._engine.ragged.by_stream cimport ByStream, find_streams, lay_out_by_stream, order_rows
from seqkern._engine.rnn.forward cimport run_forward
from seqkern._simd.cell_table cimport MOST_STATES


cdef Status run_streams(Forward run, const int64_t* streams) noexcept nogil:
    """Advance stream streams[k] by row k, taking each stream's rows in order.

    `run` comes with each row as a sequence of its own, and with the states of all the streams.
    """
    cdef Py_ssize_t rows = run.batch.rows, longest
    cdef Arena arena = Arena(NULL, 0)
    cdef ByStream by_stream
    cdef int i
    lay_out_by_stream(&by_stream, &arena, rows)
    if not allocate(&arena):
        return OUT_OF_MEMORY
    lay_out_by_stream(&by_stream, &arena, rows)
    find_streams(&by_stream, streams, rows)
    if by_stream.count < rows:
        # Each stream is a sequence, which a layer of either direction walks in the caller's order.
        longest = order_rows(&by_stream, rows, run.layers.reverse)
        run.batch = ragged_batch(by_stream.offsets, by_stream.count, longest)
        run.batch.row_order = by_stream.row_order
    for i in range(MOST_STATES):
        run.initial[i].places = run.final[i].places = by_stream.streams
    cdef Status status = run_forward(&run)
    release(&arena)
    return status
