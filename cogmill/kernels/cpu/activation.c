// The MLP's activation on a CPU, a row at a time. ops.py gives the shapes.

#include <string.h>

#include "vectors.h"

static const float GELU_LINEAR = 1.5957691216, GELU_CUBIC = 0.0713548163;  // as in reference/activation.py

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
