// A mixture of experts on a CPU. Choice c of row r is pair `r * top_k + c`, and the products take pairs by expert.

#include "runs.h"

// Each row's experts, best first, and their weights. `Router` in kernels/experts.py gives the rule.
void route(const float *logits, const float *scales, int32_t *chosen, float *weights, int64_t rows, int64_t columns,
           int64_t experts, int64_t top_k, int64_t normalize) {
    EACH_ROW {
        const float *own = logits + row * columns;
        int32_t *picks = chosen + row * top_k;
        char taken[experts];
        memset(taken, 0, experts);
        for (int64_t n = 0; n < top_k; n++) {
            int32_t best = -1;
            for (int32_t expert = 0; expert < experts; expert++) {
                if (!taken[expert] && (best < 0 || own[expert] > own[best])) best = expert;
            }
            taken[picks[n] = best] = 1;
        }
        float sum = 0;
        for (int64_t expert = 0; expert < experts; expert++) {
            if (taken[expert] || !normalize) sum += expf(own[expert] - own[picks[0]]);
        }
        for (int64_t n = 0; n < top_k; n++) {
            weights[row * top_k + n] = expf(own[picks[n]] - own[picks[0]]) / sum * (scales ? scales[picks[n]] : 1);
        }
    }
}

// Sort the pairs by expert. `positions` says where each went; `owners` and `sorted` have the row and the expert there.
void sort_pairs(const int32_t *chosen, int32_t *positions, int32_t *owners, int32_t *sorted, void *runs, int64_t pairs,
                int64_t top_k, int64_t experts) {
    EACH(task, 1) {
        Runs *listed = runs;
        int32_t next[experts];
        memset(next, 0, sizeof next);
        for (int64_t pair = 0; pair < pairs; pair++) next[chosen[pair]]++;
        listed->count = 0;
        for (int32_t expert = 0, first = 0; expert < experts; expert++) {
            const int32_t count = next[expert];
            for (int64_t n = 0; n < whole(count, LONGEST_RUN); n++) {
                listed->each[listed->count++] = even_run(expert, first, count, n);
            }
            next[expert] = first;
            first += count;
        }
        for (int64_t pair = 0; pair < pairs; pair++) {
            const int32_t position = positions[pair] = next[chosen[pair]]++;
            owners[position] = pair / top_k;
            sorted[position] = chosen[pair];
        }
    }
}

// Each sorted pair's inputs: its owner's row, or its own with no `owners`. With `gather`, in its expert's order.
void gather_pairs(const float *x, const int32_t *owners, const int32_t *sorted, const int32_t *places,
                  const int32_t *gather, float *restrict out, int64_t rows, int64_t inputs, int64_t width) {
    EACH_ROW {
        const float *from = x + (owners ? owners[row] : row) * inputs;
        if (!gather) memcpy(out + row * width, from, width * sizeof(float));
        else if (places[sorted[row]] < 0) memset(out + row * width, 0, width * sizeof(float));
        else for (int64_t k = 0; k < width; k++) out[row * width + k] = from[gather[places[sorted[row]] * width + k]];
    }
}

// gpt-oss's activation, as `gate` lays it out.
void clamped_gate(const float *y, float *out, int64_t rows, int64_t columns, int64_t width, double limit, double slope) {
    const floats top = spread(limit);
    EACH_ROW for (int64_t k = 0; k < width; k += LANES) {
        floats gates = load(y + row * columns + k), ups = load(y + row * columns + columns / 2 + k);
        gates = choose(gates > top, top, gates);
        ups = choose(ups > top, top, choose(ups < -top, -top, ups));
        const floats x = gates * (ups + 1) / (1 + exponential(gates * (float)-slope));
        memcpy(out + row * width + k, &x, smaller(LANES, width - k) * sizeof(float));
    }
}

// Each row's weighted sum of its pairs, and then of the shared expert if there is one.
void add_pairs(const float *outputs, const int32_t *positions, const float *weights, const float *shared,
               const float *logits, float *restrict y, int64_t rows, int64_t columns, int64_t top_k,
               int64_t logit_columns, int64_t shared_column) {
    EACH_ROW {
        const float factor = shared ? 1 / (1 + expf(-logits[row * logit_columns + shared_column])) : 0;
        for (int64_t k = 0; k < columns; k += LANES) {
            floats sum = {0};
            for (int64_t pair = row * top_k; pair < (row + 1) * top_k; pair++) {
                sum += load(outputs + positions[pair] * columns + k) * weights[pair];
            }
            if (shared) sum += load(shared + row * columns + k) * factor;
            store(y + row * columns + k, sum);
        }
    }
}
