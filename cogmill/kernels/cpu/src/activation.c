// The MLP's activation on a CPU, a row at a time. ops.py gives the shapes.

#include <string.h>

#include "vectors.h"

static const float GELU_LINEAR = 1.5957691216, GELU_CUBIC = 0.0713548163;  // as in reference/activation.py

// Each half of the columns is whole vectors.
void gate(const float *y, float *out, int64_t rows, int64_t columns, int64_t width, int64_t gelu) {
    EACH_ROW for (int64_t k = 0; k < width; k += LANES) {
        floats gates = load(y + row * columns + k), ups = load(y + row * columns + columns / 2 + k);
        floats exponents = gates;
        if (gelu) exponents *= GELU_LINEAR + GELU_CUBIC * gates * gates;
        floats x = gates * ups / (1 + exponential(-exponents));
        if (k + LANES <= width) *(floats *)(out + row * width + k) = x;
        else memcpy(out + row * width + k, &x, (width - k) * sizeof(float));
    }
}

void weigh(const float *x, const float *y, const int32_t *gather, float *restrict out, int64_t rows, int64_t columns,
           int64_t column, int64_t width, int64_t gelu) {
    EACH_ROW for (int64_t k = 0; k < width; k += LANES) {
        int64_t count = width - k < LANES ? width - k : LANES;
        floats gates = {0};
        for (int64_t n = 0; n < count; n++) gates[n] = y[row * columns + column + (gather ? gather[k + n] : k + n)];
        floats exponents = gates;
        if (gelu) exponents *= GELU_LINEAR + GELU_CUBIC * gates * gates;
        floats factors = 1 / (1 + exponential(-exponents));
        if (gelu) factors *= gates;
        for (int64_t n = 0; n < count; n++) out[row * width + k + n] = x[row * width + k + n] * factors[n];
    }
}
