# Keeps the best k classes seen so far for one sample, without those that it excludes.

from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memset

cdef enum:
    # Up to this k, shifting a sorted list beats a heap, whose branches are harder to predict.
    MOST_TO_SHIFT = 128
    # With up to this many classes for each excluded one, a bitmap is smaller than a hash table.
    CLASSES_PER_HASHED = 128

cdef struct Candidate:
    double log_prob
    int64_t vertex

# A set of labels, as a hash table with chaining, which adds a label without a branch. Places count
# from 1; 0 is none. A set with many of the classes is a bitmap instead, which stays in the cache.
cdef struct LabelSet:
    const int64_t* labels
    Py_ssize_t size
    uint8_t* bits  # or NULL
    int hash_bits
    Py_ssize_t* chain_heads
    Py_ssize_t* chain_links

cdef struct Shortlist:
    Candidate* items  # best first; past MOST_TO_SHIFT, a heap with the worst first
    Py_ssize_t size
    Py_ssize_t k
    double floor  # a class below this cannot enter
    LabelSet excluded


cdef inline int hash_bits_for(Py_ssize_t size) noexcept nogil:
    """Return how many bits of hash give at least two chains for each of `size` labels."""
    cdef int bits = 1
    while <Py_ssize_t>1 << bits < 2 * size:
        bits += 1
    return bits


cdef inline Py_ssize_t* chain_of(const LabelSet* labels, int64_t label) noexcept nogil:
    # The factor is 2^64 over the golden ratio, which spreads runs of labels evenly.
    return labels.chain_heads + (<uint64_t>label * 0x9E3779B97F4A7C15ULL >> 64 - labels.hash_bits)


cdef inline bint holds(const LabelSet* labels, int64_t label) noexcept nogil:
    if labels.bits:
        return labels.bits[label >> 3] >> (label & 7) & 1
    cdef Py_ssize_t place = chain_of(labels, label)[0]
    while place and labels.labels[place - 1] != label:
        place = labels.chain_links[place - 1]
    return place != 0


cdef inline Py_ssize_t shortlist_bytes(Py_ssize_t k, Py_ssize_t most_excluded) noexcept nogil:
    cdef Py_ssize_t places = most_excluded + (<Py_ssize_t>1 << hash_bits_for(most_excluded))
    return k * sizeof(Candidate) + places * sizeof(Py_ssize_t)


cdef inline Shortlist new_shortlist(
    char* memory, Py_ssize_t k, const int64_t* excluded, Py_ssize_t count, Py_ssize_t classes
) noexcept nogil:
    """Begin an empty shortlist in `memory`, which must hold shortlist_bytes(k, count)."""
    cdef Py_ssize_t* links = <Py_ssize_t*>(memory + k * sizeof(Candidate))
    cdef LabelSet labels = LabelSet(labels=excluded, size=count, hash_bits=hash_bits_for(count),
                                    bits=NULL, chain_heads=links + count, chain_links=links)
    cdef Py_ssize_t* head
    cdef Py_ssize_t i
    if classes <= CLASSES_PER_HASHED * count:
        labels.bits = <uint8_t*>memset(links, 0, classes // 8 + 1)
        for i in range(count):
            labels.bits[excluded[i] >> 3] |= 1 << (excluded[i] & 7)
    else:
        memset(labels.chain_heads, 0, sizeof(Py_ssize_t) << labels.hash_bits)
        for i in range(count):
            head = chain_of(&labels, excluded[i])
            links[i] = head[0]
            head[0] = i + 1
    return Shortlist(items=<Candidate*>memory, size=0, k=k, floor=-INFINITY, excluded=labels)


cdef inline bint beats(Candidate a, Candidate b) noexcept nogil:
    """True if `a` is likelier. A tie goes to the lower label, which is the higher vertex."""
    return (a.log_prob > b.log_prob) | (a.log_prob == b.log_prob) & (a.vertex > b.vertex)


cdef inline void rise(Candidate* heap, Py_ssize_t place, Candidate item) noexcept nogil:
    """Put `item` in the heap's gap at `place`, and sift it up past those that beat it."""
    while place and beats(heap[(place - 1) // 2], item):
        heap[place] = heap[(place - 1) // 2]
        place = (place - 1) // 2
    heap[place] = item


cdef inline void replace_worst(Candidate* heap, Py_ssize_t size, Candidate item) noexcept nogil:
    # The gap sinks to the bottom first, which needs no unpredictable branch.
    cdef Py_ssize_t place = 0, child = 1
    while child < size:
        if child + 1 < size:
            child += beats(heap[child], heap[child + 1])
        heap[place] = heap[child]
        place, child = child, 2 * child + 1
    rise(heap, place, item)


cdef inline Candidate worst_of(const Shortlist* best) noexcept nogil:
    return best.items[best.size - 1 if best.k <= MOST_TO_SHIFT else 0]


cdef inline void offer(Shortlist* best, Candidate leaf) noexcept nogil:
    """Add a leaf to the shortlist, unless it is excluded or is not among the best k."""
    cdef bint full = best.size == best.k
    if full and not beats(leaf, worst_of(best)):
        return
    if best.excluded.size and holds(&best.excluded, ~leaf.vertex):
        return
    best.size += not full
    cdef Py_ssize_t place = best.size - 1
    if best.k <= MOST_TO_SHIFT:
        while place and beats(leaf, best.items[place - 1]):
            best.items[place] = best.items[place - 1]
            place -= 1
        best.items[place] = leaf
    elif full:
        replace_worst(best.items, best.size, leaf)
    else:
        rise(best.items, place, leaf)
    if best.size == best.k:
        best.floor = worst_of(best).log_prob


cdef inline Candidate take_worst(Shortlist* best) noexcept nogil:
    cdef Candidate worst = worst_of(best)
    best.size -= 1
    if best.k > MOST_TO_SHIFT:
        replace_worst(best.items, best.size, best.items[best.size])
    return worst
