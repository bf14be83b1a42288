"""An optimiser's step over all its parameters: one pass to measure the gradients, one to update.

Both cut the parameters into blocks that do not depend on the threads, and so nor does the norm.
"""

from libc.float cimport DBL_MAX
from libc.math cimport NAN, fabs, isfinite, sqrt

from seqkern._base.parallel cimport run_chunks, team_size
from seqkern._base.platform cimport flush_tiny_results, set_float_mode
from seqkern._engine.numbers cimport number_at

# Short enough that a float32 sum of squares stays accurate, long enough that a turn costs nothing.
cdef Py_ssize_t BLOCK_NUMBERS = 8192
cdef Py_ssize_t BLOCKS_PER_TURN = 4
# Measuring reads one array, and an update reads and writes several.
cdef double MEASURING_SHARE = 0.2
cdef double BYTES_PER_NANOSECOND = 12
cdef double NANOSECONDS_PER_LISTED_ROW = 10

cdef struct Job:
    const Step* step
    double* block_norms  # NULL to update


cdef inline Py_ssize_t block_rows(const Update* update) noexcept nogil:
    return max(1, BLOCK_NUMBERS // max(update.width, 1))


cdef void count_blocks(Step* step) noexcept nogil:
    cdef Part* part
    cdef Py_ssize_t i, rows
    step.blocks, step.nanoseconds = 0, 0
    for i in range(step.count):
        part = &step.parts[i]
        part.first_block, rows = step.blocks, block_rows(&part.update)
        if part.update.width:
            step.blocks += (part.update.count + rows - 1) // rows
        step.nanoseconds += part.update.count * (
            part.update.width * part.kernels.itemsize / BYTES_PER_NANOSECOND
            + (NANOSECONDS_PER_LISTED_ROW if part.update.rows else 0)
        )


cdef double careful_norm(const char* data, Py_ssize_t itemsize, Py_ssize_t count) noexcept nogil:
    """A norm whose squares cannot overflow. It is NaN if any number is not finite."""
    cdef double largest = 0, squares = 0, number
    cdef Py_ssize_t i
    for i in range(count):
        number = fabs(number_at(data, itemsize, i))
        if not isfinite(number):
            return NAN
        largest = max(largest, number)
    for i in range(count if largest else 0):
        number = number_at(data, itemsize, i) / largest
        squares += number * number
    return min(largest * sqrt(squares), DBL_MAX)


cdef double measure(const Part* part, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t itemsize = part.kernels.itemsize, count = (stop - first) * part.update.width
    cdef const char* grad = part.update.grad + first * part.update.width * itemsize
    cdef double squares = part.kernels.optim.sum_squares(grad, count)
    return sqrt(squares) if isfinite(squares) else careful_norm(grad, itemsize, count)


cdef void take_blocks(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    cdef const Job* job = <const Job*>task
    cdef const Part* parts = job.step.parts
    cdef Py_ssize_t i = 0, block, rows, start, end
    for block in range(first, stop):
        while i + 1 < job.step.count and parts[i + 1].first_block <= block:
            i += 1
        rows = block_rows(&parts[i].update)
        start = (block - parts[i].first_block) * rows
        end = min(start + rows, parts[i].update.count)
        if job.block_norms:
            job.block_norms[block] = measure(&parts[i], start, end)
        else:
            parts[i].kernels.optim.update(&parts[i].update, start, end)


cdef void run(Job job, double nanoseconds) noexcept nogil:
    # The averages of a weight that is no longer used decay into the slow subnormal numbers.
    mode = flush_tiny_results()
    run_chunks(take_blocks, &job, job.step.blocks, BLOCKS_PER_TURN,
               team_size(nanoseconds, job.step.blocks))
    set_float_mode(mode)


cdef double gradient_norm(const Step* step, double* block_norms) noexcept nogil:
    """The norm of all the gradients together, or NaN if any is not finite."""
    run(Job(step, block_norms), MEASURING_SHARE * step.nanoseconds)
    return careful_norm(<const char*>block_norms, sizeof(double), step.blocks)


cdef void update(const Step* step) noexcept nogil:
    run(Job(step, NULL), step.nanoseconds)
