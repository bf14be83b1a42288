ctypedef void (*PoolTask)(void* job, int index, int count) noexcept nogil
ctypedef void (*IndexTask)(void* argument, size_t index) noexcept nogil

# The threads of a program that calls seqkern from native code, lent for one call.
cdef struct HostPool:
    int threads
    double patience  # seconds to wait for threads that must work together
    void* context
    # Runs task(argument, i) for each i below `count`, on whichever threads are free, and waits.
    void (*run_all)(void* context, IndexTask task, void* argument, size_t count) noexcept nogil

cdef HostPool* host_pool() noexcept nogil
cdef HostPool* use_host_pool(HostPool* pool) noexcept nogil
cdef void expect_work(double nanoseconds) noexcept nogil
cdef int run_on_host(PoolTask task, void* job, int size, bint together) noexcept nogil
