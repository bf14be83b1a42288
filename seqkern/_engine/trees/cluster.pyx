"""Builds a tree from the root down, by splitting each node's classes with weighted two-means.

Each side gets at least a quarter of the node's mass, unless one class has over half and becomes a
leaf at once. So a class with a fraction p of the mass lies at most 1 + 2.41 log2(1 / p) deep.
"""

from libc.math cimport fabs
from libc.stdint cimport UINT64_MAX, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from seqkern._base.arena cimport Arena, allocate, release, reserve
from seqkern._base.status cimport DONE, OUT_OF_MEMORY
from seqkern._engine.trees.stepwise cimport Work, run_work

cdef enum:
    # Classes on which a larger node finds its direction. At width 64 they fit the second cache.
    SAMPLE_SIZE = 2048
    # How far ahead of a dot product the vectors are prefetched.
    ROWS_AHEAD = 16

# The least of a node's mass that each side gets. A tenth gave no better trees, and more than
# doubles the bound on the depth.
cdef double LEAST_FRACTION = 0.25
# Two-means starts near the principal axis. More steps or rounds, or several starts, gain nothing.
cdef int POWER_STEPS = 3
cdef int MOST_ROUNDS = 10

# A node, and the places of its classes in the job's lists.
cdef struct Node:
    int64_t number
    Py_ssize_t first
    Py_ssize_t size

cdef struct Job:
    Clustering clustering
    int64_t* labels  # in the order of the masses
    float* scores
    const Node* level  # the nodes that are being split
    Py_ssize_t* zero_sizes  # out: how many classes each node of the level gives to bit 0

# One thread's view of a node, as at most SAMPLE_SIZE weighted classes.
cdef struct Sample:
    const Clustering* clustering
    Py_ssize_t size
    int64_t* labels
    float* weights  # they add up to 1
    float* factors  # of each vector, in the next direction
    float* scores  # each vector times the direction
    uint8_t* sides
    float* mean
    float* direction


cdef void lay_out_sample(Sample* s, Arena* arena, const Clustering* clustering) noexcept nogil:
    cdef Py_ssize_t row = clustering.vectors.width * sizeof(float)
    s.clustering = clustering
    s.labels = <int64_t*>reserve(arena, SAMPLE_SIZE * sizeof(int64_t))
    s.weights = <float*>reserve(arena, SAMPLE_SIZE * sizeof(float))
    s.factors = <float*>reserve(arena, SAMPLE_SIZE * sizeof(float))
    s.scores = <float*>reserve(arena, SAMPLE_SIZE * sizeof(float))
    s.sides = <uint8_t*>reserve(arena, SAMPLE_SIZE)
    s.mean = <float*>reserve(arena, row)
    s.direction = <float*>reserve(arena, row)


cdef void project(
    const Clustering* c, const int64_t* labels, Py_ssize_t size, const float* direction,
    float* scores,
) noexcept nogil:
    """Write the dot product of each listed class's vector with `direction` to `scores`."""
    cdef Py_ssize_t most = max(0, size - ROWS_AHEAD)
    c.kernels.trees.dot_rows(&c.vectors, labels, labels + size - most, most, <const char*>direction,
                             <char*>scores)
    c.kernels.trees.dot_rows(&c.vectors, labels + most, labels + most, size - most,
                             <const char*>direction, <char*>(scores + most))


cdef void sum_vectors(const Sample* s, const float* factors, float* out) noexcept nogil:
    """Set `out` to the sum of the sample's vectors, each times its factor."""
    cdef const Clustering* c = s.clustering
    memset(out, 0, c.vectors.width * sizeof(float))
    c.kernels.trees.combine_rows(&c.vectors, s.labels, s.size, <const char*>factors, <char*>out)


cdef void take_sample(
    Sample* s, const int64_t* labels, const double* masses, Py_ssize_t size, double total
) noexcept nogil:
    """Choose up to SAMPLE_SIZE of a node's classes, weigh them, and find their mean.

    A large node is sampled at even steps of its running mass, so every heavy class is taken.
    """
    cdef double running = 0
    cdef Py_ssize_t taken = 0, due, i
    s.size = 0
    for i in range(size):
        running += masses[i]
        due = min(<Py_ssize_t>SAMPLE_SIZE, <Py_ssize_t>(running / total * SAMPLE_SIZE + 0.5))
        if size <= SAMPLE_SIZE or due > taken:
            s.labels[s.size] = labels[i]
            s.weights[s.size] = (masses[i] / total if size <= SAMPLE_SIZE
                                 else (due - taken) / <double>SAMPLE_SIZE)
            s.size, taken = s.size + 1, due
    sum_vectors(s, s.weights, s.mean)


