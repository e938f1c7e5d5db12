// The formats that keep a checkpoint's integers and scales exactly. A token's inputs are rounded to bytes, with a float
// scale for each chunk.

// One chunk of one panel's unsigned integers.
//
// Eight bits lie as [step][half] vectors. Fewer lie as one vector for each step, with the two halves of the panel in
// the low and the high four bits. The bits above those follow, with several steps in a byte.
template <int Bits>
struct Integers {
    static constexpr Index kBytes = kChunk * kPanel * Bits / 8;
    static constexpr int kHighBits = Bits - 4, kStepsInByte = kHighBits ? 8 / kHighBits : 1;

    // `to` starts as zeros.
    static HWSPEC_INLINE void put(char* to, int step, int half, Words bytes) {
        if (Bits == 8) return add_bits(to, 2 * step + half, bytes);
        add_bits(to, step, (bytes & 0x0F0F0F0F) << 4 * half);
        if (kHighBits) add_bits(to, high_vector(step, half), (bytes & high_mask()) >> 4 << high_shift(step));
    }

    static HWSPEC_INLINE Words get(const char* from, int step, int half) {
        if (Bits == 8) return vector(from, 2 * step + half);
        const Words low = vector(from, step) >> 4 * half & 0x0F0F0F0F;
        if (!kHighBits) return low;
        const Words high = vector(from, high_vector(step, half));
        const int shift = high_shift(step);
        return low | ((shift < 4 ? high << (4 - shift) : high >> (shift - 4)) & high_mask());
    }

private:
    static constexpr std::uint32_t high_mask() { return 0x10101010u * ((1 << kHighBits) - 1); }
    static constexpr int high_vector(int step, int half) { return kSteps + step / kStepsInByte * 2 + half; }
    static constexpr int high_shift(int step) { return step % kStepsInByte * kHighBits; }
    static HWSPEC_INLINE Words vector(const char* from, int index) { return read<Words>(from + index * sizeof(Words)); }

    static HWSPEC_INLINE void add_bits(char* to, int index, Words bits) {
        write(to + index * sizeof(Words), vector(to, index) | bits);
    }
};

// Each lane gets the value of the lane whose number differs in this bit.
template <int Bit, int... Lane>
HWSPEC_INLINE Ints partners(Ints v, std::integer_sequence<int, Lane...>) {
    return HWSPEC_SHUFFLE(Ints, v, v, (Lane ^ Bit)...);
}

template <int Bit = 1>
HWSPEC_INLINE std::int32_t highest_lane(Ints v) {
    const Ints other = partners<Bit>(v, std::make_integer_sequence<int, kLanes>());
    v = v > other ? v : other;
    if constexpr (2 * Bit < kLanes) return highest_lane<2 * Bit>(v);
    return v[0];
}

// Lane 0 gets the sum over the first two of every four lanes, and lane 2 over the others.
template <int Bit = 1>
HWSPEC_INLINE Ints sums_by_pair(Ints v) {
    if (Bit != 2) v += partners<Bit>(v, std::make_integer_sequence<int, kLanes>());
    if constexpr (2 * Bit < kLanes) return sums_by_pair<2 * Bit>(v);
    return v;
}

// A chunk is multiplied in one or two parts, each with its own integer sums and scale. A part's sums start from a value
// that takes a constant, the centre, off each integer. The centre is `Zero`, so this applies it. Q5_K has no zero, but
// gets a centre of 16 to keep short sums in range, and its offset makes up for that.
//
// A token's chunk is its bytes, its scale, the start of each part's sums, and the sum of its inputs for the offsets.
template <int Bits, int Zero, class Scales>
struct BlockFormat {
    using Chunk = Integers<Bits>;
    // Products with whole bytes would overflow short sums, so there the high and the low four bits are the parts.
    static constexpr bool kByNibbles = Bits == 8 && kShortSums, kSigned = Bits == 8 && !kUnsignedWeights;
    static constexpr int kParts = kByNibbles ? 2 : Scales::kScales, kPartSteps = kSteps / Scales::kScales;
    static constexpr int kCentre = Bits == 5 ? 16 : Zero;
    static constexpr bool kHasOffsets = Scales::kHasOffsets;

