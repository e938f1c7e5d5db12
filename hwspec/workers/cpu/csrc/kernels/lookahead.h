// Fetching weights from memory while earlier ones are in use.
//
// A core keeps more reads in flight on several streams than on one. Each panel of a product is a stream. Where that
// gives too few, the product works through one span of a panel while it fetches the next, as parts side by side.

// Each stream costs some fetches that find their line there already. A product of one panel has many tokens and is
// short of arithmetic, so it gets no more than each of two would.
constexpr int streams_for_each(int panels) { return std::clamp(kTuning.streams / panels, 1, 4); }

// What to fetch during one chunk. The streams take turns, a cache line at a time.
struct Prefetcher {
    std::uintptr_t first;
    Index next_stream, next_panel, next_turn;  // how far on each of these is

    // One step's share. A whole chunk's fetches at once would fill the core's queue, and stall the arithmetic.
    template <Index ChunkBytes, int Panels>
    HWSPEC_INLINE void fetch(unsigned step, int panel) const {
        constexpr unsigned kStreams = streams_for_each(Panels);
        constexpr unsigned kLines = round_up(ceil_div(ChunkBytes, kLine), kStreams);
        constexpr unsigned kEach = ceil_div(kLines, kSteps);
        HWSPEC_UNROLL
        for (unsigned i = 0; i < kEach; ++i) {
            const unsigned line = step * kEach + i;
            const Index offset = panel * next_panel + line % kStreams * next_stream + line / kStreams * next_turn;
            if (line < kLines) prefetch(reinterpret_cast<const void*>(first + offset));
        }
    }

    // The same in a loop that is not unrolled, where those addresses would take long to compute. Here every stream has
    // a turn in each step. Call `next_step` after the last panel.
    template <Index ChunkBytes, int Panels>
    HWSPEC_INLINE void fetch_all(int panel) const {
        constexpr int kStreams = streams_for_each(Panels);
        constexpr int kLines = round_up(ceil_div(ChunkBytes, kSteps * kLine), kStreams);
        HWSPEC_UNROLL
        for (int line = 0; line < kLines; ++line) {
            const Index offset = panel * next_panel + line % kStreams * next_stream + line / kStreams * next_turn;
            prefetch(reinterpret_cast<const void*>(first + offset));
        }
    }

    template <Index ChunkBytes, int Panels>
    HWSPEC_INLINE void next_step() {
        first += std::size_t(next_turn) * ChunkBytes / (kSteps * kLine * streams_for_each(Panels));
        asm("" : "+r"(first));  // Otherwise the compiler keeps a pointer for each fetch, and runs out of registers.
    }
};

// What to fetch during a product.
struct Lookahead {
    Prefetcher next;
    Index per_chunk;
    // Each of a span's 2 ** `halvings` streams covers only its part, and so moves that much more slowly.
    std::uintptr_t span_mask;
    int halvings;

    // For a product that reads each weight once, from `panels` panels at a time.
    static Lookahead streamed(const char* weights, Index chunk_bytes, int panels, Index next_panel) {
        const int streams = streams_for_each(panels);
        const Index span = streams > 1 ? streams * kTuning.part_bytes : kTuning.near_bytes / panels;
        const Prefetcher first{std::uintptr_t(weights) + span, span / streams, next_panel, kLine};
        return {first, chunk_bytes, std::uintptr_t(span - 1), __builtin_ctz(streams)};
    }

    // For one of several tiles: its share of each part of a later run of chunks.
    static Lookahead shared(const char* later, Index chunk_bytes, Index chunks, Index tile, Index tiles) {
        const Index part = chunks * chunk_bytes / streams_for_each(1), share = ceil_div(part, tiles * chunks);
        return {{std::uintptr_t(later) + tile * share * chunks, part, 0, ceil_div(kLine, tiles)}, share, 0, 0};
    }

    HWSPEC_INLINE Prefetcher next_chunk() {
        Prefetcher chunk = next;
        chunk.first = (next.first & ~span_mask) + ((next.first & span_mask) >> halvings);
        next.first += per_chunk;
        return chunk;
    }
};
