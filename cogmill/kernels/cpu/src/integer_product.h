// Products in integers, for weights whose values are integers. The inputs of each group are rounded to 16 bits.
//
// A group's sum is exact, and each output adds its groups in order. So its bits are the same whichever path takes it.

#pragma once

#include "weights.h"

enum {
    INTEGER_ROWS = 4,                        // several rows share an unpacked panel, this many at a time,
    INTEGER_STRIP = REGISTERS / 8 / CHAINS,  // by this many vectors
};
static const float TINY = 1e-30f;  // a group of smaller inputs is rounded as if it reached this
static const float ROUNDER = 0x1.8p23f;  // adding it rounds, and leaves the integer in the low bits

typedef struct {
    float scale, sum;  // the size of a unit, and the sum of the inputs as rounded
    int32_t start;     // of each sum of products, which takes the codes' centre off
} Rounding;

// One row's inputs of one stretch.
typedef struct {
    int32_t steps[DEPTH / 2];
    Rounding groups[GROUPS];
} Rounded;
_Static_assert(sizeof(Rounded) == 352, "as in matmul.py");

// The operands of four inputs, across a tile.
typedef words Operands[OPERANDS][VECTORS];

// The magnitude that a group's largest integer stands for.
INLINE float top_of(const float *x, int64_t size) {
    const float largest = largest_magnitude(x, size);
    return largest < TINY ? TINY : largest;
}

static void round_inputs(const Matrix *matrix, int64_t first, const float *x, Rounded *restrict out) {
    const int64_t depth = smaller(DEPTH, matrix->inputs - first), size = matrix->group;
    const int32_t bias = CODE_BIAS - centre_at(matrix, first);
    Rounding *group = out->groups;
    for (int64_t start = 0; start < depth; start += size, group++) {
        const float top = top_of(x + start, size), inverse = LARGEST_INPUT / top;
        floats sums = {0};  // which stay exact
        for (int64_t k = start; k < start + size; k += LANES) {
            const floats shifted = load(x + k) * inverse + ROUNDER;
            write_inputs(out->steps + k / 2, (ints)shifted);
            sums += shifted - ROUNDER;
        }
        const float scale = top / LARGEST_INPUT, sum = sum_of_lanes(sums);
        *group = (Rounding){scale, scale * sum, isnan(sum) ? 0 : bias * (int32_t)sum};
    }
}

INLINE words code_operand(int form, int bits, Stretch from, int64_t sixteen, int four, int vector, int step) {
    if (form == INTEGERS && !high_bits(bits)) {
        const Field own = field(line_at(from.codes, bits, sixteen, vector), bits, sixteen, four);
        return field_operand(own.word, own.shift, bits, step);
    }
    const words codes = four_codes(from.codes, bits, sixteen, four, vector);
    return operand(form == BYTE_TABLE ? look_up_bytes(from.table, codes) : codes, step);
}

INLINE void begin_group(ints sums[CHAINS], Rounding rounding) {
    UNROLLED for (int chain = 0; chain < CHAINS; chain++) sums[chain] = (chain ? 0 : rounding.start) + (ints){0};
}

INLINE floats end_group(int offsets, const ints sums[CHAINS], Rounding rounding, const Scales *scales, int v, floats y) {
    y = MULTIPLY_ADD(to_floats(joined(sums)) * rounding.scale, scales->scale[v], y);
    if (offsets) y = MULTIPLY_ADD(spread(rounding.sum), scales->offset[v], y);
    return y;
}

// One row multiplies the codes as they are read.
INLINE void add_one_row(int form, int bits, int offsets, Stretch from, const Rounded *x, floats *restrict y) {
    enum { WIDTH = VECTORS < REGISTERS / 2 / CHAINS ? VECTORS : REGISTERS / 2 / CHAINS };
    for (int64_t group = 0, sixteens = from.group / 16; group * from.group < from.depth; group++) {
        ROLLED for (int first = 0; first < VECTORS; first += WIDTH) {
            const Rounding rounding = x->groups[group];
            ints sums[WIDTH][CHAINS];
            UNROLLED for (int v = 0; v < WIDTH; v++) begin_group(sums[v], rounding);
            ROLLED for (int64_t sixteen = group * sixteens; sixteen < (group + 1) * sixteens; sixteen++) {
                const int bytes = 16 * bits * WIDTH * LANES / 8;
                const char *here = from.codes + (sixteen * (VECTORS / WIDTH) + first / WIDTH) * bytes;
                UNROLLED for (int line = 0; line < bytes; line += 64) fetch_ahead(here + line);
                UNROLLED for (int eight = 0; eight < 2; eight++) UNROLLED for (int v = 0; v < WIDTH; v++) {
                    UNROLLED for (int n = 4 * eight; n < 4 * eight + 4; n++) {
                        const words codes = code_operand(form, bits, from, sixteen, n / 2, first + v, n % 2);
                        sums[v][n % CHAINS] = add_products(sums[v][n % CHAINS], codes, x->steps[8 * sixteen + n]);
                        SETTLE(sums[v][n % CHAINS]);
                    }
                }
            }
            const Scales *scales = from.scales + group;
            if (offsets) UNROLLED for (int v = first; v < first + WIDTH; v++) y[v] = end_group(1, sums[v - first], rounding, scales, v, y[v]);
            else UNROLLED for (int v = first; v < first + WIDTH; v++) y[v] = end_group(0, sums[v - first], rounding, scales, v, y[v]);
        }
    }
}