    static constexpr int kBlockChunks = Scales::kChunks;
    static constexpr Index kWeightBytes = Chunk::kBytes + Scales::kBytes / kBlockChunks;
    static constexpr Index kStarts = kChunk + sizeof(float), kHighFactor = high_half_factor(Bits);
    static constexpr Index kHighStarts = kStarts + (kCentre && kHighFactor > 1 ? 4 : 0);
    static constexpr Index kTotal = kHighStarts + (kCentre ? kParts * 4 : 0);
    static constexpr Index kInputBytes = kTotal + (kHasOffsets ? sizeof(float) : 0);
    static constexpr int kRows = kRegisters > 16 ? 8 : 6, kTwoPanelRows = kTuning.two_panel_block_rows;
    static_assert(Scales::kBytes % kBlockChunks == 0);

    // One block of the panel that starts at `output`. It has `width` outputs.
    static void repack(const Stored& from, Index inputs, Index output, int width, Index block, char* to) {
        std::memset(to, 0, kBlockChunks * kWeightBytes);
        const Index blocks = inputs / (kBlockChunks * kChunk);
        for (int j = 0; j < width; ++j) Scales::put(to, j, from, (output + j) * blocks + block);
        for (int chunk = 0; chunk < kBlockChunks; ++chunk) {
            const std::uint8_t* row = from.integers + output * inputs + (block * kBlockChunks + chunk) * kChunk;
            std::uint32_t words[kSteps][kPanel] = {};
            for (int j = 0; j < width; ++j, row += inputs)
                for (int step = 0; step < kSteps; ++step) words[step][j] = read<std::uint32_t>(row + 4 * step);
            for (int step = 0; step < kSteps; ++step)
                for (int half = 0; half < 2; ++half)
                    Chunk::put(to + integers_at(chunk), step, half,
                               signed_or_not(read<Words>(words[step] + half * kLanes)));
        }
    }

    static void unpack(const char* block, int chunk, float* values) {
        for (int half = 0; half < 2; ++half) {
            for (int k = 0; k < kChunk; ++k) {
                const Words bytes = signed_or_not(Chunk::get(block + integers_at(chunk), k / 4, half));
                const Floats steps = __builtin_convertvector(Ints(bytes >> k % 4 * 8 & 0xFF) - Zero, Floats);
                Floats weights = steps * Scales::scale(block, chunk, k / (4 * kPartSteps), half);
                if constexpr (kHasOffsets) weights -= Scales::offset(block, chunk, half);
                store(values + k * kPanel + half * kLanes, weights);
            }
        }
    }

    static HWSPEC_INLINE void stage(const float* x, Index, char* staged) {
        // As integers, magnitudes keep their order, and infinity and NaN are above all others.
        Ints magnitudes = {};
        HWSPEC_UNROLL
        for (int i = 0; i < kChunk; i += kLanes) {
            const Ints bits = Ints(magnitude(load(x + i)));
            magnitudes = bits > magnitudes ? bits : magnitudes;
        }
        const std::int32_t most_bits = highest_lane(magnitudes);
        const float most = read<float>(&most_bits), scale = most <= FLT_MAX ? most * (1.0f / 127) : NAN;
        const float inverse = scale >= kLeastScale ? 1.0f / scale : 0.0f;

        Ints sums[Scales::kScales] = {};
        HWSPEC_UNROLL
        for (int i = 0; i < kChunk; i += kLanes) {
            const Words rounded = Words(load(x + i) * inverse + kRounder);
            write(staged + i, low_bytes(rounded));
            sums[i / (4 * kPartSteps)] += Ints(rounded << 24) >> 24;
        }
        write(staged + kChunk, scale);
        HWSPEC_UNROLL
        for (int part = 0; part < kParts; ++part) {
            const Ints both = sums_by_pair(sums[kByNibbles ? 0 : part]);
            const std::uint32_t first = -centre(part) * both[0], second = -centre(part) * both[2];
            if (kCentre)
                write(staged + kStarts + 4 * part, kShortSums ? (first & 0xFFFF) | second << 16 : first + second);
            if (kHighStarts > kStarts) write(staged + kHighStarts, std::uint32_t(kHighFactor * (first + second)));
            if (kHasOffsets) write(staged + kTotal, -scale * float(both[0] + both[2]));
        }
    }

