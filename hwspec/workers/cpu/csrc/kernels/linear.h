// The matrix product. Each output is its bias plus its products in input order, however the work is cut up.

constexpr Index kSlabChunks = 32;  // this much of a tile of tokens stays in L1 while panels pass over it
constexpr Index kSlabPanels = 8;   // this many panels of that depth stay in L2 while tiles pass over them
// So few tiles do not pay for moving a whole slab of decoded weights through the caches, and take one panel at a time.
constexpr Index kFewTiles = 3;

// Some tokens times the rows of a matrix that are in one format. Several of these share the threads at once.
struct Multiplication {
    Matrix matrix;
    const float* x;
    const Index* rows;  // of `x`, one for each token; null for its first rows
    Index tokens;
    float* out;
    Index out_stride;

    // The format's plan for it.
    Tiling tiles{0, 1};
    Index chunks = 0, panels = 0, task_panels = 0, staged_bytes = 0;
    void (*stage_tile)(const Multiplication&, Index tile) = nullptr;
    void (*run_task)(const Multiplication&, Index task) = nullptr;

    // Its place among the others.
    char* staged = nullptr;
    Index first_tile = 0, first_task = 0;

    bool stages_like(const Multiplication& other) const {
        const bool same_form = matrix.format == other.matrix.format && matrix.order == other.matrix.order;
        if (!same_form || x != other.x || tokens != other.tokens) return false;
        return rows == other.rows || std::equal(rows, rows + tokens, other.rows);
    }
};

template <class W>
struct Linear : Multiplication {
    // `all_panels` counts those of the multiplications beside this one too.
    static void call(Multiplication* job, int threads, Index all_panels) {
        job->tiles = Tiling(job->tokens, W::kRows);
        job->chunks = ceil_div(job->matrix.inputs, kChunk);
        job->panels = ceil_div(job->matrix.outputs, kPanel);
        job->staged_bytes = round_up(job->tokens * job->chunks * W::kInputBytes, kLine);
        job->task_panels = job->tiles.count == 1 ? panels_at_once(job->tokens, threads, all_panels)
                                                 : panels_in_slab(job->tiles.count, threads, all_panels);
        job->stage_tile = stage;
        job->run_task = run_task_of;
    }

    // Several panels give more streams from memory, and more sums to hide the latency of a multiply-add.
    static Index panels_at_once(Index tokens, int threads, Index all_panels) {
        if (tokens == 1 && all_panels >= 64 * threads) return 4;
        // In a small matrix, one pair more for some threads would leave the others idle for much of the time.
        const bool shares_evenly = all_panels >= 32 * threads || all_panels % (2 * threads) == 0;
        return tokens <= W::kTwoPanelRows && shares_evenly ? 2 : 1;
    }

    // Tasks stay small beside a thread's share, because the others idle while the last one finishes.
    static Index panels_in_slab(Index tiles, int threads, Index all_panels) {
        if (kIsCoded<W> && tiles <= kFewTiles) return 1;
        return std::clamp<Index>(all_panels / (16 * threads), 1, kSlabPanels);
    }

    // Copies tokens into [tile][chunk][row] order, so that a tile reads them as one stream whatever the row stride.
    static void stage(const Multiplication& job, Index tile) {
        const Index first = job.tiles.start(tile), count = job.tiles.size(tile), inputs = job.matrix.inputs;
        const std::int32_t* const order = job.matrix.order;
        for (Index token = first; token < first + count; ++token) {
            const float* row = job.x + (job.rows ? job.rows[token] : token) * inputs;
            char* to = job.staged + (first * job.chunks + token - first) * W::kInputBytes;
            for (Index input = 0; input < inputs; input += kChunk, to += count * W::kInputBytes) {
                float reordered[kChunk];
                for (int k = 0; order && k < kChunk; ++k) reordered[k] = row[order[input + k]];
                W::stage(order ? reordered : row + input, inputs - input, to);
            }
        }
    }

