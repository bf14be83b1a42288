/* The vector type and its primitives. setup.py defines VECTOR_BYTES and REAL_BITS. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "seqkern/_base/platform.h"

#if REAL_BITS == 32
typedef float real;
typedef uint32_t real_bits;
#define MANTISSA_BITS 23
#define BY_TYPE(single, double_) single
#else
typedef double real;
typedef uint64_t real_bits;
#define MANTISSA_BITS 52
#define BY_TYPE(single, double_) double_
#endif

#ifdef GNU_EXTENSIONS
typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef real unaligned_vec __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real))));
typedef real_bits vec_bits __attribute__((vector_size(VECTOR_BYTES)));
#define splat(x) ((real)(x) - (vec){0})
#else /* MSVC has no vector types, so a vector is one number. */
typedef real vec, unaligned_vec;
typedef real_bits vec_bits;
#define splat(x) ((real)(x))
#endif
#define VLEN ((int)(sizeof(vec) / sizeof(real)))

#if VECTOR_BYTES == 64 && defined(__AVX512F__)
#define X86(op) BY_TYPE(_mm512_##op##_ps, _mm512_##op##_pd)
#elif VECTOR_BYTES == 32 && defined(__AVX2__)
#define X86(op) BY_TYPE(_mm256_##op##_ps, _mm256_##op##_pd)
#elif VECTOR_BYTES == 16 && defined(__SSE2__) && defined(GNU_EXTENSIONS)
#define X86(op) BY_TYPE(_mm_##op##_ps, _mm_##op##_pd)
#elif VECTOR_BYTES == 16 && defined(__aarch64__)
#define NEON(op) BY_TYPE(v##op##q_f32, v##op##q_f64)
#endif

#if defined(X86) && VECTOR_BYTES == 64 /* GCC would make a vector of the mask, and then use that */
#define COMPARE(a, b, how) BY_TYPE(_mm512_cmp_ps_mask, _mm512_cmp_pd_mask)(a, b, how)
#define if_less(a, b, yes, no) X86(mask_blend)(COMPARE(a, b, _CMP_LT_OQ), no, yes)
#define if_equal(a, b, yes, no) X86(mask_blend)(COMPARE(a, b, _CMP_EQ_OQ), no, yes)
#elif defined(GNU_EXTENSIONS)
#define if_less(a, b, yes, no) \
    ((vec)(((vec_bits)((a) < (b)) & (vec_bits)(yes)) | (~(vec_bits)((a) < (b)) & (vec_bits)(no))))
#define if_equal(a, b, yes, no) \
    ((vec)(((vec_bits)((a) == (b)) & (vec_bits)(yes)) | (~(vec_bits)((a) == (b)) & (vec_bits)(no))))
#else
#define if_less(a, b, yes, no) ((a) < (b) ? (yes) : (no))
#define if_equal(a, b, yes, no) ((a) == (b) ? (yes) : (no))
#endif

/* at_least and at_most keep a NaN in x; x86 returns its second operand then. */
#if defined(X86)
#include <immintrin.h>
#define at_least(x, low) X86(max)(low, x)
#define at_most(x, high) X86(min)(high, x)
#elif defined(NEON)
#include <arm_neon.h>
#define at_least(x, low) NEON(max)(x, low)
#define at_most(x, high) NEON(min)(x, high)
#else
#define at_least(x, low) if_less(x, low, low, x)
#define at_most(x, high) if_less(high, x, high, x)
#endif

#if defined(X86) && defined(__FMA__)
#define vec_fma(a, b, c) X86(fmadd)(a, b, c)
#elif defined(NEON)
#define vec_fma(a, b, c) NEON(fma)(c, a, b)
#else
#define vec_fma(a, b, c) ((a) * (b) + (c))
#endif

/* Return sum + x * w, for a number x. NEON has a by-element form, which compilers seldom find. */
#if defined(NEON)
static CYTHON_INLINE vec fma_number(real x, vec w, vec sum) {
    __asm__(BY_TYPE("fmla %0.4s, %1.4s, %2.s[0]", "fmla %0.2d, %1.2d, %2.d[0]")
            : "+w"(sum) : "w"(w), "w"(x));
    return sum;
}
#else
#define fma_number(x, w, sum) vec_fma(splat(x), w, sum)
#endif

