// Attention on a CPU, read straight from the paged cache. ops.py gives the shapes.
//
// The queries that share a KV head go through its pages together, each with a softmax that is brought up to date page
// by page. Every sum is one chain, and a page that a query cannot see adds zero to it. So a query's bits do not depend
// on its company.

#include "kv_cache.h"

enum {
    QUERIES = 48,     // that go through the pages together
    IN_REGISTERS = 6,  // of those, at a time
    SPLITS = 16,      // as in attention.py: the most tasks that share one decoded row's context
    SPLIT_PAGES = 2,  // the fewest pages that are worth a task
    PAGE_VECTORS = PAGE / LANES,
};
static const float NEGLIGIBLE = -50;  // a score so far below the top has no weight, which keeps subnormals out

typedef struct {
    Cache cache;
    const float *queries, *sinks;
    const int32_t *positions;
    float *out;
    int64_t heads, window;
    float scale, cap;
} Layer;

// A query's softmax over some of its pages. Its weighted values follow it, padded to whole vectors of any width.
typedef struct {
    float top, mass, unused[14], sums[];
} Partial;

INLINE int64_t partial_floats(const Layer *layer) { return 16 + whole(layer->cache.head_dim, 16) * 16; }

INLINE Partial *partial_at(const Layer *layer, float *partials, int64_t index) {
    return (Partial *)(partials + index * partial_floats(layer));
}

INLINE int64_t oldest_seen(const Layer *layer, int64_t position) {
    return layer->window && position >= layer->window ? position - layer->window + 1 : 0;
}

// c += a b, where b is a page's keys or values.
typedef struct {
    const float *a;
    const char *b, *next;  // what follows b is fetched meanwhile
    float *c;
    int64_t a_stride, b_stride, c_stride, depth, vectors;
} Product;

INLINE void accumulate(int bits, int rows, int width, const Product *product, int64_t row, int64_t vector) {
    const Product p = *product;
    const float *a = p.a + row * p.a_stride;
    float *c = p.c + row * p.c_stride + vector * LANES;
    floats sums[IN_REGISTERS][PAGE_VECTORS];
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < width; v++)
        sums[r][v] = load(c + r * p.c_stride + v * LANES);
    for (int64_t k = 0; k < p.depth; k++) {
        const int64_t at = (k * p.b_stride + vector * LANES) * (bits / 8);
        UNROLLED for (int line = 0; line < width * LANES * bits / 8; line += 64) __builtin_prefetch(p.next + at + line);
        floats b[PAGE_VECTORS];
        UNROLLED for (int v = 0; v < width; v++) {
            const char *own = p.b + at + v * LANES * (bits / 8);
            b[v] = to_floats(bits == 8 ? EXTEND_BYTES((const int8_t *)own) : EXTEND_SHORTS((const int16_t *)own));
        }
        UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < width; v++)
            sums[r][v] = MULTIPLY_ADD(b[v], spread(a[r * p.a_stride + k]), sums[r][v]);
    }
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < width; v++)
        store(c + r * p.c_stride + v * LANES, sums[r][v]);
}

INLINE void accumulate_rows(int bits, int rows, const Product *product, int64_t row) {
    const int fitting = REGISTERS / (rows == 1 ? 2 : rows <= 3 ? 4 : 8);
    const int width = fitting < PAGE_VECTORS ? fitting : PAGE_VECTORS;
    int64_t vector = 0;
    for (; vector + width <= product->vectors; vector += width) accumulate(bits, rows, width, product, row, vector);
    for (; vector < product->vectors; vector++) accumulate(bits, rows, 1, product, row, vector);
}

INLINE void multiply_codes(int bits, int64_t rows, const Product *product) {
    int64_t row = 0;
    for (; row + 6 <= rows; row += 6) accumulate_rows(bits, 6, product, row);
    if (rows - row >= 4) accumulate_rows(bits, 4, product, row), row += 4;
    if (rows - row == 3) accumulate_rows(bits, 3, product, row);
    if (rows - row == 2) accumulate_rows(bits, 2, product, row);
    if (rows - row == 1) accumulate_rows(bits, 1, product, row);
}

static void multiply_page(const Layer *layer, int64_t rows, const Product *product) {
    if (layer->cache.bits == 8) multiply_codes(8, rows, product);
    else multiply_codes(16, rows, product);
}

