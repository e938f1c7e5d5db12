#if defined(__x86_64__)
#include <immintrin.h>

#include "prelude.h"

HWSPEC_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16")
namespace hwspec {
namespace {

#include "avx512_vnni.h"

#define HWSPEC_DOT_PAIRS
HWSPEC_INLINE Floats dot_pairs(Floats sum, Words w, Words x) { return _mm512_dpbf16_ps(sum, __m512bh(w), __m512bh(x)); }

#include "../kernels/all.h"

}  // namespace

const Kernels avx512_bf16_kernels = HWSPEC_KERNELS("avx512_bf16");

}  // namespace hwspec
HWSPEC_END_TARGET
#endif
