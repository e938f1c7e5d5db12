// Reading and writing one KV head's part of the cache. cache_blocks.h has the layout.
//
// Each kind of cache has:
//   Value, kScalesValues   what a value is made of, and whether it has a scale
//   put                    writes an entry
//   copy_key               copies a key into a block of kLanes
//   stage_query            copies a query into the form that `score` reads, which is no larger
//   score                  the dot products of Rows staged queries with Vectors vectors of neighbouring keys

struct HeadBlocks {
    char* data;
    Index block_size, head_dim, value_stride;
    Index entry_size, block_stride;  // in bytes

    HeadBlocks() = default;
    HeadBlocks(const Cache& cache, const Heads& heads, Index head)
        : block_size(cache.block_size), head_dim(heads.head_dim), entry_size(entry_bytes(cache.type, head_dim)) {
        value_stride = value_size(cache.type, head_dim);
        data = static_cast<char*>(cache.data) + 2 * head * block_size * entry_size;
        block_stride = 2 * heads.num_kv_heads * block_size * entry_size;
    }

    // Block sizes are nearly always powers of two, and a division costs as much as several keys.
    Index block_of(Index entry) const {
        return block_size & (block_size - 1) ? entry / block_size : entry >> __builtin_ctzll(block_size);
    }

    char* keys(Index block) const { return data + block * block_stride; }
    char* values(Index block) const { return keys(block) + block_size * entry_size; }
};

// The keys of kLanes neighbouring entries: from `offset` on, in a block of `block_size`.
struct KeyVector {
    const char* block;
    Index offset;
};

// Fetches the keys or the values of later entries, as pieces side by side. Blocks are scattered, so the hardware cannot
// guess the next one.
struct EntryPrefetcher {
    static constexpr int kPieces = 4, kPieceEntries = 16;
    const char* pieces[kPieces];
    unsigned fetched;  // lines

    template <int Lines>
    HWSPEC_INLINE void fetch(unsigned& line) const {
        HWSPEC_UNROLL
        for (int i = 0; i < Lines; ++i, ++line) prefetch(pieces[line % kPieces] + line / kPieces * kLine);
    }

    // Keeps pace with a loop that reads so many bytes in each round.
    template <Index BytesRead>
    HWSPEC_INLINE void cover(unsigned& line, Index round) const {
        if (round % ceil_div(kLine, BytesRead) == 0) fetch<ceil_div(BytesRead, kLine)>(line);
    }
};

template <class T>
struct FloatCache : HeadBlocks {
    using HeadBlocks::HeadBlocks;
    using Value = T;
    static constexpr bool kScalesValues = false;

    void put(Index block, Index offset, const float* key, const float* value) const {
        T* const key_to = reinterpret_cast<T*>(keys(block)) + offset;
        T* const value_to = reinterpret_cast<T*>(values(block)) + offset * head_dim;
        for (Index i = 0; i < head_dim; i += kLanes) {
            store(value_to + i, load(value + i, head_dim - i), head_dim - i);
            T lanes[kLanes];
            store(lanes, load(key + i, head_dim - i));
            for (Index j = 0; j < kLanes && i + j < head_dim; ++j) key_to[(i + j) * block_size] = lanes[j];
        }
    }

    void copy_key(KeyVector from, char* to, Index lane) const {
        const T* key = reinterpret_cast<const T*>(from.block) + from.offset;
        for (Index d = 0; d < head_dim; ++d) reinterpret_cast<T*>(to)[d * kLanes + lane] = key[d * block_size];
    }

    void stage_query(const float* query, float* staged) const { std::memcpy(staged, query, head_dim * sizeof(float)); }

    template <int Rows, int Vectors>
    HWSPEC_INLINE void score(Floats (&dots)[Rows][Vectors], const KeyVector (&vectors)[Vectors], Index size,
                             const float* queries, Index query_stride, EntryPrefetcher& ahead) const {
        const T* keys[Vectors];
        HWSPEC_UNROLL
        for (int v = 0; v < Vectors; ++v) keys[v] = reinterpret_cast<const T*>(vectors[v].block) + vectors[v].offset;
        unsigned line = ahead.fetched;
        for (Index d = 0, at = 0; d < head_dim; ++d, at += size) {
            Floats key[Vectors];
            HWSPEC_UNROLL
            for (int v = 0; v < Vectors; ++v) key[v] = load(keys[v] + at);
            ahead.cover<Vectors * kLanes * sizeof(T)>(line, d);
            HWSPEC_UNROLL
            for (int r = 0; r < Rows; ++r) {
                const Floats query = splat(queries[r * query_stride + d]);
                HWSPEC_UNROLL
                for (int v = 0; v < Vectors; ++v) dots[r][v] = mul_add(query, key[v], dots[r][v]);
            }
        }
        ahead.fetched = line;
    }
};
