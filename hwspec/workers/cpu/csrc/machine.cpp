#include "machine.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "memory.h"
#include "pool.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace hwspec {

std::vector<const Kernels*> usable_kernels() {
    std::vector<const Kernels*> usable;
#if defined(__x86_64__)
    // The builtin also asks whether the system saves the wide registers. Older compilers do not know "f16c".
    unsigned eax, ebx, ecx, edx;
    const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
            __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
            if (__builtin_cpu_supports("avx512vnni")) {
                // This form rounds activations for the sake of speed, and the gain is known only for AMD's cores.
                if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"))
                    usable.push_back(&avx512_bf16_kernels);
                usable.push_back(&avx512_vnni_kernels);
            }
            usable.push_back(&avx512_kernels);
        }
        usable.push_back(&avx2_kernels);
    }
#elif defined(__aarch64__)
#if defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable.push_back(&neon_dotprod_kernels);
#elif defined(__ARM_FEATURE_DOTPROD)
    usable.push_back(&neon_dotprod_kernels);
#endif
    usable.push_back(&neon_kernels);
#endif
    usable.push_back(&portable_kernels);
    return usable;
}

double read_bandwidth(const Kernels& kernels, int threads) {
    constexpr Index kPiece = 2 << 20, kPieces = 256, kBytes = kPiece * kPieces;
    const std::shared_ptr<char> buffer = huge_pages(kBytes);
    // Pages that were never written would all be the one page of zeros, which stays in cache.
    const Task fill = [](const void* start, Index piece, int) {
        std::memset(*static_cast<char* const*>(start) + piece * kPiece, int(piece) | 1, kPiece);
    };
    char* const start = buffer.get();
    parallel_for(threads, kPieces, fill, &start);

    // Which way of reading is fastest depends on the CPU, so try several.
    double best = 0;
    for (int round = 0; round < 3; ++round) {
        for (int streams : {1, 2, 4}) {
            for (Index prefetch_distance : {0, 2048 / streams, 8192 / streams}) {
                const auto began = std::chrono::steady_clock::now();
                kernels.stream(threads, start, kBytes, streams, prefetch_distance);
                const std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;
                best = std::max(best, kBytes / took.count());
            }
        }
    }
    return best;
}

}  // namespace hwspec
