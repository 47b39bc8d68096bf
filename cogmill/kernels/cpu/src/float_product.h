// Products in float32, for weights that are not integers.
//
// Each output is one chain of multiply-adds along the inputs, whichever path takes it.

#pragma once

#include "weights.h"

enum {
    FEW = 4,                      // up to this many rows multiply the weights as they are read
    FLOAT_ROWS = 6,               // more rows share an unpacked panel, this many at a time,
    FLOAT_STRIP = REGISTERS / 8,  // by this many vectors
};

INLINE floats weights(int form, Stretch from, const Scales *scales, int64_t k, int vector) {
    const floats own = values(form, from, k, vector);
    if (form == FP8 || form == FLOAT_TABLE) return own * scales->scale[vector];
    return own;
}

INLINE void prefetch_input(int form, Stretch from, int64_t k) {
    if (form == UNPACKED) return;
    const char *here = from.codes + k * from.bits * (TILE / 8);
    fetch_ahead(here);
    if (form == FLOAT16 || form == BFLOAT16) fetch_ahead(here + 64);
}

// Add a stretch's share to `rows` rows, `width` vectors at a time.
INLINE void add_floats(int form, int rows, int width, Stretch from, const float *x, int64_t inputs, Outputs *y) {
    for (int first = 0; first < VECTORS; first += width) {
        floats sums[FLOAT_ROWS][VECTORS];
        UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int v = 0; v < width; v++)
            sums[row][v] = y[row][first + v];
        const Scales *scales = from.scales;
        for (int64_t start = 0; start < from.depth; start += from.group, scales++) {
            ROLLED for (int64_t k = start; k < start + from.group; k++) {
                floats w[VECTORS];
                prefetch_input(form, from, k);
                UNROLLED for (int v = 0; v < width; v++) w[v] = weights(form, from, scales, k, first + v);
                UNROLLED for (int row = 0; row < rows; row++) {
                    floats value = spread(x[row * inputs + k]);
                    UNROLLED for (int v = 0; v < width; v++) sums[row][v] = MULTIPLY_ADD(w[v], value, sums[row][v]);
                }
            }
        }
        UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int v = 0; v < width; v++)
            y[row][first + v] = sums[row][v];
    }
}

// As wide as keeps the sums within half of the registers.
INLINE int width_for(int rows) { return REGISTERS / 2 / rows < VECTORS ? REGISTERS / 2 / rows : VECTORS; }

static void through_float_panel(Stretch panel, const float *x, int64_t inputs, Outputs *y, int64_t rows) {
    for (int64_t groups = whole(rows, FLOAT_ROWS), count; groups; groups--, rows -= count) {
        count = rows / groups;  // evenly, since a group of one or two rows would wait on its own sums
        if (count == 6) add_floats(UNPACKED, 6, FLOAT_STRIP, panel, x, inputs, y);
        if (count == 5) add_floats(UNPACKED, 5, FLOAT_STRIP, panel, x, inputs, y);
        if (count == 4) add_floats(UNPACKED, 4, FLOAT_STRIP, panel, x, inputs, y);
        if (count == 3) add_floats(UNPACKED, 3, FLOAT_STRIP, panel, x, inputs, y);
        x += count * inputs, y += count;
    }
}

INLINE void unpack_floats(int form, Stretch from, Outputs *panel) {
    const Scales *scales = from.scales;
    for (int64_t start = 0; start < from.depth; start += from.group, scales++) {
        for (int64_t k = start; k < start + from.group; k++) {
            floats w[VECTORS];
            prefetch_input(form, from, k);
            UNROLLED for (int v = 0; v < VECTORS; v++) w[v] = weights(form, from, scales, k, v);
            UNROLLED for (int v = 0; v < VECTORS; v++) panel[k][v] = w[v];
        }
    }
}

INLINE void float_stretch_as(int form, Stretch from, const float *x, int64_t inputs, Outputs *y, int64_t rows) {
    if (rows == 1) add_floats(form, 1, width_for(1), from, x, inputs, y);
    if (rows == 2) add_floats(form, 2, width_for(2), from, x, inputs, y);
    if (rows == 3) add_floats(form, 3, width_for(4), from, x, inputs, y);
    if (rows == 4) add_floats(form, 4, width_for(4), from, x, inputs, y);
    if (rows > FEW) {
        Outputs panel[DEPTH] __attribute__((aligned(64)));
        unpack_floats(form, from, panel);
        from.codes = (const char *)panel, from.group = from.depth;
        through_float_panel(from, x, inputs, y, rows);
    }
}

// Add a stretch's share to some rows of a tile. `x` points at its first input.
static void float_stretch(const Matrix *matrix, Stretch from, const float *x, Outputs *y, int64_t rows) {
    if (matrix->form == FLOAT16) float_stretch_as(FLOAT16, from, x, matrix->inputs, y, rows);
    if (matrix->form == BFLOAT16) float_stretch_as(BFLOAT16, from, x, matrix->inputs, y, rows);
    if (matrix->form == FP8) float_stretch_as(FP8, from, x, matrix->inputs, y, rows);
    if (matrix->form == FLOAT_TABLE) float_stretch_as(FLOAT_TABLE, from, x, matrix->inputs, y, rows);
}
