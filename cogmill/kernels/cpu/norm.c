// RMSNorm on a CPU, a row at a time. ops.py gives the shapes.

#include "vectors.h"

// `update`, `adapters` and `gather` may each be NULL.
void add_norm(float *residual, const float *update, const float *weight, const int32_t *adapters, const int32_t *gather,
              float *restrict out, int64_t rows, int64_t hidden, int64_t columns, int64_t width, double eps) {
    EACH_ROW {
        float *h = residual + row * hidden, *x = out + row * width;
        const float *own = weight + (adapters ? adapters[row] * hidden : 0);
        for (int64_t k = 0; update && k < hidden; k++) h[k] += update[row * columns + k];
        float scale = inverse_rms(h, hidden, eps);
        for (int64_t column = 0; column < width; column++) {
            int64_t k = gather ? gather[column] : column;
            x[column] = h[k] * scale * own[k];
        }
    }
}
