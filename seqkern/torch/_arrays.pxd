from numpy cimport ndarray


cpdef as_array(tensor)
cdef object as_tensor(ndarray array)
