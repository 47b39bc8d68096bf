// y = x w for 4-bit weights on a CPU, in float32. int4.py builds it, and describes the layout.
//
// Each output is one chain of multiply-adds along the inputs, so it has the same bits in any batch and on any number
// of threads.

#include <stdint.h>

#if defined(__AVX512F__)
enum { LANES = 16, VECTORS = 4 };
#elif defined(__AVX__)
enum { LANES = 8, VECTORS = 2 };  // half as many registers
#else
enum { LANES = 4, VECTORS = 4 };
#endif
enum { TILE = 64, STRIP = LANES * VECTORS, ROWS = 4 };

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4)));

// STRIP outputs of `rows` rows. Inlined with a constant `rows`, so that the sums stay in registers.
static inline __attribute__((always_inline)) void strip(const int rows, const float *x, const int32_t *words,
                                                        const float *scales, float *y, int64_t inputs,
                                                        int64_t outputs, int64_t unit) {
    floats sums[ROWS][VECTORS] = {0};
    for (int64_t start = 0; start < inputs; start += unit, scales += 2 * TILE) {
        const floats *scale = (const floats *)scales, *offset = (const floats *)(scales + TILE);
        for (int64_t k = start; k < start + unit; k += 8, words += TILE) {
            ints codes[VECTORS];
            for (int v = 0; v < VECTORS; v++) {
                __builtin_prefetch(words + 16 * TILE + v * LANES);
                codes[v] = ((const ints *)words)[v];
            }
#pragma GCC unroll 1
            for (int j = 0; j < 8; j++) {
                for (int v = 0; v < VECTORS; v++) {
                    floats weight = __builtin_convertvector(codes[v] & 15, floats) * scale[v] + offset[v];
                    codes[v] >>= 4;
                    for (int row = 0; row < rows; row++) sums[row][v] += weight * x[row * inputs + k + j];
                }
            }
        }
    }
    for (int row = 0; row < rows; row++)
        for (int v = 0; v < VECTORS; v++) ((floats *)(y + row * outputs))[v] = sums[row][v];
}

void multiply(const float *x, const int32_t *words, const float *scales, float *y, int64_t rows, int64_t inputs,
              int64_t outputs, int64_t unit) {
#pragma omp parallel for schedule(static)
    for (int64_t n = 0; n < outputs; n += STRIP) {
        const int32_t *w = words + n / TILE * (inputs / 8) * TILE + n % TILE;
        const float *s = scales + n / TILE * (inputs / unit) * 2 * TILE + n % TILE;
        for (int64_t row = 0; row < rows; row += ROWS) {
            const float *in = x + row * inputs;
            float *out = y + row * outputs + n;
            switch (rows - row) {
            case 1: strip(1, in, w, s, out, inputs, outputs, unit); break;
            case 2: strip(2, in, w, s, out, inputs, outputs, unit); break;
            case 3: strip(3, in, w, s, out, inputs, outputs, unit); break;
            default: strip(ROWS, in, w, s, out, inputs, outputs, unit);
            }
        }
    }
}
