# Divides a batch among threads. Each sequence takes one position, and then one for each row, so
# that a range of positions is a fair share even of empty sequences.

from seqkern._engine.ragged.batch cimport Batch


cdef inline Py_ssize_t count_positions(const Batch* batch) noexcept nogil:
    return batch.rows + batch.sequences


cdef inline Py_ssize_t position_of(const Batch* batch, Py_ssize_t sequence) noexcept nogil:
    return batch.offsets[sequence] + sequence


cdef inline Py_ssize_t sequences_before(const Batch* batch, Py_ssize_t position) noexcept nogil:
    """Count the sequences that begin before a position."""
    cdef Py_ssize_t low = 0, high = batch.sequences, middle
    while low < high:
        middle = (low + high) // 2
        if position_of(batch, middle) < position:
            low = middle + 1
        else:
            high = middle
    return low
