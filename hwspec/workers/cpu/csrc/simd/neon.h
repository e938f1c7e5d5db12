// What both NEON forms share.

constexpr int kLanes = 4, kRegisters = 32;
#include "vectors.h"

HWSPEC_INLINE Floats mul_add(Floats a, Floats b, Floats c) {
    return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

HWSPEC_INLINE bool any(Ints mask) { return vmaxvq_u32(uint32x4_t(mask)) != 0; }
HWSPEC_INLINE Words load_shorts(const void* from) { return Words(vmovl_u16(uint16x4_t(read<Shorts>(from)))); }
HWSPEC_INLINE Floats load_halves(const void* from) { return Floats(vcvt_f32_f16(float16x4_t(read<Shorts>(from)))); }
HWSPEC_INLINE void store_halves(void* to, Floats v) { write(to, Shorts(vcvt_f16_f32(float32x4_t(v)))); }
