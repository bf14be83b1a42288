"""Takes an optimiser's step: one pass to measure all the gradients, and one to update.

Both cut the parameters into fixed blocks, so the norm does not depend on the thread count.
"""

from libc.float cimport DBL_MAX
from libc.math cimport NAN, fabs, isfinite, sqrt

from seqkern._base.parallel cimport run_chunks, team_size
from seqkern._base.platform cimport flush_tiny_results, set_float_mode
from seqkern._engine.numbers cimport number_at

# A block is short enough that a float32 sum of squares stays accurate.
cdef Py_ssize_t BLOCK_NUMBERS = 8192
# A chunk is long enough that handing it to a thread costs nothing.
cdef Py_ssize_t BLOCKS_PER_CHUNK = 4
# The time to measure, as a fraction of the time to update. Measuring reads one array, and an update
# reads and writes several.
cdef double MEASURING_FRACTION = 0.2
# Rough costs of an update, for choosing a team. A sparse gradient's rows are listed.
cdef double BYTES_PER_NANOSECOND = 12
cdef double NANOSECONDS_PER_LISTED_ROW = 10

cdef struct Job:
    const Step* step
    double* block_norms  # NULL to update


cdef inline Py_ssize_t block_rows(const Update* update) noexcept nogil:
    return max(1, BLOCK_NUMBERS // max(update.width, 1))


cdef void count_blocks(Step* step) noexcept nogil:
    """Number the blocks of all the parameters, and estimate the step's time."""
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


cdef double scaled_norm(const char* data, Py_ssize_t itemsize, Py_ssize_t count) noexcept nogil:
    """Return the Euclidean norm, or NaN if any number is not finite.

    The numbers are first divided by the largest, so their squares cannot overflow.
    """
    cdef double largest = 0, squares = 0, number
    cdef Py_ssize_t i
    for i in range(count):
        number = fabs(number_at(data, itemsize, i))
        if not isfinite(number):
            return NAN
        largest = max(largest, number)
    if largest == 0:
        return 0
    for i in range(count):
        number = number_at(data, itemsize, i) / largest
        squares += number * number
    return min(largest * sqrt(squares), DBL_MAX)


cdef double measure(const Part* part, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
    """Return the norm of rows [first, stop) of a parameter's gradient."""
    cdef Py_ssize_t itemsize = part.kernels.itemsize, count = (stop - first) * part.update.width
    cdef const char* grad = part.update.grad + first * part.update.width * itemsize
    cdef double squares = part.kernels.optim.sum_squares(grad, count)
    return sqrt(squares) if isfinite(squares) else scaled_norm(grad, itemsize, count)


cdef void take_blocks(void* task, Py_ssize_t first, Py_ssize_t stop, int _thread) noexcept nogil:
    """Measure or update blocks [first, stop), which are numbered through all the parameters."""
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
    run_chunks(take_blocks, &job, job.step.blocks, BLOCKS_PER_CHUNK,
               team_size(nanoseconds, job.step.blocks))
    set_float_mode(mode)


cdef double gradient_norm(const Step* step, double* block_norms) noexcept nogil:
    """Return the norm of all the gradients together, or NaN if any is not finite.

    `block_norms` is scratch memory, with room for one number for each block.
    """
    run(Job(step, block_norms), MEASURING_FRACTION * step.nanoseconds)
    return scaled_norm(<const char*>block_norms, sizeof(double), step.blocks)


cdef void update(const Step* step) noexcept nogil:
    run(Job(step, NULL), step.nanoseconds)
