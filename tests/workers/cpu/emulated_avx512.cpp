// An AVX-512 form for a machine that has only AVX2: the file SOURCE, with SIMDe standing in for the intrinsics.
#include <immintrin.h>
#include <simde/x86/avx512.h>

#include "simd/prelude.h"

#undef HWSPEC_BEGIN_TARGET
#undef HWSPEC_END_TARGET
#define HWSPEC_BEGIN_TARGET(features)
#define HWSPEC_END_TARGET
#define HWSPEC_NO_ASSEMBLY

// With every emulated intrinsic copied into every kernel, compiling would take three times as long.
#undef HWSPEC_INLINE
#define HWSPEC_INLINE inline

// SIMDe 0.7 lacks the conversions, so each is two of AVX2's, and then the mask.
namespace {

simde__m512i join(__m256i low, __m256i high) {
    return simde_mm512_inserti64x4(simde_mm512_castsi256_si512(low), high, 1);
}

simde__m512i widen_bytes(__mmask16 mask, __m128i bytes) {
    const __m256i low = _mm256_cvtepi8_epi32(bytes), high = _mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8));
    return simde_mm512_maskz_mov_epi32(mask, join(low, high));
}

simde__m512 widen_halves(__mmask16 mask, __m256i halves) {
    const __m128i low = _mm256_castsi256_si128(halves), high = _mm256_extracti128_si256(halves, 1);
    const simde__m512i bits = join(__m256i(_mm256_cvtph_ps(low)), __m256i(_mm256_cvtph_ps(high)));
    return simde__m512(simde_mm512_maskz_mov_epi32(mask, bits));
}

template <int Rounding>
__m256i narrow_floats(__mmask16 mask, simde__m512 floats) {
    __m256 parts[2];
    floats = simde_mm512_maskz_mov_ps(mask, floats);
    std::memcpy(parts, &floats, sizeof parts);
    return _mm256_set_m128i(_mm256_cvtps_ph(parts[1], Rounding), _mm256_cvtps_ph(parts[0], Rounding));
}

// It lacks this too. The odd product goes first, and each is a fused multiply-add.
simde__m512 dot_bfloat16(simde__m512 sum, __m512bh a, __m512bh b) {
    typedef std::uint32_t Pairs __attribute__((vector_size(64)));
    sum = simde_mm512_fmadd_ps(simde__m512(Pairs(a) & 0xFFFF0000), simde__m512(Pairs(b) & 0xFFFF0000), sum);
    return simde_mm512_fmadd_ps(simde__m512(Pairs(a) << 16), simde__m512(Pairs(b) << 16), sum);
}

}  // namespace

#undef _mm512_maskz_cvtps_ph
#define _mm512_maskz_cvtps_ph(mask, floats, rounding) narrow_floats<rounding>(mask, floats)
#define _mm512_maskz_cvtph_ps widen_halves
#define _mm512_maskz_cvtepi8_epi32 widen_bytes
#define _mm512_dpbf16_ps dot_bfloat16
#define _mm512_add_epi16 simde_mm512_add_epi16
#define _mm512_castsi256_si512 simde_mm512_castsi256_si512
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_maddubs_epi16 simde_mm512_maddubs_epi16
#define _mm512_maskz_permutexvar_epi16 simde_mm512_maskz_permutexvar_epi16
#define _mm512_set1_epi16 simde_mm512_set1_epi16
#define _mm512_shuffle_epi8 simde_mm512_shuffle_epi8
#define _mm512_test_epi32_mask simde_mm512_test_epi32_mask

#include SOURCE
