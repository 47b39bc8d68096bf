// RoPE and the cache write on a CPU, a row at a time. ops.py gives the shapes.

#include "kv_cache.h"
#include "vectors.h"

static void rotate_head(const float *head, const float *weight, const float *cos_sin, float *restrict out,
                        int64_t head_dim, int64_t pairs, double eps) {
    float scale = weight ? inverse_rms(head, head_dim, eps) : 1;
    for (int64_t i = 0, j = pairs; i < pairs; i++, j++) {
        float first = weight ? head[i] * scale * weight[i] : head[i];
        float second = weight ? head[j] * scale * weight[j] : head[j];
        out[i] = first * cos_sin[i] - second * cos_sin[j];
        out[j] = second * cos_sin[i] + first * cos_sin[j];
    }
    for (int64_t i = 2 * pairs; i < head_dim; i++) out[i] = weight ? head[i] * scale * weight[i] : head[i];
}

void rotate(const float *y, const float *norm_weight, const float *key_offset, const float *cos_sin,
            const float *query_scales, const int32_t *slots, char *cache, float *scales, float *queries, int64_t rows,
            int64_t columns, int64_t key_column, int64_t value_column, int64_t heads, int64_t kv_heads,
            int64_t head_dim, int64_t pairs, int64_t bits, int64_t normalizes_values, double eps) {
    const Cache held = {cache, scales, bits, kv_heads, head_dim};
    const float *key_weight = norm_weight ? norm_weight + head_dim : 0;
    EACH_ROW {
        const float *own = y + row * columns, *angles = cos_sin + row * 2 * pairs;
        for (int64_t at = 0; at < heads * head_dim; at += head_dim)
            rotate_head(own + at, norm_weight, angles, queries + row * heads * head_dim + at, head_dim, pairs, eps);
        for (int64_t at = 0; query_scales && at < heads * head_dim; at++)
            queries[row * heads * head_dim + at] *= query_scales[row];
        for (int64_t n = 0; n < kv_heads; n++) {
            float key[head_dim], normalized[head_dim];
            rotate_head(own + key_column + n * head_dim, key_weight, angles, key, head_dim, pairs, eps);
            for (int64_t d = 0; scales && key_offset && d < head_dim; d++) key[d] -= key_offset[n * head_dim + d];
            write_head(held, slots[row], n, KEYS, key);
            const float *value = own + value_column + n * head_dim;
            if (normalizes_values) {
                float scale = inverse_rms(value, head_dim, eps);
                for (int64_t d = 0; d < head_dim; d++) normalized[d] = value[d] * scale;
                value = normalized;
            }
            write_head(held, slots[row], n, VALUES, value);
        }
    }
}
