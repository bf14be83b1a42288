from seqkern._simd.ranges cimport word
from seqkern._simd.vector cimport vec


cdef extern from "seqkern/_simd/integers.h" nogil:
    ctypedef int ints

    enum:
        INTEGER_TILE_ROWS
        ZERO_POINT

    ints load_ints(const void* source)
    void store_ints(void* target, ints v)
    ints splat_word(const void* word)
    ints low_field(vec v, int shift, int bits)
    ints dot_pairs(ints total, ints x, ints w)
    ints dot_quads(ints total, ints x, ints w)
    vec to_real(ints total)
