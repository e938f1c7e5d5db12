// What both NEON forms share.

constexpr int kLanes = 4, kRegisters = 32;
#include "vectors.h"

// Not measured on any Arm CPU.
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

HWSPEC_INLINE Floats mul_add(Floats a, Floats b, Floats c) {
    return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

HWSPEC_INLINE bool any(Ints mask) { return vmaxvq_u32(uint32x4_t(mask)) != 0; }
HWSPEC_INLINE Words load_high_shorts(const void* from) {
    return Words(vshll_n_u16(uint16x4_t(read<Shorts>(from)), 16));
}
HWSPEC_INLINE Floats load_halves(const void* from) { return Floats(vcvt_f32_f16(float16x4_t(read<Shorts>(from)))); }
HWSPEC_INLINE void store_halves(void* to, Floats v) { write(to, Shorts(vcvt_f16_f32(float32x4_t(v)))); }

HWSPEC_INLINE Ints load_bytes(const void* from) {
    return Ints(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read<std::uint32_t>(from))))));
}

HWSPEC_INLINE Words look_up(Words table, Words codes) {
    return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(codes)));
}