cdef void aim(const Sample* s) noexcept nogil:
    """Set the direction to the sum of the factors times the centred vectors, and score them."""
    cdef Py_ssize_t width = s.clustering.vectors.width, i
    cdef double total = 0
    for i in range(s.size):
        total += s.factors[i]
    sum_vectors(s, s.factors, s.direction)
    for i in range(width):
        s.direction[i] -= <float>total * s.mean[i]
    project(s.clustering, s.labels, s.size, s.direction, s.scores)


cdef float mean_score(const Sample* s) noexcept nogil:
    cdef double total = 0
    cdef Py_ssize_t i
    for i in range(s.size):
        total += s.weights[i] * s.scores[i]
    return total


cdef void turn_to_principal_axis(const Sample* s) noexcept nogil:
    """Take one step of the power method.

    The scores are scaled to at most 1, or they would underflow.
    """
    cdef float middle = mean_score(s), extent = 1e-30
    cdef Py_ssize_t i
    for i in range(s.size):
        extent = max(extent, <float>fabs(s.scores[i] - middle))
    for i in range(s.size):
        s.factors[i] = s.weights[i] * (s.scores[i] - middle) / extent
    aim(s)


cdef void aim_at_random(const Sample* s) noexcept nogil:
    """Set the direction to a fixed pseudo-random mix of all the classes.

    A single class would not do, since it might lie at the mean.
    """
    cdef uint32_t state = 1
    cdef Py_ssize_t i
    for i in range(s.size):
        state = state * 1664525U + 1013904223U  # a linear congruential generator
        s.factors[i] = s.weights[i] * ((state >> 16) / 65536.0)
    aim(s)


cdef float run_two_means(const Sample* s) noexcept nogil:
    """Run Lloyd's algorithm from a cut through the mean. Returns the score between the sides."""
    cdef float threshold = mean_score(s)
    cdef double share, ones, zeros
    cdef Py_ssize_t moved, count, i
    cdef uint8_t side
    memset(s.sides, 0, s.size)
    for _ in range(MOST_ROUNDS):
        moved = count = 0
        for i in range(s.size):
            side = s.scores[i] > threshold
            moved, count = moved + (side != s.sides[i]), count + side
            s.sides[i], s.factors[i] = side, side * s.weights[i]
        if moved == 0 or count == 0 or count == s.size:
            break
        aim(s)  # from the mean of all to the mean of side 1, and so from that of side 0
        share = ones = zeros = 0
        for i in range(s.size):
            share += s.factors[i]
            ones += <double>s.factors[i] * s.scores[i]
            zeros += <double>(s.weights[i] - s.factors[i]) * s.scores[i]
        threshold = (ones / share + zeros / (1 - share)) / 2
    return threshold


cdef inline uint64_t rank_key(const float* scores, Py_ssize_t place) noexcept nogil:
    """Return an integer that orders classes by score, and equal ones by place."""
    cdef uint32_t bits
    memcpy(&bits, scores + place, 4)
    return <uint64_t>(~bits if bits >> 31 else bits | 0x80000000U) << 32 | <uint64_t>place


cdef void mark_highest(
    float* scores, const double* masses, Py_ssize_t size, double wanted
) noexcept nogil:
    """Set the fewest highest scores that have the `wanted` mass to 1, and the others to 0.

    It bisects the keys, so no input takes more than 64 passes.
    """
    cdef uint64_t enough = UINT64_MAX, too_high = 0, middle
    cdef Py_ssize_t count_enough = size, count_too_high = 0, count, i
    cdef double mass
    for i in range(size):
        enough, too_high = min(enough, rank_key(scores, i)), max(too_high, rank_key(scores, i) + 1)
    while count_enough > count_too_high + 1:
        middle, mass, count = enough + (too_high - enough) // 2, 0, 0
        for i in range(size):
            count += rank_key(scores, i) >= middle
            mass += (rank_key(scores, i) >= middle) * masses[i]
        if mass >= wanted:
            enough, count_enough = middle, count
        else:
            too_high, count_too_high = middle, count
    for i in range(size):
        scores[i] = rank_key(scores, i) >= enough


