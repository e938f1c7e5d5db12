#if defined(__x86_64__)
#include <immintrin.h>

#include "prelude.h"

HWSPEC_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16")
namespace hwspec {
namespace {

#include "avx512_vnni.h"

// The fetching was measured on AMD Zen 4, where stopping at L2 is a fifth faster.
constexpr Tuning kTuning{
    /* streams */ 2,
    /* part_bytes */ 16384,
    /* near_bytes */ 8192,
    /* fetches_to_l1 */ false,
    /* unrolled_steps */ 8,
    /* two_panel_integer_rows */ 8,
    /* two_panel_block_rows */ 4,
    /* codes_weights */ true,
};

#define HWSPEC_DOT_PAIRS
HWSPEC_INLINE Floats dot_pairs(Floats sum, Words w, Words x) { return _mm512_dpbf16_ps(sum, __m512bh(w), __m512bh(x)); }

#include "../kernels/all.h"

}  // namespace

const Kernels avx512_bf16_kernels = HWSPEC_KERNELS("avx512_bf16");

}  // namespace hwspec
HWSPEC_END_TARGET
#endif
