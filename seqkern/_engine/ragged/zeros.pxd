cdef void clear(char* data, Py_ssize_t size) noexcept nogil
cdef void touch_pages(char* zeros, Py_ssize_t size) noexcept nogil
