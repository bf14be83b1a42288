cdef void* take_block(size_t size, bint is_scratch) noexcept nogil
cdef void return_block(void* memory) noexcept nogil
