"""The only user of OpenMP: team sizes, parallel regions, and Ctrl-C inside them."""

from cython.parallel cimport parallel, prange

from seqkern._loops.memory cimport CACHE_LINE, DONE, INTERRUPTED
from seqkern._loops.platform cimport (
    flush_tiny_results,
    get_float_mode,
    seconds_now,
    set_float_mode,
    shared_add,
    shared_read,
    sleep_briefly,
    spin_pause,
    yield_cpu,
)


cdef extern from "seqkern/_loops/openmp.h" nogil:
    const bint HAS_OPENMP
    int omp_get_max_threads()
    int omp_get_num_procs()
    int omp_get_num_threads()
    int omp_get_thread_num()
    bint release_openmp_pool()
    int threads_that_fit(int count)
    int64_t cpu_nanoseconds()

cdef extern from "Python.h":
    unsigned long PyThread_get_thread_ident() nogil
    int PyErr_CheckSignals()  # no except clause: the error stays pending for the boundary

# Waking a sleeping thread takes tens of microseconds, so each must get at least this much work.
cdef double NANOSECONDS_PER_THREAD = 25e3
# Ctrl-C feels prompt at this interval, and waiting for the GIL (up to 5 ms) costs little.
cdef double POLL_SECONDS = 0.1
# Work between two looks at the clock, which then cost under 0.1%.
cdef double NANOSECONDS_PER_LOOK = 1e5
# Tens of microseconds. A member later than that has probably lost its core.
cdef int SPINS_BEFORE_YIELD = 2000
# OpenMP aborts the process if it cannot start a thread, so absurd counts are never asked for.
cdef int LARGEST_TEAM = 1024
MOST_THREADS = LARGEST_TEAM
# OpenMP's threads spin for each other, so a team that shares its cores, say with NumPy's idle BLAS
# threads, loses a time slice or two in every region. Once teams have lost this much against serial
# work, calls run alone for a while: long enough that trying again costs a few percent.
cdef double TOLERATED_LOSS = 0.01
cdef double SECONDS_ALONE = 0.3

cdef double recent_loss = 0  # Python threads may race on these two, which only shifts a pause
cdef double alone_until = 0
cdef int chosen_threads = 0
cdef int default_cap = 0
cdef bint teams_work = HAS_OPENMP
cdef unsigned long main_thread = 0


def has_openmp() -> bool:
    return HAS_OPENMP


def get_threads() -> int:
    return thread_limit()


def set_threads(int count) -> None:
    """Fix the most threads a call may use; 0 follows OpenMP's setting."""
    global chosen_threads
    chosen_threads = count


def cap_default(int count) -> None:
    """Keep the default within `count` and the CPU affinity; 0 lifts both limits."""
    global default_cap
    default_cap = count


def set_main_thread(unsigned long ident) -> None:
    global main_thread
    main_thread = ident


def release_pool() -> bool:
    """End this thread's idle OpenMP workers. False if the runtime cannot."""
    # Ending a pool that a fork has emptied would wait for ever.
    return teams_work and release_openmp_pool()


def forbid_teams() -> None:
    global teams_work
    teams_work = False


cdef int thread_limit() noexcept nogil:
    if not teams_work:
        return 1
    if chosen_threads:
        return chosen_threads
    if default_cap:
        return min(omp_get_max_threads(), omp_get_num_procs(), default_cap)
    return min(omp_get_max_threads(), LARGEST_TEAM)


cdef int team_size(double nanoseconds, Py_ssize_t parts) noexcept nogil:
    """Threads worth starting for about that much serial work, in at most `parts` pieces."""
    cdef double worthwhile = min(nanoseconds / NANOSECONDS_PER_THREAD, <double>parts)
    return 1 if worthwhile < 2 else <int>min(worthwhile, <double>thread_limit())


cdef int threads_now(int size) noexcept nogil:
    if size == 1 or not chosen_threads and seconds_now() < alone_until:
        return 1
    return threads_that_fit(size)


cdef void judge_region(double start, int64_t work_nanoseconds) noexcept nogil:
    global alone_until, recent_loss
    cdef double now = seconds_now()
    recent_loss = max(0, recent_loss + (now - start) - 1e-9 * work_nanoseconds)
    if recent_loss > TOLERATED_LOSS:
        alone_until, recent_loss = now + SECONDS_ALONE, 0.9 * TOLERATED_LOSS


cdef void poll_signals(Team* team) noexcept nogil:
    cdef double now = seconds_now()
    cdef uint64_t mode
    if team.next_poll == 0:
        team.next_poll = now + POLL_SECONDS
    elif now > team.next_poll and not team.stopped:
        team.next_poll = now + POLL_SECONDS
        if PyThread_get_thread_ident() == main_thread:
            mode = get_float_mode()
            set_float_mode(team.float_mode)
            with gil:
                if PyErr_CheckSignals() != 0:
                    shared_add(&team.stopped, 1)
            set_float_mode(mode)


cdef bint keep_going(Member* me, double nanoseconds) noexcept nogil:
    """Report about that much work done. False once the job is to be abandoned."""
    if me.index == 0:
        me.team.unpolled_work += nanoseconds
        if me.team.unpolled_work > NANOSECONDS_PER_LOOK:
            me.team.unpolled_work = 0
            poll_signals(me.team)
    return not shared_read(&me.team.stopped)


cdef void meet(Member* me) noexcept nogil:
    """Wait for the whole team. OpenMP's own barrier makes a system call each time."""
    cdef int spins = 0
    me.meetings += 1
    shared_add(&me.team.arrivals, 1)
    while shared_read(&me.team.arrivals) < me.meetings * me.count:
        if spins < SPINS_BEFORE_YIELD:
            spins += 1
            spin_pause()
        else:
            yield_cpu()


