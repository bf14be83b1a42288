from seqkern._base.arena cimport Arena
from seqkern._engine.rnn.forward_pass cimport Forward
from seqkern._engine.rnn.sharing cimport Share, Sharing

cdef bint choose(Sharing* sharing, const Forward* run) noexcept nogil
cdef void lay_out_worker(
    Share* share, Arena* arena, const Forward* run, const Sharing* sharing
) noexcept nogil
cdef bint work(Share* share) noexcept nogil
