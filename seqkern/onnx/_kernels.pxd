from seqkern.onnx._tensors cimport Call


cdef class Kernel:
    cdef object __weakref__

    cdef int run(self, Call* call) noexcept nogil
