// How weights are stored and multiplied.
//
// A matrix is a list of panels of kPanel outputs, and a panel is a list of chunks of kChunk inputs, zero-padded.
// Some chunks in a row may share scales, and are then a block. `unpack` and `accumulate` get a chunk as its block and
// its place in that. A format says what a chunk holds:
//   kBlockChunks                 how many chunks a block has
//   kWeightBytes, pack, unpack   one chunk of one panel, to and from floats as [kChunk][kPanel]
//   kInputBytes, stage           one chunk of one token, in the form that `accumulate` reads
//   kRows, accumulate            adds one chunk's products for up to kRows tokens, in input order
//   add_step                     the same for a step of one panel; only the formats of floats have it
//   kTwoPanelRows                the most tokens for which it should take two panels at once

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

// With several panels, the compiler's own choice of registers is faster.
template <int Panels>
HWSPEC_INLINE Floats tile_mul_add(Floats a, Floats b, Floats c) {
#if defined(HWSPEC_MUL_ADD_IN_PLACE)
    if constexpr (Panels == 1) return mul_add_in_place(a, b, c);
#endif
    return mul_add(a, b, c);
}

// `accumulate` for a format W that has `add_step`.
template <class W, int Rows, int Panels>
HWSPEC_INLINE void add_steps(Floats (&sums)[Rows][2 * Panels], const char* chunk, Index second_panel,
                             const char* staged, Prefetcher ahead) {
    HWSPEC_NO_UNROLL
    for (int step = 0; step < kSteps; ++step, chunk += W::kWeightBytes / kSteps, staged += W::kInputBytes / kSteps) {
        HWSPEC_UNROLL
        for (int p = 0; p < Panels; ++p) {
            ahead.fetch_all<W::kWeightBytes, Panels>(p);
            W::template add_step<Rows, Panels>(sums, p, chunk + p * second_panel, staged);
        }
        ahead.next_step<W::kWeightBytes, Panels>();
    }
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
        add_steps<FloatFormat, Rows, Panels>(sums, chunk, second_panel, staged, ahead);
    }

    // Adds the products of one step of one panel. `staged` is at that step too.
    template <int Rows, int Panels>
    static HWSPEC_INLINE void add_step(Floats (&sums)[Rows][2 * Panels], int panel, const void* weights,
                                       const char* staged) {
        // Inputs that the compiler kept for the next panel would push sums out of the registers.
        if (Rows > 1 && Panels > 1) asm volatile("" : "+r"(staged));
        HWSPEC_UNROLL
        for (int k = 0; k < 4; ++k) {
            Floats low, high;
            load_pair(static_cast<const T*>(weights) + k * kPanel, low, high);
            HWSPEC_UNROLL
            for (int r = 0; r < Rows; ++r) {
                const Floats input = splat(read<float>(staged + r * kInputBytes + k * sizeof(float)));
                sums[r][2 * panel] = tile_mul_add<Panels>(input, low, sums[r][2 * panel]);
                sums[r][2 * panel + 1] = tile_mul_add<Panels>(input, high, sums[r][2 * panel + 1]);
            }
        }
    }
};
