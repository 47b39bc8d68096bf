// RMSNorm on a CPU, a row at a time. ops.py gives the shapes.

#include "vectors.h"

// Any pointer but `residual` and `out` may be NULL.
void add_norm(float *residual, const float *update, const float *weight, const int32_t *adapters,
              const float *update_weight, const int32_t *update_adapters, const int32_t *gather, float *restrict out,
              int64_t rows, int64_t hidden, int64_t columns, int64_t width, double eps, double sum_scale) {
    EACH_ROW {
        float *h = residual + row * hidden, *x = out + row * width;
        const float *own = adapters ? weight + adapters[row] * hidden : weight;
        if (update && update_weight) {
            const float *factors = update_weight + (update_adapters ? update_adapters[row] * hidden : 0);
            float scale = inverse_rms(update + row * columns, hidden, eps);
            for (int64_t k = 0; k < hidden; k++) h[k] += update[row * columns + k] * scale * factors[k];
        } else if (update) {
            for (int64_t k = 0; k < hidden; k++) h[k] += update[row * columns + k];
        }
        for (int64_t k = 0; update && sum_scale != 1 && k < hidden; k++) h[k] *= (float)sum_scale;
        float scale = inverse_rms(h, hidden, eps);
        for (int64_t column = 0; column < width; column++) {
            int64_t k = gather ? gather[column] : column;
            x[column] = own ? h[k] * scale * own[k] : h[k];
        }
    }
}