// Turn one query's products with a page's keys into factors on its values' codes. It sees tokens `first` to `last`.
static void weigh_page(const Layer *layer, float *weights, const float *key_scales, const float *value_scales,
                       int32_t first, int32_t last, Partial *partial) {
    floats scores[PAGE_VECTORS], tops = spread(partial->top), masses = {0};
    for (int v = 0; v < PAGE_VECTORS; v++) {
        floats score = load(weights + v * LANES) * load(key_scales + v * LANES) * layer->scale;
        if (layer->cap) score = layer->cap - 2 * layer->cap / (exponential(score * (2 / layer->cap)) + 1);
        const ints tokens = lane_numbers() + v * LANES;
        scores[v] = choose((tokens >= first) & (tokens <= last), score, spread(-INFINITY));
        tops = larger(tops, scores[v]);
    }
    const float top = largest_lane(tops);
    if (top > partial->top) {
        const float fade = partial->top - top < NEGLIGIBLE ? 0 : expf(partial->top - top);
        for (int64_t d = 0; d < layer->cache.head_dim; d++) partial->sums[d] *= fade;
        partial->mass *= fade, partial->top = top;
    }
    for (int v = 0; v < PAGE_VECTORS; v++) {
        const ints weightless = (scores[v] == -INFINITY) | (scores[v] - top < NEGLIGIBLE);
        const floats weight = choose(weightless, spread(0), exponential(scores[v] - top));
        store(weights + v * LANES, choose(weightless, spread(0), weight * load(value_scales + v * LANES)));
        masses += weight;
    }
    partial->mass += sum_of_lanes(masses);
}

// Some of one KV head's queries. They are numbered through the step by row, and then by head within the group.
typedef struct {
    int64_t kv_head, first, count;
    const int32_t *pages;  // of their sequence
} Queries;

INLINE int64_t group_size(const Layer *layer) { return layer->heads / layer->cache.kv_heads; }
INLINE int64_t row_of(const Layer *layer, Queries some, int64_t n) { return (some.first + n) / group_size(layer); }

// Where the nth of them is among all the step's heads.
INLINE int64_t place_of(const Layer *layer, Queries some, int64_t n) {
    const int64_t group = group_size(layer);
    return row_of(layer, some, n) * layer->heads + some.kv_head * group + (some.first + n) % group;
}

// Fill a partial for each query, from the pages `start` to `stop` of the sequence.
static void attend_pages(const Layer *layer, Queries some, int64_t start, int64_t stop, float *partials) {
    const int64_t size = layer->cache.head_dim;
    float queries[some.count][size], weights[some.count][PAGE] __attribute__((aligned(64)));
    int64_t positions[some.count];
    memset(partials, 0, some.count * partial_floats(layer) * sizeof(float));
    for (int64_t n = 0; n < some.count; n++) {
        memcpy(queries[n], layer->queries + place_of(layer, some, n) * size, sizeof queries[n]);
        positions[n] = layer->positions[row_of(layer, some, n)];
        partial_at(layer, partials, n)->top = -INFINITY;
    }
    for (int64_t page = start; page < stop; page++) {
        const HeadPage keys = head_page(layer->cache, some.pages[page], some.kv_head, KEYS);
        const HeadPage values = head_page(layer->cache, some.pages[page], some.kv_head, VALUES);
        const HeadPage next = head_page(layer->cache, some.pages[smaller(page + 1, stop - 1)], some.kv_head, KEYS);
        const int64_t tokens = smaller(PAGE, positions[some.count - 1] + 1 - page * PAGE);
        UNROLLED for (int at = 0; at < 2 * PAGE; at += 16) __builtin_prefetch(values.scales + at);  // and the keys'

        memset(weights, 0, sizeof weights);
        multiply_page(layer, some.count, &(Product){
            .a = queries[0], .a_stride = size, .b = keys.codes, .b_stride = PAGE, .next = values.codes,
            .c = weights[0], .c_stride = PAGE, .depth = size, .vectors = whole(tokens, LANES)});
        for (int64_t n = 0; n < some.count; n++) {
            weigh_page(layer, weights[n], keys.scales, values.scales, oldest_seen(layer, positions[n]) - page * PAGE,
                       positions[n] - page * PAGE, partial_at(layer, partials, n));
        }
        // The last vector of a token's values may run on into whatever follows, which ends up in the padding.
        multiply_page(layer, some.count, &(Product){
            .a = weights[0], .a_stride = PAGE, .b = values.codes, .b_stride = size, .next = next.codes,
            .c = partial_at(layer, partials, 0)->sums, .c_stride = partial_floats(layer), .depth = tokens,
            .vectors = whole(size, LANES)});
    }
}

// Write the result of the head at `place`, from its consecutive partials.
static void merge(const Layer *layer, int64_t place, float *partials, int64_t count) {
    const int64_t size = layer->cache.head_dim;
    const float sink = layer->sinks ? layer->sinks[place % layer->heads] : -INFINITY;
    float top = sink, *restrict out = layer->out + place * size;
    for (int64_t n = 0; n < count; n++) top = fmaxf(top, partial_at(layer, partials, n)->top);
    float mass = layer->sinks ? expf(sink - top) : 0;
    memset(out, 0, size * sizeof(float));
    for (int64_t n = 0; n < count; n++) {
        const Partial *partial = partial_at(layer, partials, n);
        const float fade = expf(partial->top - top);
        for (int64_t d = 0; d < size; d++) out[d] += partial->sums[d] * fade;
        mass += partial->mass * fade;
    }
    for (int64_t d = 0; d < size; d++) out[d] /= mass;
}

