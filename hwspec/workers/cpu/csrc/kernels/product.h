// One register tile of the matrix product.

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
    Decoder decoders[4];                             // one for each panel, if they are coded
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
    Decoder decoders[Panels];
    HWSPEC_UNROLL
    for (int p = 0; p < Panels; ++p) decoders[p] = product.decoders[p];
    const Index second_weights = product.second_weights;
    for (Index chunk = 0; chunk < product.chunks; chunk += W::kBlockChunks) {
        HWSPEC_NO_UNROLL
        for (int place = 0; place < W::kBlockChunks; ++place, staged += Rows * W::kInputBytes) {
            if constexpr (kIsCoded<W>)
                W::template accumulate<Rows, Panels>(sums, weights, decoders, second_weights, staged,
                                                     ahead.next_chunk());
            else
                W::template accumulate<Rows, Panels>(sums, weights, place, second_weights, staged, ahead.next_chunk());
        }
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
