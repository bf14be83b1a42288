# Declares platform.h, which hides what differs between compilers, CPUs and operating systems.

from libc.stdint cimport int64_t, uint64_t


cdef extern from "seqkern/_base/platform.h" nogil:
    void yield_cpu()
    void sleep_briefly()
    void spin_pause()
    double seconds_now()
    int64_t process_id()

    void prefetch(const void* address)
    void prefetch_far(const void* address)  # as far as the second-level cache

    int64_t shared_add(int64_t* counter, int64_t amount)  # atomic; returns the old value
    bint shared_replace(int64_t* counter, int64_t old, int64_t new)  # false if it was not `old`
    int64_t shared_read(const int64_t* counter)
    void shared_write(int64_t* counter, int64_t value)

    void prefer_huge_pages(void* memory, size_t size)
    const bint KEEPS_SCRATCH  # between calls, in spare_memory

    bint cpu_has_avx2()
    bint cpu_has_avx512()
    bint cpu_has_avx_vnni()
    bint cpu_has_avx512_vnni()
    bint cpu_has_arm_dot()

    const uint64_t FLUSH_SUBNORMALS
    const uint64_t FLUSH_TINY_RESULTS
    uint64_t get_float_mode()
    void set_float_mode(uint64_t mode)


cdef inline uint64_t flush_subnormals() noexcept nogil:
    """Treat subnormal inputs and results as zero, and return the mode to restore.

    They would slow some CPUs a hundredfold.
    """
    cdef uint64_t mode = get_float_mode()
    set_float_mode(mode | FLUSH_SUBNORMALS)
    return mode


cdef inline uint64_t flush_tiny_results() noexcept nogil:
    """Flush subnormal results to zero, and return the mode to restore. On Arm, do nothing.

    Subnormal inputs keep their value, so no result moves by more than a subnormal number.
    """
    cdef uint64_t mode = get_float_mode()
    set_float_mode(mode | FLUSH_TINY_RESULTS)
    return mode
