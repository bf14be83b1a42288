"""Takes each sequence of a batch through a CRF's pass forward and its pass back.

The batch is cut into parts that do not depend on the threads. Each part counts its transitions in
a table of its own. The tables are added in order, so gradients have the same bits at any thread
count.
"""

from libc.math cimport INFINITY, NAN, isnan
from libc.string cimport memset

from seqkern._base.arena cimport CACHE_LINE, Arena, allocate, release, reserve, round_up
from seqkern._base.parallel cimport Thread, must_return, run_team, team_size
from seqkern._base.platform cimport flush_tiny_results, set_float_mode, shared_add, shared_write
from seqkern._base.status cimport DONE, OUT_OF_MEMORY
from seqkern._engine.crf cimport logspace
from seqkern._engine.numbers cimport number_at, set_number
from seqkern._engine.ragged.batch cimport length_of
from seqkern._engine.ragged.shares cimport count_positions, sequences_before
from seqkern._simd.crf_table cimport TAG_UNIT, Chain, ChainPass, CrfKernels, Scores, Shifts

# A range is the steps between two checks for Ctrl-C. This many stay in the first cache, and keep a
# float32 sum of transition counts accurate.
cdef Py_ssize_t MOST_STEPS = 64
# With thousands of tags, fewer steps already take milliseconds, so a range's time is capped too.
cdef double NANOSECONDS_PER_RANGE = 20e6
# The least work in a part, so that claiming it costs little in comparison.
cdef double NANOSECONDS_PER_PART = 10e3
# A part that counts transitions must also clear and add up a table, which this many rows repay.
cdef Py_ssize_t ROWS_PER_TABLE = 256
# All tables are kept until one thread adds them up, so their number and memory are bounded.
cdef Py_ssize_t MOST_TABLES = 128
cdef Py_ssize_t MOST_TABLE_BYTES = 128 << 20

# One thread's place in its part, from which it can resume after a pause.
cdef struct Worker:
    Py_ssize_t sequence
    Py_ssize_t stop
    Py_ssize_t step  # where the next range begins, or on the way back where it ends
    bint going_back
    double true_score  # of the labels so far, with the same shifts as the chain's total
    Chain chain
    Arena arena
    Py_ssize_t room  # steps that the arena holds
    char gap[CACHE_LINE]

# What all the threads share while they solve one Problem.
cdef struct Job:
    Problem* problem
    Scores scores
    bint spoiled  # the model has a NaN or +inf
    ChainPass forward
    ChainPass backward  # or NULL
    Py_ssize_t steps  # in one range
    double step_nanoseconds
    Py_ssize_t parts
    double* tables  # each part's transition counts, or NULL
    Worker* workers
    int worker_count
    char gap[CACHE_LINE]
    int64_t next_part
    int64_t out_of_memory


cdef double step_nanoseconds(const Problem* p) noexcept nogil:
    """Estimate the time of one step of one pass."""
    cdef double transitions = <double>p.model.tags * p.model.tags
    return 20 + (2 * transitions if p.method == LOG_SUMS else 0.3 * transitions / p.kernels.vlen)


cdef double estimate_nanoseconds(const Problem* p) noexcept nogil:
    cdef int passes = 1 + (p.marginals != NULL) + (p.transition_counts != NULL)
    return passes * step_nanoseconds(p) * count_positions(&p.batch)


cdef inline double score_at(const Problem* p, const char* scores, Py_ssize_t i) noexcept nogil:
    """Return scores[i], or 0 if there are no scores."""
    return number_at(scores, p.kernels.itemsize, i) if scores else 0


cdef inline double weight_of(const Problem* p, Py_ssize_t sequence) noexcept nogil:
    return score_at(p, p.weights, sequence) if p.weights else 1


