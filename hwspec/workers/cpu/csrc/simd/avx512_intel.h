// The tuning of the AVX-512 forms that Intel's cores use.

// Measured on Intel Ice Lake: eight streams read a seventh faster than two, and fetching to L1 adds a tenth.
constexpr Tuning kTuning{
    /* streams */ 8,
    /* part_bytes */ 4096,
    /* near_bytes */ 8192,
    /* fetches_to_l1 */ true,
    /* unrolled_steps */ 8,
    /* two_panel_integer_rows */ 8,
    /* two_panel_block_rows */ 4,
    /* codes_weights */ true,
};
