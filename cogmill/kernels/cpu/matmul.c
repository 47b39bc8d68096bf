// y = x w on a CPU, in float32, for weights of 4, 8 or 16 bits. matmul.py describes their layout.
//
// Each output is one chain of multiply-adds along the inputs, whichever path takes it.

#include "vectors.h"

enum { INT4, FLOAT16, BFLOAT16, FP8, UNPACKED };  // kinds of weight
enum {
    TILE = 64,                // outputs
    VECTORS = TILE / LANES,   // across a tile
    FEW = 4,                  // up to this many rows multiply the weights as they are read
    ROWS = 6,                 // more rows share an unpacked panel, this many at a time,
    STRIP = REGISTERS / 8,    // by this many vectors
    DEPTH = 128,              // inputs in a panel
    CHUNK = 132,              // rows that one thread takes through a tile
    AHEAD = 4096,             // bytes to prefetch
};

typedef struct {
    const char *codes;
    const float *scales;
    int64_t unit, left;  // inputs that share a scale, and how many of them are still to come
} Reader;

// A reader moves by lines: a tile's width of words.
INLINE int inputs_in_line(int kind) { return kind == INT4 ? 8 : 1; }
INLINE int bytes_in_line(int kind) { return TILE * (kind == FP8 ? 1 : kind == FLOAT16 || kind == BFLOAT16 ? 2 : 4); }
INLINE int scales_in_unit(int kind) { return TILE * (kind == INT4 ? 2 : kind == FP8 ? 1 : 0); }

INLINE floats weights(int kind, Reader from, int input, int vector) {
    const uint16_t *bits = (const uint16_t *)from.codes + vector * LANES;
    if (kind == UNPACKED) return ((const floats *)from.codes)[vector];
    if (kind == FLOAT16) return WIDEN(bits);
    if (kind == BFLOAT16) return (floats)((ints)EXTEND(bits) << 16);
    const floats *scale = (const floats *)from.scales + vector;
    if (kind == FP8) {  // as `fp8_values` in formats/quantized.py
        shorts moved = EXTEND_SIGNS((const int8_t *)from.codes + vector * LANES) << 7 & 0xBFFF;
        return WIDEN((const uint16_t *)&moved) * scale[0];
    }
    floats code = __builtin_convertvector(((const ints *)from.codes)[vector] >> 4 * input & 15, floats);
    return MULTIPLY_ADD(code, scale[0], scale[VECTORS]);
}

INLINE void next_line(int kind, Reader *from) {
    if (kind != UNPACKED) UNROLLED for (int at = 0; at < bytes_in_line(kind); at += 64)
        __builtin_prefetch(from->codes + AHEAD + at);
    from->codes += bytes_in_line(kind);
    if (scales_in_unit(kind) && !(from->left -= inputs_in_line(kind)))
        from->scales += scales_in_unit(kind), from->left = from->unit;
}

// A tile of y, for `rows` rows and the next `depth` inputs, `width` vectors at a time.
INLINE void accumulate(int kind, int rows, int width, Reader start, const float *x, float *y, int64_t inputs,
                       int64_t outputs, int64_t depth, int resume) {
    for (int first = 0; first < VECTORS; first += width) {
        floats sums[ROWS][VECTORS];
        UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int v = 0; v < width; v++)
            sums[row][v] = resume ? ((floats *)(y + row * outputs))[first + v] : (floats){0};
        Reader from = start;
        for (int64_t k = 0; k < depth; k += inputs_in_line(kind), next_line(kind, &from)) {
            _Pragma("GCC unroll 1") for (int input = 0; input < inputs_in_line(kind); input++) {
                floats w[VECTORS];
                UNROLLED for (int v = 0; v < width; v++) w[v] = weights(kind, from, input, first + v);
                UNROLLED for (int row = 0; row < rows; row++) {
                    floats value = spread(x[row * inputs + k + input]);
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

static void through_panel(const floats *panel, const float *x, float *y, int64_t rows, int64_t inputs, int64_t outputs,
                          int64_t depth, int resume) {
    Reader from = {.codes = (const char *)panel};
    for (int64_t groups = (rows + ROWS - 1) / ROWS, count; groups; groups--, rows -= count) {
        count = rows / groups;  // evenly, since a group of one or two rows would wait on its own sums
        if (count == 6) accumulate(UNPACKED, 6, STRIP, from, x, y, inputs, outputs, depth, resume);
        if (count == 5) accumulate(UNPACKED, 5, STRIP, from, x, y, inputs, outputs, depth, resume);
        if (count == 4) accumulate(UNPACKED, 4, STRIP, from, x, y, inputs, outputs, depth, resume);
        if (count == 3) accumulate(UNPACKED, 3, STRIP, from, x, y, inputs, outputs, depth, resume);
        x += count * inputs, y += count * outputs;
    }
}

INLINE void tile(int kind, Reader from, const float *x, float *y, int64_t rows, int64_t inputs, int64_t outputs) {
    if (rows == 1) accumulate(kind, 1, width_for(1), from, x, y, inputs, outputs, inputs, 0);
    if (rows == 2) accumulate(kind, 2, width_for(2), from, x, y, inputs, outputs, inputs, 0);
    if (rows == 3) accumulate(kind, 3, width_for(4), from, x, y, inputs, outputs, inputs, 0);
    if (rows == 4) accumulate(kind, 4, width_for(4), from, x, y, inputs, outputs, inputs, 0);
    for (int64_t start = 0; rows > FEW && start < inputs; start += DEPTH) {
        floats panel[DEPTH][VECTORS] __attribute__((aligned(64)));
        int64_t depth = inputs - start < DEPTH ? inputs - start : DEPTH;
        for (int64_t k = 0; k < depth; k += inputs_in_line(kind), next_line(kind, &from))
            for (int v = 0; v < VECTORS; v++) UNROLLED for (int input = 0; input < inputs_in_line(kind); input++)
                panel[k + input][v] = weights(kind, from, input, v);
        through_panel(panel[0], x + start, y, rows, inputs, outputs, depth, start > 0);
    }
}

void multiply(const float *x, const char *codes, const float *scales, float *y, int64_t kind, int64_t rows,
              int64_t inputs, int64_t outputs, int64_t unit) {
    const int64_t chunks = (rows + CHUNK - 1) / CHUNK, tile_bytes = inputs / inputs_in_line(kind) * bytes_in_line(kind);
#pragma omp for collapse(2) schedule(static) nowait
    for (int64_t chunk = 0; chunk < chunks; chunk++) {
        for (int64_t n = 0; n < outputs / TILE; n++) {
            const int64_t row = rows * chunk / chunks, count = rows * (chunk + 1) / chunks - row;
            const float *in = x + row * inputs, *own = scales ? scales + n * (inputs / unit) * scales_in_unit(kind) : 0;
            Reader from = {codes + n * tile_bytes, own, unit, unit};
            float *out = y + row * outputs + n * TILE;
            if (kind == INT4) tile(INT4, from, in, out, count, inputs, outputs);
            if (kind == FLOAT16) tile(FLOAT16, from, in, out, count, inputs, outputs);
            if (kind == BFLOAT16) tile(BFLOAT16, from, in, out, count, inputs, outputs);
            if (kind == FP8) tile(FP8, from, in, out, count, inputs, outputs);
        }
    }
}
