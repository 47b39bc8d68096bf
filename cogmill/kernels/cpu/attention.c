// Attention for decode steps on a CPU, read straight from the paged cache. ops.py gives the shapes.

#include "kv_cache.h"
#include "vectors.h"

// One query head over the positions `oldest` to `newest`, with a softmax that is brought up to date page by page.
// `keys` is its KV head in slot 0.
static void attend_head(const float *query, const float *keys, const int32_t *pages, float *out, int64_t oldest,
                        int64_t newest, int64_t page, int64_t kv_heads, int64_t size) {
    const int64_t slot = slot_size(kv_heads, size);
    float top = -INFINITY, mass = 0, weights[page], scale = 1 / sqrtf(size);
    for (int64_t d = 0; d < size; d++) out[d] = 0;
    for (int64_t at = oldest, count; at <= newest; at += count) {
        count = page - at % page < newest + 1 - at ? page - at % page : newest + 1 - at;
        const float *key = keys + (pages[at / page] * page + at % page) * slot;
        const float *value = key + key_to_value(kv_heads, size);

        float old_top = top;
        for (int64_t t = 0; t < count; t++) {
            for (int64_t d = 0; d < size; d += 16) __builtin_prefetch(value + t * slot + d, 0, 2);
            weights[t] = dot(query, key + t * slot, size) * scale;
            top = weights[t] > top ? weights[t] : top;
        }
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

// A `window` of 0 is none.
void attend(const float *queries, const float *cache, const int32_t *positions, const int32_t *table, float *out,
            int64_t rows, int64_t heads, int64_t kv_heads, int64_t size, int64_t table_width, int64_t page,
            int64_t window) {
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t head = 0; head < heads; head++) {
            int64_t newest = positions[row], oldest = window && newest >= window ? newest - window + 1 : 0;
            int64_t at = (row * heads + head) * size;
            attend_head(queries + at, cache + head / (heads / kv_heads) * size, table + row * table_width, out + at,
                        oldest, newest, page, kv_heads, size);
        }
    }
}
