// Integer products of several rows on Intel's matrix unit, AMX. They have the very bits of integer_product.h.
//
// The unit multiplies bytes, so each rounded input is a low byte and a high one. Eight rows make the sixteen lines of a
// tile register, and one instruction takes them through one group of sixteen outputs.

#pragma once

#include "integer_product.h"

#if defined(__AMX_INT8__) && defined(WITH_AVX512) && defined(__linux__)
#define WITH_AMX

#include <sys/syscall.h>
#include <unistd.h>

enum {
    AMX_ROWS = 8,
    FEWEST_AMX_ROWS = 2,  // one row is faster on vectors
    LONGEST_LINE = 64,    // bytes
};

// One row's inputs of one stretch. The low bytes come with each group's unit, and the high ones with its sum.
typedef struct {
    struct {
        int8_t bytes[DEPTH];
        float of_group[GROUPS];
    } low, high;
} Bytes;
_Static_assert(sizeof(Bytes) <= sizeof(Rounded), "they take the same room");

// What the unit makes of eight rows, one group and one vector of outputs.
typedef struct {
    ints low, high;
} ByteSums[AMX_ROWS];

static int may_use_amx;

// Linux lets a process use the unit only if it asks, and may refuse.
__attribute__((constructor)) static void ask_for_amx(void) {
    enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
    may_use_amx = syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0;
}

// Registers 0 to 3 hold the sums of a tile's four vectors, 4 and 5 the inputs, and 6 and 7 the codes in turn.
static void configure_amx(int64_t group) {
    const uint16_t line = smaller(group, LONGEST_LINE);
    const struct {
        uint8_t palette, reserved[15];
        uint16_t bytes[16];
        uint8_t lines[16];
    } shapes = {1, {0}, {64, 64, 64, 64, line, line, 64, 64}, {16, 16, 16, 16, 16, 16, line / 4, line / 4}};
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}

static void round_to_bytes(const Matrix *matrix, int64_t first, const float *x, Bytes *restrict out) {
    const int64_t depth = smaller(DEPTH, matrix->inputs - first), size = matrix->group;
    for (int64_t start = 0, group = 0; start < depth; start += size, group++) {
        const float top = top_of(x + start, size), inverse = LARGEST_INPUT / top;
        floats sums = {0};
        for (int64_t k = start; k < start + size; k += LANES) {
            const floats shifted = load(x + k) * inverse + ROUNDER;
            _mm_storeu_si128((__m128i *)(out->low.bytes + k), _mm512_cvtepi32_epi8((__m512i)shifted));
            _mm_storeu_si128((__m128i *)(out->high.bytes + k), _mm512_cvtepi32_epi8((__m512i)(((ints)shifted + 128) >> 8)));
            sums += shifted - ROUNDER;
        }
        out->low.of_group[group] = top / LARGEST_INPUT;
        out->high.of_group[group] = top / LARGEST_INPUT * sum_of_lanes(sums);
    }
}

// The codes less their centre, which fit signed bytes: the only ones that have no centre are narrower than eight bits.
INLINE void unpack_bytes(int form, int bits, Stretch from, uint8_t centre, words (*restrict panel)[DEPTH / 4]) {
    for (int64_t line = 0; line < from.depth / LINE; line++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) UNROLLED for (int four = 0; four < LINE / 4; four++) {
            words codes = four_codes(from.codes, bits, 2 * line + four / 4, four % 4, v);
            if (form == BYTE_TABLE) codes = look_up_bytes(from.table, codes);
            panel[v][line * LINE / 4 + four] = (words)((quartets)codes - centre);
        }
    }
}

// A step takes one block of rows through one group, for the whole tile. This is where one finds its parts.
typedef struct {
    int64_t row, group;
} Step;

typedef struct {
    Step issued, scaled;
    ByteSums *own, *last;  // the sums of this step, which first hold those of two steps ago, and of the last step
    Upcoming upcoming;
} Pipeline;

INLINE Step after(Step step, int64_t groups) {
    return step.group + 1 < groups ? (Step){step.row, step.group + 1} : (Step){step.row + AMX_ROWS, 0};
}

INLINE void scale_sums(int offsets, const ByteSums sums, const Scales *scales, const float *units, int v, Outputs *y) {
    enum { ROW = sizeof(Bytes) / sizeof(float) };
    const floats scale = scales->scale[v], offset = offsets ? scales->offset[v] : scale;
    UNROLLED for (int row = 0; row < AMX_ROWS; row++) {
        const floats sum = to_floats(sums[row].low + (sums[row].high << 8));
        floats own = MULTIPLY_ADD(sum * units[row * ROW], scale, y[row][v]);
        if (offsets) own = MULTIPLY_ADD(spread(units[row * ROW + ROW / 2]), offset, own);
        y[row][v] = own;
    }
}

INLINE void fetch_some(Upcoming *upcoming) {
    if (upcoming->next < upcoming->end) {
        UNROLLED for (int n = 0; n < 4; n++, upcoming->next += 64) __builtin_prefetch(upcoming->next, 0, 2);
    }
}

