// The quantized formats. A chunk is one group: its integers, then a bfloat16 scale per output.
// A group that is not finite gets NaN as its scale.

constexpr float kLeastScale = 1e-36f;  // its inverse is finite
// Unrolling a group speeds up AVX2's short steps by a tenth, but takes long to compile.
constexpr int kUnrolledSteps = kLanes == 8 ? kChunk / 4 : 1;

HWSPEC_INLINE Ints nearest_ints(Floats v) { return Ints(v + kRounder) - Ints(splat(kRounder)); }

// A coding says how the groups of one vector of outputs become integers:
//   kBits, kOffset     the stored integer is the signed one plus kOffset
//   scale, limit       the bfloat16 step for a group's extreme weight, and steps held to the integers' range
//   put, get           four inputs of one half of a panel, as a byte each
//   start, dot, total  a sum of one group's products

// Bytes as [kChunk / 4][kPanel][4].
struct Int8 {
    static constexpr int kBits = 8, kOffset = kByteOffset, kTemporaries = 8;

    // Rounding the scale up to a bfloat16 before use keeps its error out of the weights.
    static HWSPEC_INLINE Floats scale(Floats extreme) {
        return Floats((Words(larger(magnitude(extreme) / 127.0f, splat(kLeastScale))) + 0xFFFF) & 0xFFFF0000);
    }

    static HWSPEC_INLINE Floats limit(Floats steps) { return steps; }
    static HWSPEC_INLINE void put(char* to, int half, Words bytes) { write(to + half * sizeof bytes, bytes); }
    static HWSPEC_INLINE Ints get(const char* from, int half) { return read<Ints>(from + half * sizeof(Ints)); }
    static HWSPEC_INLINE std::int32_t start(std::int32_t sum) { return sum; }
    static HWSPEC_INLINE Ints dot(Ints sum, Ints w, Ints x) { return dot_bytes(sum, w, x); }
    static HWSPEC_INLINE Ints total(Ints sum) { return sum; }
};

// Bytes as [kChunk / 4][kLanes][4], with outputs i and i + kLanes in the low and the high four bits.
struct Int4 {
    static constexpr int kBits = 4, kOffset = 8, kTemporaries = 4;

    // The extreme weight goes to the negative end, which has one step more, and stays exact. Scales that give it up for
    // a smaller squared error make a worse model.
    static HWSPEC_INLINE Floats scale(Floats extreme) {
        const Floats scale = Floats(to_bfloat16(extreme / -8.0f) << 16);
        return magnitude(scale) > kLeastScale ? scale : splat(0x1p-119f);
    }

    static HWSPEC_INLINE Floats limit(Floats steps) {
        const Floats low = steps < 7.0f ? steps : splat(7.0f);
        return low > -8.0f ? low : splat(-8.0f);
    }

    static HWSPEC_INLINE void put(char* to, int half, Words bytes) {
        write(to, half ? read<Words>(to) | bytes << 4 : bytes);
    }

    static HWSPEC_INLINE Ints get(const char* from, int half) {
        return Ints(read<Words>(from) >> 4 * half & 0x0F0F0F0F);
    }

    // In two 16-bit sums, the first takes all of the start: it ends within 2 * 16 * 8 * 127 of zero.
    static HWSPEC_INLINE std::int32_t start(std::int32_t sum) { return kShortSums ? sum & 0xFFFF : sum; }
    static HWSPEC_INLINE Ints dot(Ints sum, Ints w, Ints x) { return dot_nibbles(sum, w, x); }
    static HWSPEC_INLINE Ints total(Ints sum) { return nibble_total(sum); }
};

// A token's chunk is its bytes, a float scale, and the start of its sums, which cancels the weights' offset.
template <class Coding>
struct IntegerFormat {
    static constexpr Index kInputWeights = kPanel * Coding::kBits / 8;  // bytes for one input
    static constexpr Index kScales = kChunk * kInputWeights;
    static constexpr Index kWeightBytes = kScales + kPanel * sizeof(BFloat16);
    static constexpr Index kStart = kChunk + sizeof(float), kInputBytes = kStart + sizeof(std::int32_t);
    static constexpr int kRows = kRegisters > 16 ? 8 : 6;

    static void pack(const float* block, char* chunk) {
        Floats scales[2];
        for (int half = 0; half < 2; ++half) {
            const float* columns = block + half * kLanes;
            Floats highest = {}, lowest = {}, poison = {};
            for (int k = 0; k < kChunk; ++k) {
                const Floats v = load(columns + k * kPanel);
                highest = larger(highest, v);
                lowest = v < lowest ? v : lowest;
                poison += v * 0.0f;
            }
            const Floats extreme = highest > -lowest ? highest : lowest;
            const Floats scale = Coding::scale(extreme), inverse = 1.0f / scale;
            scales[half] = (extreme != 0.0f ? scale : Floats{}) + poison;
            for (int k = 0; k < kChunk; k += 4) {
                Words bytes = {};
                HWSPEC_UNROLL
                for (int i = 0; i < 4; ++i) {
                    const Ints steps = nearest_ints(Coding::limit(load(columns + (k + i) * kPanel) * inverse));
                    bytes |= ((Words(steps) + Coding::kOffset) & ((1 << Coding::kBits) - 1)) << 8 * i;
                }
                Coding::put(chunk + k * kInputWeights, half, bytes);
            }
        }
        store_pair(reinterpret_cast<BFloat16*>(chunk + kScales), scales[0], scales[1]);
    }

