// Attention for decode steps on a CPU, read straight from the paged cache. ops.py gives the shapes.

#include "kv_cache.h"
#include "vectors.h"

// One query head over the positions `oldest` to `newest`, with a softmax that is brought up to date page by page.
static void attend_head(const float *query, const void *cache, const float *scales, const int32_t *pages, float *out,
                        int64_t oldest, int64_t newest, int64_t page, int64_t kv_head, int64_t kv_heads, int64_t size,
                        float scale, float cap) {
    float top = -INFINITY, mass = 0, weights[page], spare[scales ? page * size : 1];
    for (int64_t d = 0; d < size; d++) out[d] = 0;
    for (int64_t at = oldest, count; at <= newest; at += count) {
        count = page - at % page < newest + 1 - at ? page - at % page : newest + 1 - at;
        int64_t first = key_head(pages[at / page] * page + at % page, kv_head, kv_heads), slot;
        const float *key = read_heads(cache, scales, first, count, &slot, kv_heads, size, spare);

        float old_top = top;
        for (int64_t t = 0; t < count; t++) {
            for (int64_t d = 0; !scales && d < size; d += 16)
                __builtin_prefetch(key + key_to_value(kv_heads) * size + t * slot + d, 0, 2);
            weights[t] = dot(query, key + t * slot, size) * scale;
            if (cap) weights[t] = cap * tanhf(weights[t] / cap);
            top = weights[t] > top ? weights[t] : top;
        }
        const float *value = read_heads(cache, scales, first + key_to_value(kv_heads), count, &slot, kv_heads, size, spare);
        float fade = expf(old_top - top);
        mass *= fade;
        for (int64_t t = 0; t < count; t++) mass += weights[t] = expf(weights[t] - top);

        int64_t d = 0;
        for (; d + 4 * LANES <= size; d += 4 * LANES) {
            floats sums[4];
            UNROLLED for (int v = 0; v < 4; v++) sums[v] = load(out + d + v * LANES) * fade;
            for (int64_t t = 0; t < count; t++) UNROLLED for (int v = 0; v < 4; v++)
                sums[v] = MULTIPLY_ADD(load(value + t * slot + d + v * LANES), spread(weights[t]), sums[v]);
            UNROLLED for (int v = 0; v < 4; v++) ((floats *)(out + d))[v] = sums[v];
        }
        for (int64_t rest = d; rest < size; rest++) out[rest] *= fade;
        for (int64_t t = 0; d < size && t < count; t++)
            for (int64_t rest = d; rest < size; rest++) out[rest] += value[t * slot + rest] * weights[t];
    }
    for (int64_t d = 0; d < size; d++) out[d] /= mass;
}

// A `window` or a `cap` of 0 is none.
void attend(const float *queries, const void *cache, const float *scales, const int32_t *positions,
            const int32_t *table, float *out, int64_t rows, int64_t heads, int64_t kv_heads, int64_t size,
            int64_t table_width, int64_t page, int64_t window, double scale, double cap) {
#pragma omp for collapse(2) schedule(dynamic) nowait
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t head = 0; head < heads; head++) {
            int64_t newest = positions[row], oldest = window && newest >= window ? newest - window + 1 : 0;
            int64_t at = (row * heads + head) * size;
            attend_head(queries + at, cache, scales, table + row * table_width, out + at, oldest, newest, page,
                        head / (heads / kv_heads), kv_heads, size, scale, cap);
        }
    }
}
