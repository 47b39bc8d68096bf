// The gated delta net on a CPU. kernels/delta_net.py gives the shapes, and explains the state.

#include <string.h>

#include "vectors.h"

static inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }

static void silu(float *x, int64_t count) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) *(floats *)(x + i) = load(x + i) / (1 + exponential(-load(x + i)));
    for (; i < count; i++) x[i] *= sigmoid(x[i]);
}

// Each row's queries, keys, values, decays and strengths.
void delta_convolve(const float *y, const float *gates, const float *weight, const float *rate, const float *shift,
                    const int32_t *slots, const int32_t *positions, const float *input_ring, float *restrict prepared,
                    int64_t rows, int64_t columns, int64_t gate_columns, int64_t a_column, int64_t taps, int64_t ring,
                    int64_t key_heads, int64_t value_heads, int64_t key_dim, int64_t value_dim, double unit_eps) {
    int64_t heads = 2 * key_heads + value_heads, channels = 2 * key_heads * key_dim + value_heads * value_dim;
    EACH(task, rows * heads) {
        int64_t row = task / heads, head = task % heads, value_head = head - 2 * key_heads, slot = slots[row];
        if (slot < 0) continue;
        int64_t first = value_head < 0 ? head * key_dim : 2 * key_heads * key_dim + value_head * value_dim;
        int64_t size = value_head < 0 ? key_dim : value_dim;
        float *own = prepared + row * (channels + 2 * value_heads), *mixed = own + first;
        memset(mixed, 0, size * sizeof(float));
        for (int64_t lag = 0; lag < taps && lag <= positions[row]; lag++) {
            const float *inputs = lag <= row && slots[row - lag] == slot
                                      ? y + (row - lag) * columns
                                      : input_ring + (slot * ring + (positions[row] - lag) % ring) * channels;
            const float *tap = weight + (taps - 1 - lag) * channels;
            for (int64_t d = 0; d < size; d++) mixed[d] += inputs[first + d] * tap[first + d];
        }
        silu(mixed, size);
        if (value_head < 0) {
            float scale = 1 / sqrtf((dot(mixed, mixed, size) + unit_eps) * (head < key_heads ? key_dim : 1));
            for (int64_t d = 0; d < size; d++) mixed[d] *= scale;
        } else {
            float a = gates[row * gate_columns + a_column + value_head] + shift[value_head];
            own[channels + value_head] = expf(-rate[value_head] * (a > 20 ? a : log1pf(expf(a))));
            own[channels + value_heads + value_head] = sigmoid(gates[row * gate_columns + value_head]);
        }
    }
}

// One token through one row of a matrix. It returns what the query reads.
INLINE float advance(float *restrict line, const float *query, const float *key, float value, float decay,
                     float strength, int64_t size) {
    float change = (value - decay * dot(line, key, size)) * strength;
    int64_t d = 0;
    for (; d + LANES <= size; d += LANES)
        *(floats *)(line + d) = MULTIPLY_ADD(load(key + d), spread(change), load(line + d) * decay);
    for (; d < size; d++) line[d] = key[d] * change + line[d] * decay;
    return dot(line, query, size);
}

// A task is one head of the sequence that begins at one row. Token n is the sequence's nth row of this step, and those
// below 0 are the drafts that were accepted before it.
void delta_scan(const float *prepared, const float *prepared_ring, float *matrices, const int32_t *lengths,
                const int32_t *slots, const int32_t *positions, const int32_t *depths, float *restrict read,
                int64_t rows, int64_t ring, int64_t key_heads, int64_t value_heads, int64_t key_dim,
                int64_t value_dim) {
    int64_t keys = key_heads * key_dim, channels = 2 * keys + value_heads * value_dim;
    int64_t width = channels + 2 * value_heads, size = value_dim * key_dim;
    EACH_UNEVEN(task, rows * value_heads) {
        int64_t first = task / value_heads, head = task % value_heads, slot = slots[first], position = positions[first];
        if (slot < 0 || (first > 0 && slots[first - 1] == slot)) continue;
        float drafted[size], *matrix = matrices + (slot * value_heads + head) * size;
        if (position == 0) memset(matrix, 0, sizeof drafted);
        int64_t accepted = position - lengths[slot];
        accepted = accepted < 0 ? 0 : accepted > ring ? ring : accepted;
        for (int64_t n = -accepted; n <= 0 || (first + n < rows && slots[first + n] == slot); n++) {
            // A sequence with nothing but drafts in this step keeps the accepted ones out of its matrix too.
            if (matrix != drafted && depths[first + (n < 0 ? 0 : n)] > 0) matrix = memcpy(drafted, matrix, sizeof drafted);
            const float *token = n < 0 ? prepared_ring + (slot * ring + (position + n) % ring) * width
                                       : prepared + (first + n) * width;
            const float *query = token + head / (value_heads / key_heads) * key_dim;
            for (int64_t v = 0; v < value_dim; v++) {
                float found = advance(matrix + v * key_dim, query, query + keys, token[2 * keys + head * value_dim + v],
                                      token[channels + head], token[channels + value_heads + head], key_dim);
                if (n >= 0) read[((first + n) * value_heads + head) * value_dim + v] = found;
            }
        }
    }
}

// The gated norm. A row also goes into the rings, unless a later one takes its place there.
void delta_finish(const float *y, const float *prepared, const float *read, const float *norm_weight,
                  const int32_t *scatter, const int32_t *slots, const int32_t *positions, const int32_t *depths,
                  float *input_ring, float *prepared_ring, int32_t *lengths, float *restrict out, int64_t rows,
                  int64_t columns, int64_t z_column, int64_t width, int64_t ring, int64_t key_heads,
                  int64_t value_heads, int64_t key_dim, int64_t value_dim, double eps) {
    int64_t values = value_heads * value_dim, channels = 2 * key_heads * key_dim + values;
    int64_t prepared_width = channels + 2 * value_heads;
    EACH_ROW {
        int64_t slot = slots[row];
        memset(out + row * width, 0, width * sizeof(float));
        if (slot < 0) continue;
        if (row + ring >= rows || slots[row + ring] != slot) {
            int64_t place = slot * ring + positions[row] % ring;
            memcpy(input_ring + place * channels, y + row * columns, channels * sizeof(float));
            memcpy(prepared_ring + place * prepared_width, prepared + row * prepared_width, prepared_width * sizeof(float));
        }
        if (depths[row] == 0 && (row + 1 == rows || slots[row + 1] != slot || depths[row + 1] > 0))
            lengths[slot] = positions[row] + 1;
        for (int64_t at = 0; at < values; at += value_dim) {
            float gate[value_dim], scale = inverse_rms(read + row * values + at, value_dim, eps);
            silu(memcpy(gate, y + row * columns + z_column + at, sizeof gate), value_dim);
            for (int64_t d = 0; d < value_dim; d++) {
                float x = read[row * values + at + d] * scale * norm_weight[d] * gate[d];
                out[row * width + (scatter ? scatter[at + d] : at + d)] = x;
            }
        }
    }
}
