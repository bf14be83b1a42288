"""Builds code trees, and finds the paths through them."""

from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

from seqkern._base.parallel cimport run_chunks, team_size
from seqkern._base.platform cimport prefetch
from seqkern._base.signals cimport poll_signals
from seqkern._base.status cimport DONE, RAISED
from seqkern._engine.ragged.indices cimport index_at

# Paths per chunk: some tens of microseconds.
cdef Py_ssize_t PATH_CHUNK = 2048

cdef enum:
    HEAP_PATHS = 64  # traced at once: their entries stay in the first cache
    NEAR_CLASSES = 4096  # the hops of a smaller tree stay in the second cache
    PATHS_AHEAD = 8  # to prefetch: at about ten nanoseconds each, the latency of memory
    NODES_PER_POLL = 1 << 16  # some milliseconds, even if each misses the cache


cdef bint is_heap(const int64_t* children, Py_ssize_t classes) noexcept nogil:
    """True if these links are those of the balanced tree."""
    cdef Tree heap = heap_tree(classes)
    cdef Py_ssize_t place
    for place in range(2 * classes - 2):
        if children[place] != child_of(&heap, place >> 1, place & 1):
            return False
    return True


cdef void build_huffman(
    const double* counts, const int64_t* labels, Py_ssize_t classes, double* sums, int64_t* children
) noexcept nogil:
    """Merge the two lightest vertices until one is left. `counts` descend; `labels` name them.

    Nodes are made in order of weight, so two queues replace a heap. As in fastText, a tie goes to
    the inner node, and the second vertex taken gets bit 1.
    """
    cdef Py_ssize_t leaf = classes - 1, waiting = 0, node
    cdef double weight
    cdef int bit
    for node in range(classes - 1):
        weight = 0
        for bit in range(2):
            if leaf >= 0 and (waiting == node or counts[leaf] < sums[waiting]):
                children[2 * node + bit] = ~labels[leaf]
                weight += counts[leaf]
                leaf -= 1
            else:
                children[2 * node + bit] = waiting
                weight += sums[waiting]
                waiting += 1
        sums[node] = weight


cdef Py_ssize_t link_upwards(
    const Tree* tree, Hop* hops, uint32_t* depths, int64_t* queue
) noexcept nogil:
    """Fill the tables that lead to the root. `queue` needs room for as many entries as classes.

    Returns the depth, or -1 if the root does not reach every node.
    """
    cdef Py_ssize_t queued = 1, i
    cdef int64_t node, child = tree.root
    cdef Hop hop
    cdef int bit
    hops, depths = hops + tree.classes, depths + tree.classes
    queue[0], depths[tree.root] = tree.root, 0
    memset(hops + tree.root, 0, sizeof(Hop))
    for i in range(tree.classes - 1):
        if i == queued:
            return -1
        node = queue[i]
        hop.nodes[0], hop.bits[0] = node, 0
        memcpy(&hop.nodes[1], hops[node].nodes, sizeof(hop.nodes) - sizeof(uint32_t))
        memcpy(&hop.bits[1], hops[node].bits, sizeof(hop.bits) - 1)
        for bit in range(2):
            child = queue[queued] = tree.children[2 * node + bit]
            hops[child], depths[child] = hop, depths[node] + 1
            hops[child].bits[0] = bit
            queued += child >= 0
    return depths[child]


cdef Status plan_splits(const Tree* tree, Split* splits, uint32_t* class_slots) noexcept nogil:
    """Fill in a Plan, whose nodes go level by level. Both lists have room for every class."""
    cdef Py_ssize_t queued = 1, i
    cdef int64_t child
    cdef uint32_t slot
    cdef int bit
    splits[0] = Split(node=<uint32_t>tree.root, slot=tree.classes - 1)
    class_slots[0] = 0  # for the tree of one class
    for i in range(tree.classes - 1):
        if i % NODES_PER_POLL == 0 and poll_signals() != DONE:
            return RAISED
        for bit in range(2):
            child = child_of(tree, splits[i].node, bit)
            slot = splits[i].node if bit else splits[i].slot
            if child >= 0:
                splits[queued] = Split(node=child, slot=slot)
                queued += 1
            else:
                class_slots[~child] = slot
    return DONE


