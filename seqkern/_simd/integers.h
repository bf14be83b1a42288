/* Integer primitives, on 32-bit elements that hold a sum or a word of packed fields. */
#pragma once
#include "seqkern/_simd/vector.h"

#ifdef GNU_EXTENSIONS
typedef int32_t ints __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t unsigned_ints __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t shorts __attribute__((vector_size(VECTOR_BYTES)));
#else
typedef int32_t ints;
typedef uint32_t unsigned_ints;
#endif

static CYTHON_INLINE ints load_ints(const void *p) { ints v; memcpy(&v, p, sizeof v); return v; }
static CYTHON_INLINE void store_ints(void *p, ints v) { memcpy(p, &v, sizeof v); }

static CYTHON_INLINE ints splat_word(const void *p) {
    int32_t word;
    memcpy(&word, p, sizeof word);
    return (ints){0} + word;
}

/* Return the low `bits` of each element's representation, moved up by `shift`. */
static CYTHON_INLINE ints low_field(vec v, int shift, int bits) {
    return (ints)(((unsigned_ints)load_ints(&v) & ((1u << bits) - 1)) << shift);
}

#if REAL_BITS == 64 /* never called */
#define to_real(v) ((void)(v), splat(0))
#elif defined(GNU_EXTENSIONS)
#define to_real(v) __builtin_convertvector(v, vec)
#else
#define to_real(v) ((vec)(v))
#endif

#if defined(X86) && VECTOR_BYTES == 64
#define INTS(op) (ints)_mm512_##op
#define REG(v) ((__m512i)(v))
#elif defined(X86) && VECTOR_BYTES == 32
#define INTS(op) (ints)_mm256_##op
#define REG(v) ((__m256i)(v))
#elif defined(X86)
#define INTS(op) (ints)_mm_##op
#define REG(v) ((__m128i)(v))
#endif

/* dot_pairs adds to `sum` the products of the two int16 at `x` with those of each word of `w`.
   dot_quads does so for four int8, and x has ZERO_POINT added, since x86 wants it unsigned.
   A target lacks either if its instructions would be no faster than the next finer format's. */
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#if VECTOR_BYTES == 64
#define VNNI(op) __asm__(op " %2, %1, %0" : "+v"(sum) : "v"(splat_word(x)), "v"(w))
#else
#define VNNI(op) __asm__("%{vex%} " op " %2, %1, %0" : "+x"(sum) : "x"(splat_word(x)), "x"(w))
#endif
/* These use assembly, since Clang splits the intrinsic into a product and a sum. */
static CYTHON_INLINE ints dot_pairs(ints sum, const void *x, ints w) {
    VNNI("vpdpwssd");
    return sum;
}
static CYTHON_INLINE ints dot_quads(ints sum, const void *x, ints w) {
    VNNI("vpdpbusd");
    return sum;
}
enum { HAS_INT16 = 1, HAS_INT8 = 1, ZERO_POINT = 128 };
#elif defined(INTS) && VECTOR_BYTES > 16
#define add_pairs(sum, a, b) ((sum) + INTS(madd_epi16)(REG(a), REG(b)))
#define dot_pairs(sum, x, w) add_pairs(sum, splat_word(x), w)
/* Cannot saturate: no two neighbouring weights add up to more than 128. */
#define dot_quads(sum, x, w) \
    add_pairs(sum, INTS(maddubs_epi16)(REG(splat_word(x)), REG(w)), (shorts){0} + 1)
enum { HAS_INT16 = 1, HAS_INT8 = 1, ZERO_POINT = 128 };
#elif defined(INTS)
#define dot_pairs(sum, x, w) ((sum) + INTS(madd_epi16)(REG(splat_word(x)), REG(w)))
#define dot_quads(sum, x, w) (sum)
enum { HAS_INT16 = 1, HAS_INT8 = 0, ZERO_POINT = 0 };
#elif defined(NEON) && defined(__ARM_FEATURE_DOTPROD)
#define dot_pairs(sum, x, w) (sum)
static CYTHON_INLINE ints dot_quads(ints sum, const void *x, ints w) {
    float word; /* as an integer, it would go through a general register */
    memcpy(&word, x, sizeof word);
    __asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(w), "w"(word));
    return sum;
}
enum { HAS_INT16 = 0, HAS_INT8 = 1, ZERO_POINT = 0 };
#else
#define dot_pairs(sum, x, w) (sum)
#define dot_quads(sum, x, w) (sum)
enum { HAS_INT16 = 0, HAS_INT8 = 0, ZERO_POINT = 0 };
#endif

/* Without VNNI, a product needs a register or two on its way into the sum. */
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
enum { INTEGER_TILE_ROWS = TILE_ROWS };
#else
enum { INTEGER_TILE_ROWS = TILE_ROWS - 1 };
#endif
