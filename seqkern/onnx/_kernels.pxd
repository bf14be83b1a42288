from seqkern.onnx._c_api cimport OrtApi, OrtStatus

# One run of one node.
cdef struct Call:
    const OrtApi* api
    void* context
    OrtStatus status  # the first failure


cdef class Kernel:
    cdef object __weakref__
    cdef const OrtApi* api
    cdef int threads

    cdef int run(self, Call* call) noexcept nogil