cdef double score_path(
    const Problem* p, const Chain* chain, const int64_t* path, Py_ssize_t first, Py_ssize_t stop,
    Shifts shifts, const char* peaks,
) noexcept nogil:
    """Return a path's score over steps [first, stop), less the shifts and the peaks.

    Each term is shifted before it is added, so that large ones cancel exactly.
    """
    cdef Py_ssize_t tags = p.model.tags, t
    cdef double emitted = 0, transitions = 0
    for t in range(first, stop):
        emitted += score_at(p, chain.emissions, t * tags + path[t]) - score_at(p, peaks, t - first)
        if t:
            transitions += (score_at(p, p.model.transitions, path[t - 1] * tags + path[t])
                            - shifts.transitions)
    if first == 0:
        transitions += score_at(p, p.model.start, path[0]) - shifts.start
    if stop == chain.length:
        transitions += score_at(p, p.model.end, path[stop - 1]) - shifts.end
    return emitted + transitions


cdef bint make_room(const Job* job, Worker* w, Py_ssize_t steps) noexcept nogil:
    """Grow a worker's scratch memory to hold that many steps. False if out of memory."""
    cdef Py_ssize_t itemsize = job.problem.kernels.itemsize
    cdef Py_ssize_t row = job.scores.pitch * itemsize
    if steps <= w.room:
        return True
    release(&w.arena)
    w.arena = Arena(NULL, 0)
    w.room = min(max(steps, 2 * w.room, 4 * job.steps), job.problem.batch.longest)
    for turn in range(2):
        w.chain.states = <char*>(<size_t>reserve(&w.arena, (w.room + 1) * row) + row)
        w.chain.extras = reserve(&w.arena, w.room * row)
        w.chain.carried = reserve(&w.arena, row)
        w.chain.peaks = reserve(&w.arena, job.steps * itemsize)
        if turn == 0 and not allocate(&w.arena):
            w.room = 0
            return False
    return True


cdef bint begin_sequence(const Job* job, Worker* w) noexcept nogil:
    """Point a worker's chain at its next sequence. False if out of memory."""
    cdef const Problem* p = job.problem
    cdef Py_ssize_t row = p.batch.offsets[w.sequence]
    cdef Py_ssize_t start = row * p.model.tags * p.kernels.itemsize
    cdef Chain* chain = &w.chain
    chain.scores, chain.keeps_steps = &job.scores, job.backward != NULL
    chain.emissions, chain.length = p.emissions + start, length_of(&p.batch, w.sequence)
    chain.path = p.path + row if p.path else NULL
    chain.marginals = p.marginals + start if p.marginals else NULL
    chain.lost, chain.weight = job.spoiled and chain.length, weight_of(p, w.sequence)
    chain.log_total = w.true_score = 0
    return make_room(job, w, chain.length if chain.keeps_steps else min(chain.length, job.steps))


cdef double give_up(const Job* job, const Chain* chain) noexcept nogil:
    """Fill a lost chain's results with NaN or -1, and return its total.

    That is NaN, or -inf for a best path if no score is NaN or +inf.
    """
    cdef Problem* p = job.problem
    cdef Py_ssize_t i
    cdef bint spoiled = job.spoiled
    shared_add(&p.lost_count, 1)
    for i in range(chain.length * p.model.tags):
        spoiled |= not score_at(p, chain.emissions, i) < INFINITY
        if chain.marginals:
            set_number(chain.marginals, p.kernels.itemsize, i, NAN)
    if chain.path:
        memset(chain.path, -1, chain.length * sizeof(int64_t))
    return -INFINITY if chain.path and not spoiled else NAN


cdef void end_sequence(const Job* job, Worker* w) noexcept nogil:
    """Write the sequence's total and whether it was lost, and go on to the next."""
    cdef const Problem* p = job.problem
    cdef const Chain* chain = &w.chain
    cdef double total = 0
    if chain.lost:
        total = give_up(job, chain)
    elif chain.length and chain.path:
        total = score_path(p, chain, chain.path, 0, chain.length, Shifts(0, 0, 0), NULL)
    elif not chain.log_total < w.true_score:  # rounding can make a sure path's loss negative
        total = chain.log_total - w.true_score
    if p.totals:
        set_number(p.totals, p.kernels.itemsize, w.sequence, total)
    p.lost[w.sequence] = chain.lost
    w.sequence, w.step, w.going_back = w.sequence + 1, 0, False


