// The matrix product. Each output is its bias plus its products in input order, however the work is cut up.

constexpr Index kBlockChunks = 32;  // this much of a tile of tokens stays in L1 while panels pass over it
constexpr Index kBlockPanels = 8;   // this many panels of that depth stay in L2 while tiles pass over them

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
    for (Index chunk = 0; chunk < product.chunks; ++chunk) {
        W::template accumulate<Rows, Panels>(sums, weights, product.second_weights, staged, ahead.next_chunk());
        weights += W::kWeightBytes;
        staged += Rows * W::kInputBytes;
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

// Copies tokens into [tile][chunk][row] order, so that a tile reads them as one stream whatever the row stride.
template <class W>
struct Stage {
    const float* x;
    Index inputs, chunks;
    Tiling tiles;
    char* staged;

    void run(Index tile, int) const {
        const Index first = tiles.start(tile), rows = tiles.size(tile);
        char* to = staged + first * chunks * W::kInputBytes;
        for (Index input = 0; input < inputs; input += kChunk)
            for (Index r = 0; r < rows; ++r, to += W::kInputBytes)
                W::stage(x + (first + r) * inputs + input, inputs - input, to);
    }
};

template <class W>
struct Linear {
    const Matrix& matrix;
    Tiling tiles;
    Index chunks, panels, task_panels;
    const char* staged;
    float* out;

    static void call(int threads, const float* x, Index tokens, const Matrix& matrix, float* out) {
        const Tiling tiles(tokens, W::kRows);
        const Index chunks = ceil_div(matrix.inputs, kChunk), panels = ceil_div(matrix.outputs, kPanel);
        char* staged = static_cast<char*>(scratch(tokens * chunks * W::kInputBytes));
        const Stage<W> stage{x, matrix.inputs, chunks, tiles, staged};
        launch(threads_for(tokens * matrix.inputs, threads), tiles.count, stage);

        // Tasks stay small beside a thread's share, because the others idle while the last one finishes.
        Index task_panels = std::clamp<Index>(panels / (16 * threads), 1, kBlockPanels);
        // Several panels give more streams from memory, and more sums to hide the latency of a multiply-add.
        if (tiles.count == 1)
            task_panels = tokens == 1 && panels >= 64 * threads ? 4 : tokens <= W::kTwoPanelRows ? 2 : 1;
        threads = threads_for(tokens * matrix.inputs * panels, threads);
        launch(threads, ceil_div(panels, task_panels), Linear{matrix, tiles, chunks, panels, task_panels, staged, out});
    }

    void run(Index task, int) const {
        if (tiles.count == 1) return run_streamed(task);
        const Index first = task * task_panels, end = std::min(panels, first + task_panels);
        for (Index chunk = 0; chunk < chunks; chunk += kBlockChunks) run_block(first, end, chunk);
    }

    // With one tile each weight is used once, and memory sets the pace. A task's panels come from equal parts of the
    // matrix, so that their streams run on unbroken into the next task.
    void run_streamed(Index first) const {
        const Index apart = ceil_div(panels, task_panels);
        if (task_panels > 1 && (first + (task_panels - 1) * apart + 1) * kPanel <= matrix.outputs) {
            Product product = locate(first, 0, chunks, 0, tiles.rows);
            product.second_weights = apart * chunks * W::kWeightBytes;
            product.ahead = Lookahead::several(product.weights, W::kWeightBytes, product.second_weights, task_panels);
            product.second_out = apart * kPanel;
            product.second_start = matrix.bias ? product.second_out : 0;
            if (task_panels == 4) return multiply<W, 1, 4>(product);
            return multiply_rows<W, W::kTwoPanelRows, 2>(int(tiles.rows), product);
        }
        for (Index panel = first; panel < panels; panel += apart)
            finish(locate(panel, 0, chunks, 0, tiles.rows), panel, int(tiles.rows));
    }

    // Every tile passes over this block, and fetches its share of the next, so that memory is never idle or awaited.
    void run_block(Index first, Index end, Index chunk) const {
        const Index depth = std::min(kBlockChunks, chunks - chunk);
        const Index to_next = (chunk + depth < chunks ? depth : task_panels * chunks - chunk) * W::kWeightBytes;
        for (Index tile = 0; tile < tiles.count; ++tile) {
            const Index token = tiles.start(tile);
            const int rows = tiles.size(tile);
            for (Index panel = first; panel < end; ++panel) {
                Product product = locate(panel, chunk, depth, token, rows);
                product.ahead = Lookahead::shared(product.weights + to_next, W::kWeightBytes, depth, tile, tiles.count);
                finish(product, panel, rows);
            }
        }
    }

    HWSPEC_INLINE Product locate(Index panel, Index chunk, Index depth, Index token, Index rows) const {
        static constexpr float zeros[kPanel] = {};
        Product product = {};
        product.weights = matrix.data + (panel * chunks + chunk) * W::kWeightBytes;
        product.chunks = depth;
        product.staged = staged + (token * chunks + chunk * rows) * W::kInputBytes;
        product.out = out + token * matrix.outputs + panel * kPanel;
        product.out_stride = matrix.outputs;
        product.start = chunk > 0 ? product.out : matrix.bias ? matrix.bias + panel * kPanel : zeros;
        product.start_stride = chunk > 0 ? matrix.outputs : 0;
        product.ahead = Lookahead::single(product.weights, W::kWeightBytes);
        return product;
    }

    HWSPEC_INLINE void finish(const Product& product, Index panel, int rows) const {
        const Index width = matrix.outputs - panel * kPanel;
        if (width >= kPanel) return multiply_rows<W>(rows, product);
        finish_narrow(product, width, rows);
    }

    // The last panel may be wider than what is left of a row.
    static void finish_narrow(const Product& product, Index width, int rows) {
        float sums[W::kRows][kPanel] = {};
        Product padded = product;
        padded.start = padded.out = sums[0];
        padded.start_stride = padded.out_stride = kPanel;
        const Index bytes = width * sizeof(float);
        for (int r = 0; r < rows; ++r) std::memcpy(sums[r], product.start + r * product.start_stride, bytes);
        multiply_rows<W>(rows, padded);
        for (int r = 0; r < rows; ++r) std::memcpy(product.out + r * product.out_stride, sums[r], bytes);
    }
};

void linear(int threads, const float* x, Index tokens, const Matrix& matrix, float* out) {
    with_format<Linear>(matrix.format, threads, x, tokens, matrix, out);
}
