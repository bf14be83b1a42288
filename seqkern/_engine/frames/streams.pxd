from libc.stdint cimport int64_t

from seqkern._base.status cimport Status
from seqkern._engine.frames.steps cimport FramePlan, Outcome, Port

cdef Status run_frame(const FramePlan* plan, const Port* ports, Outcome* outcome) noexcept nogil
cdef Status run_frames(
    const FramePlan* plan, const Port* ports, const int64_t* streams, Py_ssize_t frames,
    int64_t* failure,
) noexcept nogil
