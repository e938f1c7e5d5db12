#if defined(__x86_64__)
#include <immintrin.h>

#include "prelude.h"

HWSPEC_BEGIN_TARGET("avx2,fma,f16c")
namespace hwspec {
namespace {

constexpr int kLanes = 8, kRegisters = 16;
#include "vectors.h"

// Given intrinsics, GCC moves a tile's sums from register to register and spills some. Assembly keeps each in place.
HWSPEC_INLINE Floats mul_add(Floats a, Floats b, Floats c) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
    return c;
}

HWSPEC_INLINE bool any(Ints mask) { return _mm256_movemask_ps(__m256(mask)) != 0; }
HWSPEC_INLINE Words load_shorts(const void* from) { return Words(_mm256_cvtepu16_epi32(__m128i(read<Shorts>(from)))); }
HWSPEC_INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(__m128i(read<Shorts>(from))); }

HWSPEC_INLINE void store_halves(void* to, Floats v) {
    write(to, Shorts(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)));
}

constexpr bool kUnsignedWeights = true, kShortSums = true;

HWSPEC_INLINE Ints dot_bytes(Ints sum, Ints w, Ints x) {
    asm volatile("vpaddw %1, %0, %0" : "+x"(sum) : "x"(_mm256_maddubs_epi16(__m256i(w), __m256i(x))));
    return sum;
}

HWSPEC_INLINE Ints dot_total(Ints sum) { return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1))); }

#include "../kernels/all.h"

}  // namespace

const Kernels avx2_kernels = HWSPEC_KERNELS("avx2");

}  // namespace hwspec
HWSPEC_END_TARGET
#endif
