// Adapters on a CPU, chosen row by row. ops.py gives the shapes and the formula.

#include "vectors.h"

enum { RANKS = 8, COLUMNS = 64 };  // what a thread takes at once of `a` and of `b`; every part is a multiple of each

// `low` is room for x @ a.T. The parts after the first start at the columns `second` and `third`.
void add_lora(float *y, const float *x, const float *a, const float *b, const int32_t *ranks, const float *dora_scales,
              const float *biases, const int32_t *adapters, const float *scales, float *low, int64_t rows,
              int64_t inputs, int64_t columns, int64_t rank, int64_t width, int64_t second, int64_t third) {
#pragma omp parallel
    {
#pragma omp for collapse(2) schedule(static, 1)
        for (int64_t first = 0; first < width; first += RANKS) {
            for (int64_t row = 0; row < rows; row++) {
                int64_t entry = adapters[row] - 1;
                for (int64_t r = first; entry >= 0 && r < first + RANKS; r++) {
                    const float *own = a + (entry * width + r) * inputs;
                    low[row * width + r] = r % rank < ranks[entry] ? dot(own, x + row * inputs, inputs) : 0;
                }
            }
        }
#pragma omp for collapse(2) schedule(static)
        for (int64_t first = 0; first < columns; first += COLUMNS) {
            for (int64_t row = 0; row < rows; row++) {
                int64_t entry = adapters[row] - 1;
                if (entry < 0) continue;
                const float *share = low + row * width + ((first >= second) + (first >= third)) * rank;
                int64_t used = (ranks[entry] + LANES - 1) / LANES * LANES;
                for (int64_t n = first; n < first + COLUMNS; n++) {
                    float update = dot(b + (entry * columns + n) * rank, share, used);
                    if (dora_scales) update += dora_scales[entry * columns + n] * y[row * columns + n];
                    if (biases) update += biases[entry * columns + n];
                    y[row * columns + n] += update * scales[row];
                }
            }
        }
    }
}
