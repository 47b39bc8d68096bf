// Vectors of float32 for the CPU kernels, as wide as the processor has them.
//
// Every sum runs in the order written, so a row has the same bits in any batch and on any number of threads. The
// compiler is told to fuse no multiply-add by itself: it would not do so evenly.

#pragma once

#include <math.h>
#include <stdint.h>

#include "team.h"

#if defined(__AVX512F__)
#include <immintrin.h>
enum { LANES = 16, REGISTERS = 32 };
#define MULTIPLY_ADD _mm512_fmadd_ps
#define WIDEN(at) _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(at)))
#define EXTEND(at) _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)(at)))
#define EXTEND_SIGNS(at) (shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)(at)))
#define EXTEND_BYTES(at) (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)(at)))
#define LOOK_UP(table, codes) _mm512_permutexvar_ps((__m512i)(codes), _mm512_loadu_ps(table))
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
enum { LANES = 8, REGISTERS = 16 };
#define MULTIPLY_ADD _mm256_fmadd_ps
#define WIDEN(at) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(at)))
#define EXTEND(at) _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)(at)))
#define EXTEND_SIGNS(at) (shorts)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)(at)))
#define EXTEND_BYTES(at) (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)(at)))
#define LOOK_UP(table, codes)                                                              \
    _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)(codes)), \
                     _mm256_permutevar8x32_ps(_mm256_loadu_ps((table) + 8), (__m256i)(codes)), (__m256)((codes) << 28))
#elif defined(__aarch64__)
#include <arm_neon.h>
enum { LANES = 4, REGISTERS = 32 };
#define MULTIPLY_ADD(a, b, c) vfmaq_f32(c, a, b)
#define WIDEN(at) vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(at)))
#define EXTEND(at) vmovl_u16(vld1_u16(at))
#else
enum { LANES = 4, REGISTERS = 16 };
typedef _Float16 halves __attribute__((vector_size(8), aligned(2), may_alias));
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#define WIDEN(at) __builtin_convertvector(*(const halves *)(at), floats)
#define EXTEND(at) ((ints){(at)[0], (at)[1], (at)[2], (at)[3]})
#endif
#ifndef EXTEND_SIGNS
#define EXTEND_SIGNS(at) ((shorts){(at)[0], (at)[1], (at)[2], (at)[3]})
#define EXTEND_BYTES(at) ((ints){(at)[0], (at)[1], (at)[2], (at)[3]})
#define LOOK_UP(table, codes) ((floats){(table)[(codes)[0]], (table)[(codes)[1]], (table)[(codes)[2]], (table)[(codes)[3]]})
#endif

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t shorts __attribute__((vector_size(2 * LANES)));

// Inlined with constant counts, loops unroll and their sums stay in registers.
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

INLINE floats load(const float *at) { return *(const floats *)at; }
INLINE floats spread(float value) { return value - (floats){0}; }

INLINE float dot(const float *a, const float *b, int64_t count) {
    floats even = {0}, odd = {0};
    int64_t i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES) {
        even = MULTIPLY_ADD(load(a + i), load(b + i), even);
        odd = MULTIPLY_ADD(load(a + i + LANES), load(b + i + LANES), odd);
    }
    if (i + LANES <= count) even = MULTIPLY_ADD(load(a + i), load(b + i), even), i += LANES;

    union { floats whole; float __attribute__((vector_size(16))) fours[LANES / 4]; } sums = {even + odd};
    __auto_type four = sums.fours[0];
    UNROLLED for (int n = 1; n < LANES / 4; n++) four += sums.fours[n];
    float sum = (four[0] + four[2]) + (four[1] + four[3]);
    for (; i < count; i++) sum += a[i] * b[i];
    return sum;
}

INLINE float inverse_rms(const float *x, int64_t count, double eps) {
    return 1 / sqrtf(dot(x, x, count) / count + eps);
}
