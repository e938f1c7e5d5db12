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
        add_steps<BFloat16Format, Rows, Panels>(sums, chunk, second_panel, staged, ahead);
    }

    template <int Rows, int Panels>
    static HWSPEC_INLINE void add_step(Floats (&sums)[Rows][2 * Panels], int panel, const void* weights,
                                       const char* staged) {
        // Inputs that the compiler kept for the next panel would push sums out of the registers.
        if (Rows > 1 && Panels > 1) asm volatile("" : "+r"(staged));
        HWSPEC_UNROLL
        for (int pair = 0; pair < 2; ++pair) {
            const Words* both = static_cast<const Words*>(weights) + 2 * pair;
            const Words low = read<Words>(both), high = read<Words>(both + 1);
            HWSPEC_UNROLL
            for (int r = 0; r < Rows; ++r) {
                const Words input = Words{} + read<std::uint32_t>(staged + r * kInputBytes + 4 * pair);
                sums[r][2 * panel] = dot_pairs(sums[r][2 * panel], low, input);
                sums[r][2 * panel + 1] = dot_pairs(sums[r][2 * panel + 1], high, input);
            }
        }
    }
};

#else

using BFloat16Format = FloatFormat<BFloat16>;

#endif
