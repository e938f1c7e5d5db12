#if defined(__aarch64__)
#include <arm_neon.h>

#include "prelude.h"

namespace hwspec {
namespace {

#include "neon.h"

constexpr bool kUnsignedWeights = false, kShortSums = false;

HWSPEC_INLINE Ints dot_bytes(Ints sum, Ints w, Ints x) {
    const int16x8_t low = vmull_s8(vget_low_s8(int8x16_t(w)), vget_low_s8(int8x16_t(x)));
    const int16x8_t high = vmull_high_s8(int8x16_t(w), int8x16_t(x));
    return Ints(vpadalq_s16(int32x4_t(sum), vpaddq_s16(low, high)));
}

HWSPEC_INLINE Ints dot_total(Ints sum) { return sum; }

#include "../kernels/all.h"

}  // namespace

const Kernels neon_kernels = HWSPEC_KERNELS("neon");

}  // namespace hwspec
#endif
