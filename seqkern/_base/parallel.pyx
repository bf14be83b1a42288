"""Sizes teams and runs parallel regions, on OpenMP or else on seqkern's own pool.

Every thread works under the caller's floating-point mode. A long job leaves its region ten times a
second, so that signal handlers can run, and then resumes. Where a host pool is in use, that
supplies the threads instead.
"""

from cython.parallel cimport parallel, prange
from libc.math cimport INFINITY

from seqkern._base.host_pool cimport host_pool, run_on_host
from seqkern._base.platform cimport (
    get_float_mode,
    seconds_now,
    set_float_mode,
    shared_add,
    shared_write,
    spin_pause,
    yield_cpu,
)
from seqkern._base.signals cimport POLL_SECONDS, handles_signals, run_handlers
from seqkern._base.status cimport DONE, RAISED
from seqkern._base.thread_pool cimport LARGEST_TEAM, run_on_pool, usable_cores


cdef extern from "seqkern/_base/openmp.h" nogil:
    const bint HAS_OPENMP
    int omp_get_max_threads()
    int omp_get_num_procs()
    int omp_get_num_threads()
    int omp_get_thread_num()
    bint release_openmp_pool()
    int threads_that_fit(int count)
    int64_t cpu_nanoseconds()

# Waking a sleeping thread takes tens of microseconds, so each must get at least this much work.
cdef double NANOSECONDS_PER_THREAD = 25e3
# A host keeps its threads spinning between the steps of its work, so they start much sooner.
cdef double NANOSECONDS_PER_HOST_THREAD = 4e3
# Tens of microseconds. A thread later than that has probably lost its core.
cdef int SPINS_BEFORE_YIELD = 2000
MOST_THREADS = LARGEST_TEAM
# OpenMP's threads spin for each other, so a team that shares its cores, say with NumPy's idle BLAS
# threads, loses a time slice or two in every region. Once teams have lost this much against serial
# work, calls run alone for a while: long enough that trying again costs a few percent.
cdef double TOLERATED_LOSS = 0.01
cdef double SECONDS_ALONE = 0.3
# A lockstep team that shares its cores loses that at every barrier. It disbands once a thread has
# stalled for half its time, and for longer than waking a thread can take.
cdef double TOLERATED_STALL = 3e-4
# No lockstep team then forms for this multiple of the time lost, so trying again costs about 5%.
cdef double LOCKSTEP_REST = 20

# All callers share these. The times are in nanoseconds, so that they can be read atomically.
cdef int64_t recent_loss = 0, alone_until = 0, no_lockstep_until = 0
cdef int64_t teams = 0, lockstep_teams = 0, disbanded_teams = 0

cdef int chosen_threads = 0
cdef int default_cap = 0
cdef int pool_default = LARGEST_TEAM  # in place of OpenMP's setting
cdef bint teams_work = True  # false once a fork may have broken OpenMP's pool


cdef inline double read_seconds(const int64_t* nanoseconds) noexcept nogil:
    return 1e-9 * shared_read(nanoseconds)


cdef inline void write_seconds(int64_t* nanoseconds, double seconds) noexcept nogil:
    shared_write(nanoseconds, <int64_t>(1e9 * seconds))


def has_openmp() -> bool:
    return HAS_OPENMP


def get_threads() -> int:
    return thread_limit()


def set_threads(int count) -> None:
    """Fix the most threads a call may use; 0 restores the default."""
    global chosen_threads
    chosen_threads = count
    write_seconds(&recent_loss, 0)
    write_seconds(&alone_until, 0)
    write_seconds(&no_lockstep_until, 0)


def cap_default(int count) -> None:
    """Keep the default within `count` and the CPU affinity; 0 lifts both limits."""
    global default_cap
    default_cap = count


def set_pool_default(int count) -> None:
    """Set the default number of threads for a build without OpenMP."""
    global pool_default
    pool_default = count


def release_pool() -> bool:
    """End this thread's idle OpenMP workers. False if the runtime cannot."""
    # Ending a pool that a fork has emptied would wait for ever.
    return teams_work and release_openmp_pool()


def forbid_teams() -> None:
    """Never enter OpenMP again, since a fork may have left its pool without threads."""
    global teams_work
    if HAS_OPENMP:  # seqkern's own pool starts afresh
        teams_work = False


