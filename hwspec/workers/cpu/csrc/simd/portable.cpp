// For any CPU: the compiler turns these vectors into whatever its baseline has.
#include "prelude.h"

namespace hwspec {
namespace {

constexpr int kLanes = 4, kRegisters = 16;
#include "vectors.h"

// Without a byte shuffle, decoding weights costs far more than it saves.
constexpr Tuning kTuning{
    /* streams */ 2,
    /* part_bytes */ 16384,
    /* near_bytes */ 2048,
    /* fetches_to_l1 */ true,
    /* unrolled_steps */ 1,
    /* two_panel_integer_rows */ 3,
    /* two_panel_block_rows */ 2,
    /* codes_weights */ false,
};

HWSPEC_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return a * b + c; }
HWSPEC_INLINE bool any(Ints mask) { return (mask[0] | mask[1] | mask[2] | mask[3]) != 0; }
HWSPEC_INLINE Words load_high_shorts(const void* from) {
    return __builtin_convertvector(read<Shorts>(from), Words) << 16;
}

HWSPEC_INLINE Ints load_bytes(const void* from) {
    return Ints(__builtin_convertvector(read<Bytes>(from), Words) << 24) >> 24;
}

__attribute__((noinline)) Words look_up(Words table, Words codes) {
    WideBytes found;
    for (int i = 0; i < 4 * kLanes; ++i) found[i] = WideBytes(table)[WideBytes(codes)[i]];
    return Words(found);
}

HWSPEC_INLINE Floats load_halves(const void* from) {
    const Words half = load_high_shorts(from) >> 16;
    const Ints magnitude = Ints(half & 0x7FFF);
    const Ints normal = (magnitude << 13) + (112 << 23);
    const Ints subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
    const Ints finite = magnitude < 0x400 ? subnormal : normal;
    return Floats(Words(finite | ((magnitude >= 0x7C00) & 0x7F800000)) | (half & 0x8000) << 16);
}

HWSPEC_INLINE void store_halves(void* to, Floats v) {
    const Words magnitude = Words(v) & 0x7FFFFFFF;
    const Words normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    // The last place of 0.5 is float16's smallest step, so this addition does the rounding.
    const Words subnormal = Words(Floats(magnitude) + 0.5f) - Words(splat(0.5f));
    Words half = magnitude < (113 << 23) ? subnormal : normal;
    half = magnitude >= (143 << 23) ? Words{} + 0x7C00 : half;
    half = magnitude > 0x7F800000 ? Words{} + 0x7E00 : half;
    write(to, __builtin_convertvector(half | (Words(v) >> 16 & 0x8000), Shorts));
}

constexpr bool kUnsignedWeights = false, kShortSums = false;

HWSPEC_INLINE Ints dot_bytes(Ints sum, Ints w, Ints x) {
    typedef std::int16_t Signed __attribute__((vector_size(4 * kLanes)));
    typedef std::uint16_t Unsigned __attribute__((vector_size(4 * kLanes)));
    const Signed even = (Signed(Unsigned(w) << 8) >> 8) * (Signed(Unsigned(x) << 8) >> 8);
    const Ints pairs = Ints(even + (Signed(w) >> 8) * (Signed(x) >> 8));
    return sum + (Ints(Words(pairs) << 16) >> 16) + (pairs >> 16);
}

HWSPEC_INLINE Ints dot_total(Ints sum) { return sum; }

#include "../kernels/all.h"

}  // namespace

const Kernels portable_kernels = HWSPEC_KERNELS("portable");

}  // namespace hwspec
