// Vectors of float32 for the CPU kernels, as wide as the processor has them.
//
// Every sum runs in the order written, so a row has the same bits in any batch and on any number of threads. The
// compiler is told to fuse no multiply-add by itself: it would not do so evenly.

#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "team.h"

#if defined(__AVX512BW__)
#include <immintrin.h>
#define WITH_AVX512
enum { LANES = 16, REGISTERS = 32 };
#define MULTIPLY_ADD _mm512_fmadd_ps
#define WIDEN(at) _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(at)))
#define EXTEND(at) _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)(at)))
#define EXTEND_SIGNS(at) (shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)(at)))
#define EXTEND_BYTES(at) (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)(at)))
#define EXTEND_SHORTS(at) (ints)_mm512_cvtepi16_epi32(_mm256_loadu_si256((const __m256i *)(at)))
#define LOOK_UP(table, codes) _mm512_permutexvar_ps((__m512i)(codes), _mm512_loadu_ps(table))
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define WITH_AVX2
enum { LANES = 8, REGISTERS = 16 };
#define MULTIPLY_ADD _mm256_fmadd_ps
#define WIDEN(at) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(at)))
#define EXTEND(at) _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)(at)))
#define EXTEND_SIGNS(at) (shorts)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)(at)))
#define EXTEND_BYTES(at) (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)(at)))
#define EXTEND_SHORTS(at) (ints)_mm256_cvtepi16_epi32(_mm_loadu_si128((const __m128i *)(at)))
#define LOOK_UP(table, codes)                                                              \
    _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)(codes)), \
                     _mm256_permutevar8x32_ps(_mm256_loadu_ps((table) + 8), (__m256i)(codes)), (__m256)((codes) << 28))
#elif defined(__aarch64__)
#include <arm_neon.h>
enum { LANES = 4, REGISTERS = 32 };
#define MULTIPLY_ADD(a, b, c) vfmaq_f32(c, a, b)
#define WIDEN(at) vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(at)))
#define EXTEND(at) vmovl_u16(vld1_u16(at))
#define EXTEND_SHORTS(at) (ints)vmovl_s16(vld1_s16(at))
#else
enum { LANES = 4, REGISTERS = 16 };
typedef _Float16 halves __attribute__((vector_size(8), aligned(2), may_alias));
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#define WIDEN(at) __builtin_convertvector(*(const halves *)(at), floats)
#define EXTEND(at) ((ints){(at)[0], (at)[1], (at)[2], (at)[3]})
#define EXTEND_SHORTS EXTEND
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
#define ROLLED _Pragma("GCC unroll 1")

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t whole(int64_t count, int64_t size) { return (count + size - 1) / size; }  // runs that hold them all

INLINE floats load(const float *at) { return *(const floats *)at; }
INLINE void store(float *at, floats values) { *(floats *)at = values; }
INLINE floats spread(float value) { return value - (floats){0}; }
INLINE floats to_floats(ints values) { return __builtin_convertvector(values, floats); }
INLINE floats choose(ints mask, floats a, floats b) { return (floats)(((ints)a & mask) | ((ints)b & ~mask)); }
INLINE floats larger(floats a, floats b) { return choose(b > a, b, a); }

INLINE ints lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const ints *)numbers;
}

INLINE float largest_lane(floats values) {
    UNROLLED for (int apart = LANES / 2; apart; apart /= 2)
        values = larger(values, __builtin_shuffle(values, lane_numbers() ^ apart));
    return values[0];
}

INLINE float sum_of_lanes(floats values) {
    UNROLLED for (int apart = LANES / 2; apart; apart /= 2) values += __builtin_shuffle(values, lane_numbers() ^ apart);
    return values[0];
}

// It is NaN if any is. Without their signs, floats are in the order of their bits.
INLINE float largest_magnitude(const float *x, int64_t count) {
    union { int32_t bits; float value; } largest = {0};
    for (int64_t i = 0; i < count; i++) {
        int32_t bits;
        memcpy(&bits, x + i, sizeof bits);
        largest.bits = (bits & INT32_MAX) > largest.bits ? bits & INT32_MAX : largest.bits;
    }
    return largest.value;
}

INLINE float dot(const float *a, const float *b, int64_t count) {
    floats even = {0}, odd = {0};
    int64_t i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES) {
        even = MULTIPLY_ADD(load(a + i), load(b + i), even);
        odd = MULTIPLY_ADD(load(a + i + LANES), load(b + i + LANES), odd);
    }
    if (i + LANES <= count) even = MULTIPLY_ADD(load(a + i), load(b + i), even), i += LANES;
    float sum = sum_of_lanes(even + odd);
    for (; i < count; i++) sum += a[i] * b[i];
    return sum;
}

INLINE float inverse_rms(const float *x, int64_t count, double eps) {
    return 1 / sqrtf(dot(x, x, count) / count + eps);
}

// e^x = 2^n e^r, with r below ln 2 / 2, where seven terms after the 1 reach float32's precision. It saturates.
INLINE floats exponential(floats x) {
    ints low = x < -87.0f, high = x > 88.0f;
    x = (floats)(((ints)x & ~(low | high)) | ((ints)spread(-87) & low) | ((ints)spread(88) & high));
    floats shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;  // rounds, leaving n in the low bits
    floats r = x - n * 0x1.63p-1f - n * (float)(0.6931471805599453 - 0x1.63p-1), sum = spread(1);  // ln 2 in two parts
    UNROLLED for (int term = 7; term > 0; term--) sum = MULTIPLY_ADD(sum, r * (1.0f / term), spread(1));
    return sum * (floats)(((ints)shifted + 127) << 23);
}
