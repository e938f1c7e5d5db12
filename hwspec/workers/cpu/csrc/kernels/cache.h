// The layout of the KV cache, and the op that writes it.

// One KV head's part of the cache. Keys are transposed, so a vector holds one dimension of neighbouring entries and a
// score needs no sum across lanes.
template <class T>
struct HeadCache {
    T* data;
    Index block_size, head_dim, block_stride;

    HeadCache() = default;
    HeadCache(const Cache& cache, const Heads& heads, Index head)
        : data(static_cast<T*>(cache.data) + 2 * head * cache.block_size * heads.head_dim),
          block_size(cache.block_size),
          head_dim(heads.head_dim),
          block_stride(2 * heads.num_kv_heads * cache.block_size * heads.head_dim) {}

    // Block sizes are nearly always powers of two, and a division costs as much as several keys.
    Index block_of(Index entry) const {
        return block_size & (block_size - 1) ? entry / block_size : entry >> __builtin_ctzll(block_size);
    }

    T* key(Index block, Index offset) const { return data + block * block_stride + offset; }
    T* value(Index block, Index offset) const { return data + block * block_stride + (block_size + offset) * head_dim; }
};

// Returns Op<the type's C++ type>::call(arguments...).
template <template <class> class Op, class... Arguments>
void with_type(Type type, const Arguments&... arguments) {
    if (type == Type::float32) return Op<float>::call(arguments...);
    if (type == Type::bfloat16) return Op<BFloat16>::call(arguments...);
    Op<Float16>::call(arguments...);
}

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

template <class T>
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
        const HeadCache<T> own(cache, heads, head);
        float* key = keys + thread * key_stride;
        for (Index token = first; token < std::min(window.tokens, first + kTokens); ++token) {
            const float* row = qkv + token * (heads.num_heads + 2 * heads.num_kv_heads) * dim;
            const float* angles = rotary + window.positions[token] * dim;
            for (Index h = head * group; h < (head + 1) * group; ++h)
                rotate_head(row + h * dim, angles, dim, heads.q_norm, q + (token * heads.num_heads + h) * dim);
            rotate_head(row + (heads.num_heads + head) * dim, angles, dim, heads.k_norm, key);

            const float* value = row + (heads.num_heads + heads.num_kv_heads + head) * dim;
            const Index block = window.cache_rows[token] / own.block_size;
            const Index offset = window.cache_rows[token] % own.block_size;
            for (Index i = 0; i < dim; i += kLanes) {
                store(own.value(block, offset) + i, load(value + i, dim - i), dim - i);
                T lanes[kLanes];
                store(lanes, load(key + i, dim - i));
                for (Index j = 0; j < kLanes && i + j < dim; ++j)
                    own.key(block, offset)[(i + j) * own.block_size] = lanes[j];
            }
        }
    }
};

void rotate_and_cache(int threads, const float* qkv, const float* rotary, const Heads& heads, const Cache& cache,
                      const Window& window, float* q) {
    with_type<RotateAndCache>(cache.type, threads, qkv, rotary, heads, cache, window, q);
}
