// y = x w + bias on a CPU, for packed weights. A task takes a run of rows through one tile.

#include "amx_product.h"
#include "float_product.h"
#include "integer_product.h"
#include "runs.h"

enum { SPARE_ROWS = 8 };  // as in matmul.py; a block of rows may reach past the last

// The product has `outputs` columns, which go into y and come from `bias` at `first_column`.
// With `runs`, the matrix is a stack of experts' with `outputs` each, and each expert has a line of `bias`.
// `rounded` is room for a `Rounded` for each stretch of each row, and the spare rows. It is NULL for a product in floats.
void multiply(const float *x, void *rounded, const float *bias, float *y, const void *runs, const int32_t *places,
              int64_t rows, int64_t outputs, int64_t first_column, int64_t columns, const char *codes,
              const void *scales, const void *offsets, const void *table, const uint16_t *steps, const int32_t *starts,
              int64_t form, int64_t scaling, int64_t group, int64_t table_centre, int64_t inputs) {
    const Matrix matrix = {codes, scales, offsets, table, steps, starts, form, scaling, group, table_centre, inputs};
    const int64_t tiles = outputs / TILE, stretches = whole(inputs, DEPTH);
    const Runs *listed = runs;
    const int64_t run_count = listed ? listed->count : whole(rows, LONGEST_RUN);
    Rounded *integers = rounded;
#ifdef WITH_AMX
    Bytes *bytes = may_use_amx && rows >= FEWEST_AMX_ROWS * run_count ? rounded : NULL;
    if (bytes) {
        configure_amx(group);
        EACH(task, rows * stretches) {
            const int64_t row = task / stretches, n = task % stretches;
            round_to_bytes(&matrix, n * DEPTH, x + row * inputs + n * DEPTH, bytes + n * rows + row);
        }
        EACH(task, 1) memset(bytes + stretches * rows, 0, SPARE_ROWS * sizeof(Bytes));
        integers = NULL;
    }
#endif
    if (integers) {
        EACH(task, rows * stretches) {
            const int64_t row = task / stretches, n = task % stretches;
            round_inputs(&matrix, n * DEPTH, x + row * inputs + n * DEPTH, integers + n * rows + row);
        }
    }
    if (rounded) {
        WAIT_FOR_TEAM;
    }
    EACH(task, run_count * tiles) {
        const Run run = listed ? listed->each[task / tiles] : even_run(0, 0, rows, task / tiles);
        const int64_t place = listed ? places[run.expert] : 0, column = first_column + task % tiles * TILE;
        if (place < 0) continue;
        Outputs sums[run.rows == 1 && integers ? 1 : whole(run.rows, SPARE_ROWS) * SPARE_ROWS] __attribute__((aligned(64)));
        Scales own[GROUPS] __attribute__((aligned(64)));
        memset(sums, 0, sizeof sums);
        for (int64_t n = 0; n < stretches; n++) {
            const Stretch from = stretch(&matrix, place * tiles + task % tiles, n * DEPTH, own);
#ifdef WITH_AMX
            if (bytes) {
                amx_stretch(&matrix, n * DEPTH, from, bytes + n * rows + run.first, sums, run.rows);
                continue;
            }
#endif
            if (integers) integer_stretch(&matrix, from, integers + n * rows + run.first, sums, run.rows);
            else float_stretch(&matrix, from, x + run.first * inputs + n * DEPTH, sums, run.rows);
        }
        for (int64_t row = 0; row < run.rows; row++) {
            for (int v = 0; v < VECTORS; v++) {
                if (bias) sums[row][v] += load(bias + run.expert * columns + column + v * LANES);
                store(y + (run.first + row) * columns + column + v * LANES, sums[row][v]);
            }
        }
    }
}

// Each token's row of an embedding, which is one output of the matrix.
void embed(const int32_t *tokens, float *y, int64_t rows, const char *codes, const void *scales, const void *offsets,
           const void *table, const uint16_t *steps, const int32_t *starts, int64_t form, int64_t scaling,
           int64_t group, int64_t table_centre, int64_t inputs) {
    const Matrix matrix = {codes, scales, offsets, table, steps, starts, form, scaling, group, table_centre, inputs};
    const int64_t stretches = whole(inputs, DEPTH);
    EACH(task, rows * stretches) {
        const int64_t row = task / stretches, first = task % stretches * DEPTH;
        const int vector = tokens[row] % TILE / LANES, lane = tokens[row] % LANES, centre = centre_at(&matrix, first);
        Scales own[GROUPS];
        const Stretch from = stretch(&matrix, tokens[row] / TILE, first, own);
        for (int k = 0; k < from.depth; k++) {
            float weight = values(form, from, k, vector)[lane] - centre;
            if (scaling != UNSCALED) weight *= own[k / from.group].scale[vector][lane];
            if (has_offsets(scaling)) weight += own[k / from.group].offset[vector][lane];
            y[row * inputs + first + k] = weight;
        }
    }
}
