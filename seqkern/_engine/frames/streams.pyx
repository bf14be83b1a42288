"""Runs a plan on one frame, or on the frames of many streams, in groups that threads share."""

from seqkern._base.arena cimport CACHE_LINE, Arena, allocate, release, reserve, round_up
from seqkern._base.parallel cimport run_interruptible_chunks, team_size
from seqkern._base.platform cimport shared_read, shared_replace
from seqkern._base.signals cimport poll_signals
from seqkern._base.status cimport DONE, OUT_OF_MEMORY
from seqkern._engine.frames.steps cimport STRIP, run_steps, scratch_bytes
from seqkern._engine.ragged.by_stream cimport ByStream, find_streams, lay_out_by_stream, order_rows

# Frames that can run at once, since each is of another stream.
cdef struct Wave:
    const FramePlan* plan
    const Port* ports
    int64_t* frames
    Py_ssize_t count
    Py_ssize_t groups
    Py_ssize_t unit  # groups begin at multiples of this
    char* scratch
    Py_ssize_t scratch_bytes  # for each thread
    int64_t failure  # the least Outcome.failure of any group, or -1


cdef Status run_frame(const FramePlan* plan, const Port* ports, Outcome* outcome) noexcept nogil:
    cdef Arena arena = Arena(NULL, scratch_bytes(plan, 1))
    cdef int64_t frame = 0
    if not allocate(&arena):
        return OUT_OF_MEMORY
    outcome[0] = run_steps(plan, ports, &frame, 1, reserve(&arena, 0))
    release(&arena)
    return DONE


cdef void record_failure(Wave* wave, int64_t failure) noexcept nogil:
    """Keep the least failure of any group, so that the error does not depend on timing."""
    cdef int64_t known = shared_read(&wave.failure)
    while not 0 <= known <= failure and not shared_replace(&wave.failure, known, failure):
        known = shared_read(&wave.failure)


cdef void run_groups(void* job, Py_ssize_t first, Py_ssize_t stop, int thread) noexcept nogil:
    cdef Wave* wave = <Wave*>job
    cdef Py_ssize_t units = (wave.count + wave.unit - 1) // wave.unit, group, low, high
    cdef Outcome outcome
    for group in range(first, stop):
        low = group * units // wave.groups * wave.unit
        high = min(wave.count, (group + 1) * units // wave.groups * wave.unit)
        outcome = run_steps(wave.plan, wave.ports, wave.frames + low, high - low,
                            wave.scratch + thread * wave.scratch_bytes)
        if outcome.failure >= 0:
            record_failure(wave, outcome.failure)


cdef Status run_wave(Wave* wave, int most_threads) noexcept nogil:
    """Run a wave, cut into groups of about equal size, with equally many for each thread."""
    cdef double nanoseconds = wave.count * wave.plan.nanoseconds
    cdef Py_ssize_t largest = wave.plan.largest_group
    cdef int threads = min(most_threads, team_size(nanoseconds, wave.count))
    wave.groups = min(wave.count, round_up((wave.count + largest - 1) // largest, threads))
    # Whole strips are quicker, unless they are too few to share out evenly.
    cdef Py_ssize_t strips = (wave.count + STRIP - 1) // STRIP
    wave.unit = 1
    if largest % STRIP == 0 and (strips % threads == 0 or strips > 4 * threads):
        wave.unit, wave.groups = STRIP, min(wave.groups, strips)
    return run_interruptible_chunks(
        run_groups, wave, wave.groups, nanoseconds / wave.groups, threads, 0
    )


cdef Status run_waves(
    Wave* wave, const ByStream* by_stream, int64_t* live, int threads
) noexcept nogil:
    """Run every stream's first frame, then the second of those that have one, and so on."""
    cdef Py_ssize_t count = by_stream.count, taken = 0, place, i
    cdef Status status = DONE
    for i in range(count):
        live[i] = i
    while count and status == DONE and wave.failure < 0:
        wave.count, count = count, 0
        for i in range(wave.count):
            place = by_stream.offsets[live[i]] + taken
            wave.frames[i] = by_stream.row_order[place]
            if place + 1 < by_stream.offsets[live[i] + 1]:
                live[count] = live[i]
                count += 1
        status = run_wave(wave, threads)
        if count and status == DONE:
            status = poll_signals()
        taken += 1
    return status


cdef Status run_frames(
    const FramePlan* plan, const Port* ports, const int64_t* streams, Py_ssize_t frames,
    int64_t* failure,
) noexcept nogil:
    """Run frame k on stream streams[k], each stream's in order. `failure` is as an Outcome's."""
    cdef int threads = team_size(frames * plan.nanoseconds, frames), attempt
    cdef Arena arena = Arena(NULL, 0)
    cdef ByStream by_stream
    cdef Wave wave
    cdef int64_t* live
    wave.plan, wave.ports, wave.failure = plan, ports, -1
    wave.scratch_bytes = round_up(scratch_bytes(plan, min(frames, plan.largest_group)), CACHE_LINE)
    for attempt in range(2):  # first with no memory, to learn the size
        lay_out_by_stream(&by_stream, &arena, frames)
        wave.frames = <int64_t*>reserve(&arena, frames * sizeof(int64_t))
        live = <int64_t*>reserve(&arena, frames * sizeof(int64_t))
        wave.scratch = reserve(&arena, threads * wave.scratch_bytes)
        if attempt == 0 and not allocate(&arena):
            return OUT_OF_MEMORY
    find_streams(&by_stream, streams, frames)
    order_rows(&by_stream, frames, False)
    cdef Status status = run_waves(&wave, &by_stream, live, threads)
    failure[0] = wave.failure
    release(&arena)
    return status
