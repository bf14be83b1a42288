# Reads and writes single numbers of a float32 or float64 array, for work too small for a kernel.


cdef inline double number_at(const char* data, Py_ssize_t itemsize, Py_ssize_t i) noexcept nogil:
    return (<const float*>data)[i] if itemsize == 4 else (<const double*>data)[i]


cdef inline void set_number(
    char* data, Py_ssize_t itemsize, Py_ssize_t i, double value
) noexcept nogil:
    if itemsize == 4:
        (<float*>data)[i] = value
    else:
        (<double*>data)[i] = value