/* The register tile. Its sums, one row of weights and one input must fit the register file. */
#if VECTOR_BYTES == 64 /* 32 registers */
enum { TILE_ROWS = 6, PANEL_VECTORS = 4 };
#elif defined(NEON) /* 32 registers, but GCC loads every row's input at once */
enum { TILE_ROWS = 5, PANEL_VECTORS = 4 };
#elif VECTOR_BYTES == 32 /* 16 registers */
enum { TILE_ROWS = 4, PANEL_VECTORS = 3 };
#else /* 16 registers, and one more is taken by the unfused product */
enum { TILE_ROWS = 3, PANEL_VECTORS = 3 };
#endif

/* A frame plan's strip. Its running values, two operands for each and constants must fit too. */
#if VECTOR_BYTES == 64 || defined(NEON)
enum { STRIP_VECTORS = 8 };
#else
enum { STRIP_VECTORS = 4 };
#endif

/* Fail to compile unless `holds`. An array of negative size does so in any version of C. */
#define STATIC_ASSERT(name, holds) typedef char name[(holds) ? 1 : -1]
/* tile.pxd has one case for each height and width, and one row takes three panels at once. */
STATIC_ASSERT(tile_has_a_case_for_each_height, TILE_ROWS <= 6);
STATIC_ASSERT(tile_has_a_case_for_each_width, 1 <= PANEL_VECTORS && PANEL_VECTORS <= 4);
STATIC_ASSERT(tile_holds_three_panels_of_one_row, TILE_ROWS >= 3);
STATIC_ASSERT(shuffles_and_scratch_cover_a_vector, VLEN <= 16 && sizeof(vec) <= 64);

#define vec_load(p) ((vec)*(const unaligned_vec *)(p))
#define vec_store(p, v) (*(unaligned_vec *)(p) = (v))

/* Return each element's own index. */
static CYTHON_INLINE vec positions(void) {
    static const real numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return vec_load(numbers);
}

/* load_first and store_first touch only `count` numbers, from 0 to VLEN. The rest load as 0.
   first_equal gives the first element in which two vectors are equal, or VLEN. */
#define ELEMENT(v, i) ((real *)&(v))[i]
#if defined(X86) && VECTOR_BYTES == 64
#define load_first(p, count) X86(maskz_loadu)((1u << (count)) - 1, p)
#define store_first(p, v, count) X86(mask_storeu)(p, (1u << (count)) - 1, v)
#define first_equal(a, b) __builtin_ctz(COMPARE(a, b, _CMP_EQ_OQ) | 1u << VLEN)
#elif defined(X86) && VECTOR_BYTES == 32
#define FIRST_ELEMENTS(count) ((__m256i)(positions() < splat((int)(count))))
#define load_first(p, count) X86(maskload)(p, FIRST_ELEMENTS(count))
/* Store in pieces, because AVX2's masked store takes about 18 cycles on AMD. */
static CYTHON_INLINE void store_first(real *p, vec v, int count) {
    int bytes = count * sizeof(real);
    char *target = (char *)p;
    __m128i rest = _mm256_castsi256_si128((__m256i)v);
    if (count == VLEN) vec_store(p, v);
    if (bytes & 16) {
        _mm_storeu_si128((__m128i *)target, rest);
        rest = _mm256_extracti128_si256((__m256i)v, 1), target += 16;
    }
    if (bytes & 8) {
        memcpy(target, &rest, 8);
        rest = _mm_unpackhi_epi64(rest, rest), target += 8;
    }
    if (bytes & 4) memcpy(target, &rest, 4);
}
#define first_equal(a, b) __builtin_ctz(X86(movemask)((vec)((a) == (b))) | 1u << VLEN)
#else
static CYTHON_INLINE vec load_first(const real *p, int count) {
    vec v = splat(0);
    if (count == VLEN) return vec_load(p);
    for (int i = 0; i < VLEN - 1; i++) ELEMENT(v, i) = i < count ? p[i] : 0;
    return v;
}
static CYTHON_INLINE void store_first(real *p, vec v, int count) {
    if (count == VLEN) vec_store(p, v);
    else for (int i = 0; i < VLEN - 1; i++) if (i < count) p[i] = ELEMENT(v, i);
}
static CYTHON_INLINE int first_equal(vec a, vec b) {
    int first = VLEN;
    for (int i = VLEN - 1; i >= 0; i--) first = ELEMENT(a, i) == ELEMENT(b, i) ? i : first;
    return first;
}
#endif

