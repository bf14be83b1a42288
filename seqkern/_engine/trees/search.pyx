"""Walks from the root: the best k classes, or a random one."""

from libc.math cimport NAN, exp, fabs, isnan, log2
from libc.string cimport memcpy, memset

from seqkern._base.arena cimport CACHE_LINE, Arena, allocate, release, reserve, round_up
from seqkern._base.parallel cimport ChunkTask, run_interruptible_chunks, team_size
from seqkern._base.platform cimport FLUSH_TINY_RESULTS
from seqkern._base.status cimport DONE, OUT_OF_MEMORY
from seqkern._engine.trees.all_classes cimport nanoseconds_per_class
from seqkern._engine.trees.bitcode cimport find_logits, nanoseconds_per_node
from seqkern._engine.trees.heap cimport (
    Candidate,
    Heap,
    insert_sorted,
    negated,
    pop,
    precedes,
    push,
    replace_first,
)
from seqkern._engine.trees.tree cimport child_of

# A visit waits for its logit, then for the softplus, then for the heap.
cdef double VISIT_NANOSECONDS = 50
# The search may cost this share of computing every class before that is done instead.
cdef double SEARCH_SHARE = 0.4
# If the search gives up on all these first samples, it gives up much sooner on the others.
cdef Py_ssize_t TRIAL_SAMPLES = 8
# Up to this k, shifting a sorted list beats a heap, whose branches are harder to predict.
cdef Py_ssize_t MOST_TO_INSERT = 128

cdef struct Job:
    Search search
    Py_ssize_t most_visits
    Py_ssize_t skipped  # samples that are searched already
    Candidate* heaps
    Py_ssize_t heap_capacity  # per thread
    const int64_t* samples
    const char* all_log_probs
    const double* uniforms


cdef inline double number_at(const Search* s, const char* array, Py_ssize_t i) noexcept nogil:
    cdef float single
    cdef double wide
    if s.classifier.kernels.itemsize == 4:
        memcpy(&single, array + 4 * i, 4)
        return single
    memcpy(&wide, array + 8 * i, 8)
    return wide


cdef inline double rounded(const Search* s, double value) noexcept nogil:
    return <float>value if s.classifier.kernels.itemsize == 4 else value


cdef inline void report(
    const Search* s, Py_ssize_t sample, Py_ssize_t rank, Candidate leaf
) noexcept nogil:
    s.labels[sample * s.k + rank] = ~leaf.vertex
    if s.classifier.kernels.itemsize == 4:
        (<float*>s.log_probs)[sample * s.k + rank] = leaf.log_prob
    else:
        (<double*>s.log_probs)[sample * s.k + rank] = leaf.log_prob


cdef void report_nan(const Search* s, Py_ssize_t sample) noexcept nogil:
    cdef Py_ssize_t rank
    for rank in range(s.k):
        report(s, sample, rank, Candidate(NAN, ~NAN_LABEL))


cdef bint unseen_nan(const Search* s, Py_ssize_t sample) noexcept nogil:
    """A tree with no node has no logit to carry a sample's NaN."""
    cdef Py_ssize_t width = s.classifier.weight.width, i
    if s.tree.classes == 1:
        for i in range(width):
            if isnan(number_at(s, s.classifier.x, sample * width + i)):
                return True
    return False


cdef void search_sample(const Job* job, Py_ssize_t sample, Heap heap) noexcept nogil:
    """No class is likelier than a node above it, so leaves leave the heap best first."""
    cdef const Search* s = &job.search
    cdef Candidate best = Candidate(0, s.tree.root)
    cdef Candidate children[2]
    cdef char costs[3][CACHE_LINE]  # a vector each: the logit, then the two bits' costs
    cdef Py_ssize_t visits = 0, rank = 0
    cdef int bit
    if unseen_nan(s, sample):
        report_nan(s, sample)
        return
    memset(costs[0], 0, CACHE_LINE)
    while True:
        if best.vertex < 0:
            report(s, sample, rank, best)
            rank += 1
            if rank == s.k:
                return
            best = pop(&heap)
            continue
        if visits == job.most_visits:
            s.labels[sample * s.k] = UNSETTLED
            return
        visits += 1
        find_logits(&s.classifier, sample, &best.vertex, &best.vertex, 1, costs[0])
        if isnan(number_at(s, costs[0], 0)):
            report_nan(s, sample)
            return
        s.classifier.kernels.trees.softplus(costs[0], 1, costs[1], costs[2], NULL)
        for bit in range(2):
            children[bit] = Candidate(rounded(s, best.log_prob - number_at(s, costs[1 + bit], 0)),
                                      child_of(&s.tree, best.vertex, bit))
        bit = precedes(children[1], children[0])
        best = children[bit]
        push(&heap, children[1 - bit])
        if precedes(heap.items[0], best):
            best = replace_first(&heap, best)


cdef void search_range(void* task, Py_ssize_t first, Py_ssize_t stop, int thread) noexcept nogil:
    cdef const Job* job = <const Job*>task
    cdef Py_ssize_t sample
    for sample in range(first, stop):
        search_sample(job, job.skipped + sample, Heap(job.heaps + thread * job.heap_capacity, 0))


