"""Sums the gradients of a batch's paths at their nodes."""

from cython cimport floating
from libc.stdint cimport uint16_t
from libc.string cimport memcpy, memset

from seqkern._base.arena cimport Arena, allocate, release, reserve
from seqkern._base.status cimport DONE, OUT_OF_MEMORY
from seqkern._engine.ragged.scatter cimport scatter_add

# The sums that add_in_runs() has set aside.
cdef struct Runs:
    uint16_t* terms  # for each row of the target, how many its present run has
    int64_t* rows
    char* sums


cdef void list_owners(const Paths* paths, int64_t* samples) noexcept nogil:
    """Write the sample of each entry of the paths."""
    cdef Py_ssize_t sample, entry
    for sample in range(paths.samples):
        for entry in range(paths.offsets[sample], paths.offsets[sample + 1]):
            samples[entry] = sample


cdef inline void scale_as(Scaling job, const floating* source, floating* out) noexcept nogil:
    cdef Py_ssize_t sample, first = 0, stop, i
    cdef floating factor
    for sample in range(job.samples):
        factor = (<const floating*>job.factors)[sample]
        stop = job.offsets[sample + 1] if job.offsets else first + job.width
        for i in range(first, stop):
            out[i] = factor * source[i]
        first = stop


cdef void scale_samples(Scaling job) noexcept nogil:
    if job.itemsize == 4:
        scale_as(job, <const float*>job.source, <float*>job.out)
    else:
        scale_as(job, <const double*>job.source, <double*>job.out)


cdef inline Scatter part_of(const Scatter* job, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
    """Describe entries [first, stop) of a scatter-add as one of their own."""
    cdef Scatter part = job[0]
    part.selection.indices.data = <const int64_t*>job.selection.indices.data + first
    part.selection.count = stop - first
    if job.source_rows:
        part.source_rows += first
    else:
        part.source += first * job.width * job.kernels.itemsize
    if job.factors:
        part.factors += first * job.kernels.itemsize
    return part


cdef Py_ssize_t add_and_set_aside(
    const Scatter* job, Py_ssize_t stretch, Runs runs
) noexcept nogil:
    """Do a scatter-add, `stretch` entries at a time, and return how many runs were set aside.

    The runs may overwrite the job's own rows and source, since they stay behind its entries.
    """
    cdef const int64_t* rows = <const int64_t*>job.selection.indices.data
    cdef Py_ssize_t count = job.selection.count, size = job.width * job.kernels.itemsize
    cdef Py_ssize_t first = 0, stop, found = 0, entry
    cdef int64_t row
    cdef Scatter part
    if job.selection.rows < 8 * count:  # so clearing them all beats picking them out
        memset(runs.terms, 0, job.selection.rows * sizeof(uint16_t))
    else:
        for entry in range(count):
            runs.terms[rows[entry]] = 0
    while first < count:
        stop = min(count, first + stretch)
        part = part_of(job, first, stop)
        if scatter_add(&part) != DONE:  # the target is half written, so it is too late to fail
            scatter_add(&part, False)
        for entry in range(first, stop):
            row = rows[entry]
            runs.terms[row] += 1
            if runs.terms[row] == RUN:
                runs.terms[row], runs.rows[found] = 0, row
                memcpy(runs.sums + found * size, job.target + row * size, size)
                memset(job.target + row * size, 0, size)
                found += 1
        first = stop
    return found


cdef Status add_in_runs(const Scatter* job, Py_ssize_t stretch) noexcept nogil:
    """Do a scatter-add whose sums do not drift, though every sample adds to the root.

    It takes `stretch` entries at a time, which should name no row much more than RUN times. A row
    that has taken RUN terms is set aside and begins again from zero. What was set aside is a far
    shorter scatter-add, which is done last in the same way.

    scatter_add's own care for crowded rows would leave five times the error here, and take up to a
    third longer. The job has one block, and int64 rows that only we hold.
    """
    cdef Py_ssize_t most = job.selection.count // RUN, size = job.width * job.kernels.itemsize
    if job.selection.count <= stretch:
        return scatter_add(job)
    cdef Arena arena = Arena(NULL, 0)
    reserve(&arena, job.selection.rows * sizeof(uint16_t))
    reserve(&arena, most * sizeof(int64_t))
    reserve(&arena, most * size)
    if not allocate(&arena):
        return OUT_OF_MEMORY
    cdef Runs runs
    runs.terms = <uint16_t*>reserve(&arena, job.selection.rows * sizeof(uint16_t))
    runs.rows = <int64_t*>reserve(&arena, most * sizeof(int64_t))
    runs.sums = reserve(&arena, 0)
    cdef Scatter rest = job[0]
    rest.selection.indices.data, rest.source = runs.rows, runs.sums
    rest.source_rows, rest.factors, rest.scale = NULL, NULL, 1
    rest.selection.count = add_and_set_aside(job, stretch, runs)
    while rest.selection.count > RUN:
        rest.selection.count = add_and_set_aside(&rest, RUN, runs)
    scatter_add(&rest, False)
    release(&arena)
    return DONE