cdef Py_ssize_t measure_paths(
    const Tree* tree, Indices labels, Py_ssize_t count, int64_t* copy, int64_t* offsets
) noexcept nogil:
    """Copy the labels, reading each only once, and write the offsets of their paths.

    Returns the place of the first label that is no class, or -1.
    """
    cdef Tree t = tree[0]
    cdef int64_t label, entries = 0
    cdef Py_ssize_t i
    offsets[0] = 0
    for i in range(count):
        label = copy[i] = index_at(labels, i)
        if <uint64_t>label >= <uint64_t>t.classes:
            return i
        if t.depths:
            entries += t.depths[t.classes + ~label]
        else:  # a heap's leaves lie on its last two levels
            entries += t.depth - 1 + ((label + t.classes) >> t.depth)
        offsets[i + 1] = entries
    return -1


cdef struct Tracing:
    Tree tree
    const int64_t* labels
    Paths paths


cdef void climb_heap(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    """Trace paths [first, stop) in the balanced tree, by halving each leaf's position."""
    cdef Tracing job = (<Tracing*>task)[0]
    cdef int64_t* nodes = <int64_t*>job.paths.nodes
    cdef uint8_t* bits = <uint8_t*>job.paths.bits
    cdef Py_ssize_t end, entry, i
    cdef int64_t position
    while first < stop:
        end = min(first + HEAP_PATHS, stop)
        for i in range(first, end):
            position = job.labels[i] + job.tree.classes
            for entry in range(job.paths.offsets[i], job.paths.offsets[i + 1]):
                nodes[entry] = position - 2
                position >>= 1
        # Each entry is now 2 * node + bit. Storing the bits one by one would double the time.
        for entry in range(job.paths.offsets[first], job.paths.offsets[end]):
            nodes[entry], bits[entry] = <uint64_t>nodes[entry] >> 1, nodes[entry] & 1
        first = end


cdef void climb_hops(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    """Trace paths [first, stop) through the table of hops, HOP_LEVELS steps at a time.

    A hop is written whole, and the next path overwrites any excess. Near the end of the range, only
    the steps that belong are written.
    """
    cdef Tracing job = (<Tracing*>task)[0]
    cdef const Hop* hops = job.tree.hops + job.tree.classes
    cdef int64_t* nodes = <int64_t*>job.paths.nodes
    cdef uint8_t* bits = <uint8_t*>job.paths.bits
    cdef Py_ssize_t entry, end, i, j
    cdef Py_ssize_t last_whole = job.paths.offsets[stop] - <Py_ssize_t>sizeof(hops.bits)
    cdef const Hop* hop
    if job.tree.depth == 1:  # a whole hop would be mostly excess
        for i in range(first, stop):
            nodes[i], bits[i] = 0, hops[~job.labels[i]].bits[0]
        return
    for i in range(first, stop):
        if job.tree.classes > NEAR_CLASSES and i + 2 * PATHS_AHEAD < stop:
            prefetch(hops + ~job.labels[i + 2 * PATHS_AHEAD])
            prefetch(hops + hops[~job.labels[i + PATHS_AHEAD]].nodes[HOP_LEVELS - 1])
        hop, entry, end = hops + ~job.labels[i], job.paths.offsets[i], job.paths.offsets[i + 1]
        while entry < end:
            if entry <= last_whole:
                for j in range(HOP_LEVELS):
                    nodes[entry + j] = hop.nodes[j]
                memcpy(bits + entry, hop.bits, sizeof(hop.bits))
            else:
                for j in range(min(<Py_ssize_t>HOP_LEVELS, end - entry)):
                    nodes[entry + j], bits[entry + j] = hop.nodes[j], hop.bits[j]
            hop, entry = hops + hop.nodes[HOP_LEVELS - 1], entry + HOP_LEVELS


cdef void trace_paths(const Tree* tree, const int64_t* labels, const Paths* paths) noexcept nogil:
    """Fill in the nodes and bits, leaf first, of paths whose offsets are set."""
    cdef Tracing job = Tracing(tree=tree[0], labels=labels, paths=paths[0])
    run_chunks(climb_hops if tree.hops else climb_heap, &job, paths.samples, PATH_CHUNK,
               team_size(paths.offsets[paths.samples] / 2.0, paths.samples // PATH_CHUNK))
