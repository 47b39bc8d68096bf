// The small steps between products on a CPU, a row at a time. norm.py, gate.py and rotate.py give the shapes.

#include <math.h>
#include <string.h>

#include "vectors.h"

#define EACH_ROW _Pragma("omp parallel for schedule(static) if (rows > 1)") for (int64_t row = 0; row < rows; row++)

INLINE float inverse_rms(const float *x, int64_t count, double eps) {
    return 1 / sqrtf(dot(x, x, count) / count + eps);
}

// `update`, `adapters` and `gather` may each be NULL.
void add_norm(float *residual, const float *update, const float *gains, const int32_t *adapters, const int32_t *gather,
              float *restrict out, int64_t rows, int64_t hidden, int64_t columns, int64_t slots, double eps) {
    EACH_ROW {
        float *h = residual + row * hidden, *x = out + row * slots;
        const float *gain = gains + (adapters ? adapters[row] * hidden : 0);
        for (int64_t k = 0; update && k < hidden; k++) h[k] += update[row * columns + k];
        float scale = inverse_rms(h, hidden, eps);
        for (int64_t slot = 0; slot < slots; slot++) {
            int64_t k = gather ? gather[slot] : slot;
            x[slot] = h[k] * scale * gain[k];
        }
    }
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

// Each half of the columns is whole vectors.
void gate(const float *y, float *out, int64_t rows, int64_t columns, int64_t width) {
    EACH_ROW for (int64_t k = 0; k < width; k += LANES) {
        floats gates = load(y + row * columns + k), ups = load(y + row * columns + columns / 2 + k);
        floats x = gates * ups / (1 + exponential(-gates));
        if (k + LANES <= width) *(floats *)(out + row * width + k) = x;
        else memcpy(out + row * width + k, &x, (width - k) * sizeof(float));
    }
}

static void rotate_head(const float *head, const float *gains, const float *turns, float *restrict out, int64_t size,
                        double eps) {
    float scale = gains ? inverse_rms(head, size, eps) : 1;
    for (int64_t i = 0, j = size / 2; j < size; i++, j++) {
        float first = gains ? head[i] * scale * gains[i] : head[i];
        float second = gains ? head[j] * scale * gains[j] : head[j];
        out[i] = first * turns[i] - second * turns[j];
        out[j] = second * turns[i] + first * turns[j];
    }
}

void rotate(const float *y, const float *gains, const float *turns, const int32_t *slots, float *cache, float *queries,
            int64_t rows, int64_t columns, int64_t key_column, int64_t value_column, int64_t heads, int64_t kv_heads,
            int64_t size, double eps) {
    EACH_ROW {
        const float *own = y + row * columns, *turn = turns + row * size;
        float *slot = cache + slots[row] * 2 * kv_heads * size;
        for (int64_t at = 0; at < heads * size; at += size)
            rotate_head(own + at, gains, turn, queries + row * heads * size + at, size, eps);
        for (int64_t at = 0; at < kv_heads * size; at += size)
            rotate_head(own + key_column + at, gains ? gains + size : 0, turn, slot + at, size, eps);
        memcpy(slot + kv_heads * size, own + value_column, kv_heads * size * sizeof(float));
    }
}