INLINE void unpack_codes(int form, int bits, Stretch from, Operands *restrict panel) {
    for (int64_t sixteen = 0; sixteen < from.depth / 16; sixteen++) {
        ROLLED for (int v = 0; v < VECTORS; v++) {
            UNROLLED for (int four = 0; four < 4; four++) UNROLLED for (int step = 0; step < OPERANDS; step++)
                panel[4 * sixteen + four][step][v] = code_operand(form, bits, from, sixteen, four, v, step);
        }
    }
}

// Codes that are fetched a little at a time, while the processor is busy with others.
typedef struct {
    const char *next, *end;
} Upcoming;

INLINE void add_rows(int rows, int offsets, Stretch panel, const Rounded *x, Outputs *restrict y, Upcoming *upcoming) {
    for (int64_t group = 0, fours = panel.group / 4; group * panel.group < panel.depth; group++) {
        ROLLED for (int first = 0; first < VECTORS; first += INTEGER_STRIP) {
            ints sums[INTEGER_ROWS][INTEGER_STRIP][CHAINS];
            UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int v = 0; v < INTEGER_STRIP; v++)
                begin_group(sums[row][v], x[row].groups[group]);
            ROLLED for (int64_t four = group * fours; four < (group + 1) * fours; four += 4) {
                if (upcoming->next < upcoming->end) {
                    UNROLLED for (int line = 0; line < 3; line++, upcoming->next += 64) __builtin_prefetch(upcoming->next);
                }
                UNROLLED for (int n = 0; n < 8; n++) {
                    words codes[INTEGER_STRIP];
                    UNROLLED for (int v = 0; v < INTEGER_STRIP; v++) {
                        codes[v] = ((const Operands *)panel.codes)[four + n / 2][n % OPERANDS][first + v];
                        SETTLE(codes[v]);
                    }
                    UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int v = 0; v < INTEGER_STRIP; v++) {
                        ints *own = &sums[row][v][n % CHAINS];
                        *own = add_products(*own, codes[v], x[row].steps[2 * four + n]);
                        SETTLE(*own);
                    }
                }
            }
            UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int v = 0; v < INTEGER_STRIP; v++) {
                floats *out = &y[row][first + v];
                *out = end_group(offsets, sums[row][v], x[row].groups[group], panel.scales + group, first + v, *out);
            }
        }
    }
}

INLINE void through_panel_as(int offsets, Stretch panel, const Rounded *x, Outputs *y, int64_t rows, Upcoming upcoming) {
    for (int64_t groups = whole(rows, INTEGER_ROWS), count; groups; groups--, rows -= count, x += count, y += count) {
        count = rows / groups;
        UNROLLED for (int n = 2; n <= INTEGER_ROWS; n++) {
            if (count == n) add_rows(n, offsets, panel, x, y, &upcoming);
        }
    }
}

static void through_panel(int offsets, Stretch panel, const Rounded *x, Outputs *y, int64_t rows, Upcoming upcoming) {
    if (offsets) through_panel_as(1, panel, x, y, rows, upcoming);
    else through_panel_as(0, panel, x, y, rows, upcoming);
}

INLINE void integer_stretch_as(int form, int bits, int offsets, Stretch from, const Rounded *x, Outputs *y, int64_t rows) {
    if (rows == 1) {
        add_one_row(form, bits, offsets, from, x, *y);
        return;
    }
    Operands panel[DEPTH / 4] __attribute__((aligned(64)));
    unpack_codes(form, bits, from, panel);
    const int64_t bytes = from.depth * bits * (TILE / 8);
    const Upcoming upcoming = {from.codes + bytes, from.codes + 2 * bytes};
    from.codes = (const char *)panel;
    through_panel(offsets, from, x, y, rows, upcoming);
}

// Add a stretch's share to some rows of a tile.
static void integer_stretch(const Matrix *matrix, Stretch from, const Rounded *x, Outputs *y, int64_t rows) {
    const int offsets = has_offsets(matrix->scaling);
    switch (matrix->form == BYTE_TABLE ? 0 : from.bits) {
    case 0: integer_stretch_as(BYTE_TABLE, 4, 0, from, x, y, rows); break;
    case 2: integer_stretch_as(INTEGERS, 2, offsets, from, x, y, rows); break;
    case 3: integer_stretch_as(INTEGERS, 3, offsets, from, x, y, rows); break;
    case 4: integer_stretch_as(INTEGERS, 4, offsets, from, x, y, rows); break;
    case 5: integer_stretch_as(INTEGERS, 5, offsets, from, x, y, rows); break;
    case 6: integer_stretch_as(INTEGERS, 6, offsets, from, x, y, rows); break;
    case 8: integer_stretch_as(INTEGERS, 8, offsets, from, x, y, rows); break;
    }
}