// How a decoded row's pages are shared among tasks. It depends on the row's position alone.
typedef struct {
    int64_t start, stop, pages, count;
} Splits;

INLINE Splits splits_of(const Layer *layer, int64_t row) {
    const int64_t start = oldest_seen(layer, layer->positions[row]) / PAGE, stop = layer->positions[row] / PAGE + 1;
    const int64_t pages = stop - start > SPLITS * SPLIT_PAGES ? whole(stop - start, SPLITS) : SPLIT_PAGES;
    return (Splits){start, stop, pages, whole(stop - start, pages)};
}

// Each row has its own line of `table`. `partials` is room for SPLITS of them for each head of each row.
// A `window` or a `cap` of 0 is none, and `sinks` may be NULL.
void attend_tokens(const float *queries, char *cache, float *scales, const float *sinks, const int32_t *positions,
                   const int32_t *table, float *partials, float *out, int64_t rows, int64_t heads, int64_t kv_heads,
                   int64_t head_dim, int64_t bits, int64_t table_width, int64_t window, double scale, double cap) {
    const Layer layer = {{cache, scales, bits, kv_heads, head_dim}, queries, sinks, positions, out, heads, window, scale, cap};
    const int64_t group = heads / kv_heads, floats_each = partial_floats(&layer);
    int64_t most = 1;
    for (int64_t row = 0; row < rows; row++) {
        if (splits_of(&layer, row).count > most) most = splits_of(&layer, row).count;
    }
    EACH_UNEVEN(task, rows * most * kv_heads) {
        const int64_t row = task / kv_heads / most, split = task / kv_heads % most;
        const Splits splits = splits_of(&layer, row);
        const int64_t start = splits.start + split * splits.pages, stop = smaller(start + splits.pages, splits.stop);
        for (int64_t done = 0; split < splits.count && done < group; done += QUERIES) {
            const Queries some = {task % kv_heads, row * group + done, smaller(QUERIES, group - done), table + row * table_width};
            float own[some.count][floats_each] __attribute__((aligned(64)));
            attend_pages(&layer, some, start, stop, own[0]);
            for (int64_t n = 0; n < some.count; n++) {
                const int64_t place = place_of(&layer, some, n);
                if (splits.count == 1) merge(&layer, place, own[n], 1);
                else memcpy(partial_at(&layer, partials, place * most + split), own[n], sizeof own[n]);
            }
        }
    }
    if (most == 1) return;
    WAIT_FOR_TEAM;
    EACH(place, rows * heads) {
        const int64_t count = splits_of(&layer, place / heads).count;
        if (count > 1) merge(&layer, place, partials + place * most * floats_each, count);
    }
}

// A block is the rows of one page of a prompt. `blocks` has the first row of each, and then the number of rows.
// `table` has the prompts' pages, one prompt after another, and `table_starts` where each block's prompt begins there.
void attend_prompts(const float *queries, char *cache, float *scales, const float *sinks, const int32_t *positions,
                    const int32_t *blocks, const int32_t *table, const int32_t *table_starts, float *out,
                    int64_t block_count, int64_t heads, int64_t kv_heads, int64_t head_dim, int64_t bits,
                    int64_t window, double scale, double cap) {
    const Layer layer = {{cache, scales, bits, kv_heads, head_dim}, queries, sinks, positions, out, heads, window, scale, cap};
    const int64_t group = heads / kv_heads, parts = whole(PAGE * group, QUERIES);
    EACH_UNEVEN(task, kv_heads * block_count * parts) {
        const int64_t block = block_count - 1 - task / parts % block_count;  // the longest first
        const int64_t first = blocks[block] * group + task % parts * QUERIES;
        const int64_t count = smaller(QUERIES, blocks[block + 1] * group - first);
        if (count <= 0) continue;
        const Queries some = {task / parts / block_count, first, count, table + table_starts[block]};
        const int64_t position = positions[first / group];
        float own[count][partial_floats(&layer)] __attribute__((aligned(64)));
        attend_pages(&layer, some, oldest_seen(&layer, position) / PAGE, position / PAGE + 1, own[0]);
        for (int64_t n = 0; n < count; n++) merge(&layer, place_of(&layer, some, n), own[n], 1);
    }
}

// `x` in the order that a matrix wants.
void permute(const float *x, const int32_t *gather, float *restrict out, int64_t rows, int64_t columns, int64_t width) {
    EACH_ROW for (int64_t k = 0; k < width; k++) out[row * width + k] = x[row * columns + gather[k]];
}
