from seqkern._simd.table cimport Kernels, Panels, Product, Strided


cdef Py_ssize_t workspace_bytes(const Panels* panels, Py_ssize_t rows) noexcept nogil
cdef bint fill(
    const Kernels* kernels, const Panels* panels, Py_ssize_t first, Py_ssize_t columns,
    Strided source, char* workspace,
) noexcept nogil
cdef void multiply(const Kernels* kernels, const Panels* panels, Product product) noexcept nogil
