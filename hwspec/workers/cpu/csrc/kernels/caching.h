// The op that rotates queries and keys, and writes the KV cache.

inline void rotate_head(const float* x, const float* angles, Index head_dim, const Norm& norm, float* out) {
    if (norm.weight) {
        normalize(x, head_dim, norm, out);
        x = out;
    }
    const Index half = head_dim / 2;
    for (Index i = 0; i < half; i += kLanes) {
        const Index left = half - i;
        const Floats low = load(x + i, left), high = load(x + half + i, left);
        const Floats cos = load(angles + i, left), sin = load(angles + half + i, left);
        store(out + i, low * cos - high * sin, left);
        store(out + half + i, high * cos + low * sin, left);
    }
}

template <class Kind>
struct RotateAndCache {
    static constexpr Index kTokens = 16;  // per task; neighbouring tokens' keys share cache lines
    const float *qkv, *rotary;
    const Heads& heads;
    const Cache& cache;
    const Window& window;
    float *q, *keys;
    Index spans, key_stride;

    static void call(int threads, const float* qkv, const float* rotary, const Heads& heads, const Cache& cache,
                     const Window& window, float* q) {
        const Index spans = ceil_div(window.tokens, kTokens), key_stride = round_up(heads.head_dim, 32);
        float* keys = static_cast<float*>(scratch(threads * key_stride * sizeof(float)));
        // A transposed key dirties a cache line for every element or two, so it weighs more than its size.
        threads = threads_for(window.tokens * (heads.num_heads + 8 * heads.num_kv_heads) * heads.head_dim, threads);
        const RotateAndCache job{qkv, rotary, heads, cache, window, q, keys, spans, key_stride};
        launch(threads, heads.num_kv_heads * spans, job);
    }

    void run(Index task, int thread) const {
        const Index head = task / spans, first = task % spans * kTokens;
        const Index dim = heads.head_dim, group = heads.num_heads / heads.num_kv_heads;
        const Kind own(cache, heads, head);
        float* key = keys + thread * key_stride;
        for (Index token = first; token < std::min(window.tokens, first + kTokens); ++token) {
            const float* row = qkv + token * (heads.num_heads + 2 * heads.num_kv_heads) * dim;
            const float* angles = rotary + window.positions[token] * dim;
            for (Index h = head * group; h < (head + 1) * group; ++h)
                rotate_head(row + h * dim, angles, dim, heads.q_norm, q + (token * heads.num_heads + h) * dim);
            rotate_head(row + (heads.num_heads + head) * dim, angles, dim, heads.k_norm, key);

            const float* value = row + (heads.num_heads + heads.num_kv_heads + head) * dim;
            own.put(window.cache_rows[token] / own.block_size, window.cache_rows[token] % own.block_size, key, value);
        }
    }
};

void rotate_and_cache(int threads, const float* qkv, const float* rotary, const Heads& heads, const Cache& cache,
                      const Window& window, float* q) {
    with_cache<RotateAndCache>(cache.type, threads, qkv, rotary, heads, cache, window, q);
}
