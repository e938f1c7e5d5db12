// The choices that depend on the CPU and change only the speed. Each instruction set defines its `kTuning`.
#pragma once

#include "../kernels.h"

namespace hwspec {

struct Tuning {
    int streams;         // that a thread fetches weights on, at least: a power of two
    Index part_bytes;    // how much of a span each stream covers, where a panel has several
    Index near_bytes;    // how far ahead all panels together fetch, where each is one stream
    bool fetches_to_l1;  // or only as far as L2
    int unrolled_steps;  // of a chunk of integers. Unrolling makes its fetches cheaper, and takes long to compile.
    // The most tokens for which int8 and int4, and a checkpoint's blocks, take two panels at once.
    int two_panel_integer_rows, two_panel_block_rows;
    bool codes_weights;  // whether bfloat16 weights take 12 bits unless the user says otherwise
};

}  // namespace hwspec
