#if defined(__x86_64__)
#include <immintrin.h>

#include "prelude.h"

HWSPEC_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
namespace hwspec {
namespace {

#include "avx512.h"

constexpr bool kUnsignedWeights = true, kShortSums = false;

HWSPEC_INLINE Ints dot_bytes(Ints sum, Ints w, Ints x) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(x)));
}

HWSPEC_INLINE Ints dot_total(Ints sum) { return sum; }

#include "../kernels/all.h"

}  // namespace

const Kernels avx512_vnni_kernels = HWSPEC_KERNELS("avx512_vnni");

}  // namespace hwspec
HWSPEC_END_TARGET
#endif
