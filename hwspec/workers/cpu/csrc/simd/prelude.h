// Every header that the kernels need. An instruction set's file includes this before it widens the target, so inline
// functions that the linker may share between files are always compiled for the baseline CPU. All that follows the
// widening is in an unnamed namespace.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#include <vector>

#include "../cache_blocks.h"
#include "../kernels.h"
#include "../memory.h"
#include "../pool.h"
#include "../recurrent_rows.h"
#include "tuning.h"

#define HWSPEC_PRAGMA(text) _Pragma(#text)
#define HWSPEC_INLINE inline __attribute__((always_inline))

#if defined(__clang__)
#define HWSPEC_UNROLL _Pragma("unroll")
#define HWSPEC_NO_UNROLL _Pragma("nounroll")
#define HWSPEC_UNROLL_BY(count) HWSPEC_PRAGMA(unroll count)
#define HWSPEC_SHUFFLE(Lanes, a, b, lanes) __builtin_shufflevector(a, b, lanes)
#define HWSPEC_BEGIN_TARGET(features) \
    HWSPEC_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define HWSPEC_END_TARGET _Pragma("clang attribute pop")
#else
#define HWSPEC_UNROLL _Pragma("GCC unroll 16")
#define HWSPEC_NO_UNROLL _Pragma("GCC unroll 1")
#define HWSPEC_UNROLL_BY(count) HWSPEC_PRAGMA(GCC unroll count)
#define HWSPEC_SHUFFLE(Lanes, a, b, lanes) __builtin_shuffle(a, b, Lanes{lanes})
#define HWSPEC_BEGIN_TARGET(features) _Pragma("GCC push_options") HWSPEC_PRAGMA(GCC target(features))
#define HWSPEC_END_TARGET _Pragma("GCC pop_options")
#endif
