// Which entries a query sees, and the softmax over them.

// The entries that one token sees: all from `first` up to `gap`, then those up to `end` that its tree mask shows.
struct Sight {
    Index first, gap, end;
    const std::uint8_t* mask;
    Index mask_start;

    bool sees(Index entry) const { return !mask || entry < mask_start || mask[entry - mask_start]; }
};

inline Sight sight_of(const Window& window, Index sequence, Index token, Index sliding_window) {
    const Index length = window.context_lens[sequence], end = length - (window.query_starts[sequence + 1] - token) + 1;
    const std::uint8_t* mask = window.tree_mask ? window.tree_mask + token * window.tree_width : nullptr;
    Sight sight{0, end, end, mask, mask ? length - window.tree_width : length};
    const Index unmasked = std::clamp<Index>(sight.mask_start, 0, end);
    if (sliding_window) {
        Index wanted = sliding_window;
        for (sight.first = end; sight.first > unmasked && wanted > 0;) wanted -= sight.sees(--sight.first);
        sight.first = std::max<Index>(0, sight.first - wanted);
    }
    for (sight.gap = std::max(sight.first, unmasked); sight.gap < end && sight.sees(sight.gap);) ++sight.gap;
    return sight;
}

// For `Heads::causal` false: the token sees the window's later tokens too, as far ahead as back.
inline Sight block_sight_of(const Window& window, Index sequence, Index token, Index sliding_window) {
    const Index length = window.context_lens[sequence], own = length - (window.query_starts[sequence + 1] - token);
    const Index reach = sliding_window ? std::min(sliding_window, length) : length, end = std::min(own + reach, length);
    return {std::max<Index>(own - reach + 1, 0), end, end, nullptr, length};
}

// Replaces a row of scores, indexed by entry, with the visible entries' weights from `first` on. Returns their sum,
// and that of the sink if there is one.
inline float soften(float* scores, const Sight& sight, float scale, float softcap, const float* sink) {
    Index end = sight.gap;
    for (Index entry = sight.gap; entry < sight.end; ++entry)
        if (sight.sees(entry)) scores[end++] = scores[entry];
    if (softcap) {
        for (Index i = sight.first; i < end; i += kLanes)
            store(scores + i, capped(load(scores + i, end - i) * scale, softcap));
        scale = 1.0f;
    }
    store(scores + end, splat(-INFINITY));
    const float most = row_max(scores + sight.first, round_up(end - sight.first, kLanes));
    Floats sum = {};
    for (Index i = sight.first; i < end; i += kLanes) {
        const Floats weights = exp_nonpositive((load(scores + i) - most) * scale);
        store(scores + i, weights);
        sum += weights;
    }
    return lane_sum(sum) + (sink ? std::exp(*sink - most * scale) : 0.0f);
}