    static void run_task_of(const Multiplication& job, Index task) { Linear{job}.run(task); }

    void run(Index task) const {
        if (tiles.count == 1) return run_streamed(task);
        const Index first = task * task_panels, end = std::min(panels, first + task_panels);
        Decoder decoders[kSlabPanels] = {};
        for (Index panel = first; kIsCoded<W> && panel < end; ++panel)
            decoders[panel - first] = CodedFormat::decoder_at(matrix, panel);
        for (Index chunk = 0; chunk < chunks; chunk += kSlabChunks) run_slab(first, end, chunk, decoders);
    }

    // With one tile each weight is used once, and memory sets the pace. A task's panels come from equal parts of the
    // matrix, so that their streams run on unbroken into the next task.
    void run_streamed(Index first) const {
        const Index apart = ceil_div(panels, task_panels);
        if (task_panels > 1 && (first + (task_panels - 1) * apart + 1) * kPanel <= matrix.outputs) {
            Product product = locate(first, 0, chunks, 0, tiles.rows);
            product.second_weights = apart * chunks * W::kWeightBytes;
            product.ahead = Lookahead::streamed(product.weights, W::kWeightBytes, task_panels, product.second_weights);
            product.second_out = apart * kPanel;
            product.second_start = matrix.bias ? product.second_out : 0;
            for (Index p = 0; kIsCoded<W> && p < task_panels; ++p)
                product.decoders[p] = CodedFormat::decoder_at(matrix, first + p * apart);
            if (task_panels == 4) return multiply<W, 1, 4>(product);
            return multiply_rows<W, W::kTwoPanelRows, 2>(int(tiles.rows), product);
        }
        for (Index panel = first; panel < panels; panel += apart) {
            Product product = locate(panel, 0, chunks, 0, tiles.rows);
            if (kIsCoded<W>) product.decoders[0] = CodedFormat::decoder_at(matrix, panel);
            finish<W>(product, panel, int(tiles.rows));
        }
    }

    // Every tile passes over this slab, and fetches its share of the next, so that memory is never idle or awaited.
    void run_slab(Index first, Index end, Index chunk, [[maybe_unused]] Decoder* decoders) const {
        const Index depth = std::min(kSlabChunks, chunks - chunk);
        const Index to_next = (chunk + depth < chunks ? depth : task_panels * chunks - chunk) * W::kWeightBytes;
        using Decoded = std::conditional_t<kIsCoded<W>, BFloat16Format, W>;
        constexpr Index kSlabBytes = kSlabChunks * Decoded::kWeightBytes;
        char* const decoded = kIsCoded<W> ? static_cast<char*>(task_scratch(task_panels * kSlabBytes)) : nullptr;
        for (Index tile = 0; tile < tiles.count; ++tile) {
            const Index token = tiles.start(tile);
            const int rows = tiles.size(tile);
            for (Index panel = first; panel < end; ++panel) {
                Product product = locate(panel, chunk, depth, token, rows);
                product.ahead = Lookahead::shared(product.weights + to_next, W::kWeightBytes, depth, tile, tiles.count);
                if constexpr (kIsCoded<W>) {
                    // The first tile decodes the weights for all of them.
                    char* own = decoded + (panel - first) * kSlabBytes;
                    if (tile == 0) W::decode(decoders[panel - first], product.weights, depth, own);
                    product.weights = own;
                }
                finish<Decoded>(product, panel, rows);
            }
        }
    }

    HWSPEC_INLINE Product locate(Index panel, Index chunk, Index depth, Index token, Index rows) const {
        static constexpr float zeros[kPanel] = {};
        Product product = {};
        product.weights = matrix.data + (panel * chunks + chunk) * W::kWeightBytes;
        product.chunks = depth;
        product.staged = staged + (token * chunks + chunk * rows) * W::kInputBytes;
        product.out = out + token * out_stride + panel * kPanel;
        product.out_stride = out_stride;
        product.start = chunk > 0 ? product.out : matrix.bias ? matrix.bias + panel * kPanel : zeros;
        product.start_stride = chunk > 0 ? out_stride : 0;
        product.ahead = Lookahead::streamed(product.weights, W::kWeightBytes, 1, 0);
        return product;
    }

