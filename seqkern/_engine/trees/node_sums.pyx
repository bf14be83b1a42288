"""Sums the gradients of a batch's paths at their nodes."""

from cython cimport floating
from libc.stdint cimport uint16_t
from libc.string cimport memcpy, memset

from seqkern._base.arena cimport Arena, allocate, release, reserve
from seqkern._base.status cimport DONE, OUT_OF_MEMORY
from seqkern._engine.ragged.scatter cimport scatter_add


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


cdef Status add_in_runs(const Scatter* job, Py_ssize_t stretch) noexcept nogil:
    """Do a scatter-add whose sums do not drift, though every sample adds to the root.

    It takes `stretch` entries at a time, which should name no row much more than RUN times. A row
    that has taken RUN terms is set aside and begins again from zero. What was set aside is a far
    shorter scatter-add, which is done last in the same way.

    scatter_add's own care for crowded rows would leave five times the error here, and take up to a
    third longer. The job has one block, and int64 rows that only we hold. If memory runs out, the
    target is incomplete.
    """
    cdef const int64_t* rows = <const int64_t*>job.selection.indices.data
    cdef Py_ssize_t count = job.selection.count, size = job.width * job.kernels.itemsize
    cdef Py_ssize_t first = 0, stop, runs = 0, entry
    if count <= stretch:
        return scatter_add(job)
    cdef Py_ssize_t terms_bytes = job.selection.rows * sizeof(uint16_t)
    cdef Arena arena = Arena(NULL, 0)
    reserve(&arena, terms_bytes)
    reserve(&arena, count // RUN * sizeof(int64_t))
    reserve(&arena, count // RUN * size)
    if not allocate(&arena):
        return OUT_OF_MEMORY
    cdef uint16_t* terms = <uint16_t*>reserve(&arena, terms_bytes)
    cdef int64_t* run_rows = <int64_t*>reserve(&arena, count // RUN * sizeof(int64_t))
    cdef char* run_sums = reserve(&arena, 0)
    cdef Scatter part
    cdef Status status = DONE
    if job.selection.rows < 8 * count:  # so clearing them all beats picking them out
        memset(terms, 0, terms_bytes)
    else:
        for entry in range(count):
            terms[rows[entry]] = 0
    while first < count and status == DONE:
        stop = min(count, first + stretch)
        part = part_of(job, first, stop)
        status = scatter_add(&part)
        for entry in range(first, stop):
            terms[rows[entry]] += 1
            if terms[rows[entry]] == RUN:
                terms[rows[entry]], run_rows[runs] = 0, rows[entry]
                memcpy(run_sums + runs * size, job.target + rows[entry] * size, size)
                memset(job.target + rows[entry] * size, 0, size)
                runs += 1
        first = stop
    part = job[0]
    part.selection.indices.data, part.selection.count = run_rows, runs
    part.source, part.source_rows, part.factors, part.scale = run_sums, NULL, NULL, 1
    if status == DONE:
        status = add_in_runs(&part, RUN)
    release(&arena)
    return status