    template <int Rows, int Panels>
    static HWSPEC_INLINE void accumulate(Floats (&sums)[Rows][2 * Panels], const char* block, int chunk,
                                         Index second_panel, const char* staged, Prefetcher ahead) {
        HWSPEC_UNROLL
        for (int p = 0; p < Panels; ++p) {
            HWSPEC_UNROLL
            for (int part = 0; part < kParts; ++part) {
                add_part<Rows, Panels>(sums, p, block + p * second_panel, chunk, part, staged, ahead);
                // Inputs that the compiler kept for the next part or panel would only be spilled.
                asm("" : "+r"(staged));
            }
        }
    }

    static constexpr Index integers_at(int chunk) { return Scales::kBytes + chunk * Chunk::kBytes; }
    static constexpr int centre(int part) { return kSigned ? 0 : !kByNibbles ? kCentre : part ? 0 : kCentre / 16; }

    static HWSPEC_INLINE Floats part_scale(const char* block, int chunk, int part, int half) {
        const Floats scale = Scales::scale(block, chunk, kByNibbles ? 0 : part, half);
        return kByNibbles && part == 0 ? scale * 16.0f : scale;
    }

    // What is left of the offset when the centre has been taken off.
    static HWSPEC_INLINE Floats centred_offset(const char* block, int chunk, int half) {
        const Floats offset = Scales::offset(block, chunk, half);
        return kCentre == Zero ? offset : offset - part_scale(block, chunk, 0, half) * float(kCentre - Zero);
    }

    // Adds one part's products for one token and one half of a panel, given their integer sums.
    static HWSPEC_INLINE Floats add_scaled(Floats sum, Ints dots, Floats scale, Floats offset, const char* staged) {
        sum = mul_add(__builtin_convertvector(dots, Floats), scale * read<float>(staged + kChunk), sum);
        return kHasOffsets ? mul_add(offset, splat(read<float>(staged + kTotal)), sum) : sum;
    }

private:
    // Between the checkpoint's bytes and those that `dot_bytes` takes, either way.
    static HWSPEC_INLINE Words signed_or_not(Words bytes) { return kSigned ? bytes ^ 0x80808080 : bytes; }

    static HWSPEC_INLINE Ints part_integers(const char* integers, int part, int step, int half) {
        if (kHighFactor > 1 && half) return Ints(read<Words>(integers + step * sizeof(Words)) & 0xF0F0F0F0);
        const Words bytes = Chunk::get(integers, step, half);
        return Ints(kByNibbles ? bytes >> 4 * (1 - part) & 0x0F0F0F0F : bytes);
    }

    template <int Rows, int Panels>
    static HWSPEC_INLINE void add_part(Floats (&sums)[Rows][2 * Panels], int panel, const char* block, int chunk,
                                       int part, const char* staged, const Prefetcher& ahead) {
        Ints dots[Rows][2];
        HWSPEC_UNROLL
        for (int r = 0; r < Rows; ++r) {
            const char* own = staged + r * kInputBytes + 4 * part;
            dots[r][0] = Ints{} + (centre(part) ? read<std::int32_t>(own + kStarts) : 0);
            dots[r][1] = Ints{} + (centre(part) ? read<std::int32_t>(own + kHighStarts) : 0);
        }
        const char* integers = block + integers_at(chunk);
        const int first = kByNibbles ? 0 : part * kPartSteps;
        HWSPEC_UNROLL_BY(kUnrolledSteps)
        for (int step = first; step < first + kPartSteps; ++step) {
            if (!kByNibbles || part == 0) ahead.fetch<kWeightBytes, Panels>(step, panel);
            const Ints low = part_integers(integers, part, step, 0), high = part_integers(integers, part, step, 1);
            HWSPEC_UNROLL
            for (int r = 0; r < Rows; ++r) {
                const Ints input = Ints{} + read<std::int32_t>(staged + r * kInputBytes + 4 * step);
                dots[r][0] = dot_bytes(dots[r][0], low, input);
                dots[r][1] = dot_bytes(dots[r][1], high, input);
            }
        }
        HWSPEC_UNROLL
        for (int half = 0; half < 2; ++half) {
            Floats scale = part_scale(block, chunk, part, half), offset = {};
            if (kHighFactor > 1 && half) scale *= 1.0f / kHighFactor;
            if constexpr (kHasOffsets) offset = centred_offset(block, chunk, half);
            HWSPEC_UNROLL
            for (int r = 0; r < Rows; ++r) {
                Floats& sum = sums[r][2 * panel + half];
                sum = add_scaled(sum, dot_total(dots[r][half]), scale, offset, staged + r * kInputBytes);
            }
        }
    }
};
