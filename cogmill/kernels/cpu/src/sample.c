// Drawing one token a row on a CPU. reference/sample.py says how, and sampler_state.py gives the state's layout.

#include <stdbool.h>

#include "vectors.h"

enum { FAILED = -1 };
enum { GROUP = 64 };  // tokens whose highest score is noted, so that most of them need no second look

typedef struct {
    float temperature, top_p, log_min_p, repetition, presence, frequency;
} FloatParams;

typedef struct {
    int32_t top_k, repetition_range;
    uint32_t key_low, key_high;
} IntParams;

// MurmurHash3's finalizer.
INLINE uint32_t mix(uint32_t h) {
    h = (h ^ h >> 16) * 0x85EBCA6B;
    h = (h ^ h >> 13) * 0xC2B2AE35;
    return h ^ h >> 16;
}

// The value at which a sum of weights, taken from the highest value down, reaches `target`. A value weighs 1, or with
// `by_mass` e to its power. This is quickselect, and it reorders the values.
static float crossing(float *values, int64_t count, double target, bool by_mass) {
    for (;;) {
        const float pivot = values[mix(count) % count];
        int64_t above = 0, below = count;
        double weight = 0;
        for (int64_t n = 0; n < below;) {
            const float value = values[n];
            if (value < pivot) {
                values[n] = values[--below], values[below] = value;
            } else if (value > pivot) {
                values[n++] = values[above], values[above++] = value;
                weight += by_mass ? expf(value) : 1;
            } else {
                n++;
            }
        }
        if (above && weight >= target) {
            count = above;
            continue;
        }
        target -= weight + (double)(below - above) * (by_mass ? expf(pivot) : 1);
        if (target <= 0 || below == count) return pivot;
        values += below, count -= below;
    }
}

// A row's scores, with the highest of each group and of all. `spare` has room for as many as the scores.
typedef struct {
    const float *scores, *peaks;
    float *spare, top;
    int64_t count;
} Scores;

// The tokens whose scores are at least `floor`, and not minus infinity.
#define EACH_TOKEN_FROM(token, row, floor)                                                            \
    for (int64_t first = 0; first < (row).count; first += GROUP)                                      \
        if ((row).peaks[first / GROUP] >= (floor))                                                    \
            for (int64_t token = first; token < smaller(first + GROUP, (row).count); token++)         \
                if ((row).scores[token] >= (floor) && (row).scores[token] > -INFINITY)

// The k-th highest score. That of the groups' peaks is no higher, and far quicker to find.
static float top_k_floor(Scores row, int64_t k) {
    const int64_t groups = whole(row.count, GROUP);
    for (int64_t n = 0; n < groups; n++) row.spare[n] = row.peaks[n];
    const float floor = k <= groups ? crossing(row.spare, groups, k, false) : -INFINITY;
    int64_t count = 0;
    EACH_TOKEN_FROM(token, row, floor) row.spare[count++] = row.scores[token];
    return crossing(row.spare, count, k, false);
}

// The relative score of the token that crosses `top_p`, among those whose scores are at least `floor`.
static float top_p_floor(Scores row, float floor, FloatParams params) {
    int64_t count = 0, kept = 0;
    EACH_TOKEN_FROM(token, row, floor) row.spare[count++] = (row.scores[token] - row.top) / params.temperature;
    double mass = 0;
    int64_t n = 0;
    for (; n + LANES <= count; n += LANES) mass += sum_of_lanes(exponential(load(row.spare + n)));
    for (; n < count; n++) mass += expf(row.spare[n]);
    // All the tokens below this could not fill what top_p cuts off.
    const float hopeless = log((1 - (double)params.top_p) * mass / count) - 1;
    for (n = 0; n < count; n++) {
        if (row.spare[n] >= hopeless) row.spare[kept++] = row.spare[n];
    }
    return crossing(row.spare, kept, params.top_p * mass, true);
}

static int32_t draw_row(Scores row, FloatParams params, IntParams integers, uint32_t position) {
    row.top = -INFINITY;
    for (int64_t n = 0; n < whole(row.count, GROUP); n++) row.top = row.peaks[n] > row.top ? row.peaks[n] : row.top;
    if (!isfinite(row.top)) return FAILED;
    if (params.temperature == 0) EACH_TOKEN_FROM(token, row, row.top) return token;

    const float floor = integers.top_k ? top_k_floor(row, integers.top_k) : -INFINITY;
    float relative_floor = fmaxf(params.log_min_p, -1e30f);
    if (params.top_p < 1) relative_floor = fmaxf(relative_floor, top_p_floor(row, floor, params));

    const uint32_t stream = mix(integers.key_low + position * 0x9E3779B9);
    float best = -INFINITY;
    int32_t drawn = FAILED;
    EACH_TOKEN_FROM(token, row, floor) {
        const float relative = (row.scores[token] - row.top) / params.temperature;
        if (relative < relative_floor) continue;
        const uint32_t bits = mix(mix(token ^ stream) + integers.key_high);
        // The noise is below -log(1 - uniform), and so below this, which rules out most tokens with no logarithm.
        if (relative + 0.7f * (__builtin_clz(~bits | 1) + 2) < best) continue;
        const float noisy = relative - logf(-logf(((float)(bits >> 9) + 0.5f) / 0x1p23f));
        if (noisy > best) best = noisy, drawn = token;
    }
    return drawn;
}

