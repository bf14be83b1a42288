"""Runs a plan on one frame, or on the frames of many streams, in groups that threads share."""

from seqkern._base.arena cimport CACHE_LINE, Arena, allocate, release, reserve, round_up
from seqkern._base.parallel cimport run_interruptible_chunks, team_size
from seqkern._base.platform cimport shared_add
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
    int64_t failures
    Outcome* outcome  # of the first group that failed


cdef Status run_frame(const FramePlan* plan, const Port* ports, Outcome* outcome) noexcept nogil:
    cdef Arena arena = Arena(NULL, scratch_bytes(plan, 1))
    cdef int64_t frame = 0
    if not allocate(&arena):
        return OUT_OF_MEMORY
    outcome[0] = run_steps(plan, ports, &frame, 1, reserve(&arena, 0))
    release(&arena)
    return DONE


cdef void run_groups(void* job, Py_ssize_t first, Py_ssize_t stop, int thread) noexcept nogil:
    cdef Wave* wave = <Wave*>job
    cdef Py_ssize_t units = (wave.count + wave.unit - 1) // wave.unit, group, low, high
    cdef Outcome outcome
    for group in range(first, stop):
        low = group * units // wave.groups * wave.unit
        high = min(wave.count, (group + 1) * units // wave.groups * wave.unit)
        outcome = run_steps(wave.plan, wave.ports, wave.frames + low, high - low,
                            wave.scratch + thread * wave.scratch_bytes)
        if outcome.failed_step >= 0 and shared_add(&wave.failures, 1) == 0:
            wave.outcome[0] = outcome


cdef Status run_wave(Wave* wave, int most_threads) noexcept nogil:
    """Cut the wave into equal groups, as many for each thread."""
    cdef double nanoseconds = wave.count * wave.plan.nanoseconds
    cdef Py_ssize_t largest = wave.plan.largest_group
    cdef int threads = min(most_threads, team_size(nanoseconds, wave.count))
    wave.groups = min(wave.count, round_up((wave.count + largest - 1) // largest, threads))
    wave.unit = STRIP if largest % STRIP == 0 and wave.count >= STRIP * wave.groups else 1
    return run_interruptible_chunks(
        run_groups, wave, wave.groups, nanoseconds / wave.groups, threads, 0
    )


cdef Status run_waves(Wave* wave, ByStream* sorted, int threads) noexcept nogil:
    """Wave k has each stream's frame number k, if it has that many."""
    cdef int64_t* live = sorted.table  # the hash table has done its work
    cdef Py_ssize_t count = sorted.count, taken = 0, i
    cdef Status status = DONE
    for i in range(count):
        live[i] = i
    while count and status == DONE and not wave.failures:
        wave.count, count = count, 0
        for i in range(wave.count):
            wave.frames[i] = sorted.row_order[sorted.offsets[live[i]] + taken]
            if sorted.offsets[live[i]] + taken + 1 < sorted.offsets[live[i] + 1]:
                live[count] = live[i]
                count += 1
        status = run_wave(wave, threads)
        if count and status == DONE:
            status = poll_signals()
        taken += 1
    return status


cdef Status run_frames(
    const FramePlan* plan, const Port* ports, const int64_t* streams, Py_ssize_t frames,
    Outcome* outcome,
) noexcept nogil:
    """Frame k is of stream streams[k]. A stream's frames run in their order."""
    cdef int threads = team_size(frames * plan.nanoseconds, frames), attempt
    cdef Arena arena = Arena(NULL, 0)
    cdef ByStream sorted
    cdef Wave wave
    wave.plan, wave.ports, wave.failures, wave.outcome = plan, ports, 0, outcome
    wave.scratch_bytes = round_up(scratch_bytes(plan, min(frames, plan.largest_group)), CACHE_LINE)
    outcome.failed_step = -1
    for attempt in range(2):  # first with no memory, to learn the size
        lay_out_by_stream(&sorted, &arena, frames)
        wave.frames = <int64_t*>reserve(&arena, frames * sizeof(int64_t))
        wave.scratch = reserve(&arena, threads * wave.scratch_bytes)
        if attempt == 0 and not allocate(&arena):
            return OUT_OF_MEMORY
    find_streams(&sorted, streams, frames)
    order_rows(&sorted, frames, False)
    cdef Status status = run_waves(&wave, &sorted, threads)
    release(&arena)
    return status
