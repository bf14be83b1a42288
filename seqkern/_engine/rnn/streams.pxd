from libc.stdint cimport int64_t

from seqkern._base.status cimport Status
from seqkern._engine.rnn.forward_pass cimport Forward

cdef Status run_streams(Forward run, const int64_t* streams) noexcept nogil
