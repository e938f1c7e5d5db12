// What the AVX-512 forms with VNNI share.

#include "avx512.h"

constexpr bool kUnsignedWeights = true, kShortSums = false;

HWSPEC_INLINE Ints dot_bytes(Ints sum, Ints w, Ints x) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(x)));
}

HWSPEC_INLINE Ints dot_total(Ints sum) { return sum; }
