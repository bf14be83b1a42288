from libc.stdint cimport int64_t, uint64_t

from seqkern._loops.memory cimport Status

# Threads that run one job together. Member 0 is the caller.
cdef struct Team:
    int64_t stopped  # by a signal handler's exception, which is then pending
    int64_t finished
    int64_t arrivals
    int64_t last_meeting  # the one after which a stopped team leaves together
    uint64_t float_mode  # the caller's, for signal handlers to run under
    double next_poll
    double unpolled_work

cdef struct Member:
    Team* team
    int index
    int count  # may be fewer than was asked for
    int64_t meetings

ctypedef void (*MemberTask)(void* job, Member* me) noexcept nogil
ctypedef void (*ChunkTask)(void* job, Py_ssize_t first, Py_ssize_t stop, int thread) noexcept nogil

cdef int thread_limit() noexcept nogil
cdef int team_size(double nanoseconds, Py_ssize_t parts) noexcept nogil
cdef Status run_team(MemberTask task, void* job, int size) noexcept nogil
cdef bint keep_going(Member* me, double nanoseconds) noexcept nogil
cdef void meet(Member* me) noexcept nogil
cdef bint keep_going_together(Member* me, double nanoseconds) noexcept nogil
cdef void meet_at_last(Member* me) noexcept nogil
cdef Status run_watched_chunks(
    ChunkTask task, void* job, Py_ssize_t count, double nanoseconds_each, int size
) noexcept nogil
cdef void run_chunks(
    ChunkTask task, void* job, Py_ssize_t count, Py_ssize_t chunk, int size
) noexcept nogil
