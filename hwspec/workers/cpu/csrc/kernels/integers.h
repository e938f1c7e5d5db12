// The quantized formats. A chunk is one group: its integers, then a bfloat16 scale per output.
// A group that is not finite gets NaN as its scale.

// Unrolling a group speeds up AVX2's short steps by a tenth, but takes long to compile.
constexpr int kUnrolledSteps = kLanes == 8 ? kChunk / 4 : 1;

HWSPEC_INLINE Ints nearest_ints(Floats v) { return Ints(v + kRounder) - Ints(splat(kRounder)); }

// A token's chunk is its bytes, a float scale, and the start of its sums, which cancels the weights' offset.
template <class Coding>
struct IntegerFormat {
    static constexpr Index kInputWeights = kPanel * Coding::kBits / 8;  // bytes for one input
    static constexpr Index kScales = kChunk * kInputWeights;
    static constexpr Index kWeightBytes = kScales + kPanel * sizeof(BFloat16);
    static constexpr Index kStart = kChunk + sizeof(float), kInputBytes = kStart + sizeof(std::int32_t);
    static constexpr int kBlockChunks = 1;
    static constexpr int kRows = kRegisters > 16 ? 8 : 6, kTwoPanelRows = kLanes == 16 ? kRows : 3;

    static void pack(const float* values, char* chunk) {
        Floats scales[2];
        for (int half = 0; half < 2; ++half) {
            Floats weights[kChunk], most = {}, poison = {};
            for (int k = 0; k < kChunk; ++k) weights[k] = load(values + k * kPanel + half * kLanes);
            const Floats scale = Coding::prepare(weights), inverse = 1.0f / scale;
            for (const Floats weight : weights) {
                most = larger(most, magnitude(weight));
                poison += weight * 0.0f;
            }
            scales[half] = (most != 0.0f ? scale : Floats{}) + poison;
            for (int k = 0; k < kChunk; k += 4) {
                Words bytes = {};
                HWSPEC_UNROLL
                for (int i = 0; i < 4; ++i) {
                    const Ints steps = nearest_ints(Coding::limit(weights[k + i] * inverse));
                    bytes |= ((Words(steps) + Coding::kOffset) & ((1 << Coding::kBits) - 1)) << 8 * i;
                }
                Coding::put(chunk + k * kInputWeights, half, bytes);
            }
        }
        store_pair(reinterpret_cast<BFloat16*>(chunk + kScales), scales[0], scales[1]);
    }

    static void unpack(const char* chunk, int, float* values) {
        Floats scales[2];
        load_pair(reinterpret_cast<const BFloat16*>(chunk + kScales), scales[0], scales[1]);
        for (int half = 0; half < 2; ++half) {
            Floats weights[kChunk];
            for (int k = 0; k < kChunk; ++k) {
                const Words bytes = Words(Coding::get(chunk + k / 4 * 4 * kInputWeights, half));
                const Ints steps = Ints(((bytes >> k % 4 * 8) - Coding::kOffset) << 24) >> 24;
                weights[k] = __builtin_convertvector(steps, Floats);
            }
            Coding::restore(weights);
            for (int k = 0; k < kChunk; ++k) store(values + k * kPanel + half * kLanes, weights[k] * scales[half]);
        }
    }

    static HWSPEC_INLINE void stage(const float* x, Index count, char* staged) {
        Quad inputs[kQuads], poison = {}, sums = {};
        HWSPEC_UNROLL
        for (int i = 0; i < kChunk; i += kLanes) write(inputs + i / 4, load(x + i, count - i));
        const float scale = Coding::prepare_inputs(inputs), inverse = scale < kLeastScale ? 0.0f : 1.0f / scale;
        HWSPEC_UNROLL
        for (Quad& v : inputs) {
            poison += v * 0.0f;
            v = v * inverse + kRounder;
            sums += v - kRounder;
        }
        HWSPEC_UNROLL
        for (int i = 0; i < kChunk; i += kLanes) {
            const Shorts narrow = __builtin_convertvector(read<Words>(inputs + i / 4) & 0xFF, Shorts);
            write(staged + i, __builtin_convertvector(narrow, Bytes));
        }
        const bool finite = poison[0] + poison[1] + poison[2] + poison[3] == 0;
        sums = finite ? (sums + swap_neighbours(sums)) * float(-Coding::kOffset) : Quad{};
        const std::uint32_t first = std::int32_t(sums[0]), second = std::int32_t(sums[2]);
        write(staged + kChunk, finite ? scale : NAN);
        write(staged + kStart, kShortSums ? (first & 0xFFFF) | second << 16 : first + second);
    }

    template <int Rows, int Panels>
    static HWSPEC_INLINE void accumulate(Floats (&sums)[Rows][2 * Panels], const char* chunk, int, Index second_panel,
                                         const char* staged, Prefetcher ahead) {
        ahead.fetch<Panels * kWeightBytes, Panels>();
        HWSPEC_UNROLL
        for (int p = 0; p < Panels; ++p) {
            const char* weights = chunk + p * second_panel;
            Ints dots[Rows][2];
            HWSPEC_UNROLL
            for (int r = 0; r < Rows; ++r) {
                const std::int32_t start = Coding::kOffset ? read<std::int32_t>(staged + r * kInputBytes + kStart) : 0;
                dots[r][0] = dots[r][1] = Ints{} + start;
            }
            HWSPEC_UNROLL_BY(kUnrolledSteps)
            for (int k = 0; k < kChunk; k += 4) {
                const Ints low = Coding::get(weights + k * kInputWeights, 0);
                const Ints high = Coding::get(weights + k * kInputWeights, 1);
                HWSPEC_UNROLL
                for (int r = 0; r < Rows; ++r) {
                    const Ints input = Ints{} + read<std::int32_t>(staged + r * kInputBytes + k);
                    dots[r][0] = dot_bytes(dots[r][0], low, input);
                    dots[r][1] = dot_bytes(dots[r][1], high, input);
                }
            }
            Floats scales[2];
            load_pair(reinterpret_cast<const BFloat16*>(weights + kScales), scales[0], scales[1]);
            HWSPEC_UNROLL
            for (int r = 0; r < Rows; ++r) {
                const float scale = read<float>(staged + r * kInputBytes + kChunk);
                HWSPEC_UNROLL
                for (int h = 0; h < 2; ++h) {
                    const Floats dot = __builtin_convertvector(dot_total(dots[r][h]), Floats);
                    sums[r][2 * p + h] = mul_add(dot, scales[h] * scale, sums[r][2 * p + h]);
                }
            }
            // Inputs that the compiler kept for the next panel would only be spilled.
            asm("" : "+r"(staged));
        }
    }
};
