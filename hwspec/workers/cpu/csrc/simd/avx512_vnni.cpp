#if defined(__x86_64__)
#include <immintrin.h>

#include "prelude.h"

HWSPEC_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
namespace hwspec {
namespace {

#include "avx512_intel.h"
#include "avx512_vnni.h"

#include "../kernels/all.h"

}  // namespace

const Kernels avx512_vnni_kernels = HWSPEC_KERNELS("avx512_vnni");

}  // namespace hwspec
HWSPEC_END_TARGET
#endif
