// Reading packed weights. layout.py describes how they lie in memory.

#pragma once

#include "integers.h"

enum { FLOAT16, BFLOAT16, FP8, FLOAT_TABLE, INTEGERS, BYTE_TABLE, UNPACKED };          // `Form` in layout.py, and a panel
enum { UNSCALED, CENTRED, ZERO_POINTS, OFFSETS, MULTIPLES, BYTE_PAIRS, NIBBLE_PAIRS };  // `Scaling` in layout.py
enum {
    TILE = 64,               // outputs
    VECTORS = TILE / LANES,  // across a tile
    LINE = 32,               // inputs whose codes fill whole words
    DEPTH = 128,             // inputs in a stretch
    SMALLEST_GROUP = 16,
    GROUPS = DEPTH / SMALLEST_GROUP,  // the most in a stretch
    SUPER_BLOCK = 256,                // inputs that share a step
    AHEAD = 4096,                     // bytes of codes to prefetch
};

// For a stream that is read once. The second-level cache can wait for more lines at a time than the first, so asking it
// far ahead and the first close by reads 15% faster on a Xeon than one prefetch does.
INLINE void fetch_ahead(const char *here) {
    __builtin_prefetch(here + 3 * AHEAD, 0, 2);
    __builtin_prefetch(here + AHEAD / 4);
}

typedef struct {
    const char *codes;
    const void *scales, *offsets, *table;
    const uint16_t *steps;
    const int32_t *starts;
    int64_t form, scaling, group, table_centre, inputs;
} Matrix;

// One group of a tile. A weight is `(value - centre) * scale`, plus the offset if there is one.
typedef struct {
    floats scale[VECTORS], offset[VECTORS];
} Scales;

// Up to DEPTH inputs of one tile, whose codes have one width.
typedef struct {
    const char *codes;
    const void *table;
    const Scales *scales;
    int64_t depth, group, bits;
} Stretch;

// A tile of one row of a product.
typedef floats Outputs[VECTORS];

INLINE int has_offsets(int scaling) { return scaling != UNSCALED && scaling != CENTRED && scaling != MULTIPLES; }

INLINE int64_t bits_at(const Matrix *matrix, int64_t first) {
    if (!matrix->starts) return matrix->form == FP8 ? 8 : 16;
    const int32_t *start = matrix->starts + first / DEPTH;
    return (uint32_t)(start[1] - start[0]) / (uint32_t)(smaller(DEPTH, matrix->inputs - first) / LINE);
}

INLINE int32_t centre_at(const Matrix *matrix, int64_t first) {
    if (matrix->form == BYTE_TABLE) return matrix->table_centre;
    const int centred = matrix->scaling == ZERO_POINTS || !has_offsets(matrix->scaling);
    return matrix->form == INTEGERS && centred ? 1 << (bits_at(matrix, first) - 1) : 0;
}

INLINE void read_scales(int scaling, const Matrix *matrix, int64_t start, int64_t depth, Scales *restrict out) {
    const int shift = __builtin_ctz(matrix->group), size = scaling >= MULTIPLES ? 1 : 2;
    const int offset_size = scaling == OFFSETS ? 2 : 1;
    const char *scales = (const char *)matrix->scales + (start >> shift) * TILE * size;
    const char *offsets = (const char *)matrix->offsets + (start >> shift) * TILE * offset_size;
    const uint16_t *steps = matrix->steps + start / SUPER_BLOCK * 2 * TILE;
    if (size == 1) UNROLLED for (int line = 0; line < 2 * TILE; line += 32) __builtin_prefetch(steps + 2 * TILE + line);
    for (int64_t group = 0; group < depth >> shift; group++, scales += TILE * size, offsets += TILE * offset_size) {
        UNROLLED for (int line = 0; line < TILE * size; line += 64) __builtin_prefetch(scales + AHEAD / 4 + line);
        if (has_offsets(scaling) && scaling != NIBBLE_PAIRS)
            UNROLLED for (int line = 0; line < TILE * offset_size; line += 64) __builtin_prefetch(offsets + AHEAD / 4 + line);
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            const int at = v * LANES;
            floats scale, offset;
            if (size == 2) {
                scale = WIDEN((const uint16_t *)scales + at);
                if (scaling == ZERO_POINTS) offset = -to_floats(EXTEND_BYTES((const int8_t *)offsets + at)) * scale;
                if (scaling == OFFSETS) offset = -(floats)WIDEN((const uint16_t *)offsets + at);
            } else {
                ints first = EXTEND_BYTES((const int8_t *)scales + at), second = {0};
                if (scaling == BYTE_PAIRS) second = EXTEND_BYTES((const int8_t *)offsets + at);
                if (scaling == NIBBLE_PAIRS) second = first >> 4 & 15, first &= 15;
                scale = to_floats(first) * (floats)WIDEN(steps + at);
                offset = to_floats(second) * -(floats)WIDEN(steps + TILE + at);
            }
            out[group].scale[v] = scale;
            if (has_offsets(scaling)) out[group].offset[v] = offset;
        }
    }
}

