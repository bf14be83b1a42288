# Lets the first thread that needs some work do it, while the others wait.

from libc.stdint cimport int64_t

from seqkern._base.platform cimport (
    process_id,
    shared_read,
    shared_replace,
    shared_write,
    sleep_briefly,
)

# While a thread is at the work, the state is the id of its process.
cdef enum:
    NOT_BEGUN = 0
    FINISHED = -1


cdef inline bint claim(int64_t* state) noexcept nogil:
    """Claim the work, or wait until another thread has finished it.

    True if the caller must do the work and then call finish().
    """
    cdef int64_t seen = shared_read(state)
    while seen != FINISHED:
        # A claim from before a fork has lost its thread, so it is taken over.
        if seen == process_id():
            sleep_briefly()
        elif shared_replace(state, seen, process_id()):
            return True
        seen = shared_read(state)
    return False


cdef inline void finish(int64_t* state, bint succeeded) noexcept nogil:
    """End a claim. After a failure, the next thread to claim the work tries again."""
    shared_write(state, FINISHED if succeeded else NOT_BEGUN)
