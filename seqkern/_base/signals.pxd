from seqkern._base.status cimport Status

# The time between two checks for signals. Ctrl-C feels prompt at this interval, and waiting for the
# GIL (up to 5 ms) costs little.
cdef double POLL_SECONDS

cdef bint handles_signals() noexcept nogil
cdef Status run_handlers() noexcept nogil
cdef Status poll_signals() noexcept nogil
