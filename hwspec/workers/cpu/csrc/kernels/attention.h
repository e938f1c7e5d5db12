// Paged attention. A tile of queries that share a sequence and a KV head reads each key and value once.
//
// A query's result depends only on the list of entries that it sees. A score sums over dimensions in order, the softmax
// runs over the visible scores moved together, and values are summed in position order. An entry that is not seen is
// never multiplied by zero, since it may be NaN.

constexpr int kQueries = 6;  // in a tile
constexpr int kTiles = 4;  // the most in a task. They take turns on each span of entries, which stays in L1 meanwhile.
constexpr Index kSpan = EntryPrefetcher::kPieces * EntryPrefetcher::kPieceEntries;

// One tile's view of one head of one sequence, and its temporaries.
template <class Kind>
struct Attender {
    using Value = typename Kind::Value;
    static constexpr int kMostVectors = 4;
    // Few queries take more vectors at once, to have enough sums in flight.
    static constexpr int vectors(int count) { return count * kMostVectors + 4 <= kRegisters ? kMostVectors : 2; }

    Kind cache;
    const Index* blocks;
    Index length;                    // of the sequence
    Index dim_stride, score_stride;  // of the rows below
    float *queries, *sums, *scores;  // [kQueries] rows each
    char* gathered;                  // [kMostVectors] blocks of kLanes keys
    float scale, softcap;            // as in `Heads`
    int rows;
    Sight sights[kQueries];
    Index places[kQueries];  // of the queries in the op's input and output
    const float* sinks[kQueries];
    float totals[kQueries];

    HWSPEC_INLINE KeyVector key_of(Index entry) const {
        const Index block = cache.block_of(entry);
        return {cache.keys(blocks[block]), entry - block * cache.block_size};
    }

    // For the span of keys (`half` 0) or values (1) from `entry` on. Past the last key come the first values.
    HWSPEC_INLINE EntryPrefetcher prefetcher(Index entry, int half) const {
        EntryPrefetcher ahead;
        ahead.fetched = 0;
        for (int i = 0; i < ahead.kPieces; ++i, entry += ahead.kPieceEntries) {
            if (entry >= length && half == 0) entry = sights[0].first, half = 1;
            const KeyVector at = key_of(std::min(entry, length - 1));
            ahead.pieces[i] = at.block + (half * cache.block_size + at.offset) * cache.entry_size;
        }
        return ahead;
    }

    // The keys of the kLanes entries from `entry`. Lanes past the sequence's end hold anything.
    HWSPEC_INLINE KeyVector keys_at(Index entry, int vector) const {
        entry = std::min(entry, (length - 1) / kLanes * kLanes);
        if (cache.block_size % kLanes == 0) return key_of(entry);
        return gather(entry, gathered + vector * kLanes * cache.entry_size);
    }

    __attribute__((noinline)) KeyVector gather(Index entry, char* to) const {
        for (Index lane = 0; lane < kLanes; ++lane)
            cache.copy_key(key_of(std::min(entry + lane, length - 1)), to, lane);
        return {to, 0};
    }

    // Scores the entries from `first` to `end`, which are within one span.
    template <int Rows = kQueries>
    void score(Index first, Index end) const {
        if constexpr (Rows > 1)
            if (rows < Rows) return score<Rows - 1>(first, end);
        // Integers need sums of their own beside the floats.
        constexpr int kVectors = vectors(Kind::kScalesValues ? 2 * Rows : Rows);
        const Index size = cache.block_size % kLanes ? kLanes : cache.block_size;
        EntryPrefetcher ahead = prefetcher(first / kSpan * kSpan + kSpan, 0);
        for (Index entry = first / kLanes * kLanes; entry < end; entry += kVectors * kLanes) {
            KeyVector keys[kVectors];
            HWSPEC_UNROLL
            for (int v = 0; v < kVectors; ++v) keys[v] = keys_at(entry + v * kLanes, v);
            Floats dots[Rows][kVectors] = {};
            cache.score(dots, keys, size, queries, dim_stride, ahead);
            HWSPEC_UNROLL
            for (int r = 0; r < Rows; ++r) {
                HWSPEC_UNROLL
                for (int v = 0; v < kVectors; ++v) store(scores + r * score_stride + entry + v * kLanes, dots[r][v]);
            }
        }
    }

