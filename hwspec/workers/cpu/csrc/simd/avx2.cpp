#if defined(__x86_64__)
#include <immintrin.h>

#include "prelude.h"

HWSPEC_BEGIN_TARGET("avx2,fma,f16c")
namespace hwspec {
namespace {

constexpr int kLanes = 8, kRegisters = 16;
#include "vectors.h"

// The fetching was measured on AMD Zen 3.
constexpr Tuning kTuning{
    /* streams */ 2,
    /* part_bytes */ 16384,
    /* near_bytes */ 2048,
    /* fetches_to_l1 */ true,
    /* unrolled_steps */ 8,
    /* two_panel_integer_rows */ 3,
    /* two_panel_block_rows */ 2,
    /* codes_weights */ true,
};

// Given intrinsics, GCC moves a tile's sums from register to register and spills some. Assembly keeps each in place.
HWSPEC_INLINE Floats mul_add(Floats a, Floats b, Floats c) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
    return c;
}

HWSPEC_INLINE bool any(Ints mask) { return _mm256_movemask_ps(__m256(mask)) != 0; }

HWSPEC_INLINE Words load_high_shorts(const void* from) {
    const Words sources = Words{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;  // 0x80 gives a zero byte
    return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(read<Shorts>(from))), __m256i(sources)));
}

HWSPEC_INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(__m128i(read<Shorts>(from))); }

HWSPEC_INLINE void store_halves(void* to, Floats v) {
    write(to, Shorts(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)));
}

HWSPEC_INLINE Ints load_bytes(const void* from) {
    return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
}

HWSPEC_INLINE Words look_up(Words table, Words codes) {
    return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(codes)));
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
