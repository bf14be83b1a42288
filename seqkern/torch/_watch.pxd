cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t


@cython.final
cdef class Watch:
    cdef object weight, storage, loans
    cdef const uint32_t* users  # PyTorch's live count of the storage's users
    cdef object get_address  # the weight's data_ptr method
    cdef object address, version
    cdef tuple layout
    cdef const char* memory
    cdef Py_ssize_t size  # bytes from the weight's first number to the end of its last
    cdef bytes sample
    cdef uint64_t checksum
    cdef int64_t loans_checked  # loans.count at the last checksum
    cdef int64_t loans_repaid  # loans.repaid, as last read
    cdef bint counts_writes  # the version counter is compared
    cdef bint is_foreign  # something that does not count as a user may write to the memory
    cdef bint was_shared  # at the last check
    cdef bint has_changed

    cdef bint is_unchanged(self) except -1
    cdef bint is_same_as(self, Watch other) except -1
    cdef bint is_shared(self, int64_t loans) except -1
    cdef bint sample_matches(self) noexcept
    cdef object numbers(self)
