# Declares the integer primitives, which integers.h defines and explains.

from seqkern._simd.vector cimport vec


cdef extern from "seqkern/_simd/integers.h" nogil:
    ctypedef int ints

    enum:
        HAS_INT16
        HAS_INT8
        INTEGER_TILE_ROWS
        ZERO_POINT

    ints load_ints(const void* source)
    void store_ints(void* target, ints v)
    ints low_field(vec v, int shift, int bits)
    ints dot_pairs(ints total, const void* x, ints w)
    ints dot_quads(ints total, const void* x, ints w)
    vec to_real(ints total)
