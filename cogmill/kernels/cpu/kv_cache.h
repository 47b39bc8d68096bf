// The KV cache, whose layout kernels/kv_cache.py gives. It holds floats, or bytes if it has scales.

#include <math.h>
#include <stdint.h>
#include <string.h>

// Heads are counted through the whole cache. A slot has those of its keys, and then those of its values.
static inline int64_t key_head(int64_t slot, int64_t kv_head, int64_t kv_heads) { return 2 * kv_heads * slot + kv_head; }
static inline int64_t key_to_value(int64_t kv_heads) { return kv_heads; }

static inline void write_head(void *cache, float *scales, int64_t head, const float *x, int64_t size) {
    if (!scales) {
        memcpy((float *)cache + head * size, x, size * sizeof(float));
        return;
    }
    float largest = 0;
    for (int64_t d = 0; d < size; d++) largest = fabsf(x[d]) > largest || isnan(x[d]) ? fabsf(x[d]) : largest;
    float scale = scales[head] = largest / 127;
    int8_t *codes = (int8_t *)cache + head * size;
    for (int64_t d = 0; d < size; d++) codes[d] = isnormal(scale) ? rintf(x[d] / scale) : 0;
}

// One head of `count` consecutive slots, as floats that lie `*step` apart. Bytes are widened into `spare`.
static inline const float *read_heads(const void *cache, const float *scales, int64_t head, int64_t count,
                                      int64_t *step, int64_t kv_heads, int64_t size, float *restrict spare) {
    *step = scales ? size : 2 * kv_heads * size;
    if (!scales) return (const float *)cache + head * size;
    for (int64_t t = 0; t < count; t++, head += 2 * kv_heads) {
        const int8_t *codes = (const int8_t *)cache + head * size;
        for (int64_t d = 0; d < size; d++) spare[t * size + d] = codes[d] * scales[head];
    }
    return spare;
}
