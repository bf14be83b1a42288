"""Finds each sample's best k classes: by a search from the root, or else by scoring them all.

No class is likelier than a node above it. So the search opens every node that is at least as likely
as a threshold, and lowers the threshold until k classes have passed it. That opens a few more nodes
than going strictly best first, but many at once: a vector of them, with no heap to wait for.
"""

from cython cimport floating
from libc.math cimport INFINITY, NAN, isnan, log2
from libc.stdint cimport uint16_t
from libc.string cimport memcpy, memset

from seqkern._base.arena cimport Arena, allocate, release, reserve
from seqkern._base.platform cimport prefetch
from seqkern._base.status cimport DONE, OUT_OF_MEMORY
from seqkern._engine.trees.all_classes cimport (
    CLASSES_PER_STEP,
    NANOSECONDS_PER_SLOW_CLASS,
    nanoseconds_per_class,
    samples_at_once,
    score_all_classes,
)
from seqkern._engine.trees.bitcode cimport NO_LABEL, find_logits, has_nan, nanoseconds_per_node
from seqkern._engine.trees.shortlist cimport (
    Candidate,
    Shortlist,
    new_shortlist,
    offer,
    shortlist_bytes,
    take_worst,
)
from seqkern._engine.trees.stepwise cimport Work, run_work
from seqkern._engine.trees.tree cimport child_of

cdef enum:
    UNSETTLED = -2  # in a sample's first label: the search gave up
    BATCH = 32  # vertices taken at once: whole vectors on every target
    ROWS_AHEAD = 8  # how far ahead of a dot product the weights are prefetched
    SCANS_PER_VISIT = 16  # looking at this many waiting vertices costs as much as opening a node
    SCORE_RUN = 16  # scores compared with the floor at once
    # Scores are sorted into bins if k is large, both in itself and relative to the classes, and if
    # the classes are few enough for their links to fit the stack.
    BINS = 256
    LEAST_K_TO_BIN = 16
    CLASSES_PER_PLACE = 64
    MOST_TO_BIN = 8192
    BINNED_NATS = 64  # classes farther below the best share the last bin

# What opening a node costs beside its logit.
cdef double VISIT_NANOSECONDS = 8
# The search may cost this fraction of scoring every class before that is done instead.
cdef double SEARCH_FRACTION = 0.7
# Nor may it take more nanoseconds than this, since Ctrl-C waits. Cache misses can make it 0.2 s.
cdef double LONGEST_SEARCH = 2e7
# If the search gives up on all these first samples, it gives up much sooner on the others.
cdef Py_ssize_t TRIAL_SAMPLES = 8
# How far the threshold falls at a time, in nats. Early on, few nodes lie that close, so a big drop
# saves rounds. Later it would open too many in vain: it is half way down after DROP_VISITS.
cdef double FIRST_DROP = 3, LEAST_DROP = 0.6, DROP_VISITS = 20

cdef struct Searching:
    Search search
    Py_ssize_t most_visits  # nodes to open for one sample, before giving up
    Py_ssize_t first_sample

# The vertices that a search has reached and not yet opened.
cdef struct Frontier:
    double threshold
    Candidate* ready  # at least as likely as the threshold
    Py_ssize_t ready_count
    Candidate* waiting
    Py_ssize_t waiting_count


cdef inline Shortlist shortlist_for(
    const Search* s, Py_ssize_t sample, char* memory
) noexcept nogil:
    cdef const int64_t* offsets = s.exclusions.offsets
    if offsets == NULL:
        return new_shortlist(memory, s.k, NULL, 0, s.tree.classes)
    return new_shortlist(memory, s.k, s.exclusions.labels + offsets[sample],
                         offsets[sample + 1] - offsets[sample], s.tree.classes)


