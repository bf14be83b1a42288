# Declares the vector type and its primitives, which vector.h defines and explains.
#
# Cython takes `vec` for a number, so + - * / work on it. Constants must go through splat().


cdef extern from "seqkern/_simd/vector.h" nogil:
    ctypedef double real  # float or double, by REAL_BITS
    ctypedef double vec

    enum:
        REAL_BITS
        VLEN  # elements in a vector
        TILE_ROWS
        PANEL_VECTORS
        STRIP_VECTORS

    double by_type "BY_TYPE"(double for_float32, double for_float64)
    vec splat(real x)  # x in every element
    vec positions()
    vec load "vec_load"(const real* source)
    void store "vec_store"(real* target, vec v)
    vec load_first(const real* source, int count)
    void store_first(real* target, vec v, int count)
    vec fma "vec_fma"(vec a, vec b, vec c)
    vec fma_number(real x, vec w, vec total)
    vec at_least(vec x, vec low)
    vec at_most(vec x, vec high)
    vec if_less(vec a, vec b, vec yes, vec no)
    vec if_equal(vec a, vec b, vec yes, vec no)
    int first_equal(vec a, vec b)
    int count_equal(vec a, vec b)
    vec square_root(vec v)
    vec swap_elements(vec v, int distance)
    vec interleave(vec a, vec b, int half)
    vec pick(vec a, vec b, const void* pattern)
    real total "vec_total"(vec v)  # the sum of its elements
    real largest "vec_largest"(vec v)
    vec low_bits_as_exponent(vec v)


cdef inline void add_to(real* target, vec v) noexcept nogil:
    store(target, load(target) + v)
