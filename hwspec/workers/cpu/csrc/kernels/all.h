// The one source of the kernels. Each file in simd/ includes it once, inside its own unnamed namespace.
//
// A token's result must not depend on what is computed beside it. So every sum has one fixed order, the compiler may
// not fuse or reorder (-ffp-contract=off), and the end of a row takes the same vector code as the rest.
// There are no lambdas here, because compilers disagree on whether they inherit the widened target.

// clang-format off
#include "common.h"
#include "lookahead.h"
#include "formats.h"
#include "pairs.h"
#include "coded.h"
#include "codings.h"
#include "integers.h"
#include "block_scales.h"
#include "blocks.h"
#include "choosing.h"
#include "packing.h"
#include "coded_packing.h"
#include "product.h"
#include "linear.h"
#include "rowwise.h"
#include "experts.h"
#include "elementwise.h"
#include "cache.h"
#include "int8_cache.h"
#include "caching.h"
#include "sights.h"
#include "attention.h"
#include "recurrence.h"
#include "sampling.h"
#include "stream.h"
// clang-format on

#define HWSPEC_KERNELS(name)                                                                                       \
    {name, kTuning.codes_weights, matrix_bytes, pack, pack_coded, repack, embed, linear, norm, activation, experts, \
     add_gated, add, sigmoid_gate, multiply, softcap, rotate_and_cache, attention, recurrence, cutoff, sample, stream}
