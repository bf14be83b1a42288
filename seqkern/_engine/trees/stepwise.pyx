"""Shares items out among threads, and hears Ctrl-C even if one item takes seconds."""

from libc.stdint cimport uint64_t

from seqkern._base.arena cimport CACHE_LINE, Arena, allocate, release, reserve, round_up
from seqkern._base.parallel cimport run_chunks, run_interruptible_chunks, team_size
from seqkern._base.platform cimport FLUSH_TINY_RESULTS, flush_tiny_results, set_float_mode
from seqkern._base.signals cimport poll_signals
from seqkern._base.status cimport DONE, OUT_OF_MEMORY

# An item that may take longer than this pauses between its steps. It leaves room for an estimate
# that is several times too low.
cdef double LONGEST_UNBROKEN = 5e7
# A chunk is sized for 25 microseconds of usual items. With slow ones it may take this many times
# as long.
cdef double MOST_OVERRUN = 1000

cdef struct Run:
    Work work
    char* scratch
    # For take_one_step():
    Py_ssize_t first_item
    Py_ssize_t step


cdef void take_all_steps(void* task, Py_ssize_t first, Py_ssize_t stop, int thread) noexcept nogil:
    cdef const Run* run = <const Run*>task
    cdef Py_ssize_t item, step
    for item in range(first, stop):
        for step in range(run.work.steps):
            run.work.step(run.work.job, item, step, run.scratch + thread * run.work.scratch_bytes)


cdef void take_one_step(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    cdef const Run* run = <const Run*>task
    cdef uint64_t mode = flush_tiny_results()
    cdef Py_ssize_t i
    for i in range(first, stop):
        run.work.step(run.work.job, run.first_item + i, run.step,
                      run.scratch + i * run.work.scratch_bytes)
    set_float_mode(mode)


cdef Status run_in_waves(Run* run, int threads) noexcept nogil:
    """One item a thread, all a step at a time."""
    cdef Py_ssize_t count, step
    cdef Status status
    run.first_item = 0
    while run.first_item < run.work.items:
        count = min(threads, run.work.items - run.first_item)
        for step in range(run.work.steps):
            run.step = step
            run_chunks(take_one_step, run, count, 1, count)
            status = poll_signals()
            if status != DONE:
                return status
        run.first_item += count
    return DONE


cdef Status run_work(Work work) noexcept nogil:
    cdef int threads = team_size(work.items * work.usual_nanoseconds, work.items)
    cdef Arena arena = Arena(NULL, 0)
    cdef Status status
    cdef Run run
    if work.items == 0:
        return DONE
    work.scratch_bytes = round_up(work.scratch_bytes, CACHE_LINE)
    reserve(&arena, threads * work.scratch_bytes)
    if not allocate(&arena):
        return OUT_OF_MEMORY
    run.work, run.scratch = work, reserve(&arena, 0)
    if work.most_nanoseconds > LONGEST_UNBROKEN and work.steps > 1:
        status = run_in_waves(&run, threads)
    else:
        status = run_interruptible_chunks(
            take_all_steps, &run, work.items,
            max(work.usual_nanoseconds, work.most_nanoseconds / MOST_OVERRUN), threads,
            FLUSH_TINY_RESULTS,
        )
    release(&arena)
    return poll_signals() if status == DONE else status
