from seqkern._base.host_pool cimport PoolTask


cdef enum:
    # OpenMP aborts the process if it cannot start a thread, so absurd counts are never asked for.
    LARGEST_TEAM = 1024

cdef int usable_cores() noexcept nogil
cdef void run_on_pool(PoolTask task, void* job, int size) noexcept nogil
