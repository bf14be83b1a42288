# Turns what users give for a tree, its counts, links or paths, into one table of links.
#
# That table has the vertex below each node and bit, at 2 * node + bit. A function that checks the
# input returns the place of the first fault, from which the bindings write the message, or else -1.

from libc.stdint cimport INT64_MIN, int64_t, uint8_t

from seqkern._engine.trees.tree cimport Paths


cdef inline bint pack_sort_keys(
    const double* counts, Py_ssize_t classes, int64_t unit, int64_t* keys
) noexcept nogil:
    """Write label - count * unit, which sorts as the descending counts do, and keeps ties in order.

    `unit` is a power of two above every label. False if a count is too large, or is not whole.
    """
    cdef Py_ssize_t label
    for label in range(classes):
        if not (counts[label] * unit < 2.0 ** 62 and counts[label] == <int64_t>counts[label]):
            return False
        keys[label] = label - <int64_t>counts[label] * unit
    return True


cdef inline Py_ssize_t mark_linked(
    const int64_t* links, Py_ssize_t count, int64_t least, uint8_t* is_linked
) noexcept nogil:
    """Set is_linked[vertex] for each link from `least` up. Returns the first that repeats."""
    cdef Py_ssize_t place
    for place in range(count):
        if links[place] >= least:
            if is_linked[links[place]]:
                return place
            is_linked[links[place]] = True
    return -1


cdef inline Py_ssize_t find_empty_path(const Paths* paths) noexcept nogil:
    cdef Py_ssize_t label
    for label in range(paths.samples):
        if paths.offsets[label] == paths.offsets[label + 1]:
            return label
    return -1


cdef inline bint share_an_end(const Paths* paths, bint last) noexcept nogil:
    """True if all paths have the same first node, or the same `last` one. None may be empty."""
    cdef const int64_t* ends = paths.offsets + last
    cdef Py_ssize_t label
    for label in range(paths.samples):
        if paths.nodes[ends[label] - last] != paths.nodes[ends[0] - last]:
            return False
    return True


cdef inline Py_ssize_t link_paths(
    const Paths* paths, bint root_first, int64_t* links, Py_ssize_t count
) noexcept nogil:
    """Fill the links, with INT64_MIN where no path goes. Returns an entry that contradicts one."""
    cdef Py_ssize_t label, first, length, step, entry, place
    cdef int64_t below
    for place in range(count):
        links[place] = INT64_MIN
    for label in range(paths.samples):
        below, first = ~label, paths.offsets[label]
        length = paths.offsets[label + 1] - first
        for step in range(length):
            entry = first + (length - 1 - step if root_first else step)
            place = 2 * paths.nodes[entry] + paths.bits[entry]
            if links[place] != INT64_MIN and links[place] != below:
                return entry
            links[place], below = below, paths.nodes[entry]
    return -1


cdef inline Py_ssize_t find_missing_link(const int64_t* links, Py_ssize_t count) noexcept nogil:
    """Find a node with only one child. Numbers that no path uses are passed over."""
    cdef Py_ssize_t place
    for place in range(count):
        if links[place] == INT64_MIN and links[place ^ 1] != INT64_MIN:
            return place
    return -1
