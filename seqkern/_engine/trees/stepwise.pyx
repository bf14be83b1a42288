"""Shares items out among a team, which can pause for Ctrl-C even if one item takes seconds."""

from libc.stdint cimport int64_t, uint64_t

from seqkern._base.arena cimport CACHE_LINE, Arena, allocate, release, reserve, round_up
from seqkern._base.parallel cimport Thread, chunk_size, must_return, run_team, team_size
from seqkern._base.platform cimport flush_tiny_results, set_float_mode, shared_add
from seqkern._base.signals cimport poll_signals
from seqkern._base.status cimport DONE, OUT_OF_MEMORY

# An item is reckoned to take the usual time, but at least this fraction of the longest. So even on
# slow items, a thread looks at the clock every tenth of a second.
cdef double SLOWEST_FRACTION = 1e-3

# One thread's place, from which it resumes after a pause. Its scratch memory follows.
cdef struct Worker:
    Py_ssize_t item
    Py_ssize_t stop  # of its chunk of items
    Py_ssize_t step

cdef struct Job:
    Work work
    double step_nanoseconds
    Py_ssize_t chunk
    char* workers
    Py_ssize_t worker_bytes
    int worker_count
    char gap[CACHE_LINE]
    int64_t next_item


cdef bint take_steps(Job* job, Worker* w, Thread* thread) noexcept nogil:
    """Work until no item is left. Returns False if it had to pause."""
    while True:
        if w.item >= w.stop:
            w.item = shared_add(&job.next_item, job.chunk)
            w.stop = min(w.item + job.chunk, job.work.items)
            if w.item >= w.stop:
                return True
        job.work.step(job.work.job, w.item, w.step, <char*>w + <int>CACHE_LINE)
        w.step += 1
        if w.step == job.work.steps:
            w.item, w.step = w.item + 1, 0
        if must_return(thread, job.step_nanoseconds):
            return False


cdef void run_workers(void* task, Thread* thread) noexcept nogil:
    """Run this thread's worker, and those of any threads that a resumed team lacks."""
    cdef Job* job = <Job*>task
    cdef uint64_t mode = flush_tiny_results()
    cdef int index = thread.index
    while index < job.worker_count and take_steps(
        job, <Worker*>(job.workers + index * job.worker_bytes), thread
    ):
        index += thread.count
    set_float_mode(mode)


cdef Status run_work(Work work) noexcept nogil:
    """Run every step of every item, on as many threads as pay."""
    cdef double each = max(work.usual_nanoseconds, SLOWEST_FRACTION * work.most_nanoseconds)
    cdef Arena arena = Arena(NULL, 0)
    cdef Job job
    cdef int i
    if work.items == 0 or work.steps == 0:
        return DONE
    job.work, job.step_nanoseconds, job.chunk = work, each / work.steps, chunk_size(each)
    job.worker_count = team_size(work.items * work.usual_nanoseconds, work.items)
    job.worker_bytes = CACHE_LINE + round_up(work.scratch_bytes, CACHE_LINE)
    reserve(&arena, job.worker_count * job.worker_bytes)
    if not allocate(&arena):
        return OUT_OF_MEMORY
    job.workers, job.next_item = reserve(&arena, 0), 0
    for i in range(job.worker_count):
        (<Worker*>(job.workers + i * job.worker_bytes))[0] = Worker(item=0, stop=0, step=0)
    cdef Status status = run_team(run_workers, &job, job.worker_count, False, True)
    release(&arena)
    return poll_signals() if status == DONE else status
