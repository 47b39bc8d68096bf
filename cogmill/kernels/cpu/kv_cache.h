// Addresses in the KV cache, whose layout kernels/kv_cache.py gives. Each is counted in floats.

#include <stdint.h>

static inline int64_t slot_size(int64_t kv_heads, int64_t head_dim) { return 2 * kv_heads * head_dim; }
static inline int64_t key_to_value(int64_t kv_heads, int64_t head_dim) { return kv_heads * head_dim; }
