#if defined(__x86_64__)
#include <immintrin.h>

#include "prelude.h"

HWSPEC_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
namespace hwspec {
namespace {

#include "avx512.h"
#include "avx512_intel.h"

constexpr bool kUnsignedWeights = true, kShortSums = true;

HWSPEC_INLINE Ints dot_bytes(Ints sum, Ints w, Ints x) {
    return Ints(_mm512_add_epi16(__m512i(sum), _mm512_maddubs_epi16(__m512i(w), __m512i(x))));
}

HWSPEC_INLINE Ints dot_total(Ints sum) { return Ints(_mm512_madd_epi16(__m512i(sum), _mm512_set1_epi16(1))); }

#include "../kernels/all.h"

}  // namespace

const Kernels avx512_kernels = HWSPEC_KERNELS("avx512");

}  // namespace hwspec
HWSPEC_END_TARGET
#endif
