from seqkern._base.status cimport Status
from seqkern._engine.rnn.forward_pass cimport Forward


cdef Status run_forward(const Forward* forward) noexcept nogil
