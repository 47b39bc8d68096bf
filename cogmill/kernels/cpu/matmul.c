// y = x w on a CPU, in float32, for packed weights. weights.h reads them.
//
// Each output is one chain of multiply-adds along the inputs, whichever path takes it.

#include "weights.h"

enum {
    FEW = 4,                // up to this many rows multiply the weights as they are read
    ROWS = 6,               // more rows share an unpacked panel, this many at a time,
    STRIP = REGISTERS / 8,  // by this many vectors
    CHUNK = 132,            // rows that one thread takes through a tile
    AHEAD = 4096,           // bytes to prefetch
};

// Up to DEPTH inputs of one tile.
typedef struct {
    const Matrix *matrix;
    const char *codes;
    const Scales *scales;
    int64_t depth, group;
    int resume;  // y already holds the sums of the inputs before these
} Stretch;

INLINE void prefetch(int form, Stretch from, int64_t k) {
    if (form == UNPACKED) return;
    const char *ahead = from.codes + AHEAD + k * from.matrix->bits * (TILE / 8);
    __builtin_prefetch(ahead);
    if (form == FLOAT16 || form == BFLOAT16) __builtin_prefetch(ahead + 64);
}

// A tile of y, for `rows` rows, `width` vectors at a time.
INLINE void accumulate(int form, int rows, int width, Stretch from, const float *x, float *y, int64_t inputs,
                       int64_t outputs) {
    for (int first = 0; first < VECTORS; first += width) {
        floats sums[ROWS][VECTORS];
        UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int v = 0; v < width; v++)
            sums[row][v] = from.resume ? ((floats *)(y + row * outputs))[first + v] : (floats){0};
        const Scales *scales = from.scales;
        for (int64_t start = 0; start < from.depth; start += from.group, scales++) {
            _Pragma("GCC unroll 1") for (int64_t k = start; k < start + from.group; k++) {
                floats w[VECTORS];
                prefetch(form, from, k);
                UNROLLED for (int v = 0; v < width; v++)
                    w[v] = weights(form, from.matrix, from.codes, scales, k, first + v);
                UNROLLED for (int row = 0; row < rows; row++) {
                    floats value = spread(x[row * inputs + k]);
                    UNROLLED for (int v = 0; v < width; v++) sums[row][v] = MULTIPLY_ADD(w[v], value, sums[row][v]);
                }
            }
        }
        UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int v = 0; v < width; v++)
            ((floats *)(y + row * outputs))[first + v] = sums[row][v];
    }
}

// As wide as keeps the sums within half of the registers.
INLINE int width_for(int rows) { return REGISTERS / 2 / rows < VECTORS ? REGISTERS / 2 / rows : VECTORS; }

static void through_panel(Stretch panel, const float *x, float *y, int64_t rows, int64_t inputs, int64_t outputs) {
    for (int64_t groups = (rows + ROWS - 1) / ROWS, count; groups; groups--, rows -= count) {
        count = rows / groups;  // evenly, since a group of one or two rows would wait on its own sums
        if (count == 6) accumulate(UNPACKED, 6, STRIP, panel, x, y, inputs, outputs);
        if (count == 5) accumulate(UNPACKED, 5, STRIP, panel, x, y, inputs, outputs);
        if (count == 4) accumulate(UNPACKED, 4, STRIP, panel, x, y, inputs, outputs);
        if (count == 3) accumulate(UNPACKED, 3, STRIP, panel, x, y, inputs, outputs);
        x += count * inputs, y += count * outputs;
    }
}

INLINE void unpack(int form, Stretch from, floats panel[][VECTORS]) {
    const Scales *scales = from.scales;
    for (int64_t start = 0; start < from.depth; start += from.group, scales++) {
        for (int64_t k = start; k < start + from.group; k++) {
            floats w[VECTORS];
            prefetch(form, from, k);
            UNROLLED for (int v = 0; v < VECTORS; v++) w[v] = weights(form, from.matrix, from.codes, scales, k, v);
            UNROLLED for (int v = 0; v < VECTORS; v++) panel[k][v] = w[v];
        }
    }
}

