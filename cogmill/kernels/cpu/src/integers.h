// Exact sums of products of 8-bit codes and 16-bit inputs, in the way that each processor does them best.
//
// A lane belongs to one output, and holds four consecutive codes as bytes. Their four inputs are two words, and the
// lanes take them in two steps. Most processors multiply pairs of 16-bit numbers, so a step takes every other code.
// NEON's dot product multiplies four bytes, so there one step takes the inputs' low bytes and the other their high ones.

#pragma once

#include "vectors.h"

enum { LARGEST_INPUT = 127 * 256 };  // so that both of its bytes can be signed

typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t pairs __attribute__((vector_size(4 * LANES)));
typedef uint8_t quartets __attribute__((vector_size(4 * LANES)));

#if defined(__ARM_FEATURE_DOTPROD)
enum {
    CHAINS = 2,       // sums for each output
    OPERANDS = 1,     // vectors that four codes become
    CODE_BIAS = 128,  // by which an operand is less than its code
};

INLINE words operand(words codes, int step) { return codes ^ 0x80808080; }
INLINE words field_operand(words word, int shift, int bits, int step) {
    return operand(word >> shift & 0x01010101u * ((1 << bits) - 1), step);
}
INLINE ints add_products(ints sums, words operand, int32_t inputs) {
    return vdotq_s32(sums, (int8x16_t)operand, (int8x16_t)vdupq_n_s32(inputs));
}
INLINE ints joined(const ints sums[CHAINS]) { return (ints)((words)sums[0] + ((words)sums[1] << 8)); }

INLINE void write_inputs(int32_t *out, ints values) {
    const quartets order = {0, 4, 8, 12, 17, 21, 25, 29};
    const quartets both = __builtin_shuffle((quartets)values, (quartets)(values + 128), order);
    memcpy(out, &both, 2 * LANES);
}
#else
enum { CHAINS = 1, OPERANDS = 2, CODE_BIAS = 0 };

INLINE words field_operand(words word, int shift, int bits, int step) {
    const pairs moved = (pairs)word >> (shift + 8 * step);
    return (words)(shift + 8 * step + bits == 16 ? moved : moved & (uint16_t)((1 << bits) - 1));
}
INLINE words operand(words codes, int step) { return field_operand(codes, 0, 8, step); }

INLINE ints add_products(ints sums, words operand, int32_t inputs) {
    const ints two = inputs + (ints){0};
#if defined(WITH_AVX512) && defined(__AVX512VNNI__)
    return (ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)operand, (__m512i)two);
#elif defined(WITH_AVX512)
    return sums + (ints)_mm512_madd_epi16((__m512i)operand, (__m512i)two);
#elif defined(WITH_AVX2) && defined(__AVXVNNI__)
    return (ints)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)operand, (__m256i)two);
#elif defined(WITH_AVX2)
    return sums + (ints)_mm256_madd_epi16((__m256i)operand, (__m256i)two);
#else
    return sums + (ints)(operand & 0xFFFF) * ((ints)((words)two << 16) >> 16) + (ints)(operand >> 16) * (two >> 16);
#endif
}
INLINE ints joined(const ints sums[CHAINS]) { return sums[0]; }

INLINE void write_inputs(int32_t *out, ints values) {
    const ints lane = lane_numbers(), order = (lane & ~3) | (lane >> 1 & 1) | (lane << 1 & 2);  // 0, 2, 1, 3
    const shorts narrow = __builtin_convertvector(__builtin_shuffle(values, order), shorts);
    memcpy(out, &narrow, sizeof narrow);
}
#endif

// Each byte of `codes` is below 16, and picks one of the table's bytes.
INLINE words look_up_bytes(const uint8_t *table, words codes) {
#if defined(WITH_AVX512)
    return (words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table)), (__m512i)codes);
#elif defined(WITH_AVX2)
    const __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table));
    return (words)_mm256_shuffle_epi8(twice, (__m256i)codes);
#else
    return (words)__builtin_shuffle((quartets)(*(const words *)table), (quartets)codes);
#endif
}

// This puts a vector in a register now. Left to itself, gcc loads operands again for each row, and reorders sums of
// integers so that every product stays alive.
#if defined(__x86_64__)
#define SETTLE(vector) __asm__("" : "+v"(vector))
#elif defined(__aarch64__)
#define SETTLE(vector) __asm__("" : "+w"(vector))
#else
#define SETTLE(vector) (void)(vector)
#endif
