# What a target offers the engine for listed rows. Conventions are as in table.pxd.

from libc.stdint cimport int64_t

# Rows to add to listed rows of a target. In order of i:
#     target[target_rows[i]] += factors[e] * source[source_rows[e]], e = entries[i].
# A NULL list counts up from 0, and NULL factors are all `scale`.
cdef struct Additions:
    char* target
    const char* source
    Py_ssize_t width
    Py_ssize_t count
    const int64_t* target_rows
    const int64_t* entries
    const int64_t* source_rows
    const char* factors
    double scale
    bint cold  # prefetch the target's rows ahead
    # The same again for further blocks, whose source rows follow these.
    Py_ssize_t blocks
    Py_ssize_t block_stride  # of the target

cdef struct RowKernels:
    void (*add_to_row)(char*, const char*, Py_ssize_t) noexcept nogil
    void (*add_rows)(const Additions*) noexcept nogil
    bint (*maybe_outside)(const void*, bint, Py_ssize_t, int64_t, int64_t) noexcept nogil