cdef int64_t take_count(int64_t* counter) noexcept:
    cdef int64_t count = shared_read(counter)
    shared_add(counter, -count)
    return count


def take_counts() -> dict:
    """Return and reset the counts of teams of several threads, which no result shows."""
    return {"teams": take_count(&teams), "lockstep": take_count(&lockstep_teams),
            "disbanded": take_count(&disbanded_teams)}


cdef int thread_limit() noexcept nogil:
    """Return the most threads that a call from this thread may use."""
    if host_pool():
        return host_pool().threads
    if not teams_work:
        return 1
    if chosen_threads:
        return chosen_threads
    cdef int asked = omp_get_max_threads() if HAS_OPENMP else pool_default
    if default_cap:
        return min(asked, omp_get_num_procs() if HAS_OPENMP else usable_cores(), default_cap)
    return min(asked, <int>LARGEST_TEAM)


cdef int team_size(double nanoseconds, Py_ssize_t parts) noexcept nogil:
    """Return the threads worth using for about that much serial work, at most `parts`."""
    cdef double each = NANOSECONDS_PER_HOST_THREAD if host_pool() else NANOSECONDS_PER_THREAD
    cdef double worthwhile = min(nanoseconds / each, <double>parts)
    return 1 if worthwhile < 2 else <int>min(worthwhile, <double>thread_limit())


cdef int threads_now(int size) noexcept nogil:
    """Return `size`, or fewer if the cores are contended or memory is short."""
    if size == 1 or host_pool():
        return size
    if not teams_work or not chosen_threads and seconds_now() < read_seconds(&alone_until):
        return 1
    return threads_that_fit(size)


# What the threads of a region have in common, whatever their job.
cdef struct Region:
    uint64_t float_mode
    double start
    int64_t work_nanoseconds
    int size


cdef inline Region open_region() noexcept nogil:
    return Region(float_mode=get_float_mode(), start=seconds_now(),
                  work_nanoseconds=0, size=1)


cdef inline uint64_t enter(Region* region, int index, int count) noexcept nogil:
    """Give this thread the region's floating-point mode, and start timing its work.

    Returns the thread's own mode, which other users of the OpenMP pool expect to find.
    """
    cdef uint64_t mode = get_float_mode()
    set_float_mode(region.float_mode)
    shared_add(&region.work_nanoseconds, -cpu_nanoseconds())
    if index == 0:
        region.size = count
    return mode


cdef inline void leave(Region* region, uint64_t mode) noexcept nogil:
    shared_add(&region.work_nanoseconds, cpu_nanoseconds())
    set_float_mode(mode)


cdef void close_region(const Region* region) noexcept nogil:
    """Add up the time lost against serial work. If it is too much, run alone for a while."""
    shared_add(&teams, region.size > 1)
    if host_pool():  # it gives the work of a late thread to another, so no time was lost
        return
    cdef double now = seconds_now()
    cdef double loss = read_seconds(&recent_loss) + now - region.start
    loss = max(0, loss - 1e-9 * region.work_nanoseconds)
    if loss > TOLERATED_LOSS:
        write_seconds(&alone_until, now + SECONDS_ALONE)
        # Most of the loss is remembered, so that the next try gives up at its first bad region.
        loss = 0.9 * TOLERATED_LOSS
    write_seconds(&recent_loss, loss)


cdef bint look_at_clock(Thread* thread) noexcept nogil:
    """Begin a pause for signals if one is due. True if this thread must return at once.

    A lockstep team pauses later, after its next barrier.
    """
    cdef Team* team = thread.team
    thread.unclocked_nanoseconds = 0
    if team.pause_time == 0:  # a lone thread reads the clock only once its call proves long
        team.pause_time = seconds_now() + POLL_SECONDS
    if team.pause_time == INFINITY or seconds_now() < team.pause_time:
        return False
    if not team.lockstep or thread.count == 1:
        shared_write(&team.paused, True)
        return True
    if thread.index == 0 and not team.pause_barrier:
        shared_write(&team.pause_barrier, thread.barriers + 1)
    return False


cdef inline bint all_arrived(const Thread* thread) noexcept nogil:
    return shared_read(&thread.team.arrivals) >= thread.barriers * thread.count


