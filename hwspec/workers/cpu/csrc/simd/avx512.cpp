#if defined(__x86_64__)
#include <immintrin.h>

#include "prelude.h"

HWSPEC_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
namespace hwspec {
namespace {

#include "avx512.h"

constexpr int kByteOffset = 0;
constexpr bool kShortSums = true;

// maddubs wants one unsigned operand, so the sign of w moves to x. Two products of 127 cannot saturate it.
HWSPEC_INLINE Ints dot_bytes(Ints sum, Ints w, Ints x) {
    const __mmask64 negative = _mm512_movepi8_mask(__m512i(w));
    const __m512i signed_x = _mm512_mask_sub_epi8(__m512i(x), negative, _mm512_setzero_si512(), __m512i(x));
    const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(__m512i(w)), signed_x);
    return sum + Ints(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
}

HWSPEC_INLINE Ints dot_nibbles(Ints sum, Ints w, Ints x) {
    return Ints(_mm512_add_epi16(__m512i(sum), _mm512_maddubs_epi16(__m512i(w), __m512i(x))));
}

HWSPEC_INLINE Ints nibble_total(Ints sum) { return Ints(_mm512_madd_epi16(__m512i(sum), _mm512_set1_epi16(1))); }

#include "../kernels/all.h"

}  // namespace

const Kernels avx512_kernels = HWSPEC_KERNELS("avx512");

}  // namespace hwspec
HWSPEC_END_TARGET
#endif