    // Adds `count` neighbouring values, in `width` dimensions, to the sums of Rows queries.
    template <int Rows, int Vectors>
    HWSPEC_INLINE void mix_slice(const Value* values, Index count, Index width, const float* weights, Index stride,
                                 float* to, EntryPrefetcher& ahead) const {
        Floats mixed[Rows][Vectors];
        HWSPEC_UNROLL
        for (int r = 0; r < Rows; ++r) {
            HWSPEC_UNROLL
            for (int v = 0; v < Vectors; ++v) mixed[r][v] = load(to + r * dim_stride + v * kLanes);
        }
        unsigned line = ahead.fetched;
        for (Index i = 0; i < count; ++i, values += cache.value_stride) {
            Floats value[Vectors];
            HWSPEC_UNROLL
            for (int v = 0; v < Vectors; ++v)
                value[v] = Vectors == 1 ? load(values, width) : load(values + v * kLanes);
            ahead.cover<Vectors * kLanes * sizeof(Value)>(line, i);
            HWSPEC_UNROLL
            for (int r = 0; r < Rows; ++r) {
                const Floats weight = splat(weights[r * stride + i]);
                HWSPEC_UNROLL
                for (int v = 0; v < Vectors; ++v) mixed[r][v] = mul_add(weight, value[v], mixed[r][v]);
            }
        }
        ahead.fetched = line;
        HWSPEC_UNROLL
        for (int r = 0; r < Rows; ++r) {
            HWSPEC_UNROLL
            for (int v = 0; v < Vectors; ++v) store(to + r * dim_stride + v * kLanes, mixed[r][v]);
        }
    }

    // Adds `count` values of one block, from `offset` on.
    template <int Rows>
    HWSPEC_INLINE void mix_block(Index block, Index offset, Index count, const float* weights, float* to,
                                 EntryPrefetcher& ahead) const {
        constexpr int kVectors = vectors(Rows);
        float scaled[Rows][kSpan];
        Index stride = score_stride;
        if constexpr (Kind::kScalesValues) {
            const float* scales = reinterpret_cast<const float*>(cache.value_scales(block)) + offset;
            for (Index i = 0; i < count; i += kLanes) {
                const Floats own = load(scales + i, count - i);
                HWSPEC_UNROLL
                for (int r = 0; r < Rows; ++r) store(scaled[r] + i, own * load(weights + r * stride + i));
            }
            ahead.fetch<1>(ahead.fetched);
            weights = scaled[0], stride = kSpan;
        }
        const Index dim = cache.head_dim;
        const Value* values = reinterpret_cast<const Value*>(cache.values(block)) + offset * cache.value_stride;
        Index d = 0;
        for (; d + kVectors * kLanes <= dim; d += kVectors * kLanes)
            mix_slice<Rows, kVectors>(values + d, count, kVectors * kLanes, weights, stride, to + d, ahead);
        for (; d < dim; d += kLanes) mix_slice<Rows, 1>(values + d, count, dim - d, weights, stride, to + d, ahead);
    }

    // Adds the values of entries `first` to `end`. `weights` starts at the first entry's.
    template <int Rows>
    __attribute__((noinline)) void mix(Index first, Index end, const float* weights, float* to) const {
        for (Index entry = first; entry < end;) {
            const Index span_end = std::min(end, (entry / kSpan + 1) * kSpan);
            EntryPrefetcher ahead = prefetcher(entry / kSpan * kSpan + kSpan, 1);
            while (entry < span_end) {
                const Index block = cache.block_of(entry), offset = entry - block * cache.block_size;
                const Index count = std::min(span_end - entry, cache.block_size - offset);
                mix_block<Rows>(blocks[block], offset, count, weights + (entry - first), to, ahead);
                entry += count;
            }
        }
    }

    template <int Rows = kQueries>
    void mix_all(Index first, Index end) const {
        if constexpr (Rows > 1)
            if (rows < Rows) return mix_all<Rows - 1>(first, end);
        mix<Rows>(first, end, scores + first, sums);
    }

    // Turns a query's scores into weights, and adds the values before those that the whole task sees.
    __attribute__((noinline)) void begin_row(int r, Index shared) {
        const Sight& sight = sights[r];
        float *weights = scores + r * score_stride, *to = sums + r * dim_stride;
        totals[r] = soften(weights, sight, scale, softcap, sinks[r]);
        std::memset(to, 0, dim_stride * sizeof(float));
        mix<1>(sight.first, std::min(shared, sight.gap), weights + sight.first, to);
    }

    // Adds the values after those that the whole task sees, and writes the query's result.
    __attribute__((noinline)) void end_row(int r, Index shared_end, float* out) const {
        const Sight& sight = sights[r];
        float *weights = scores + r * score_stride, *to = sums + r * dim_stride;
        mix<1>(shared_end, sight.gap, weights + shared_end, to);
        for (Index entry = sight.gap, moved = sight.gap; entry < sight.end; ++entry)
            if (sight.sees(entry)) mix<1>(entry, entry + 1, weights + moved++, to);
        for (Index d = 0; d < cache.head_dim; d += kLanes)
            store(out + places[r] + d, load(to + d) / totals[r], cache.head_dim - d);
    }
};