cdef Py_ssize_t take_steps(const Job* job, Worker* w) noexcept nogil:
    """Take one range of steps, forward or back. Returns how many."""
    cdef const Problem* p = job.problem
    cdef Chain* chain = &w.chain
    cdef const int64_t* labels = p.labels + p.batch.offsets[w.sequence] if p.labels else NULL
    cdef Py_ssize_t first, stop, t, place
    if w.going_back:
        first, stop = (w.step - 1) // job.steps * job.steps, w.step
        job.backward(chain, first, stop)
        if labels:  # an emission's gradient is its marginal, less 1 for the true tag
            for t in range(first, stop):
                place = t * p.model.tags + labels[t]
                set_number(chain.marginals, p.kernels.itemsize, place,
                           score_at(p, chain.marginals, place) - chain.weight)
        w.step = first
    else:
        first, stop = w.step, min(w.step + job.steps, chain.length)
        job.forward(chain, first, stop)
        if labels and p.totals:
            w.true_score += score_path(
                p, chain, labels, first, stop, job.scores.shifts, chain.peaks
            )
        w.step, w.going_back = stop, stop == chain.length
    return stop - first


cdef bint begin_part(Job* job, Worker* w) noexcept nogil:
    """Claim the next part of the batch, and clear its table. False if none is left."""
    cdef const Batch* batch = &job.problem.batch
    cdef Py_ssize_t part = shared_add(&job.next_part, 1), size = job.scores.pitch * job.scores.pitch
    cdef Py_ssize_t share = (count_positions(batch) + job.parts - 1) // job.parts
    if part >= job.parts:
        return False
    w.sequence = sequences_before(batch, part * share)
    w.stop = sequences_before(batch, (part + 1) * share)
    if job.tables:
        w.chain.transition_counts = job.tables + part * size
        memset(w.chain.transition_counts, 0, size * sizeof(double))
    return True


cdef bint work(Job* job, Worker* w, Thread* thread) noexcept nogil:
    """Solve sequences until no part is left or memory runs out. False if it had to pause."""
    cdef Py_ssize_t steps
    while True:
        while w.sequence == w.stop:
            if not begin_part(job, w):
                return True
        if w.step == 0 and not begin_sequence(job, w):
            shared_write(&job.out_of_memory, True)
            return True
        steps = take_steps(job, w) if w.chain.length and not w.chain.lost else 0
        if w.chain.lost or w.step == 0 or w.going_back and not job.backward:
            end_sequence(job, w)
        if must_return(thread, (steps + 1) * job.step_nanoseconds):
            return False


cdef void run_workers(void* task, Thread* thread) noexcept nogil:
    """Do one thread's share of the job.

    A team that resumes after a pause may be smaller, so a thread also finishes the parts of those
    that are missing.
    """
    cdef Job* job = <Job*>task
    cdef int index = thread.index
    mode = flush_tiny_results()
    while index < job.worker_count and work(job, &job.workers[index], thread):
        index += thread.count
    set_float_mode(mode)


cdef void add_tables(const Job* job) noexcept nogil:
    """Add the parts' tables, in order, to the problem's transition counts."""
    cdef const Problem* p = job.problem
    cdef Py_ssize_t tags = p.model.tags, pitch = job.scores.pitch, part, i, j
    cdef double* total = job.tables
    cdef double count
    for part in range(1, job.parts):
        for i in range(tags * pitch):
            total[i] += job.tables[part * pitch * pitch + i]
    if job.spoiled:
        return
    for i in range(tags):
        for j in range(tags):
            count = total[i * pitch + j]
            if p.method == SCALED_SUMS:  # its kernels leave out this factor
                count *= score_at(p, job.scores.leaving, i * pitch + j)
            p.transition_counts[i * tags + j] += count