cdef void select_row(const Job* job, Py_ssize_t row, Heap best) noexcept nogil:
    cdef const Search* s = &job.search
    cdef Py_ssize_t sample = job.samples[row], classes = s.tree.classes, k = s.k, label, rank
    cdef bint in_order = k <= MOST_TO_INSERT
    cdef double worst = NAN
    cdef Candidate item
    for label in range(classes):
        item = Candidate(number_at(s, job.all_log_probs, row * classes + label), ~label)
        if item.log_prob <= worst:
            continue
        if isnan(item.log_prob):
            report_nan(s, sample)
            return
        if in_order:
            insert_sorted(&best, item, k)
        elif best.size < k:
            push(&best, negated(item))
        else:
            replace_first(&best, negated(item))
        if best.size == k:
            worst = best.items[k - 1].log_prob if in_order else -best.items[0].log_prob
    for rank in range(k - 1, -1, -1):
        report(s, sample, rank, best.items[rank] if in_order else negated(pop(&best)))


cdef void select_range(void* task, Py_ssize_t first, Py_ssize_t stop, int thread) noexcept nogil:
    cdef const Job* job = <const Job*>task
    cdef Py_ssize_t row
    for row in range(first, stop):
        select_row(job, row, Heap(job.heaps + thread * job.heap_capacity, 0))


cdef Status run_with_heaps(
    ChunkTask task, Job* job, Py_ssize_t count, double nanoseconds_each, Py_ssize_t capacity
) noexcept nogil:
    cdef int threads = team_size(count * nanoseconds_each, count)
    job.heap_capacity = round_up(capacity + CACHE_LINE, CACHE_LINE)
    cdef Arena arena = Arena(NULL, threads * job.heap_capacity * sizeof(Candidate))
    if not allocate(&arena):
        return OUT_OF_MEMORY
    job.heaps = <Candidate*>reserve(&arena, 0)
    cdef Status status = run_interruptible_chunks(
        task, job, count, nanoseconds_each, threads, FLUSH_TINY_RESULTS
    )
    release(&arena)
    return status


cdef Status search_best(const Search* search) noexcept nogil:
    """Search best first, and mark the samples for which that takes too long."""
    cdef Job job
    cdef double visit = VISIT_NANOSECONDS + nanoseconds_per_node(&search.classifier)
    cdef double dense = nanoseconds_per_class(&search.classifier, search.samples)
    cdef double fewest = search.k - 1 + log2(search.tree.classes)
    job.search = search[0]
    job.most_visits = <Py_ssize_t>(SEARCH_SHARE * search.tree.classes * dense / visit)
    if job.most_visits < fewest:
        job.most_visits = 0
    cdef double each = 5 + visit * min(4 * fewest, job.most_visits)
    cdef Py_ssize_t trials = min(search.samples, TRIAL_SAMPLES), failures = 0, sample
    job.skipped = 0
    cdef Status status = run_with_heaps(search_range, &job, trials, each, job.most_visits)
    if status != DONE or trials == search.samples:
        return status
    for sample in range(trials):
        failures += search.labels[sample * search.k] == UNSETTLED
    if failures == trials:
        job.most_visits //= 8
    job.skipped = trials
    return run_with_heaps(search_range, &job, search.samples - trials, each, job.most_visits)


cdef Status select_best(
    const Search* search, const int64_t* samples, Py_ssize_t count, const char* all_log_probs
) noexcept nogil:
    """Settle the listed samples, from a row of log-probabilities for each."""
    cdef Job job
    job.search, job.samples, job.all_log_probs = search[0], samples, all_log_probs
    return run_with_heaps(select_range, &job, count,
                          search.tree.classes + search.k * VISIT_NANOSECONDS, search.k)


cdef int64_t draw_label(const Search* s, Py_ssize_t sample, double uniform) noexcept nogil:
    """Each branch takes its share of the unit interval, so one uniform number decides them all."""
    cdef int64_t vertex = s.tree.root
    cdef double logit, odds, unlikely
    cdef char found[8]
    cdef bint bit
    while vertex >= 0:
        find_logits(&s.classifier, sample, &vertex, &vertex, 1, found)
        logit = number_at(s, found, 0)
        if isnan(logit):
            return NAN_LABEL
        odds = exp(-fabs(logit))
        unlikely, bit = odds / (1 + odds), logit > 0
        if uniform < unlikely:
            uniform, bit = uniform / unlikely, not bit
        else:
            uniform = (uniform - unlikely) / (1 - unlikely)
        vertex = child_of(&s.tree, vertex, bit)
    return NAN_LABEL if unseen_nan(s, sample) else ~vertex


cdef void draw_range(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    cdef const Job* job = <const Job*>task
    cdef Py_ssize_t sample
    for sample in range(first, stop):
        job.search.labels[sample] = draw_label(&job.search, sample, job.uniforms[sample])


cdef Status draw_labels(const Search* search, const double* uniforms) noexcept nogil:
    cdef Job job
    cdef double each = VISIT_NANOSECONDS + nanoseconds_per_node(&search.classifier)
    each *= 1 + log2(search.tree.classes)
    job.search, job.uniforms = search[0], uniforms
    return run_interruptible_chunks(
        draw_range, &job, search.samples, each, team_size(search.samples * each, search.samples),
        FLUSH_TINY_RESULTS,
    )
