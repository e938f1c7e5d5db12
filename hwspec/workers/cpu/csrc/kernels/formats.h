// How weights are stored and multiplied.
//
// A matrix is a list of panels of kPanel outputs, and a panel is a list of chunks of kChunk inputs, zero-padded.
// Some chunks in a row may share scales, and are then a block. `unpack` and `accumulate` get a chunk as its block and
// its place in that. A format says what a chunk holds:
//   kBlockChunks                 how many chunks a block has
//   kWeightBytes, pack, unpack   one chunk of one panel, to and from floats as [kChunk][kPanel]
//   kInputBytes, stage           one chunk of one token, in the form that `accumulate` reads
//   kRows, accumulate            adds one chunk's products for up to kRows tokens, in input order
//   kTwoPanelRows                the most tokens for which it should take two panels at once

constexpr int kPanel = 2 * kLanes;
constexpr int kChunk = 32;

// Fetches later weights while these are in use, as several streams, which keep more reads in flight than one.
struct Prefetcher {
    std::uintptr_t next;
    Index apart, step;

    template <Index BytesUsed, int Panels>
    HWSPEC_INLINE void fetch() {
        constexpr int kStreams = Panels < 2 ? 2 : Panels;
        HWSPEC_UNROLL
        for (Index used = 0; used < BytesUsed; used += kStreams * kLine, next += step) {
            HWSPEC_UNROLL
            for (int s = 0; s < kStreams; ++s) prefetch(reinterpret_cast<const void*>(next + s * apart));
        }
    }
};

// One input's weights for a panel.
template <class T>
HWSPEC_INLINE void load_pair(const T* from, Floats& low, Floats& high) {
    low = load(from);
    high = load(from + kLanes);
}

template <class T>
HWSPEC_INLINE void store_pair(T* to, Floats low, Floats high) {
    store(to, low);
    store(to + kLanes, high);
}

// bfloat16 keeps outputs i and i + kLanes in one word, so a shift and a mask widen a whole load.
HWSPEC_INLINE void load_pair(const BFloat16* from, Floats& low, Floats& high) {
    // Read afresh each time, the mask leaves its register to the sums of the widest tile.
    static const volatile Words mask = Words{} + 0xFFFF0000;
    const Words both = read<Words>(from);
    low = Floats(both << 16);
    high = Floats(both & (kRegisters > 16 ? Words{} + 0xFFFF0000 : mask));
}

HWSPEC_INLINE void store_pair(BFloat16* to, Floats low, Floats high) {
    write(to, to_bfloat16(low) | to_bfloat16(high) << 16);
}

template <class T>
struct FloatFormat {
    static constexpr Index kWeightBytes = kChunk * kPanel * sizeof(T);
    static constexpr Index kInputBytes = kChunk * sizeof(float);
    static constexpr int kBlockChunks = 1;
    static constexpr int kRows = kRegisters * 3 / 8, kTwoPanelRows = kRows / 2;

    static void pack(const float* values, char* chunk) {
        for (int i = 0; i < kChunk * kPanel; i += kPanel)
            store_pair(reinterpret_cast<T*>(chunk) + i, load(values + i), load(values + i + kLanes));
    }

    static void unpack(const char* chunk, int, float* values) {
        for (int i = 0; i < kChunk * kPanel; i += kPanel) {
            Floats low, high;
            load_pair(reinterpret_cast<const T*>(chunk) + i, low, high);
            store_pair(values + i, low, high);
        }
    }

    static HWSPEC_INLINE void stage(const float* x, Index count, char* staged) {
        for (int i = 0; i < kChunk; i += kLanes) write(staged + i * sizeof(float), load(x + i, count - i));
    }

    template <int Rows, int Panels>
    static HWSPEC_INLINE void accumulate(Floats (&sums)[Rows][2 * Panels], const char* chunk, int, Index second_panel,
                                         const char* staged, Prefetcher ahead) {
        constexpr int kAtOnce = kPanel * sizeof(T) < 32 ? 8 : 4;  // at least two cache lines
        const float* x = reinterpret_cast<const float*>(staged);
        HWSPEC_NO_UNROLL
        for (const float* end = x + kChunk; x < end; x += kAtOnce, chunk += kAtOnce * kPanel * sizeof(T)) {
            ahead.fetch<Panels * kAtOnce * kPanel * sizeof(T), Panels>();
            HWSPEC_UNROLL
            for (int k = 0; k < kAtOnce; ++k) {
                HWSPEC_UNROLL
                for (int p = 0; p < Panels; ++p) {
                    Floats low, high;
                    load_pair(reinterpret_cast<const T*>(chunk + p * second_panel) + k * kPanel, low, high);
                    HWSPEC_UNROLL
                    for (int r = 0; r < Rows; ++r) {
                        const Floats input = splat(x[r * kChunk + k]);
                        sums[r][2 * p] = mul_add(input, low, sums[r][2 * p]);
                        sums[r][2 * p + 1] = mul_add(input, high, sums[r][2 * p + 1]);
                    }
                    // Inputs that the compiler kept for the next panel would push sums out of the registers.
                    if (Rows > 2 && Panels > 1) asm("" : "+r"(x));
                }
            }
        }
    }
};
