// The KV cache, as `HeadMajorCache` in kernels/kv_cache.py lays it out. It holds integers of 8 or 16 bits.

#pragma once

#include "vectors.h"

enum { PAGE = 64 };
enum { KEYS, VALUES };

typedef struct {
    char *codes;
    float *scales;
    int64_t bits, kv_heads, head_dim;
} Cache;

// One head's keys of one page are [head_dim, PAGE], and its values [PAGE, head_dim]. Each has PAGE scales.
typedef struct {
    char *codes;
    float *scales;
} HeadPage;

INLINE HeadPage head_page(Cache cache, int64_t page, int64_t kv_head, int half) {
    const int64_t first = ((page * cache.kv_heads + kv_head) * 2 + (half == KEYS)) * PAGE;
    return (HeadPage){cache.codes + first * cache.head_dim * (cache.bits / 8), cache.scales + first};
}

INLINE void write_head(Cache cache, int64_t slot, int64_t kv_head, int half, const float *x) {
    const HeadPage own = head_page(cache, slot / PAGE, kv_head, half);
    const int64_t size = cache.head_dim, token = slot % PAGE;
    const float scale = own.scales[token] = largest_magnitude(x, size) / (cache.bits == 8 ? INT8_MAX : INT16_MAX);
    int32_t codes[size];
    for (int64_t d = 0; d < size; d++) codes[d] = isnormal(scale) ? rintf(x[d] / scale) : 0;

    const int64_t first = half == KEYS ? token : token * size, step = half == KEYS ? PAGE : 1;
    if (cache.bits == 8) {
        for (int64_t d = 0; d < size; d++) ((int8_t *)own.codes)[first + d * step] = codes[d];
    } else {
        for (int64_t d = 0; d < size; d++) ((int16_t *)own.codes)[first + d * step] = codes[d];
    }
}