static CYTHON_INLINE vec square_root(vec v) {
#if defined(X86)
    return X86(sqrt)(v);
#elif defined(NEON)
    return NEON(sqrt)(v);
#else
    for (int i = 0; i < VLEN; i++) ELEMENT(v, i) = BY_TYPE(sqrtf, sqrt)(ELEMENT(v, i));
    return v;
#endif
}

/* result[i] = (a then b)[from]. A constant pattern compiles to shuffles. */
#if defined(__clang__)
#define SHUFFLE(result, a, b, from) \
    for (int i = 0; i < VLEN; i++) result[i] = ((from) < VLEN ? a : b)[(from) % VLEN]
#elif defined(GNU_EXTENSIONS)
#define SHUFFLE(result, a, b, from) \
    vec_bits order = {0}; \
    _Pragma("GCC unroll 16") for (int i = 0; i < VLEN; i++) order[i] = (from); \
    result = __builtin_shuffle(a, b, order)
#else
#define SHUFFLE(result, a, b, from) result = a
#endif

/* Alternate the elements of the low (half = 0) or high halves of a and b. */
static CYTHON_INLINE vec interleave(vec a, vec b, int half) {
    vec result = a;
    SHUFFLE(result, a, b, (half * VLEN + i) / 2 + i % 2 * VLEN);
    return result;
}

/* Exchange the elements that lie `distance` apart, a power of two. */
static CYTHON_INLINE vec swap_elements(vec v, int distance) {
    vec result = v;
    SHUFFLE(result, v, v, i ^ distance);
    return result;
}

/* result[i] = (a then b)[pattern[i]], for a pattern that is not constant. Any pattern is safe.
   A number of `a` must stay in its place, which is all that AVX2 can do at once. */
static CYTHON_INLINE vec pick(vec a, vec b, const void *pattern) {
    vec_bits order;
    memcpy(&order, pattern, sizeof order);
#if defined(X86) && VECTOR_BYTES == 64
    return X86(permutex2var)(a, (__m512i)order, b);
#elif defined(X86) && VECTOR_BYTES == 32 && REAL_BITS == 32 /* where `a` stays in its place */
    return _mm256_blendv_ps(a, _mm256_permutevar8x32_ps(b, (__m256i)order), (vec)(order << 28));
#elif defined(NEON) && REAL_BITS == 32 /* by bytes, four for each number */
    uint8x16x2_t both = {{(uint8x16_t)a, (uint8x16_t)b}};
    return (vec)vqtbl2q_u8(both, (uint8x16_t)((order & 7) * 0x04040404 + 0x03020100));
#elif defined(GNU_EXTENSIONS) && !defined(__clang__)
    return __builtin_shuffle(a, b, order);
#else
    real both[2 * VLEN];
    vec_store(both, a), vec_store(both + VLEN, b);
    for (int i = 0; i < VLEN; i++) ELEMENT(a, i) = both[((real_bits *)&order)[i] % (2 * VLEN)];
    return a;
#endif
}

/* Combine each element with the one `distance` away: their sum if `add`, or else the larger. */
static CYTHON_INLINE vec fold(vec v, int distance, int add) {
    vec other = swap_elements(v, distance);
    return !distance ? v : add ? v + other : (vec)at_least(v, other);
}

static CYTHON_INLINE real fold_all(vec v, int add) {
    real first;
    v = fold(fold(fold(fold(v, VLEN / 2, add), VLEN / 4, add), VLEN / 8, add), VLEN / 16, add);
    memcpy(&first, &v, sizeof first);
    return first;
}
#define vec_total(v) fold_all(v, 1)
#define vec_largest(v) fold_all(v, 0)

#if defined(X86) && VECTOR_BYTES == 64
#define count_equal(a, b) __builtin_popcount(COMPARE(a, b, _CMP_EQ_OQ))
#elif defined(X86) && VECTOR_BYTES == 32
#define count_equal(a, b) __builtin_popcount(X86(movemask)((vec)((a) == (b))))
#else
#define count_equal(a, b) ((int)vec_total(if_equal(a, b, splat(1), splat(0))))
#endif

/* Shift each element's low bits into its exponent, which makes a power of two. */
static CYTHON_INLINE vec low_bits_as_exponent(vec v) {
    vec_bits bits;
    memcpy(&bits, &v, sizeof v);
    bits <<= MANTISSA_BITS;
    memcpy(&v, &bits, sizeof v);
    return v;
}