// Tile registers are not renamed, so each vector's sums are stored two turns after they were made, and scaled two steps
// after. Registers are named by constants, hence the macro. gcc does not know what they read and write, hence the fence.
#define TURN(V, CODES, STORED, storing, into)                                  \
    if (issuing) {                                                             \
        _tile_zero(V);                                                         \
        _tile_loadd(CODES, codes + V * DEPTH / 4, sizeof(words));              \
        _tile_dpbssd(V, 4, CODES);                                             \
    }                                                                          \
    if (issuing && size > LONGEST_LINE) {                                      \
        _tile_loadd(CODES, codes + (V * DEPTH + LONGEST_LINE) / 4, sizeof(words)); \
        _tile_dpbssd(V, 5, CODES);                                             \
    }                                                                          \
    fetch_some(&line->upcoming);                                               \
    if (storing) _tile_stored(STORED, (into)[STORED], sizeof(ints));           \
    __asm__ volatile("" : : : "memory");                                       \
    if (scaling) scale_sums(offsets, line->own[V], scales, units, V, y)

INLINE void take_step(int issuing, int follows, int scaling, int offsets, int64_t size, Stretch from, const Bytes *x,
                      Outputs *y, Pipeline *line) {
    const words *codes = (const words *)from.codes + line->issued.group * (size / 4);
    const int8_t *inputs = x[line->issued.row].low.bytes + line->issued.group * size;
    const float *units = x[line->scaled.row].low.of_group + line->scaled.group;
    const Scales *scales = from.scales + line->scaled.group;
    y += line->scaled.row;
    if (issuing) _tile_loadd(4, inputs, sizeof x->low);
    if (issuing && size > LONGEST_LINE) _tile_loadd(5, inputs + LONGEST_LINE, sizeof x->low);
    TURN(0, 6, 2, follows, line->last);
    TURN(1, 7, 3, follows, line->last);
    TURN(2, 6, 0, issuing, line->own);
    TURN(3, 7, 1, issuing, line->own);
    const int64_t groups = from.depth / size;
    const Step scaled = scaling ? after(line->scaled, groups) : line->scaled;
    *line = (Pipeline){after(line->issued, groups), scaled, line->last, line->own, line->upcoming};
}

// `from.codes` is an unpacked panel, and `size` that of a group.
INLINE void through_amx_as(int offsets, int64_t size, Stretch from, const Bytes *x, Outputs *y, int64_t rows,
                           Upcoming upcoming) {
    const int64_t count = whole(rows, AMX_ROWS) * (from.depth / size);
    ByteSums sums[2][VECTORS] __attribute__((aligned(64)));
    Pipeline line = {.own = sums[0], .last = sums[1], .upcoming = upcoming};
    __asm__ volatile("" : : "r"(sums) : "memory");
    take_step(1, 0, 0, offsets, size, from, x, y, &line);
    take_step(count > 1, 1, 0, offsets, size, from, x, y, &line);
    for (int64_t n = 2; n < count; n++) take_step(1, 1, 1, offsets, size, from, x, y, &line);
    ROLLED for (int left = count > 1; left >= 0; left--) take_step(0, left, 1, offsets, size, from, x, y, &line);
}

__attribute__((noinline)) static void through_amx(int offsets, Stretch from, const Bytes *x, Outputs *y, int64_t rows,
                                                  Upcoming upcoming) {
    UNROLLED for (int64_t size = SMALLEST_GROUP; size <= DEPTH; size *= 2) {
        if (from.group == size && offsets) through_amx_as(1, size, from, x, y, rows, upcoming);
        else if (from.group == size) through_amx_as(0, size, from, x, y, rows, upcoming);
    }
}

// Add a stretch's share to some rows of a tile. `x` and `y` have room for whole blocks of rows.
static void amx_stretch(const Matrix *matrix, int64_t first, Stretch from, const Bytes *x, Outputs *y, int64_t rows) {
    words panel[VECTORS][DEPTH / 4] __attribute__((aligned(64)));
    const uint8_t centre = centre_at(matrix, first);
    switch (matrix->form == BYTE_TABLE ? 0 : from.bits) {
    case 0: unpack_bytes(BYTE_TABLE, 4, from, centre, panel); break;
    case 2: unpack_bytes(INTEGERS, 2, from, centre, panel); break;
    case 3: unpack_bytes(INTEGERS, 3, from, centre, panel); break;
    case 4: unpack_bytes(INTEGERS, 4, from, centre, panel); break;
    case 5: unpack_bytes(INTEGERS, 5, from, centre, panel); break;
    case 6: unpack_bytes(INTEGERS, 6, from, centre, panel); break;
    case 8: unpack_bytes(INTEGERS, 8, from, centre, panel); break;
    }
    const int64_t bytes = from.depth * from.bits * (TILE / 8);
    const Upcoming upcoming = {from.codes + 2 * bytes, from.codes + 3 * bytes};
    from.codes = (const char *)panel;
    through_amx(has_offsets(matrix->scaling), from, x, y, rows, upcoming);
}
#endif
