// How a block of a checkpoint's integers is scaled. A weight is scale * (integer - zero) - offset.
//
// Each kind stores the factors for one block of one panel, in front of its integers, and has:
//   kChunks, kBytes   the chunks in a block, and the size of its factors
//   kScales           how many scales a chunk has: 1, or 2 with one for every 16 inputs
//   kHasOffsets
//   put               copies one output's factors from the checkpoint, where that block has the number `block`
//   scale, offset     those of one chunk, for one half of the panel

template <class T>
HWSPEC_INLINE void copy_value(char* to, Index place, const void* from, Index index) {
    write(to + place * sizeof(T), static_cast<const T*>(from)[index]);
}

// Q4_0, Q5_0 and Q8_0: a float16 for each output.
struct HalfScale {
    static constexpr int kChunks = 1, kScales = 1;
    static constexpr bool kHasOffsets = false;
    static constexpr Index kBytes = kPanel * sizeof(Float16);

    static void put(char* to, int output, const Stored& from, Index block) {
        copy_value<Float16>(to, output, from.scales, block);
    }

    static HWSPEC_INLINE Floats scale(const char* from, int, int, int half) {
        return load_halves(from + half * kBytes / 2);
    }
};

// The K types: a float16 for the block, times a signed byte for each chunk or half of one. So has the offset, if any.
//
// After the float16 values come two rows of bytes for each chunk: each output's first multiplier, and then its second,
// which is the offset's or that of the second 16 inputs.
template <bool HasOffsets>
struct TwoLevels {
    static constexpr int kChunks = 8, kScales = HasOffsets ? 1 : 2;
    static constexpr bool kHasOffsets = HasOffsets;
    static constexpr Index kMultipliers = (1 + HasOffsets) * HalfScale::kBytes;
    static constexpr Index kBytes = kMultipliers + kChunks * 2 * kPanel;

    static void put(char* to, int output, const Stored& from, Index block) {
        copy_value<Float16>(to, output, from.scales, block);
        if (HasOffsets) copy_value<Float16>(to, kPanel + output, from.offsets, block);
        for (Index chunk = 0; chunk < kChunks; ++chunk) {
            char* bytes = to + kMultipliers + chunk * 2 * kPanel + output;
            const Index group = (block * kChunks + chunk) * kScales;
            bytes[0] = from.scale_multipliers[group];
            bytes[kPanel] = HasOffsets ? from.offset_multipliers[group] : from.scale_multipliers[group + 1];
        }
    }

    static HWSPEC_INLINE Floats scale(const char* from, int chunk, int which, int half) {
        return HalfScale::scale(from, 0, 0, half) * multiplier(from, chunk, 2 * which + half);
    }

    static HWSPEC_INLINE Floats offset(const char* from, int chunk, int half) {
        return HalfScale::scale(from + HalfScale::kBytes, 0, 0, half) * multiplier(from, chunk, 2 + half);
    }

    static HWSPEC_INLINE Floats multiplier(const char* from, int chunk, int vector) {
        return load(reinterpret_cast<const std::int8_t*>(from) + kMultipliers + chunk * 2 * kPanel + vector * kLanes);
    }
};

// AWQ, GPTQ and the like: a float for each output, then a byte for its zero. Both halves of the panel share a short.
template <int Chunks>
struct ScaleAndZero {
    static constexpr int kChunks = Chunks, kScales = 1;
    static constexpr bool kHasOffsets = true;
    static constexpr Index kZeros = kPanel * sizeof(float), kBytes = kZeros + kPanel;

    static void put(char* to, int output, const Stored& from, Index block) {
        copy_value<float>(to, output, from.scales, block);
        to[kZeros + output % kLanes * 2 + output / kLanes] = from.zeros[block];
    }

    static HWSPEC_INLINE Floats scale(const char* from, int, int, int half) {
        return read<Floats>(from + half * sizeof(Floats));
    }

    static HWSPEC_INLINE Floats offset(const char* from, int, int half) {
        const Ints zeros = Ints(load_high_shorts(from + kZeros) >> (16 + 8 * half) & 0xFF);
        return scale(from, 0, 0, half) * __builtin_convertvector(zeros, Floats);
    }
};
