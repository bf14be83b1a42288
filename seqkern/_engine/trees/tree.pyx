"""Builds code trees, and finds the paths through them."""

from libc.stdint cimport uint64_t

from seqkern._base.parallel cimport run_chunks, team_size
from seqkern._base.signals cimport poll_signals
from seqkern._base.status cimport DONE, RAISED
from seqkern._engine.ragged.indices cimport index_at

# Paths per chunk: some tens of microseconds.
cdef Py_ssize_t PATH_CHUNK = 1024

cdef enum:
    CLIMBERS = 64  # paths traced side by side, whose lines all stay in the first cache
    NODES_PER_POLL = 1 << 16  # some milliseconds, even if each misses the cache


cdef bint is_heap(const int64_t* children, Py_ssize_t classes) noexcept nogil:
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
    const Tree* tree, int64_t* above, int64_t* depths, int64_t* queue
) noexcept nogil:
    """Fill the tables that lead to the root. `queue` needs room for as many entries as classes.

    Returns the depth, or -1 if the root does not reach every node.
    """
    cdef Py_ssize_t queued = 1, i, place
    cdef int64_t node, child = tree.root
    above, depths = above + tree.classes, depths + tree.classes
    queue[0], above[tree.root], depths[tree.root] = tree.root, -1, 0
    for i in range(tree.classes - 1):
        if i == queued:
            return -1
        node = queue[i]
        for place in range(2 * node, 2 * node + 2):
            child = queue[queued] = tree.children[place]
            above[child], depths[child] = place, depths[node] + 1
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


cdef void measure_paths(
    const Tree* tree, Indices labels, Py_ssize_t count, int64_t* offsets
) noexcept nogil:
    cdef Py_ssize_t i
    cdef int64_t label
    cdef int shortest = 0
    while tree.classes >> shortest > 1:
        shortest += 1
    offsets[0] = 0
    for i in range(count):
        label = index_at(labels, i)
        offsets[i + 1] = offsets[i] + (
            tree.depths[tree.classes + ~label] if tree.depths
            else shortest + ((label + tree.classes) >> shortest > 1)
        )


cdef struct Tracing:
    Tree tree
    Indices labels
    Paths paths


cdef inline void climb_heap(
    Tracing job, Py_ssize_t first, Py_ssize_t stop, int64_t* places
) noexcept nogil:
    cdef Py_ssize_t i, entry
    cdef int64_t position
    for i in range(first, stop):
        position = index_at(job.labels, i) + job.tree.classes
        for entry in range(job.paths.offsets[i], job.paths.offsets[i + 1]):
            places[entry] = position - 2
            position >>= 1


cdef inline void climb_links(
    Tracing job, Py_ssize_t first, Py_ssize_t stop, int64_t* places
) noexcept nogil:
    """All paths climb a level together, so no load waits for another and no branch is guessed."""
    cdef const int64_t* above = job.tree.above + job.tree.classes
    cdef int64_t vertices[CLIMBERS]
    cdef int64_t entries[CLIMBERS]
    cdef Py_ssize_t climbing = stop - first, left, i
    cdef int64_t place, entry
    for i in range(climbing):
        vertices[i], entries[i] = ~index_at(job.labels, first + i), job.paths.offsets[first + i]
    while climbing:
        left = 0
        for i in range(climbing):
            place, entry = above[vertices[i]], entries[i]
            places[entry] = place
            vertices[left], entries[left] = place >> 1, entry + 1
            left += place >> 1 != job.tree.root
        climbing = left


cdef void trace_range(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    cdef Tracing job = (<Tracing*>task)[0]
    cdef int64_t* nodes = <int64_t*>job.paths.nodes
    cdef uint8_t* bits = <uint8_t*>job.paths.bits
    cdef Py_ssize_t end, entry
    while first < stop:
        end = min(first + CLIMBERS, stop)
        if job.tree.above:
            climb_links(job, first, end, nodes)
        else:
            climb_heap(job, first, end, nodes)
        # Each entry is now 2 * node + bit. Storing the bits one by one would double the time.
        for entry in range(job.paths.offsets[first], job.paths.offsets[end]):
            nodes[entry], bits[entry] = <uint64_t>nodes[entry] >> 1, nodes[entry] & 1
        first = end


cdef void trace_paths(const Tree* tree, Indices labels, const Paths* paths) noexcept nogil:
    """Fill in the nodes and bits, leaf first, of paths whose offsets are set."""
    cdef Tracing job = Tracing(tree=tree[0], labels=labels, paths=paths[0])
    cdef double nanoseconds = paths.offsets[paths.samples] * (2.0 if tree.above else 1.0)
    if nanoseconds:
        run_chunks(trace_range, &job, paths.samples, PATH_CHUNK,
                   team_size(nanoseconds, paths.samples // PATH_CHUNK))
