/* Integer primitives, on 32-bit elements that hold a sum or a word of packed fields. */
#pragma once
#include "seqkern/_simd/vector.h"

#ifdef __GNUC__
typedef int32_t ints __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t unsigned_ints __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t shorts __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t unsigned_shorts __attribute__((vector_size(VECTOR_BYTES)));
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

/* The low `bits` of v's representation, moved up by `shift`. */
static CYTHON_INLINE ints low_field(vec v, int shift, int bits) {
    return (ints)(((unsigned_ints)load_ints(&v) & ((1u << bits) - 1)) << shift);
}

#if REAL_BITS == 64 /* never called */
#define to_real(v) ((void)(v), splat(0))
#elif defined(__GNUC__)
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

/* dot_pairs: sum + x . w over two int16. dot_quads: the same over four int8, where x has
   ZERO_POINT added, because x86 multiplies unsigned bytes by signed ones. */
#if defined(__AVX512VNNI__)
#define dot_pairs(sum, x, w) INTS(dpwssd_epi32)(REG(sum), REG(x), REG(w))
#elif defined(__AVXVNNI__)
#define dot_pairs(sum, x, w) INTS(dpwssd_avx_epi32)(REG(sum), REG(x), REG(w))
#elif defined(INTS)
#define dot_pairs(sum, x, w) ((sum) + INTS(madd_epi16)(REG(x), REG(w)))
#elif defined(NEON)
static CYTHON_INLINE ints dot_pairs(ints sum, ints x, ints w) { /* all words of x are equal */
    const uint8x16_t evens_then_odds = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    int16x8_t apart = (int16x8_t)vqtbl1q_s8((int8x16_t)w, evens_then_odds);
    int32x4_t half = vmlal_laneq_s16((int32x4_t)sum, vget_low_s16(apart), (int16x8_t)x, 0);
    return (ints)vmlal_high_laneq_s16(half, apart, (int16x8_t)x, 1);
}
#else
#define FIELD(v, n, bits) ((ints)((unsigned_ints)(v) << (32 - ((n) + 1) * (bits))) >> (32 - (bits)))
#define PAIR(x, w, n) (FIELD(x, n, 16) * FIELD(w, n, 16))
#define dot_pairs(sum, x, w) ((sum) + PAIR(x, w, 0) + PAIR(x, w, 1))
#endif

#if defined(__AVX512VNNI__)
#define dot_quads(sum, x, w) INTS(dpbusd_epi32)(REG(sum), REG(x), REG(w))
#elif defined(__AVXVNNI__)
#define dot_quads(sum, x, w) INTS(dpbusd_avx_epi32)(REG(sum), REG(x), REG(w))
#elif defined(NEON) && defined(__ARM_FEATURE_DOTPROD)
#define dot_quads(sum, x, w) (ints)vdotq_s32((int32x4_t)(sum), (int8x16_t)(x), (int8x16_t)(w))
#define ZERO_POINT 0
#elif defined(INTS) && VECTOR_BYTES > 16
/* Cannot saturate: no two neighbouring weights add up to more than 128. */
#define dot_quads(sum, x, w) dot_pairs(sum, INTS(maddubs_epi16)(REG(x), REG(w)), (shorts){0} + 1)
#elif defined(INTS) || defined(NEON)
#define dot_quads(sum, x, w) \
    dot_pairs(dot_pairs(sum, (ints)((unsigned_shorts)(x) & 255), \
                        (ints)((shorts)((unsigned_shorts)(w) << 8) >> 8)), \
              (ints)((unsigned_shorts)(x) >> 8), (ints)((shorts)(w) >> 8))
#else
#define QUAD(x, w, n) ((FIELD(x, n, 8) & 255) * FIELD(w, n, 8))
#define dot_quads(sum, x, w) ((sum) + QUAD(x, w, 0) + QUAD(x, w, 1) + QUAD(x, w, 2) + QUAD(x, w, 3))
#endif
#ifndef ZERO_POINT
#define ZERO_POINT 128
#endif

/* Without VNNI, a product needs a register or two on its way into the sum. */
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
enum { INTEGER_TILE_ROWS = TILE_ROWS };
#else
enum { INTEGER_TILE_ROWS = TILE_ROWS - 1 };
#endif
