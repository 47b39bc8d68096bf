// RoPE and the cache write on a CPU, a row at a time. ops.py gives the shapes.

#include <string.h>

#include "kv_cache.h"
#include "vectors.h"

static void rotate_head(const float *head, const float *weight, const float *cos_sin, float *restrict out,
                        int64_t head_dim, double eps) {
    float scale = weight ? inverse_rms(head, head_dim, eps) : 1;
    for (int64_t i = 0, j = head_dim / 2; j < head_dim; i++, j++) {
        float first = weight ? head[i] * scale * weight[i] : head[i];
        float second = weight ? head[j] * scale * weight[j] : head[j];
        out[i] = first * cos_sin[i] - second * cos_sin[j];
        out[j] = second * cos_sin[i] + first * cos_sin[j];
    }
}

void rotate(const float *y, const float *norm_weight, const float *cos_sin, const int32_t *slots, float *cache,
            float *queries, int64_t rows, int64_t columns, int64_t key_column, int64_t value_column, int64_t heads,
            int64_t kv_heads, int64_t head_dim, double eps) {
    const float *key_weight = norm_weight ? norm_weight + head_dim : 0;
    EACH_ROW {
        const float *own = y + row * columns, *angles = cos_sin + row * head_dim;
        float *keys = cache + slots[row] * slot_size(kv_heads, head_dim);
        for (int64_t at = 0; at < heads * head_dim; at += head_dim)
            rotate_head(own + at, norm_weight, angles, queries + row * heads * head_dim + at, head_dim, eps);
        for (int64_t at = 0; at < kv_heads * head_dim; at += head_dim)
            rotate_head(own + key_column + at, key_weight, angles, keys + at, head_dim, eps);
        memcpy(keys + key_to_value(kv_heads, head_dim), own + value_column, kv_heads * head_dim * sizeof(float));
    }
}