// The stretch of a tile that begins at input `first`. `scales` has room for GROUPS.
static Stretch stretch(const Matrix *matrix, int64_t tile, int64_t first, Scales *scales) {
    const int64_t depth = smaller(DEPTH, matrix->inputs - first), start = tile * matrix->inputs + first;
    switch (matrix->scaling) {
    case CENTRED: read_scales(CENTRED, matrix, start, depth, scales); break;
    case ZERO_POINTS: read_scales(ZERO_POINTS, matrix, start, depth, scales); break;
    case OFFSETS: read_scales(OFFSETS, matrix, start, depth, scales); break;
    case MULTIPLES: read_scales(MULTIPLES, matrix, start, depth, scales); break;
    case BYTE_PAIRS: read_scales(BYTE_PAIRS, matrix, start, depth, scales); break;
    case NIBBLE_PAIRS: read_scales(NIBBLE_PAIRS, matrix, start, depth, scales); break;
    }
    const int32_t *starts = matrix->starts;
    const int64_t bits = bits_at(matrix, first);
    const int64_t before = starts ? 4 * (tile * starts[whole(matrix->inputs, DEPTH)] + starts[first / DEPTH]) : start * bits / 8;
    return (Stretch){matrix->codes + before * TILE, matrix->table, scales, depth, matrix->group ?: depth, bits};
}

// Where a plane of so many bits has the codes of the inputs from `16 * sixteen + 4 * four`.
typedef struct {
    words word;
    int shift;
} Field;

INLINE Field field(const words *plane, int bits, uint64_t sixteen, int four) {
    if (bits == 1) return (Field){*plane >> 4 * (int)(sixteen % 2), four};
    return (Field){plane[(sixteen % 2 * (bits / 2) + four / (8 / bits)) * VECTORS], four % (8 / bits) * bits};
}

INLINE int high_bits(int bits) { return bits == 6 ? 2 : bits % 2; }

INLINE const words *line_at(const char *codes, int bits, uint64_t sixteen, int vector) {
    return (const words *)codes + sixteen / 2 * bits * VECTORS + vector;
}

// Those four inputs' codes as the bytes of each lane, for one vector of outputs.
INLINE words four_codes(const char *codes, int bits, uint64_t sixteen, int four, int vector) {
    const int high = high_bits(bits), low = bits - high;
    const words *line = line_at(codes, bits, sixteen, vector);
    const Field lower = field(line, low, sixteen, four);
    const words bytes = lower.word >> lower.shift & 0x01010101u * ((1 << low) - 1);
    if (!high) return bytes;
    const Field upper = field(line + low * VECTORS, high, sixteen, four);
    const words moved = upper.shift > low ? upper.word >> (upper.shift - low) : upper.word << (low - upper.shift);
    return bytes | (moved & 0x01010101u * ((1 << high) - 1) << low);
}

// One vector of the values of input `k` of a stretch, before any scale.
INLINE floats values(int form, Stretch from, uint64_t k, int vector) {
    const uint64_t at = k * TILE + vector * LANES;
    if (form == UNPACKED) return load((const float *)from.codes + at);
    if (form == FLOAT16) return WIDEN((const uint16_t *)from.codes + at);
    if (form == BFLOAT16) return (floats)((ints)EXTEND((const uint16_t *)from.codes + at) << 16);
    if (form == FP8) {  // as `fp8_values` in formats/quantized.py
        shorts moved = EXTEND_SIGNS((const int8_t *)from.codes + at) << 7 & 0xBFFF;
        return WIDEN((const uint16_t *)&moved);
    }
    if (form == FLOAT_TABLE) {
        const ints codes = ((const ints *)from.codes)[k / 8 * VECTORS + vector] >> (int)(k % 4 * 8 + (k & 4)) & 15;
        return LOOK_UP((const float *)from.table, codes);
    }
    words bytes = four_codes(from.codes, from.bits, k / 16, k / 4 % 4, vector);
    if (form == BYTE_TABLE) bytes = look_up_bytes(from.table, bytes);
    return to_floats((ints)(bytes >> (int)(k % 4 * 8) & 255));
}
