// bfloat16 weights where one instruction multiplies two of them, at twice the pace of floats.

#if defined(HWSPEC_DOT_PAIRS)

// A chunk is [kChunk / 2][kPanel][2 inputs], and a token's inputs are rounded to bfloat16.
struct BFloat16Format {
    static constexpr Index kWeightBytes = kChunk * kPanel * sizeof(BFloat16);
    static constexpr Index kInputBytes = kChunk * sizeof(BFloat16);
    static constexpr int kBlockChunks = 1;
    static constexpr int kRows = kRegisters * 3 / 8, kTwoPanelRows = kRows / 2;

    static void pack(const float* values, char* chunk) {
        BFloat16* to = reinterpret_cast<BFloat16*>(chunk);
        for (int k = 0; k < kChunk * kPanel; k += 2 * kPanel)
            for (int j = 0; j < kPanel; j += kLanes)
                store_pair(to + k + 2 * j, load(values + k + j), load(values + k + kPanel + j));
    }

    static void unpack(const char* chunk, int, float* values) {
        for (int k = 0; k < kChunk * kPanel; k += 2 * kPanel) {
            for (int j = 0; j < kPanel; j += kLanes) {
                Floats even, odd;
                load_pair(reinterpret_cast<const BFloat16*>(chunk) + k + 2 * j, even, odd);
                store(values + k + j, even);
                store(values + k + kPanel + j, odd);
            }
        }
    }

    static HWSPEC_INLINE void stage(const float* x, Index count, char* staged) {
        for (int i = 0; i < kChunk; i += kLanes) store(reinterpret_cast<BFloat16*>(staged) + i, load(x + i, count - i));
    }

    template <int Rows, int Panels>
    static HWSPEC_INLINE void accumulate(Floats (&sums)[Rows][2 * Panels], const char* chunk, int, Index second_panel,
                                         const char* staged, Prefetcher ahead) {
        constexpr Index kPairBytes = 2 * sizeof(BFloat16), kStepBytes = kPanel * kPairBytes;
        HWSPEC_NO_UNROLL
        for (const char* end = staged + kInputBytes; staged < end; staged += kPairBytes, chunk += kStepBytes) {
            ahead.fetch<Panels * kStepBytes, Panels>();
            HWSPEC_UNROLL
            for (int r = 0; r < Rows; ++r) {
                const Words input = Words{} + read<std::uint32_t>(staged + r * kInputBytes);
                HWSPEC_UNROLL
                for (int v = 0; v < 2 * Panels; ++v) {
                    const Words weights = read<Words>(chunk + v / 2 * second_panel + v % 2 * sizeof(Words));
                    sums[r][v] = dot_pairs(sums[r][v], weights, input);
                }
            }
        }
    }
};

#else

using BFloat16Format = FloatFormat<BFloat16>;

#endif