cdef void barrier(Thread* thread) noexcept nogil:
    """Wait for the rest of a lockstep team, and disband it if it has stalled too much.

    OpenMP's own barrier would make a system call each time.
    """
    cdef Team* team = thread.team
    cdef double began
    cdef int spins = 0
    thread.barriers += 1
    if thread.stalled_seconds > TOLERATED_STALL and not shared_read(&team.disband_barrier):
        if 2 * thread.stalled_seconds > seconds_now() - team.start:
            shared_write(&team.disband_barrier, thread.barriers)
    shared_add(&team.arrivals, 1)
    while spins < SPINS_BEFORE_YIELD and not all_arrived(thread):
        spins += 1
        spin_pause()
    if spins == SPINS_BEFORE_YIELD:
        began = seconds_now()
        while not all_arrived(thread):
            yield_cpu()
        # The spinning was lost too, and on a crowded core it is about as long as the rest.
        thread.stalled_seconds += 2 * (seconds_now() - began)
    if shared_read(&team.disband_barrier) == thread.barriers:
        thread.dismissed, thread.count = thread.index > 0, 1


cdef inline void run_thread(
    TeamTask task, void* job, Team* team, int index, int count
) noexcept nogil:
    cdef Thread thread = Thread(team=team, index=index, count=count, dismissed=False, barriers=0,
                                stalled_seconds=0, unclocked_nanoseconds=0)
    task(job, &thread)


# What a thread needs to join a team, behind the one pointer that a pool passes on.
cdef struct Joining:
    TeamTask task
    void* job
    Team* team
    Region* region


cdef void join_hosted_team(void* argument, int index, int count) noexcept nogil:
    cdef const Joining* joining = <const Joining*>argument
    run_thread(joining.task, joining.job, joining.team, index, count)


cdef void join_team(void* argument, int index, int count) noexcept nogil:
    cdef Region* region = (<Joining*>argument).region
    cdef uint64_t mode = enter(region, index, count)
    join_hosted_team(argument, index, count)
    leave(region, mode)


cdef int run_region(TeamTask task, void* job, Team* team, int size) noexcept nogil:
    """Run `task` in one parallel region. Returns how many threads were at work in the end."""
    cdef Region region = open_region()
    cdef Joining joining = Joining(task=task, job=job, team=team, region=&region)
    team.start = region.start
    if team.pause_time != INFINITY:
        team.pause_time = region.start + POLL_SECONDS
    if host_pool():
        region.size = run_on_host(join_hosted_team, &joining, size, team.lockstep)
    elif HAS_OPENMP:
        with parallel(num_threads=size):
            join_team(&joining, omp_get_thread_num(), omp_get_num_threads())
    else:
        run_on_pool(join_team, &joining, size)
    close_region(&region)
    shared_add(&lockstep_teams, team.lockstep and region.size > 1)
    if not team.disband_barrier:
        return region.size
    shared_add(&disbanded_teams, 1)
    cdef double now = seconds_now()
    write_seconds(&no_lockstep_until, now + LOCKSTEP_REST * min(now - region.start, TOLERATED_LOSS))
    return 1


cdef Status run_team(
    TeamTask task, void* job, int size, bint lockstep, bint interruptible
) noexcept nogil:
    """Run `task` on up to `size` threads, and again after each time that must_return() paused it.

    A lockstep team never grows between those runs, so each of its threads has kept up.
    """
    cdef Team team
    cdef int count
    if lockstep and seconds_now() < read_seconds(&no_lockstep_until):
        size = 1
    while True:
        team.lockstep = lockstep
        team.paused = team.pause_barrier = team.disband_barrier = team.arrivals = 0
        team.pause_time = 0 if interruptible and handles_signals() else INFINITY
        count = threads_now(size)
        if count == 1:
            run_thread(task, job, &team, 0, 1)
        else:
            count = run_region(task, job, &team, count)
        if not team.paused and not team.pause_barrier:
            return DONE
        if run_handlers() != DONE:
            return RAISED
        size = count if lockstep else size


cdef enum:
    MOST_PORTIONS = 64  # larger teams share them, which keeps the search for work short

# The range of items that one thread takes first, a chunk at a time.
cdef struct Portion:
    int64_t next
    int64_t stop
    char gap[CACHE_LINE]

