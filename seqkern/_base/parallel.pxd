from libc.stdint cimport int64_t, uint64_t

from seqkern._base.arena cimport CACHE_LINE
from seqkern._base.platform cimport shared_read
from seqkern._base.status cimport Status

# The threads of one parallel region. What they write lies on cache lines of its own.
cdef struct Team:
    bint lockstep  # whether the threads wait for each other at barriers
    double start
    double pause_time  # when to leave the region, so that signal handlers can run
    int64_t paused  # whether a thread has left for that reason
    # A lockstep team must pause or disband as one, after the barrier with this number; 0 for never.
    int64_t pause_barrier
    int64_t disband_barrier
    char gap_before[CACHE_LINE]
    int64_t arrivals  # at all barriers so far
    char gap_after[CACHE_LINE]

# One thread of a team. Number 0 is the caller.
cdef struct Thread:
    Team* team
    int index
    int count  # may be fewer than was asked for, and falls to 1 if the team disbands
    bint dismissed  # the team disbanded, and thread 0 does this one's work
    int64_t barriers  # how many it has reached
    double stalled_seconds  # lost in long waits at them
    double unclocked_nanoseconds  # work reported since it last looked at the clock

ctypedef void (*TeamTask)(void* job, Thread* thread) noexcept nogil
ctypedef void (*ChunkTask)(void* job, Py_ssize_t first, Py_ssize_t stop, int thread) noexcept nogil

cdef enum:
    # Work between two looks at the clock, which then cost under 0.1%.
    NANOSECONDS_PER_LOOK = 100_000

cdef int thread_limit() noexcept nogil
cdef int team_size(double nanoseconds, Py_ssize_t parts) noexcept nogil
cdef Status run_team(
    TeamTask task, void* job, int size, bint lockstep, bint interruptible
) noexcept nogil
cdef void barrier(Thread* thread) noexcept nogil
cdef bint look_at_clock(Thread* thread) noexcept nogil
cdef void run_chunks(
    ChunkTask task, void* job, Py_ssize_t count, Py_ssize_t chunk, int size
) noexcept nogil
cdef Py_ssize_t chunk_size(double nanoseconds_each) noexcept nogil
cdef Status run_interruptible_chunks(
    ChunkTask task, void* job, Py_ssize_t count, double nanoseconds_each, int size,
    uint64_t float_flags,
) noexcept nogil


cdef inline bint must_return(Thread* thread, double nanoseconds) noexcept nogil:
    """Report about that much work done. True if the task must save its place and return."""
    thread.unclocked_nanoseconds += nanoseconds
    if thread.unclocked_nanoseconds > <double>NANOSECONDS_PER_LOOK and look_at_clock(thread):
        return True
    return thread.barriers and (
        thread.dismissed or 0 < shared_read(&thread.team.pause_barrier) <= thread.barriers
    )