cdef void report(
    const Search* s, Py_ssize_t sample, Shortlist* best, Py_ssize_t first, Py_ssize_t stop
) noexcept nogil:
    """Move ranks [first, stop) from the end of the shortlist to the results.

    A rank with no class gets NO_LABEL and -inf. If the floor is NaN, all get NO_LABEL and NaN.
    """
    cdef Candidate vacant = Candidate(NAN if isnan(best.floor) else -INFINITY, ~NO_LABEL), leaf
    cdef Py_ssize_t rank
    for rank in range(stop - 1, first - 1, -1):
        leaf = take_worst(best) if rank < best.size and not isnan(best.floor) else vacant
        s.labels[sample * s.k + rank] = ~leaf.vertex
        if s.classifier.kernels.itemsize == 4:
            (<float*>s.log_probs)[sample * s.k + rank] = leaf.log_prob
        else:
            (<double*>s.log_probs)[sample * s.k + rank] = leaf.log_prob


cdef inline void admit(Frontier* f, Candidate item) noexcept nogil:
    """Add a vertex to the ready list or to the waiting one, by the threshold.

    It is written to both and counted in one, since a branch here would be unpredictable.
    """
    cdef bint ready = item.log_prob >= f.threshold
    f.ready[f.ready_count] = f.waiting[f.waiting_count] = item
    f.ready_count += ready
    f.waiting_count += 1 - ready


cdef inline void set_threshold(Frontier* f, double threshold) noexcept nogil:
    """Set the threshold, and make ready the waiting vertices that reach it."""
    cdef Py_ssize_t count = f.waiting_count, i
    f.threshold, f.waiting_count = threshold, 0
    for i in range(count):
        admit(f, f.waiting[i])


cdef inline void lower_threshold(Frontier* f, double drop) noexcept nogil:
    """Lower the threshold by `drop`, or as much further as it takes to make a vertex ready."""
    cdef double likeliest = -INFINITY
    cdef Py_ssize_t i
    set_threshold(f, f.threshold - drop)
    if f.ready_count == 0:
        for i in range(f.waiting_count):
            likeliest = max(likeliest, f.waiting[i].log_prob)
        set_threshold(f, likeliest - drop / 2)


cdef inline Py_ssize_t open_batch(
    const Search* s, Py_ssize_t sample, Frontier* f, Shortlist* best, floating* costs
) noexcept nogil:
    """Take up to BATCH ready vertices, offer the leaves, and open the nodes.

    Returns how many nodes it opened. A NaN logit sets the shortlist's floor to NaN.
    """
    cdef Candidate leaves[BATCH]
    cdef int64_t nodes[BATCH + ROWS_AHEAD]
    cdef floating log_probs[BATCH]
    cdef Py_ssize_t taken = min(<Py_ssize_t>BATCH, f.ready_count), count = 0, found = 0, i
    cdef Candidate item
    cdef bint spoiled = False
    cdef int bit
    f.ready_count -= taken
    for i in range(taken):
        item = leaves[found] = f.ready[f.ready_count + i]
        nodes[count], log_probs[count] = item.vertex, item.log_prob
        found += item.vertex < 0
        count += (item.vertex >= 0) & (item.log_prob >= best.floor)
    if count:
        for i in range(ROWS_AHEAD):
            nodes[count + i] = nodes[0]
        if s.tree.children:
            for i in range(count):
                prefetch(s.tree.children + 2 * nodes[i])
        find_logits(&s.classifier, sample, nodes, nodes + ROWS_AHEAD, count, <char*>costs)
        s.classifier.kernels.trees.softplus(<char*>costs, count, <char*>(costs + BATCH),
                                            <char*>(costs + 2 * BATCH), NULL)
    for i in range(found):
        offer(best, leaves[i])
    f.threshold = max(f.threshold, best.floor)
    for i in range(count):
        spoiled |= costs[i] != costs[i]
        for bit in range(2):
            admit(f, Candidate(log_probs[i] - costs[(1 + bit) * BATCH + i],
                               child_of(&s.tree, nodes[i], bit)))
    if spoiled:
        best.floor = NAN
    return count


