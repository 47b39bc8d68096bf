// Adapters on a CPU, chosen row by row. ops.py gives the formula, and lora_layout.py the layout.

#include <string.h>

#include "vectors.h"

enum { UNIT = 64, PARTS = 3 };
enum { FLOAT32, FLOAT16, BFLOAT16 };
enum { RANKS = 4, TEAMS = 16, COLUMNS = 64 };  // a thread takes RANKS rows of `a` at once, or COLUMNS of `b`

typedef struct {
    int32_t a, b, rank;
    float scale;
    int32_t extras, type, experts, unused;
} Entry;

// The start of what a row's offsets count from, or NULL if it has no update. An expert's site is its number.
INLINE const char *updates_of(const char *pool, int32_t place, int64_t site, int is_expert) {
    if (!place) return NULL;
    const char *adapter = pool + (int64_t)place * UNIT;
    if (!is_expert) return adapter;
    int32_t offset = ((const Entry *)adapter)[site * PARTS].experts;
    return offset ? adapter + (int64_t)offset * UNIT : NULL;
}

INLINE floats load_as(const void *values, int64_t at, int type) {
    const uint16_t *narrow = (const uint16_t *)values + at;
    if (type == FLOAT32) return load((const float *)values + at);
    return type == FLOAT16 ? (floats)WIDEN(narrow) : (floats)((ints)EXTEND(narrow) << 16);
}

INLINE float shrink(const char *a, const float *x, int64_t count, int type) {
    floats sums[4] = {0};
    int64_t i = 0, size = type == FLOAT32 ? 4 : 2;
    for (; i + 4 * LANES <= count; i += 4 * LANES) {
        UNROLLED for (int n = 0; n < 4; n++) {
            sums[n] = MULTIPLY_ADD(load_as(a, i + n * LANES, type), load(x + i + n * LANES), sums[n]);
        }
    }
    for (; i < count; i += LANES) {
        floats own = {0}, inputs = {0};
        int64_t left = count - i < LANES ? count - i : LANES;
        memcpy(&own, a + i * size, left * size), memcpy(&inputs, x + i, left * 4);
        uint16_t narrow[2 * LANES];
        memcpy(narrow, &own, sizeof narrow);
        sums[0] = MULTIPLY_ADD(type == FLOAT32 ? own : load_as(narrow, 0, type), inputs, sums[0]);
    }
    floats lanes = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    float sum = 0;
    UNROLLED for (int n = 0; n < LANES; n++) sum += lanes[n];
    return sum;
}

INLINE void expand(floats *sums, const char *b, int64_t first, int64_t width, const float *low, int64_t rank, int type) {
    for (int64_t r = 0; r < rank; r++) {
        UNROLLED for (int n = 0; n < COLUMNS / LANES; n++) {
            sums[n] = MULTIPLY_ADD(load_as(b, r * width + first + n * LANES, type), spread(low[r]), sums[n]);
        }
    }
}

// A copy of the function for each type, so that no loop has to ask.
#define BY_TYPE(type, function, ...)                      \
    ((type) == FLOAT32   ? function(__VA_ARGS__, FLOAT32) \
     : (type) == FLOAT16 ? function(__VA_ARGS__, FLOAT16) \
                         : function(__VA_ARGS__, BFLOAT16))

// `low` is room for x @ a.T, with `stride` for each part. The parts after the first start at `second` and `third`.
// With `chosen`, a row is one choice of an expert: `top_k` of them share an adapter, and `readers` a row of `x`.
void add_lora(float *y, const float *x, const char *pool, const int32_t *places, const float *scales, float *low,
              int64_t site, int64_t rows, int64_t inputs, int64_t columns, int64_t parts, int64_t stride,
              int64_t second, int64_t third, const int32_t *chosen, int64_t top_k, int64_t readers) {
    const int64_t starts[] = {0, second, third, columns};
    {
#pragma omp for collapse(2) schedule(static, 1)
        for (int64_t part = 0; part < parts; part++) {
            for (int64_t team = 0; team < TEAMS; team++) {
                for (int64_t row = 0; row < rows; row++) {
                    const char *adapter = updates_of(pool, places[row / top_k], site, chosen != NULL);
                    if (!adapter) continue;
                    Entry entry = ((const Entry *)adapter)[(chosen ? chosen[row] : site) * PARTS + part];
                    int64_t bytes = inputs * (entry.type == FLOAT32 ? 4 : 2);
                    for (int64_t first = team * RANKS; first < entry.rank; first += TEAMS * RANKS) {
                        for (int64_t r = first; r < first + RANKS && r < entry.rank; r++) {
                            const char *a = adapter + (int64_t)entry.a * UNIT + r * bytes;
                            low[(row * parts + part) * stride + r] =
                                BY_TYPE(entry.type, shrink, a, x + row / readers * inputs, inputs);
                        }
                    }
                }
            }
        }
#pragma omp for collapse(2) schedule(static)
        for (int64_t first = 0; first < columns; first += COLUMNS) {
            for (int64_t row = 0; row < rows; row++) {
                const char *adapter = updates_of(pool, places[row / top_k], site, chosen != NULL);
                if (!adapter) continue;
                int64_t part = (first >= second) + (first >= third);
                int64_t own = first - starts[part], width = starts[part + 1] - starts[part];
                Entry entry = ((const Entry *)adapter)[(chosen ? chosen[row] : site) * PARTS + part];
                if (!entry.rank && !entry.extras) continue;
                floats sums[COLUMNS / LANES] = {0};
                const float *share = low + (row * parts + part) * stride;
                BY_TYPE(entry.type, expand, sums, adapter + (int64_t)entry.b * UNIT, own, width, share, entry.rank);
                const float *extras = (const float *)(adapter + (int64_t)entry.extras * UNIT) + own;
                UNROLLED for (int n = 0; n < COLUMNS / LANES; n++) {
                    floats *out = (floats *)(y + row * columns + first) + n, update = sums[n] * entry.scale;
                    if (entry.extras) {
                        update += load(extras + n * LANES) * (update + *out) + load(extras + width + n * LANES);
                    }
                    *out += update * scales[row / top_k];
                }
            }
        }
    }
}
