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