cdef inline bint search_sample(
    const Searching* job, Py_ssize_t sample, Candidate* lists, Shortlist* best, floating* costs
) noexcept nogil:
    """Search the tree for one sample's best classes. False if it gives up.

    `costs` has room for a batch's logits, and for the -log p of each of the two bits.
    """
    cdef Frontier f = Frontier(threshold=-FIRST_DROP, ready=lists, ready_count=1,
                               waiting=lists + list_capacity(job), waiting_count=0)
    cdef Py_ssize_t visits = 0, scans = 0
    memset(costs, 0, BATCH * sizeof(floating))  # softplus reads whole vectors
    f.ready[0] = Candidate(0, job.search.tree.root)
    while visits + scans // SCANS_PER_VISIT < job.most_visits:
        if f.ready_count == 0:
            scans += f.waiting_count
            lower_threshold(&f, LEAST_DROP + (FIRST_DROP - LEAST_DROP) / (1 + visits / DROP_VISITS))
        visits += open_batch(&job.search, sample, &f, best, costs)
        if isnan(best.floor):
            return True
        if f.ready_count == 0 and (best.size == best.k or f.waiting_count == 0):
            return True
    return False


cdef inline Py_ssize_t list_capacity(const Searching* job) noexcept nogil:
    """Return how many vertices each list of a frontier must hold.

    Each visit adds one vertex, and the last batch may pass the limit.
    """
    return job.most_visits + BATCH + 2


cdef void search_item(void* task, Py_ssize_t item, Py_ssize_t _step, char* scratch) noexcept nogil:
    cdef const Searching* job = <const Searching*>task
    cdef const Search* s = &job.search
    cdef Py_ssize_t sample = job.first_sample + item
    cdef Candidate* lists = <Candidate*>scratch
    cdef Shortlist best = shortlist_for(s, sample, <char*>(lists + 2 * list_capacity(job)))
    cdef float singles[3 * BATCH]
    cdef double doubles[3 * BATCH]
    if (search_sample(job, sample, lists, &best, &singles[0]) if s.classifier.kernels.itemsize == 4
            else search_sample(job, sample, lists, &best, &doubles[0])):
        report(s, sample, &best, 0, s.k)
    else:
        s.labels[sample * s.k] = UNSETTLED


cdef inline double fewest_visits(const Search* search) noexcept nogil:
    """Estimate the fewest nodes that a search must open to reach k leaves."""
    return search.k - 1 + log2(search.tree.classes)


cdef inline double visit_nanoseconds(const Search* search) noexcept nogil:
    return VISIT_NANOSECONDS + nanoseconds_per_node(&search.classifier)


cdef double search_nanoseconds(const Search* search) noexcept nogil:
    """Estimate the time of one sample's search, on a trained model."""
    return 200 + 6 * fewest_visits(search) * visit_nanoseconds(search) + search.exclusions.longest