// One sequence's lines of the state, and where one of its rows stands.
typedef struct {
    FloatParams params;
    const float *logits, *bias, *counts;
    const int32_t *last_seen, *min_position, *drafts, *mask;
    int32_t position, depth, penalized_from;
} History;

INLINE float penalized(const History *own, int64_t token, int32_t last_seen, float count) {
    const FloatParams params = own->params;
    const float raw = own->logits[token], lowered = raw > 0 ? raw / params.repetition : raw * params.repetition;
    const float score = (last_seen >= own->penalized_from ? lowered : raw) + own->bias[token];
    return count > 0 ? score - (params.presence + params.frequency * count) : score;
}

// Fill in the scores of one group, and return their highest. NaN counts as infinity.
INLINE float score_group(const History *own, int64_t first, int64_t stop, float *restrict scores) {
    if (own->params.repetition == 1 && !own->params.presence && !own->params.frequency) {
        for (int64_t token = first; token < stop; token++) scores[token] = own->logits[token] + own->bias[token];
    } else {
        for (int64_t token = first; token < stop; token++)
            scores[token] = penalized(own, token, own->last_seen[token], own->counts[token]);
        for (int depth = 1; depth <= own->depth; depth++) {  // the drafts count as history
            const int32_t draft = own->drafts[depth];
            if (draft < first || draft >= stop) continue;
            float count = own->counts[draft];
            for (int earlier = 1; earlier <= depth; earlier++) {
                if (own->drafts[earlier] == draft) count++;
            }
            scores[draft] = penalized(own, draft, own->position - own->depth + depth - 1, count);
        }
    }
    if (own->mask) {
        for (int64_t token = first; token < stop; token++)
            scores[token] = own->mask[token / 32] >> token % 32 & 1 ? scores[token] : -INFINITY;
    } else {
        for (int64_t token = first; token < stop; token++)
            scores[token] = own->min_position[token] > own->position ? -INFINITY : scores[token];
    }
    for (int64_t token = stop; token < first + GROUP; token++) scores[token] = -INFINITY;
    floats peaks = spread(-INFINITY);
    for (int64_t token = first; token < first + GROUP; token += LANES) {
        const floats some = load(scores + token);
        peaks = larger(peaks, choose(some == some, some, spread(INFINITY)));
    }
    return largest_lane(peaks);
}

// `scores` and `spare` are room for each row's whole groups, and `peaks` for one number a group.
// `depths` and `masks` may be NULL.
void draw(const float *logits, const float *float_params, const int32_t *int_params, const float *bias,
          const int32_t *min_position, const int32_t *last_seen, const float *counts, const int32_t *drafts,
          const int32_t *seq_ids, const int32_t *positions, const int32_t *depths, const int32_t *masks, float *scores,
          float *spare, float *peaks, int32_t *tokens, int64_t rows, int64_t columns, int64_t vocabulary,
          int64_t mask_words, int64_t draft_columns) {
    const FloatParams *params = (const FloatParams *)float_params;
    const IntParams *integers = (const IntParams *)int_params;
    const int64_t groups = whole(vocabulary, GROUP), width = groups * GROUP;
    for (int64_t row = 0; row < rows; row++) {
        const int64_t seq_id = seq_ids[row], line = seq_id * vocabulary;
        if (seq_id < 0) continue;
        const int32_t position = positions[row], range = integers[seq_id].repetition_range;
        const History own = {
            .params = params[seq_id], .logits = logits + row * columns, .bias = bias + line, .counts = counts + line,
            .last_seen = last_seen + line, .min_position = min_position + line,
            .drafts = drafts + seq_id * draft_columns, .mask = masks ? masks + row * mask_words : 0,
            .position = position, .depth = depths ? depths[row] : 0,
            .penalized_from = position > range ? position - range : 0,
        };
        EACH(group, groups) {
            const int64_t first = group * GROUP, stop = smaller(first + GROUP, vocabulary);
            peaks[row * groups + group] = score_group(&own, first, stop, scores + row * width);
        }
    }
    WAIT_FOR_TEAM;
    EACH_ROW {
        const int64_t seq_id = seq_ids[row];
        const Scores own = {scores + row * width, peaks + row * groups, spare + row * width, .count = vocabulary};
        tokens[row] = seq_id < 0 ? FAILED : draw_row(own, params[seq_id], integers[seq_id], positions[row]);
    }
}

// `depths` may be NULL.
void commit(const int32_t *tokens, int32_t *last_seen, float *counts, int32_t *last_token, const int32_t *drafts,
            const int32_t *seq_ids, const int32_t *positions, const int32_t *depths, int64_t rows, int64_t vocabulary,
            int64_t draft_columns) {
    EACH(only, 1) {
        bool kept = false;
        for (int64_t row = 0; row < rows; row++) {
            const int64_t seq_id = seq_ids[row], depth = depths ? depths[row] : 0, token = tokens[row];
            kept = seq_id >= 0 && (depth == 0 || (kept && tokens[row - 1] == drafts[seq_id * draft_columns + depth]));
            if (!kept) continue;
            last_token[seq_id] = token == FAILED ? 0 : token;
            if (token == FAILED) continue;
            last_seen[seq_id * vocabulary + token] = positions[row];
            counts[seq_id * vocabulary + token]++;
        }
    }
}