    static void unpack(const char* chunk, float* block) {
        Floats scales[2];
        load_pair(reinterpret_cast<const BFloat16*>(chunk + kScales), scales[0], scales[1]);
        for (int k = 0; k < kChunk; ++k) {
            for (int half = 0; half < 2; ++half) {
                const Words bytes = Words(Coding::get(chunk + k / 4 * 4 * kInputWeights, half));
                const Ints values = Ints(((bytes >> k % 4 * 8) - Coding::kOffset) << 24) >> 24;
                store(block + k * kPanel + half * kLanes, __builtin_convertvector(values, Floats) * scales[half]);
            }
        }
    }

    static HWSPEC_INLINE void stage(const float* x, Index count, char* staged) {
        float values[kChunk];
        Floats most = {}, poison = {}, sum = {};
        HWSPEC_UNROLL
        for (int i = 0; i < kChunk; i += kLanes) {
            const Floats v = load(x + i, count - i);
            store(values + i, v);
            most = larger(most, magnitude(v));
            poison += v * 0.0f;
        }
        const bool finite = !any(poison != poison);
        const float scale = lane_max(most) / 127.0f;
        const Floats inverse = splat(scale < kLeastScale ? 0.0f : 1.0f / scale);
        HWSPEC_UNROLL
        for (int i = 0; i < kChunk; i += kLanes) {
            const Floats rounded = load(values + i) * inverse + kRounder;
            sum += rounded - kRounder;
            const Shorts narrow = __builtin_convertvector(Words(rounded) & 0xFF, Shorts);
            write(staged + i, __builtin_convertvector(narrow, Bytes));
        }
        write(staged + kChunk, finite ? scale : NAN);
        if (Coding::kOffset) write(staged + kStart, Coding::start(finite ? -Coding::kOffset * int(lane_sum(sum)) : 0));
    }

    template <int Rows, int Panels>
    static HWSPEC_INLINE void accumulate(Floats (&sums)[Rows][2 * Panels], const char* chunk, Index second_panel,
                                         const char* staged, Prefetcher ahead) {
        // Both halves of a panel share each load of an input, if the registers hold all their sums.
        constexpr int kHalves = 2 * Rows + Coding::kTemporaries <= kRegisters ? 2 : 1;
        ahead.fetch<Panels * kWeightBytes, Panels>();
        HWSPEC_UNROLL
        for (int first = 0; first < 2 * Panels; first += kHalves) {
            const char* weights = chunk + first / 2 * second_panel;
            Ints dots[Rows][kHalves];
            HWSPEC_UNROLL
            for (int r = 0; r < Rows; ++r) {
                const std::int32_t start = Coding::kOffset ? read<std::int32_t>(staged + r * kInputBytes + kStart) : 0;
                HWSPEC_UNROLL
                for (int h = 0; h < kHalves; ++h) dots[r][h] = Ints{} + start;
            }
            HWSPEC_UNROLL_BY(kUnrolledSteps)
            for (int k = 0; k < kChunk; k += 4) {
                Ints w[kHalves];
                HWSPEC_UNROLL
                for (int h = 0; h < kHalves; ++h) w[h] = Coding::get(weights + k * kInputWeights, first % 2 + h);
                HWSPEC_UNROLL
                for (int r = 0; r < Rows; ++r) {
                    const Ints input = Ints{} + read<std::int32_t>(staged + r * kInputBytes + k);
                    HWSPEC_UNROLL
                    for (int h = 0; h < kHalves; ++h) dots[r][h] = Coding::dot(dots[r][h], w[h], input);
                }
            }
            Floats scales[2];
            load_pair(reinterpret_cast<const BFloat16*>(weights + kScales), scales[0], scales[1]);
            HWSPEC_UNROLL
            for (int r = 0; r < Rows; ++r) {
                const float scale = read<float>(staged + r * kInputBytes + kChunk);
                HWSPEC_UNROLL
                for (int h = 0; h < kHalves; ++h) {
                    const Floats dot = __builtin_convertvector(Coding::total(dots[r][h]), Floats);
                    sums[r][first + h] = mul_add(dot, scales[first % 2 + h] * scale, sums[r][first + h]);
                }
            }
            // Inputs that the compiler kept for the next half or panel would only be spilled.
            asm("" : "+r"(staged));
        }
    }
};

// Returns Op<the format's struct>::call(arguments...).
template <template <class> class Op, class... Arguments>
auto with_format(Format format, const Arguments&... arguments) {
    if (format == Format::float32) return Op<FloatFormat<float>>::call(arguments...);
    if (format == Format::bfloat16) return Op<FloatFormat<BFloat16>>::call(arguments...);
    if (format == Format::float16) return Op<FloatFormat<Float16>>::call(arguments...);
    if (format == Format::int8) return Op<IntegerFormat<Int8>>::call(arguments...);
    return Op<IntegerFormat<Int4>>::call(arguments...);
}