    template <class Read>
    HWSPEC_INLINE void finish(const Product& product, Index panel, int rows) const {
        const Index width = matrix.outputs - panel * kPanel;
        if (width >= kPanel) return multiply_rows<Read>(rows, product);
        finish_narrow<Read>(product, width, rows);
    }

    // The last panel may be wider than what is left of a row.
    template <class Read>
    static void finish_narrow(const Product& product, Index width, int rows) {
        float sums[W::kRows][kPanel] = {};
        Product padded = product;
        padded.start = padded.out = sums[0];
        padded.start_stride = padded.out_stride = kPanel;
        const Index bytes = width * sizeof(float);
        for (int r = 0; r < rows; ++r) std::memcpy(sums[r], product.start + r * product.start_stride, bytes);
        multiply_rows<Read>(rows, padded);
        for (int r = 0; r < rows; ++r) std::memcpy(product.out + r * product.out_stride, sums[r], bytes);
    }
};

// Runs multiplications together: first all their staging, and then all their products.
class Multiplier {
public:
    void add(const Matrix& matrix, const float* x, const Index* rows, Index tokens, float* out) {
        const Index stride = matrix.all_outputs();
        for (const Matrix* part = &matrix; part; out += part->outputs, part = part->below)
            jobs_.push_back({*part, x, rows, tokens, out, stride});
    }

    void run(int threads) {
        Index all_panels = 0, products = 0;
        for (const Multiplication& job : jobs_) {
            all_panels += ceil_div(job.matrix.outputs, kPanel);
            products += job.tokens * job.matrix.inputs * ceil_div(job.matrix.outputs, kPanel);
        }
        Index bytes = 0, tasks = 0;
        for (Multiplication& job : jobs_) {
            with_format<Linear>(job.matrix.format, &job, threads, all_panels);
            bytes += job.staged_bytes;
            job.first_task = tasks;
            tasks += ceil_div(job.panels, job.task_panels);
        }
        stage(threads, static_cast<char*>(scratch(bytes)));
        launch(threads_for(products, threads), tasks,
               Tasks<&Multiplication::first_task, &Multiplication::run_task>{jobs_});
        jobs_.clear();
    }

private:
    // Hands each task to the last multiplication whose `First` is not above it.
    template <auto First, auto Run>
    struct Tasks {
        const std::vector<Multiplication>& jobs;

        static bool is_before(Index task, const Multiplication& job) { return task < job.*First; }

        void run(Index task, int) const {
            const Multiplication& job = std::upper_bound(jobs.begin(), jobs.end(), task, is_before)[-1];
            (job.*Run)(job, task - job.*First);
        }
    };

    // Of neighbours with the same tokens, the last stages them for all.
    void stage(int threads, char* memory) {
        Index tiles = 0, values = 0;
        for (std::size_t i = 0; i < jobs_.size(); ++i) {
            Multiplication& job = jobs_[i];
            job.staged = memory;
            job.first_tile = tiles;
            if (i + 1 < jobs_.size() && job.stages_like(jobs_[i + 1])) continue;
            memory += job.staged_bytes;
            tiles += job.tiles.count;
            values += job.tokens * job.matrix.inputs;
        }
        launch(threads_for(values, threads), tiles,
               Tasks<&Multiplication::first_tile, &Multiplication::stage_tile>{jobs_});
    }

    std::vector<Multiplication> jobs_;
};

void linear(int threads, const float* x, Index tokens, const Matrix& matrix, float* out) {
    Multiplier multiplier;
    multiplier.add(matrix, x, nullptr, tokens, out);
    multiplier.run(threads);
}
