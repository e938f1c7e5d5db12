#if defined(__aarch64__)
#include <arm_neon.h>

#include "prelude.h"

namespace hwspec {
namespace {

#include "neon.h"

constexpr bool kUnsignedWeights = false, kShortSums = false;

// Compilers spell this extension's target in different ways, but their assemblers agree.
HWSPEC_INLINE Ints dot_bytes(Ints sum, Ints w, Ints x) {
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(w), "w"(x));
    return sum;
}

HWSPEC_INLINE Ints dot_total(Ints sum) { return sum; }

#include "../kernels/all.h"

}  // namespace

const Kernels neon_dotprod_kernels = HWSPEC_KERNELS("neon_dotprod");

}  // namespace hwspec
#endif
