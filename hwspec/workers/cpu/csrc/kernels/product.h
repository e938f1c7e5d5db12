// One register tile of the matrix product.

// What a product prefetches. A position moves on by `per_chunk`, and the streams lie `apart` from there on.
struct Lookahead {
    static constexpr Index kNear = kLanes == 16 ? 8192 : 2048, kSpan = 32768;
    std::uintptr_t position;
    Index per_chunk, apart, step;
    std::uintptr_t fold;  // in these low bits of the position, the streams move at half its pace

    // For several panels: each a little way on.
    static Lookahead several(const char* weights, Index chunk_bytes, Index apart, Index panels) {
        return {std::uintptr_t(weights) + kNear / panels, chunk_bytes, apart, kLine, 0};
    }

    // For one panel: the next span of memory, as its two halves.
    static Lookahead single(const char* weights, Index chunk_bytes) {
        return {std::uintptr_t(weights) + kSpan, chunk_bytes, kSpan / 2, kLine, kSpan - 1};
    }

    // For one of several tiles: its share of both halves of a later run of chunks.
    static Lookahead shared(const char* later, Index chunk_bytes, Index chunks, Index tile, Index tiles) {
        const Index share = ceil_div(chunk_bytes / 2, tiles), apart = chunks * chunk_bytes / 2;
        return {std::uintptr_t(later) + tile * share * chunks, share, apart, ceil_div(kLine, tiles), 0};
    }

    HWSPEC_INLINE Prefetcher next_chunk() {
        const Prefetcher prefetcher{position - (position & fold) / 2, apart, step};
        position += per_chunk;
        return prefetcher;
    }
};

// One register tile: some tokens times up to four panels, over some chunks.
struct Product {
    const char* weights;
    Index chunks;
    const char* staged;  // [chunks][rows] staged chunks
    const float* start;  // what the sums start from
    Index start_stride;
    float* out;
    Index out_stride;
    Lookahead ahead;
    Index second_weights, second_start, second_out;  // how far on these are for each further panel
};

template <class W, int Rows, int Panels>
__attribute__((noinline)) void multiply(const Product& product) {
    Floats sums[Rows][2 * Panels];
    HWSPEC_UNROLL
    for (int r = 0; r < Rows; ++r) {
        HWSPEC_UNROLL
        for (int v = 0; v < 2 * Panels; ++v)
            sums[r][v] = load(product.start + r * product.start_stride + v / 2 * product.second_start + v % 2 * kLanes);
    }
    const char *weights = product.weights, *staged = product.staged;
    Lookahead ahead = product.ahead;
    for (Index chunk = 0; chunk < product.chunks; chunk += W::kBlockChunks) {
        HWSPEC_NO_UNROLL
        for (int place = 0; place < W::kBlockChunks; ++place, staged += Rows * W::kInputBytes)
            W::template accumulate<Rows, Panels>(sums, weights, place, product.second_weights, staged,
                                                 ahead.next_chunk());
        weights += W::kBlockChunks * W::kWeightBytes;
    }
    float* const out = product.out;
    const Index stride = product.out_stride, second = product.second_out;
    HWSPEC_UNROLL
    for (int r = 0; r < Rows; ++r) {
        HWSPEC_UNROLL
        for (int v = 0; v < 2 * Panels; ++v) store(out + r * stride + v / 2 * second + v % 2 * kLanes, sums[r][v]);
    }
}

template <class W, int Rows = W::kRows, int Panels = 1>
void multiply_rows(int rows, const Product& product) {
    if (rows == Rows) return multiply<W, Rows, Panels>(product);
    if constexpr (Rows > 1) multiply_rows<W, Rows - 1, Panels>(rows, product);
}