template <class Kind>
void attend(Attender<Kind>* tiles, int count, float* out) {
    Index first = INT64_MAX, end = 0, shared = 0, shared_end = INT64_MAX;
    for (int t = 0; t < count; ++t) {
        for (int r = 0; r < tiles[t].rows; ++r) {
            const Sight& sight = tiles[t].sights[r];
            first = std::min(first, sight.first);
            end = std::max(end, sight.end);
            shared = std::max(shared, sight.first);
            shared_end = std::min(shared_end, sight.gap);
        }
    }
    for (Index entry = first / kSpan * kSpan; entry < end; entry += kSpan)
        for (int t = 0; t < count; ++t) tiles[t].score(std::max(entry, first), std::min(entry + kSpan, end));
    for (int t = 0; t < count; ++t)
        for (int r = 0; r < tiles[t].rows; ++r) tiles[t].begin_row(r, shared);
    for (Index entry = shared / kSpan * kSpan; entry < shared_end; entry += kSpan)
        for (int t = 0; t < count; ++t) tiles[t].mix_all(std::max(entry, shared), std::min(entry + kSpan, shared_end));
    for (int t = 0; t < count; ++t)
        for (int r = 0; r < tiles[t].rows; ++r) tiles[t].end_row(r, std::max(shared, shared_end), out);
}

template <class Kind>
struct Attention {
    const float* q;
    const Heads& heads;
    const Cache& cache;
    const Window& window;
    float* out;
    const Index* task_starts;  // [sequences + 1] within one KV head's tasks
    Index task_tiles, dim_stride, score_stride, tile_floats;
    float* temporaries;

    static void call(int threads, const float* q, const Heads& heads, const Cache& cache, const Window& window,
                     float* out) {
        constexpr Index kWidest = Attender<Kind>::kMostVectors * kLanes;
        const Index group = heads.num_heads / heads.num_kv_heads;
        const Index task_tiles =
            std::clamp<Index>(window.tokens * heads.num_heads / (4 * kQueries * threads), 1, kTiles);
        std::vector<Index> task_starts(window.sequences + 1);
        Index longest = 0, pairs = 0;
        for (Index s = 0; s < window.sequences; ++s) {
            const Index tokens = window.query_starts[s + 1] - window.query_starts[s];
            task_starts[s + 1] = task_starts[s] + ceil_div(tokens * group, task_tiles * kQueries);
            longest = std::max(longest, window.context_lens[s]);
            pairs += tokens * window.context_lens[s];
        }
        threads = threads_for(pairs * heads.num_heads * heads.head_dim / 4, threads);
        const Index dim_stride = round_up(heads.head_dim, kKeyGroup);
        const Index score_stride = round_up(longest + kWidest, 32) + 16;
        const Index floats = kQueries * (2 * dim_stride + score_stride) + kWidest * dim_stride;
        float* temporaries = static_cast<float*>(scratch(threads * task_tiles * floats * sizeof(float)));
        const Attention job{q,          heads,      cache,        window, out,        task_starts.data(),
                            task_tiles, dim_stride, score_stride, floats, temporaries};
        launch(threads, heads.num_kv_heads * task_starts.back(), job);
    }

    void run(Index task, int thread) const {
        const Index head = task / task_starts[window.sequences], own = task % task_starts[window.sequences];
        const Index sequence = std::upper_bound(task_starts, task_starts + window.sequences, own) - task_starts - 1;
        const Index dim = heads.head_dim, group = heads.num_heads / heads.num_kv_heads;
        const Index first_token = window.query_starts[sequence];
        const Tiling tiling((window.query_starts[sequence + 1] - first_token) * group, kQueries);
        const Index first_tile = (own - task_starts[sequence]) * task_tiles;
        const int count = int(std::min(task_tiles, tiling.count - first_tile));

        Attender<Kind> tiles[kTiles];
        for (int t = 0; t < count; ++t) {
            Attender<Kind>& tile = tiles[t];
            tile.cache = Kind(cache, heads, head);
            tile.blocks = window.block_tables + sequence * window.table_width;
            tile.length = window.context_lens[sequence];
            tile.scale = heads.scale;
            tile.softcap = heads.softcap;
            tile.dim_stride = dim_stride;
            tile.score_stride = score_stride;
            tile.queries = temporaries + (thread * task_tiles + t) * tile_floats;
            tile.sums = tile.queries + kQueries * dim_stride;
            tile.scores = tile.sums + kQueries * dim_stride;
            tile.gathered = reinterpret_cast<char*>(tile.scores + kQueries * score_stride);
            tile.rows = tiling.size(first_tile + t);
            for (int r = 0; r < tile.rows; ++r) {
                const Index query = tiling.start(first_tile + t) + r, token = first_token + query / group;
                tile.sights[r] = heads.causal ? sight_of(window, sequence, token, heads.sliding_window)
                                              : block_sight_of(window, sequence, token, heads.sliding_window);
                const Index query_head = head * group + query % group;
                tile.sinks[r] = heads.sinks ? heads.sinks + query_head : nullptr;
                tile.places[r] = (token * heads.num_heads + query_head) * dim;
                tile.cache.stage_query(q + tile.places[r], tile.queries + r * dim_stride);
            }
        }
        attend(tiles, count, out);
    }
};

void attention(int threads, const float* q, const Heads& heads, const Cache& cache, const Window& window, float* out) {
    with_cache<Attention>(cache.type, threads, q, heads, cache, window, out);
}
