"""Makes teams from the threads of a host: a program that calls seqkern from native code.

Inside such a program, OpenMP's idle threads and its own would spin on the same cores. So while a
thread has a host pool in use, its parallel regions run there and OpenMP is never entered.
"""

from libc.stdint cimport int64_t, uint64_t

from seqkern._base.platform cimport (
    get_float_mode,
    seconds_now,
    set_float_mode,
    shared_add,
    shared_read,
    shared_write,
    spin_pause,
    yield_cpu,
)


cdef extern from * nogil:
    """
    #ifdef _MSC_VER
    static __declspec(thread) const void *pool_in_use;
    #else
    static _Thread_local const void *pool_in_use;
    #endif
    """
    const void* pool_in_use

# Added to the count of arrivals once the team is complete; more than any pool has threads.
cdef int64_t CLOSED = 1 << 30
# Tens of microseconds. A first thread that is later than that has probably lost its core.
cdef int SPINS_BEFORE_YIELD = 2000
# The part of a job's serial time for which it may wait for a second thread, perhaps in vain.
cdef double PATIENCE = 1.0 / 16
# The pool that a team's own threads see, since a host's pool need not allow nested regions.
cdef HostPool ALONE = HostPool(threads=1, patience=0, context=NULL, run_all=NULL)

# A task, and the host's threads that have arrived to run it.
cdef struct Meeting:
    PoolTask task
    void* job
    uint64_t float_mode
    double patience
    int size
    int64_t arrivals
    int64_t count  # of the team; 0 until that is known


cdef HostPool* host_pool() noexcept nogil:
    """Return the pool that this thread has in use, or NULL."""
    return <HostPool*>pool_in_use


cdef HostPool* use_host_pool(HostPool* pool) noexcept nogil:
    """Run this thread's regions on `pool`. Returns the pool to put back afterwards."""
    global pool_in_use
    cdef HostPool* before = host_pool()
    pool_in_use = pool
    return before


cdef void expect_work(double nanoseconds) noexcept nogil:
    """Set how long the next job waits for more threads, from the time it would take on one."""
    if host_pool() and host_pool() != &ALONE:
        host_pool().patience = 1e-9 * PATIENCE * nanoseconds


cdef void take_part(void* argument, size_t index) noexcept nogil:
    """Run one part of the task, under the caller's floating-point mode."""
    cdef const Meeting* meeting = <const Meeting*>argument
    cdef HostPool* before = use_host_pool(&ALONE)
    cdef uint64_t mode = get_float_mode()
    set_float_mode(meeting.float_mode)
    meeting.task(meeting.job, index, meeting.count)
    set_float_mode(mode)
    use_host_pool(before)


cdef void meet(void* argument, size_t _index) noexcept nogil:
    """Form a team from the host's threads, which may be busy, and run this thread's part.

    The first to arrive waits up to `patience` seconds, then fixes the team's size. Later arrivals
    return without working.
    """
    cdef Meeting* meeting = <Meeting*>argument
    cdef int64_t place = shared_add(&meeting.arrivals, 1), spins = 0
    cdef double deadline
    if place >= CLOSED:
        return
    if place == 0:
        deadline = seconds_now() + meeting.patience
        while shared_read(&meeting.arrivals) < meeting.size and seconds_now() < deadline:
            spin_pause()
        shared_write(&meeting.count, shared_add(&meeting.arrivals, CLOSED))
    while not shared_read(&meeting.count):
        spins += 1
        if spins < SPINS_BEFORE_YIELD:
            spin_pause()
        else:
            yield_cpu()
    take_part(meeting, place)


cdef int run_on_host(PoolTask task, void* job, int size, bint together) noexcept nogil:
    """Run the parts of a task under the caller's floating-point mode, and return their count.

    Parts that must run `together` may be fewer than `size`. Others may run one after another.
    """
    cdef HostPool* pool = host_pool()
    cdef Meeting meeting = Meeting(
        task=task, job=job, float_mode=get_float_mode(), patience=pool.patience, size=size,
        arrivals=0, count=0 if together else size,
    )
    pool.run_all(pool.context, meet if together else take_part, &meeting, size)
    return meeting.count
