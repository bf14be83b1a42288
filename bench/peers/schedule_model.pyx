"""Plays the real scheduler against a clock, for more threads than the machine has."""

from libc.stdint cimport int64_t

from seqkern._base.arena cimport Arena, allocate, release, reserve
from seqkern._engine.ragged.batch cimport Batch, ragged_batch
from seqkern._engine.rnn.schedule cimport (
    Plan,
    Queue,
    begin_plan,
    fill_queue,
    lanes_per_share,
    lay_out_plan,
    lay_out_queue,
    plan_block,
)


def finish_times(const int64_t[::1] offsets, Py_ssize_t longest, int threads):
    """When each thread is done, if every row takes one tick."""
    cdef Batch batch = ragged_batch(&offsets[0], len(offsets) - 1, longest)
    cdef Py_ssize_t lanes = lanes_per_share(&batch, threads, 4)
    cdef Arena arena = Arena(NULL, 0)
    cdef Queue queue
    cdef Plan sizing
    cdef Plan* plans
    for real in (False, True):
        plans = <Plan*>reserve(&arena, threads * sizeof(Plan))
        lay_out_queue(&queue, &arena, &batch)
        for i in range(threads):
            lay_out_plan(&plans[i] if real else &sizing, &arena, lanes, max(lanes, 64))
        if not real and not allocate(&arena):
            raise MemoryError()
    fill_queue(&queue, False, True)
    clocks, running = [0] * threads, set(range(threads))
    for i in range(threads):
        begin_plan(&plans[i], &queue, i, threads)
    while running:
        i = min(running, key=clocks.__getitem__)
        if plan_block(&plans[i]):
            clocks[i] += plans[i].visits
        else:
            running.remove(i)
    release(&arena)
    return clocks
