# A tree's vertices in order of probability.

from libc.stdint cimport int64_t

cdef struct Candidate:
    double log_prob
    int64_t vertex

cdef struct Heap:
    Candidate* items
    Py_ssize_t size


cdef inline bint precedes(Candidate a, Candidate b) noexcept nogil:
    # In a tie, inner nodes come first, as they may hide a lower label; then the lower label.
    return (a.log_prob > b.log_prob) | (a.log_prob == b.log_prob) & (a.vertex > b.vertex)


cdef inline void rise(Heap* heap, Py_ssize_t place, Candidate item) noexcept nogil:
    while place and precedes(item, heap.items[(place - 1) // 2]):
        heap.items[place] = heap.items[(place - 1) // 2]
        place = (place - 1) // 2
    heap.items[place] = item


cdef inline void push(Heap* heap, Candidate item) noexcept nogil:
    heap.size += 1
    rise(heap, heap.size - 1, item)


cdef inline Candidate replace_first(Heap* heap, Candidate item) noexcept nogil:
    # The gap sinks to the bottom first, which needs no unpredictable branch.
    cdef Candidate first = heap.items[0]
    cdef Py_ssize_t place = 0, child = 1
    while child < heap.size:
        if child + 1 < heap.size:
            child += precedes(heap.items[child + 1], heap.items[child])
        heap.items[place] = heap.items[child]
        place, child = child, 2 * child + 1
    rise(heap, place, item)
    return first


cdef inline Candidate pop(Heap* heap) noexcept nogil:
    heap.size -= 1
    return replace_first(heap, heap.items[heap.size])


cdef inline void insert_sorted(Heap* heap, Candidate item, Py_ssize_t most) noexcept nogil:
    """Keep the best `most` in order, for items that come in rising order of label."""
    cdef Py_ssize_t place = min(heap.size, most - 1)
    heap.size = place + 1
    while place and item.log_prob > heap.items[place - 1].log_prob:
        heap.items[place] = heap.items[place - 1]
        place -= 1
    heap.items[place] = item


cdef inline Candidate negated(Candidate item) noexcept nogil:
    """A heap of these has the worst first."""
    return Candidate(-item.log_prob, ~item.vertex)
