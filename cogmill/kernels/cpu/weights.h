// Reading packed weights as float32. layout.py describes how they lie in memory.

#pragma once

#include "vectors.h"

enum { FLOAT16, BFLOAT16, FP8, ONE_PLANE, TWO_PLANES, TABLE, UNPACKED };          // `Form` in layout.py, and a panel
enum { UNSCALED, CENTRED, ZERO_POINTS, OFFSETS, MULTIPLES, BYTE_PAIRS, NIBBLE_PAIRS };  // `Scaling` in layout.py
enum {
    TILE = 64,               // outputs
    VECTORS = TILE / LANES,  // across a tile
    LINE = 32,               // inputs whose codes fill whole words
    DEPTH = 128,             // inputs whose scales are worked out together
    SMALLEST_GROUP = 16,
    SUPER_BLOCK = 256,       // inputs that share a step
};

// Where each input of a line has its field in one plane.
typedef struct {
    int32_t word[LINE], shift[LINE], bits, mask;
} Plane;

typedef struct {
    const char *codes;
    const void *scales, *offsets;
    const uint16_t *steps;
    const float *table;
    int64_t form, bits, scaling, group, centre, inputs;
    Plane low, high;
} Matrix;

// The scales of a tile's groups in one stretch of DEPTH inputs. A weight is `value * scale + offset`.
typedef struct {
    floats scale[VECTORS], offset[VECTORS];
} Scales;

INLINE Plane plane(int bits, int first_word) {
    Plane made = {.bits = bits, .mask = (1 << bits) - 1};
    for (int input = 0; bits && input < LINE; input++) {
        const int in_word = input % (32 / bits);
        made.word[input] = first_word + input / (32 / bits);
        made.shift[input] = in_word % 4 * 8 + in_word / 4 * bits;
    }
    return made;
}

INLINE Matrix with_planes(Matrix matrix) {
    const int high = matrix.form != TWO_PLANES ? 0 : matrix.bits == 6 ? 2 : 1, low = matrix.bits - high;
    if (matrix.form >= ONE_PLANE) matrix.low = plane(low, 0), matrix.high = plane(high, low);
    return matrix;
}

// The codes of a tile from input `first`, which begins a line.
INLINE const char *codes_at(const Matrix *matrix, int64_t tile, int64_t first) {
    return matrix->codes + (tile * matrix->inputs + first) * matrix->bits * (TILE / 8);
}

// Fill `out` for the `depth` inputs of a tile from `first`.
static __attribute__((noinline)) void read_scales(const Matrix *matrix, int64_t tile, int64_t first, int64_t depth,
                                                  Scales *out) {
    const int64_t start = tile * matrix->inputs + first, scaling = matrix->scaling;
    const int64_t first_group = start / matrix->group, groups = depth / matrix->group;
    const floats centre = spread(-matrix->centre);
    const uint16_t *scale_halves = matrix->scales, *offset_halves = matrix->offsets;
    const int8_t *scale_bytes = matrix->scales, *offset_bytes = matrix->offsets;
    for (int v = 0; v < VECTORS; v++) {
        floats step = {0}, offset_step = {0};
        if (matrix->steps) {
            const uint16_t *steps = matrix->steps + start / SUPER_BLOCK * 2 * TILE + v * LANES;
            step = WIDEN(steps), offset_step = -(floats)WIDEN(steps + TILE);
        }
        for (int64_t group = 0; group < groups; group++) {
            const int64_t at = (first_group + group) * TILE + v * LANES;
            floats scale, offset;
            if (scaling == NIBBLE_PAIRS) {
                const ints both = EXTEND_BYTES(scale_bytes + at);
                scale = to_floats(both & 15) * step, offset = to_floats(both >> 4 & 15) * offset_step;
            } else {
                if (matrix->steps) scale = to_floats(EXTEND_BYTES(scale_bytes + at)) * step;
                else scale = WIDEN(scale_halves + at);
                if (scaling == ZERO_POINTS) offset = -to_floats(EXTEND_BYTES(offset_bytes + at) & 255) * scale;
                else if (scaling == OFFSETS) offset = -(floats)WIDEN(offset_halves + at);
                else if (scaling == BYTE_PAIRS) offset = to_floats(EXTEND_BYTES(offset_bytes + at)) * offset_step;
                else offset = centre * scale;
            }
            out[group].scale[v] = scale, out[group].offset[v] = offset;
        }
    }
}

INLINE ints field(const Plane *plane, const ints *line, int input, int vector) {
    return line[plane->word[input] * VECTORS + vector] >> plane->shift[input] & plane->mask;
}

// One vector of the weights of input `k`, counted from `codes`. `form` is the matrix's, as a constant.
INLINE floats weights(int form, const Matrix *matrix, const char *codes, const Scales *scales, uint64_t k, int vector) {
    const uint64_t at = k * TILE + vector * LANES;
    if (form == UNPACKED) return load((const float *)codes + at);
    if (form == FLOAT16) return WIDEN((const uint16_t *)codes + at);
    if (form == BFLOAT16) return (floats)((ints)EXTEND((const uint16_t *)codes + at) << 16);
    if (form == FP8) {  // as `fp8_values` in formats/quantized.py
        shorts moved = EXTEND_SIGNS((const int8_t *)codes + at) << 7 & 0xBFFF;
        return WIDEN((const uint16_t *)&moved) * scales->scale[vector];
    }
    const ints *line = (const ints *)codes + k / LINE * matrix->bits * VECTORS;
    ints code = field(&matrix->low, line, k % LINE, vector);
    if (form == TABLE) return LOOK_UP(matrix->table, code) * scales->scale[vector];
    if (form == TWO_PLANES) code |= field(&matrix->high, line, k % LINE, vector) << matrix->low.bits;
    return MULTIPLY_ADD(to_floats(code), scales->scale[vector], scales->offset[vector]);
}
