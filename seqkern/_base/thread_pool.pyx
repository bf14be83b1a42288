"""Supplies the threads of a build without OpenMP.

A caller hires idle workers, and starts more if there are too few. So any number of callers can have
teams at once, and all of a team's threads run at the same time.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from seqkern._base.arena cimport CACHE_LINE
from seqkern._base.platform cimport (
    seconds_now,
    shared_read,
    shared_replace,
    shared_write,
    spin_pause,
    yield_cpu,
)


cdef extern from "seqkern/_base/threads.h" nogil:
    ctypedef struct Bell:  # a lock, and a condition to wait on
        pass

    void make_bell(Bell* bell)
    void lock_bell(Bell* bell)
    void unlock_bell(Bell* bell)
    void wait_for_bell(Bell* bell)
    void ring_bell(Bell* bell)
    bint start_thread(void* (*run)(void*) noexcept nogil, void* argument)
    int count_cores()

# A few microseconds. After that a waiting thread lets others have its core.
cdef int SPINS_BEFORE_YIELD = 200
# Waking takes tens of microseconds, so a thread stays awake through the Python between two calls.
cdef double SECONDS_AWAKE = 5e-4

# A worker's states.
cdef enum:
    UNBORN  # it has no thread yet
    IDLE
    HIRED  # by one caller, who alone may now write its task
    WORKING
    FINISHED  # and its caller has yet to see that

cdef struct Worker:
    int64_t state
    PoolTask task
    void* job
    int index
    int count
    Worker* teammate  # the next that the same caller hired
    Bell bell
    char gap[2 * CACHE_LINE]  # Apple's cache lines are twice as long

cdef Worker workers[LARGEST_TEAM - 1]


def forget_workers() -> None:
    """Reset every worker in a forked child, which has none of their threads."""
    cdef int i
    for i in range(LARGEST_TEAM - 1):
        if workers[i].state != UNBORN:
            memset(&workers[i], 0, sizeof(Worker))


cdef int usable_cores() noexcept nogil:
    return count_cores()


cdef void announce(Worker* worker, int64_t state) noexcept nogil:
    """Set a worker's state, and wake whoever waits for it."""
    lock_bell(&worker.bell)
    shared_write(&worker.state, state)
    unlock_bell(&worker.bell)
    ring_bell(&worker.bell)


cdef void wait_for(Worker* worker, int64_t state) noexcept nogil:
    """Wait until a worker is in that state: first spin, then yield, then sleep."""
    for _ in range(SPINS_BEFORE_YIELD):
        if shared_read(&worker.state) == state:
            return
        spin_pause()
    cdef double bedtime = seconds_now() + SECONDS_AWAKE
    while seconds_now() < bedtime:
        if shared_read(&worker.state) == state:
            return
        yield_cpu()
    lock_bell(&worker.bell)
    while shared_read(&worker.state) != state:
        wait_for_bell(&worker.bell)
    unlock_bell(&worker.bell)


cdef void* serve(void* argument) noexcept nogil:
    """Run a worker's tasks for ever. This is the body of its thread."""
    cdef Worker* worker = <Worker*>argument
    while True:
        wait_for(worker, WORKING)
        worker.task(worker.job, worker.index, worker.count)
        announce(worker, FINISHED)


cdef Worker* hire(int wanted, int* count) noexcept nogil:
    """Claim up to `wanted` workers, set `count`, and return them as a linked list.

    There are fewer if no more threads will start.
    """
    cdef Worker* first = NULL
    cdef Worker* worker
    cdef int64_t state
    cdef int i
    count[0] = 0
    for i in range(LARGEST_TEAM - 1):
        if count[0] == wanted:
            break
        worker = &workers[i]
        state = shared_read(&worker.state)
        if state > IDLE or not shared_replace(&worker.state, state, HIRED):
            continue
        if state == UNBORN:
            make_bell(&worker.bell)
            if not start_thread(serve, worker):
                shared_write(&worker.state, UNBORN)
                break
        count[0] += 1
        worker.index, worker.teammate, first = count[0], first, worker
    return first


cdef void run_on_pool(PoolTask task, void* job, int size) noexcept nogil:
    """Run `task` on up to `size` threads at once, of which the caller is number 0."""
    cdef int hired
    cdef Worker* first = hire(size - 1, &hired)
    cdef Worker* worker = first
    while worker:
        worker.task, worker.job, worker.count = task, job, 1 + hired
        announce(worker, WORKING)
        worker = worker.teammate
    task(job, 0, 1 + hired)
    while first:
        wait_for(first, FINISHED)
        worker, first = first, first.teammate
        shared_write(&worker.state, IDLE)
