// Vectors of kLanes lanes. The compiler supplies arithmetic, comparisons and selection; casts keep the bits.
//
// An instruction set adds kRegisters, kTuning (see tuning.h) and these, over unaligned memory:
//   mul_add(a, b, c)      a * b + c, fused if the hardware can
//   any(mask)             whether a comparison held in some lane
//   load_bytes(p)         kLanes signed bytes
//   load_high_shorts(p)   kLanes 16-bit words, each in the high half of its lane
//   load_halves(p)        kLanes float16 values
//   store_halves(p, v)    the same, rounded to nearest even
//   look_up(t, codes)     for each byte of `codes`, from 0 to 15, that byte of t; t is the same in every 16 bytes
//
// And these, where each lane is four bytes. Those of x are signed, and those of w too, unless kUnsignedWeights:
//   dot_bytes(sum, w, x)  sum + each lane's dot product; with kShortSums, a lane of `sum` is two 16-bit sums that wrap
//   dot_total(sum)        such a sum as one number in each lane
//
// It may define HWSPEC_DOT_PAIRS and this, where each lane of w and x is two bfloat16 values:
//   dot_pairs(sum, w, x)  sum + each lane's dot product

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef std::uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef std::uint8_t Bytes __attribute__((vector_size(kLanes)));
typedef std::uint8_t WideBytes __attribute__((vector_size(4 * kLanes)));

template <class V>
HWSPEC_INLINE V read(const void* from) {
    V value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class V>
HWSPEC_INLINE void write(void* to, V value) {
    std::memcpy(to, &value, sizeof value);
}

HWSPEC_INLINE Floats splat(float x) { return x - Floats{}; }