# A task on a range of items, which threads take in chunks of `size`.
cdef struct Chunks:
    ChunkTask task
    void* job
    Py_ssize_t size
    uint64_t float_flags
    Region* region
    int portion_count
    Portion portions[MOST_PORTIONS]


cdef void divide(
    Chunks* chunks, ChunkTask task, void* job, Py_ssize_t count, Py_ssize_t size, int threads
) noexcept nogil:
    """Cut [0, count) into chunks of `size`, and deal them evenly into the threads' portions."""
    cdef Py_ssize_t total = (count + size - 1) // size
    cdef int parts = min(threads, MOST_PORTIONS), i
    chunks.task, chunks.job, chunks.size, chunks.portion_count = task, job, size, parts
    for i in range(parts):
        chunks.portions[i].next = total * i // parts * size
        chunks.portions[i].stop = min(count, total * (i + 1) // parts * size)


cdef void take_chunks(Chunks* chunks, int index, Thread* pausable) noexcept nogil:
    """Take chunks until none is left, or until a `pausable` thread has to return.

    Each thread begins on its own portion, where an earlier pass left lines in its cache.
    """
    cdef int64_t first
    cdef Portion* portion
    cdef int i
    for i in range(chunks.portion_count):
        portion = &chunks.portions[(index + i) % chunks.portion_count]
        while shared_read(&portion.next) < portion.stop:
            first = shared_add(&portion.next, chunks.size)
            if first < portion.stop:
                chunks.task(chunks.job, first, min(portion.stop, first + chunks.size), index)
            if pausable and look_at_clock(pausable):
                return


cdef void join_chunks(void* argument, int index, int count) noexcept nogil:
    cdef Chunks* chunks = <Chunks*>argument
    cdef uint64_t mode = enter(chunks.region, index, count)
    take_chunks(chunks, index, NULL)
    leave(chunks.region, mode)


cdef void join_hosted_chunks(void* chunks, int index, int _count) noexcept nogil:
    take_chunks(<Chunks*>chunks, index, NULL)


cdef void share_chunks(Chunks* chunks, int size) noexcept nogil:
    """Run all the chunks in one parallel region of up to `size` threads."""
    cdef Region region = open_region()
    cdef int thread
    chunks.region = &region
    if host_pool():
        region.size = run_on_host(join_hosted_chunks, chunks, size, False)
    elif HAS_OPENMP:
        for thread in prange(size, num_threads=size, schedule="static", chunksize=1):
            join_chunks(chunks, thread, omp_get_num_threads())
    else:
        run_on_pool(join_chunks, chunks, size)
    close_region(&region)


cdef void run_chunks(
    ChunkTask task, void* job, Py_ssize_t count, Py_ssize_t chunk, int size
) noexcept nogil:
    """Run `task` on [0, count), in ranges of `chunk` in any order, or alone in one range."""
    cdef Chunks chunks
    size = threads_now(size)
    if size > 1:
        divide(&chunks, task, job, count, chunk, size)
        share_chunks(&chunks, size)
    elif count > 0:
        task(job, 0, count, 0)


cdef Py_ssize_t chunk_size(double nanoseconds_each) noexcept nogil:
    """Give the number of items that a thread should take at a time."""
    return 1 + <Py_ssize_t>(NANOSECONDS_PER_THREAD / nanoseconds_each)


cdef void take_chunks_in_team(void* argument, Thread* thread) noexcept nogil:
    cdef uint64_t mode = get_float_mode()
    set_float_mode(mode | (<Chunks*>argument).float_flags)
    take_chunks(<Chunks*>argument, thread.index, thread)
    set_float_mode(mode)


cdef Status run_interruptible_chunks(
    ChunkTask task, void* job, Py_ssize_t count, double nanoseconds_each, int size,
    uint64_t float_flags,
) noexcept nogil:
    """Run `task` on [0, count) in a team that pauses for Ctrl-C.

    The chunks are the same for any size of team. `float_flags` are added to the floating-point
    mode. One item must take well under half a second.
    """
    cdef Chunks chunks
    divide(&chunks, task, job, count, chunk_size(nanoseconds_each), size)
    chunks.float_flags = float_flags
    return run_team(take_chunks_in_team, &chunks, size, False, count > chunks.size)