cdef Status search_range(Searching* job, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
    """Run the searches of samples [first, stop). With too few visits, mark them UNSETTLED."""
    cdef const Search* s = &job.search
    cdef double most = job.most_visits * visit_nanoseconds(s) + s.exclusions.longest + 1
    cdef Py_ssize_t sample
    if job.most_visits <= fewest_visits(s):
        for sample in range(first, stop):
            s.labels[sample * s.k] = UNSETTLED
        return DONE
    job.first_sample = first
    return run_work(Work(
        step=search_item, job=job, items=stop - first, steps=1,
        scratch_bytes=(2 * list_capacity(job) * sizeof(Candidate)
                       + shortlist_bytes(s.k, s.exclusions.longest)),
        usual_nanoseconds=min(most, search_nanoseconds(s)), most_nanoseconds=most,
    ))


cdef Py_ssize_t count_unsettled(const Search* s, Py_ssize_t samples) noexcept nogil:
    cdef Py_ssize_t count = 0, sample
    for sample in range(samples):
        count += s.labels[sample * s.k] == UNSETTLED
    return count


cdef Status search_best(const Search* search, Py_ssize_t* unsettled) noexcept nogil:
    """Search for every sample's best classes, and count in `unsettled` those it gave up on."""
    cdef double scoring = search.tree.classes * nanoseconds_per_class(
        &search.classifier, search.samples
    )
    cdef double budget = min(SEARCH_FRACTION * scoring, LONGEST_SEARCH)
    cdef Py_ssize_t trials = min(search.samples, TRIAL_SAMPLES)
    cdef Searching job = Searching(
        search=search[0], most_visits=<Py_ssize_t>(budget / visit_nanoseconds(search)),
        first_sample=0,
    )
    if search.tree.classes == 1:  # only settle() sees a NaN that no logit carries
        job.most_visits = 0
    cdef Status status = search_range(&job, 0, trials)
    if status == DONE:
        if count_unsettled(search, trials) == trials:
            job.most_visits //= 8
        status = search_range(&job, trials, search.samples)
    if status == DONE:
        unsettled[0] = count_unsettled(search, search.samples)
    return status


# A batch of the samples on which the search gave up.
cdef struct Settling:
    const Search* search
    Py_ssize_t* samples
    char* x
    char* scores  # (batch, classes)
    Py_ssize_t scan_steps


cdef void scan_scores(
    const floating* scores, Py_ssize_t first, Py_ssize_t stop, Shortlist* best
) noexcept nogil:
    """Offer classes [first, stop) to the shortlist, skipping runs in which none can enter."""
    cdef Py_ssize_t end, label
    cdef floating floor
    cdef int beaten
    while first < stop and not isnan(best.floor):
        end, floor, beaten = min(first + SCORE_RUN, stop), best.floor, 0
        # Labels rise, so a tie with a full list loses.
        if best.size == best.k and end - first == SCORE_RUN:
            for label in range(SCORE_RUN):
                beaten += scores[first + label] <= floor
        if beaten < SCORE_RUN:
            for label in range(first, end):
                if isnan(scores[label]):
                    best.floor = NAN
                    return
                if scores[label] >= best.floor:
                    offer(best, Candidate(scores[label], ~label))
        first = end


cdef void offer_by_bins(const floating* scores, Py_ssize_t classes, Shortlist* best) noexcept nogil:
    """Offer the classes roughly best first, so that few enter in vain and each shifts few."""
    cdef uint16_t heads[BINS]  # each bin is a chain of labels, counted from 1
    cdef uint16_t links[MOST_TO_BIN]
    cdef floating top = -INFINITY, bottom = 0, depth
    cdef Py_ssize_t label, number
    for label in range(classes):
        if isnan(scores[label]):
            best.floor = NAN
            return
        top, bottom = max(top, scores[label]), min(bottom, scores[label])
    cdef floating scale = BINS / min(<double>BINNED_NATS, top - bottom + 1e-6)
    memset(heads, 0, sizeof(heads))
    for label in range(classes - 1, -1, -1):
        depth = (top - scores[label]) * scale
        number = <Py_ssize_t>(depth if depth < BINS - 1 else BINS - 1)
        links[label] = heads[number]
        heads[number] = label + 1
    for number in range(BINS):
        label = heads[number]
        while label:
            offer(best, Candidate(scores[label - 1], ~(label - 1)))
            label = links[label - 1]
        if best.size == best.k:
            return


cdef inline void offer_scores(
    const floating* scores, Py_ssize_t classes, Py_ssize_t first, Py_ssize_t stop, Shortlist* best
) noexcept nogil:
    cdef bint many_wanted = best.k >= LEAST_K_TO_BIN and classes <= CLASSES_PER_PLACE * best.k
    if many_wanted and classes <= MOST_TO_BIN:
        offer_by_bins(scores, classes, best)
    else:
        scan_scores(scores, first, stop, best)


cdef void select_row(void* task, Py_ssize_t row, Py_ssize_t step, char* scratch) noexcept nogil:
    """Take one step of picking a sample's best k from its row of scores.

    The first `scan_steps` steps fill the shortlist, and the others empty it into the results.
    """
    cdef const Settling* job = <const Settling*>task
    cdef const Search* s = job.search
    cdef Py_ssize_t sample = job.samples[row], classes = s.tree.classes
    cdef Py_ssize_t first = step * CLASSES_PER_STEP, stop = min(classes, first + CLASSES_PER_STEP)
    cdef Shortlist* best = <Shortlist*>scratch
    if step == 0:
        best[0] = shortlist_for(s, sample, <char*>(best + 1))
        if classes == 1 and has_nan(&s.classifier, sample):
            best.floor = NAN
    if step >= job.scan_steps:
        stop = s.k - (step - job.scan_steps) * CLASSES_PER_STEP
        report(s, sample, best, max(0, stop - CLASSES_PER_STEP), stop)
    elif s.classifier.kernels.itemsize == 4:
        offer_scores(<const float*>job.scores + row * classes, classes, first, stop, best)
    else:
        offer_scores(<const double*>job.scores + row * classes, classes, first, stop, best)


cdef Status settle_batch(Settling* job, Py_ssize_t count, const Plan* plan) noexcept nogil:
    cdef const Search* s = job.search
    cdef Classifier gathered = s.classifier
    gathered.x = job.x
    cdef Status status = score_all_classes(&gathered, count, plan, NULL, job.scores)
    if status != DONE:
        return status
    return run_work(Work(
        step=select_row, job=job, items=count,
        steps=job.scan_steps + 1 + (s.k - 1) // CLASSES_PER_STEP,
        scratch_bytes=sizeof(Shortlist) + shortlist_bytes(s.k, s.exclusions.longest),
        usual_nanoseconds=plan.classes / 4.0 + 50 * s.k + s.exclusions.longest,
        most_nanoseconds=plan.classes * NANOSECONDS_PER_SLOW_CLASS,
    ))


cdef void lay_out_batch(Settling* job, Arena* arena, Py_ssize_t batch) noexcept nogil:
    cdef const Classifier* c = &job.search.classifier
    job.samples = <Py_ssize_t*>reserve(arena, batch * sizeof(Py_ssize_t))
    job.x = reserve(arena, batch * c.weight.width * c.kernels.itemsize)
    job.scores = reserve(arena, batch * job.search.tree.classes * c.kernels.itemsize)


cdef Status settle(const Search* search, Py_ssize_t unsettled, const Plan* plan) noexcept nogil:
    """Find the best classes of the samples that the search gave up on, by scoring every class."""
    cdef const Classifier* c = &search.classifier
    cdef Py_ssize_t batch = samples_at_once(c, unsettled, plan.classes), count = 0, sample
    cdef Py_ssize_t row = c.weight.width * c.kernels.itemsize
    cdef Arena arena = Arena(NULL, 0)
    cdef Status status = DONE
    cdef Settling job
    job.search, job.scan_steps = search, 1 + (plan.classes - 1) // CLASSES_PER_STEP
    lay_out_batch(&job, &arena, batch)
    if not allocate(&arena):
        return OUT_OF_MEMORY
    lay_out_batch(&job, &arena, batch)
    for sample in range(search.samples):
        if search.labels[sample * search.k] != UNSETTLED:
            continue
        job.samples[count] = sample
        memcpy(job.x + count * row, c.x + sample * row, row)
        count, unsettled = count + 1, unsettled - 1
        if count == batch or unsettled == 0:
            status, count = settle_batch(&job, count, plan), 0
            if status != DONE:
                break
    release(&arena)
    return status