cdef void mark_sides(const Job* job, Node node, char* scratch) noexcept nogil:
    """Split a node: leave each class a score that is positive for bit 1, and not for bit 0."""
    cdef const int64_t* labels = job.labels + node.first
    cdef const double* masses = job.clustering.masses + node.first
    cdef float* scores = job.scores + node.first
    cdef Py_ssize_t heaviest = 0, i
    cdef double total = 0, above = 0
    cdef Arena arena = Arena(NULL, <size_t>scratch)
    cdef Sample sample
    for i in range(node.size):
        total += masses[i]
        heaviest = i if masses[i] > masses[heaviest] else heaviest
    if node.size == 2 or masses[heaviest] > total / 2:
        memset(scores, 0, node.size * sizeof(float))
        scores[heaviest] = 1
        return
    lay_out_sample(&sample, &arena, &job.clustering)
    take_sample(&sample, labels, masses, node.size, total)
    aim_at_random(&sample)
    for _ in range(POWER_STEPS):
        turn_to_principal_axis(&sample)
    cdef float threshold = run_two_means(&sample)
    project(&job.clustering, labels, node.size, sample.direction, scores)
    cdef Py_ssize_t count = 0
    for i in range(node.size):
        scores[i] -= threshold
        count += scores[i] > 0
        above += (scores[i] > 0) * masses[i]
    if count == 0 or count == node.size:  # the vectors are equal, so halve the mass
        mark_highest(scores, masses, node.size, (total - masses[heaviest]) / 2)
    elif above < LEAST_FRACTION * total:
        mark_highest(scores, masses, node.size, LEAST_FRACTION * total)
    elif above > (1 - LEAST_FRACTION) * total:
        for i in range(node.size):
            scores[i] = -scores[i]
        mark_highest(scores, masses, node.size, LEAST_FRACTION * total)


cdef void split_node(void* task, Py_ssize_t item, Py_ssize_t _step, char* scratch) noexcept nogil:
    """Split one node of the level, and put the classes of bit 0 before those of bit 1."""
    cdef const Job* job = <const Job*>task
    cdef Node node = job.level[item]
    cdef double* masses = job.clustering.masses
    cdef Py_ssize_t zeros_end = node.first, other, i
    mark_sides(job, node, scratch)
    for i in range(node.first, node.first + node.size):
        other = i if job.scores[i] > 0 else zeros_end
        job.labels[i], job.labels[other] = job.labels[other], job.labels[i]
        masses[i], masses[other] = masses[other], masses[i]
        zeros_end += not job.scores[i] > 0
    job.zero_sizes[item] = zeros_end - node.first


cdef Py_ssize_t link_level(const Job* job, Py_ssize_t count, Node* below) noexcept nogil:
    """Link a split level to its children, list the next level in `below`, and return its size.

    Nodes are numbered depth first.
    """
    cdef Py_ssize_t found = 0, i
    cdef Node parent
    cdef Node sides[2]
    cdef int bit
    for i in range(count):
        parent = job.level[i]
        sides[0] = Node(number=parent.number + 1, first=parent.first, size=job.zero_sizes[i])
        sides[1] = Node(number=parent.number + sides[0].size, first=parent.first + sides[0].size,
                        size=parent.size - sides[0].size)
        for bit in range(2):
            if sides[bit].size == 1:
                job.clustering.children[2 * parent.number + bit] = ~job.labels[sides[bit].first]
            else:
                job.clustering.children[2 * parent.number + bit] = sides[bit].number
                below[found] = sides[bit]
                found += 1
    return found


cdef Status split_level(Job* job, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t classes = 0, largest = 0, i
    cdef Arena scratch = Arena(NULL, 0)
    cdef Sample sample
    # A class meets about twenty dot products and sums of rows.
    cdef double per_class = 40 + job.clustering.vectors.width
    lay_out_sample(&sample, &scratch, &job.clustering)
    for i in range(count):
        classes, largest = classes + job.level[i].size, max(largest, job.level[i].size)
    return run_work(Work(
        step=split_node, job=job, items=count, steps=1, scratch_bytes=scratch.position,
        usual_nanoseconds=per_class * classes / count, most_nanoseconds=per_class * largest,
    ))


cdef Node* lay_out_job(Job* job, Arena* arena) noexcept nogil:
    """Reserve the job's lists, and return room for the nodes of two levels."""
    cdef Py_ssize_t classes = job.clustering.classes
    job.labels = <int64_t*>reserve(arena, classes * sizeof(int64_t))
    job.scores = <float*>reserve(arena, classes * sizeof(float))
    job.zero_sizes = <Py_ssize_t*>reserve(arena, classes // 2 * sizeof(Py_ssize_t))
    return <Node*>reserve(arena, classes * sizeof(Node))


cdef Status cluster_classes(const Clustering* clustering) noexcept nogil:
    cdef Py_ssize_t count = 1, label
    cdef Arena arena = Arena(NULL, 0)
    cdef Status status = DONE
    cdef Job job
    job.clustering = clustering[0]
    lay_out_job(&job, &arena)
    if not allocate(&arena):
        return OUT_OF_MEMORY
    cdef Node* level = lay_out_job(&job, &arena)
    cdef Node* below = level + clustering.classes // 2
    for label in range(clustering.classes):
        job.labels[label] = label
    level[0] = Node(number=0, first=0, size=clustering.classes)
    while count and status == DONE:
        job.level = level
        status = split_level(&job, count)
        if status == DONE:
            count = link_level(&job, count, below)
            level, below = below, level
    release(&arena)
    return status