cdef bint keep_going_together(Member* me, double nanoseconds) noexcept nogil:
    """Meet, and give every member the same answer to keep_going(), however late it looks."""
    if not keep_going(me, nanoseconds) and me.index == 0:
        shared_add(&me.team.last_meeting, me.meetings + 1)
    meet(me)
    return shared_read(&me.team.last_meeting) != me.meetings


cdef void watch_until(Team* team, int64_t* counter, int64_t goal) noexcept nogil:
    """Only the caller can see Ctrl-C, so it keeps looking while it waits for the others."""
    # It sleeps only once a nap is short beside the wait so far.
    cdef double patience = seconds_now() + 0.005
    while shared_read(counter) < goal:
        poll_signals(team)
        if seconds_now() < patience:
            yield_cpu()
        else:
            sleep_briefly()


cdef void meet_at_last(Member* me) noexcept nogil:
    """A last meeting, for which the wait may be long."""
    if me.index or me.count == 1:
        meet(me)
    else:
        shared_add(&me.team.arrivals, 1)
        watch_until(me.team, &me.team.arrivals, (me.meetings + 1) * me.count)


cdef void serve(MemberTask task, void* job, Team* team, int64_t* work) noexcept nogil:
    cdef Member me = Member(team, omp_get_thread_num(), omp_get_num_threads(), 0)
    shared_add(work, -cpu_nanoseconds())
    task(job, &me)
    shared_add(work, cpu_nanoseconds())
    shared_add(&team.finished, 1)
    if me.index == 0:
        watch_until(team, &team.finished, me.count)


cdef Status run_team(MemberTask task, void* job, int size) noexcept nogil:
    cdef Team team = Team(0, 0, 0, 0, get_float_mode(), 0, 0)
    cdef Member alone = Member(&team, 0, 1, 0)
    cdef int64_t work = 0
    cdef double start
    size = threads_now(size)
    if size == 1:
        task(job, &alone)
    else:
        start = seconds_now()
        with parallel(num_threads=size):
            serve(task, job, &team, &work)
        judge_region(start, work)
    return INTERRUPTED if team.stopped else DONE


cdef enum:
    MOST_STRETCHES = 64  # larger teams share them, which keeps the search for work short

cdef struct Stretch:
    int64_t next
    int64_t stop
    char gap[CACHE_LINE]

cdef struct Chunks:
    ChunkTask task
    void* job
    Py_ssize_t size
    int stretch_count
    int64_t work
    Stretch stretches[MOST_STRETCHES]


cdef void take_chunks(Chunks* chunks, int thread) noexcept nogil:
    """Each thread begins on its own stretch, where an earlier pass left lines in its cache."""
    cdef int64_t began = cpu_nanoseconds(), first
    cdef Stretch* stretch
    cdef int i
    for i in range(chunks.stretch_count):
        stretch = &chunks.stretches[(thread + i) % chunks.stretch_count]
        while shared_read(&stretch.next) < stretch.stop:
            first = shared_add(&stretch.next, chunks.size)
            if first < stretch.stop:
                chunks.task(chunks.job, first, min(stretch.stop, first + chunks.size), thread)
    shared_add(&chunks.work, cpu_nanoseconds() - began)


cdef void run_chunks(
    ChunkTask task, void* job, Py_ssize_t count, Py_ssize_t chunk, int size
) noexcept nogil:
    """Cover [0, count) in ranges of `chunk`, in any order, or in one range on one thread."""
    cdef Chunks chunks
    cdef Py_ssize_t total = (count + chunk - 1) // chunk
    cdef double start
    cdef int thread, parts, i
    size = threads_now(size)
    if size == 1:
        if count > 0:
            task(job, 0, count, 0)
        return
    parts = min(size, MOST_STRETCHES)
    chunks.task, chunks.job, chunks.size = task, job, chunk
    chunks.stretch_count, chunks.work = parts, 0
    for i in range(parts):
        chunks.stretches[i].next = total * i // parts * chunk
        chunks.stretches[i].stop = min(count, total * (i + 1) // parts * chunk)
    start = seconds_now()
    for thread in prange(size, num_threads=size, schedule="static", chunksize=1):
        take_chunks(&chunks, thread)
    judge_region(start, chunks.work)


cdef struct Watched:
    ChunkTask task
    void* job
    Py_ssize_t chunk
    Team team


cdef void run_and_watch(void* job, Py_ssize_t first, Py_ssize_t stop, int thread) noexcept nogil:
    cdef Watched* watched = <Watched*>job
    cdef uint64_t mode = flush_tiny_results()
    while first < stop and not shared_read(&watched.team.stopped):
        watched.task(watched.job, first, min(stop, first + watched.chunk), thread)
        first += watched.chunk
        if thread == 0:
            poll_signals(&watched.team)
    set_float_mode(mode)


cdef Status run_watched_chunks(
    ChunkTask task, void* job, Py_ssize_t count, double nanoseconds_each, int size
) noexcept nogil:
    """As run_chunks, but Ctrl-C stops it, and subnormal results become zero.

    The chunks are the same at any team size.
    """
    cdef Py_ssize_t chunk = 1 + <Py_ssize_t>(NANOSECONDS_PER_THREAD / nanoseconds_each)
    cdef Watched watched
    watched.task, watched.job, watched.chunk = task, job, chunk
    watched.team = Team(0, 0, 0, 0, get_float_mode(), 0, 0)
    run_chunks(run_and_watch, &watched, count, chunk, size)
    return INTERRUPTED if watched.team.stopped else DONE