// `scales` has room for those of DEPTH inputs.
INLINE Stretch stretch(const Matrix *matrix, int64_t tile, int64_t first, Scales *scales) {
    const int64_t depth = matrix->inputs - first < DEPTH ? matrix->inputs - first : DEPTH;
    if (matrix->scaling != UNSCALED) read_scales(matrix, tile, first, depth, scales);
    const int64_t group = matrix->scaling == UNSCALED ? depth : matrix->group;
    return (Stretch){matrix, codes_at(matrix, tile, first), scales, depth, group, first > 0};
}

INLINE void tile(int form, const Matrix *matrix, int64_t n, const float *x, float *y, int64_t rows, int64_t outputs) {
    const int64_t inputs = matrix->inputs;
    Scales scales[DEPTH / SMALLEST_GROUP] __attribute__((aligned(64)));
    for (int64_t first = 0; first < inputs; first += DEPTH) {
        Stretch from = stretch(matrix, n, first, scales);
        if (rows == 1) accumulate(form, 1, width_for(1), from, x + first, y, inputs, outputs);
        if (rows == 2) accumulate(form, 2, width_for(2), from, x + first, y, inputs, outputs);
        if (rows == 3) accumulate(form, 3, width_for(4), from, x + first, y, inputs, outputs);
        if (rows == 4) accumulate(form, 4, width_for(4), from, x + first, y, inputs, outputs);
        if (rows > FEW) {
            floats panel[DEPTH][VECTORS] __attribute__((aligned(64)));
            unpack(form, from, panel);
            from.codes = (const char *)panel, from.group = from.depth;
            through_panel(from, x + first, y, rows, inputs, outputs);
        }
    }
}

void multiply(const float *x, float *y, int64_t rows, int64_t outputs, const char *codes, const void *scales,
              const void *offsets, const uint16_t *steps, const float *table, int64_t form, int64_t bits,
              int64_t scaling, int64_t group, int64_t centre, int64_t inputs) {
    const Matrix matrix =
        with_planes((Matrix){codes, scales, offsets, steps, table, form, bits, scaling, group, centre, inputs});
    const int64_t chunks = (rows + CHUNK - 1) / CHUNK;
#pragma omp for collapse(2) schedule(static) nowait
    for (int64_t chunk = 0; chunk < chunks; chunk++) {
        for (int64_t n = 0; n < outputs / TILE; n++) {
            const int64_t row = rows * chunk / chunks, count = rows * (chunk + 1) / chunks - row;
            const float *in = x + row * inputs;
            float *out = y + row * outputs + n * TILE;
            if (form == FLOAT16) tile(FLOAT16, &matrix, n, in, out, count, outputs);
            if (form == BFLOAT16) tile(BFLOAT16, &matrix, n, in, out, count, outputs);
            if (form == FP8) tile(FP8, &matrix, n, in, out, count, outputs);
            if (form == ONE_PLANE) tile(ONE_PLANE, &matrix, n, in, out, count, outputs);
            if (form == TWO_PLANES) tile(TWO_PLANES, &matrix, n, in, out, count, outputs);
            if (form == TABLE) tile(TABLE, &matrix, n, in, out, count, outputs);
        }
    }
}

// Each token's row of an embedding, which is one output of the matrix.
void embed(const int32_t *tokens, float *y, int64_t rows, const char *codes, const void *scales, const void *offsets,
           const uint16_t *steps, const float *table, int64_t form, int64_t bits, int64_t scaling, int64_t group,
           int64_t centre, int64_t inputs) {
    const Matrix matrix =
        with_planes((Matrix){codes, scales, offsets, steps, table, form, bits, scaling, group, centre, inputs});
    EACH_ROW {
        const int output = tokens[row] % TILE;
        Scales own[DEPTH / SMALLEST_GROUP];
        for (int64_t first = 0; first < inputs; first += DEPTH) {
            const Stretch from = stretch(&matrix, tokens[row] / TILE, first, own);
            for (int k = 0; k < from.depth; k++) {
                const floats w = weights(form, &matrix, from.codes, own + k / from.group, k, output / LANES);
                y[row * inputs + first + k] = w[output % LANES];
            }
        }
    }
}