cdef void plan(Job* job, Problem* p) noexcept nogil:
    """Choose the passes, the steps in a range, and the numbers of parts and workers."""
    cdef const CrfKernels* kernels = &p.kernels.crf
    cdef double nanoseconds = estimate_nanoseconds(p)
    cdef Py_ssize_t transitions = p.model.tags * p.model.tags
    memset(job, 0, sizeof(Job))
    if p.method == BEST_PATH:
        job.forward, job.backward = kernels.best_forward, kernels.best_backward
    elif p.method == SCALED_SUMS:
        job.forward, job.backward = kernels.sum_forward, kernels.sum_backward
    else:
        job.forward, job.backward = logspace.sum_forward, logspace.sum_backward
    if not p.path and not p.marginals:
        job.backward = NULL
    job.problem, job.step_nanoseconds = p, step_nanoseconds(p)
    job.steps = max(1, min(MOST_STEPS, <Py_ssize_t>(NANOSECONDS_PER_RANGE / job.step_nanoseconds)))
    job.parts = <Py_ssize_t>min(nanoseconds / NANOSECONDS_PER_PART, 4.0 * p.batch.sequences)
    if p.transition_counts:
        job.parts = min(job.parts, p.batch.rows // ROWS_PER_TABLE, MOST_TABLES,
                        MOST_TABLE_BYTES // (transitions * <Py_ssize_t>sizeof(double)))
    job.parts = max(job.parts, 1)
    job.worker_count = team_size(nanoseconds, min(job.parts, p.batch.sequences))


cdef void lay_out(Job* job, Arena* arena) noexcept nogil:
    """Reserve the memory of the prepared scores, the workers and the tables."""
    cdef const Problem* p = job.problem
    cdef Scores* s = &job.scores
    s.tags, s.pitch = p.model.tags, round_up(p.model.tags, max(p.kernels.vlen, <int>TAG_UNIT))
    cdef Py_ssize_t row = s.pitch * p.kernels.itemsize
    s.leaving, s.arriving = reserve(arena, s.pitch * row), reserve(arena, s.pitch * row)
    s.start, s.end, s.ceilings = reserve(arena, row), reserve(arena, row), reserve(arena, row)
    job.workers = <Worker*>reserve(arena, job.worker_count * sizeof(Worker))
    if p.transition_counts:
        job.tables = <double*>reserve(arena, job.parts * s.pitch * s.pitch * sizeof(double))


cdef Status solve(Problem* p) noexcept nogil:
    """Compute the results by the problem's method, and mark the sequences that it loses."""
    cdef Job job
    cdef Arena arena = Arena(NULL, 0)
    cdef Py_ssize_t i
    p.lost_count = 0
    if p.batch.sequences == 0:
        return DONE
    plan(&job, p)
    lay_out(&job, &arena)
    if not allocate(&arena):
        return OUT_OF_MEMORY
    lay_out(&job, &arena)
    memset(job.workers, 0, job.worker_count * sizeof(Worker))
    p.kernels.crf.prepare(&job.scores, &p.model, p.method == SCALED_SUMS)
    cdef Shifts shifts = job.scores.shifts
    job.spoiled = isnan(shifts.transitions) or isnan(shifts.start) or isnan(shifts.end)
    cdef Status status = run_team(run_workers, &job, job.worker_count, False, True)
    if status == DONE and job.out_of_memory:
        status = OUT_OF_MEMORY
    if status == DONE and p.transition_counts:
        add_tables(&job)
    for i in range(job.worker_count):
        release(&job.workers[i].arena)
    release(&arena)
    return status


cdef void finish_gradients(const Problem* p, double* start, double* end) noexcept nogil:
    """Turn the expected counts into the transitions' gradient, by subtracting the labels' own.

    Also sum the gradients of the start and the end into `start` and `end`, which begin as zeros.
    """
    cdef Py_ssize_t tags = p.model.tags, sequence, first, stop, t, j
    cdef double weight
    for sequence in range(p.batch.sequences):
        first, stop = p.batch.offsets[sequence], p.batch.offsets[sequence + 1]
        weight = weight_of(p, sequence)
        for t in range(first + 1, stop):
            p.transition_counts[p.labels[t - 1] * tags + p.labels[t]] -= weight
        if first < stop:
            for j in range(tags):
                start[j] += score_at(p, p.marginals, first * tags + j)
                end[j] += score_at(p, p.marginals, (stop - 1) * tags + j)
