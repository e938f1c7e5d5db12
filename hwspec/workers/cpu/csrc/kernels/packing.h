// Weights into panels, and rows back out of them for the embedding.

template <class W>
struct PanelBytes {
    static Index call(Index inputs) { return ceil_div(inputs, kChunk) * W::kWeightBytes; }
};

Index matrix_bytes(Format format, Index outputs, Index inputs) {
    return ceil_div(outputs, kPanel) * with_format<PanelBytes>(format, inputs);
}

// Swaps the lanes of `low` whose number has this bit with the lanes of `high` whose number does not.
template <int Bit, int... Lane>
HWSPEC_INLINE void exchange(Floats& low, Floats& high, std::integer_sequence<int, Lane...>) {
    const Floats old = low;
    low = HWSPEC_SHUFFLE(Ints, old, high, (Lane & Bit ? kLanes + Lane - Bit : Lane)...);
    high = HWSPEC_SHUFFLE(Ints, old, high, (Lane & Bit ? kLanes + Lane : Lane + Bit)...);
}

template <int Bit = 1>
HWSPEC_INLINE void transpose(Floats (&square)[kLanes]) {
    HWSPEC_UNROLL
    for (int i = 0; i < kLanes; ++i)
        if (!(i & Bit)) exchange<Bit>(square[i], square[i | Bit], std::make_integer_sequence<int, kLanes>());
    if constexpr (2 * Bit < kLanes) transpose<2 * Bit>(square);
}

// One chunk of one panel of a weight, as [kChunk][kPanel] floats.
template <class T>
__attribute__((noinline)) void read_chunk(const void* const* rows, const Matrix& matrix, Index output, Index input,
                                          float* values) {
    float lines[kPanel][kChunk];
    for (int j = 0; j < kPanel; ++j) {
        const Index count = output + j < matrix.outputs ? matrix.inputs - input : 0;
        const T* row = static_cast<const T*>(rows[count ? output + j : 0]) + input;
        __builtin_prefetch(row + 8 * kChunk);
        HWSPEC_UNROLL
        for (int k = 0; k < kChunk; k += kLanes) store(lines[j] + k, load(row + k, count - k));
    }
    for (int j = 0; j < kPanel; j += kLanes) {
        for (int k = 0; k < kChunk; k += kLanes) {
            Floats square[kLanes];
            HWSPEC_UNROLL
            for (int i = 0; i < kLanes; ++i) square[i] = load(lines[j + i] + k);
            transpose(square);
            HWSPEC_UNROLL
            for (int i = 0; i < kLanes; ++i) store(values + (k + i) * kPanel + j, square[i]);
        }
    }
}

// The floats that a matrix is made from.
struct Source {
    const void* const* rows;
    Type type;
    const Matrix& matrix;

    void read(Index panel, Index chunk, float* values) const {
        if (type == Type::float32) read_chunk<float>(rows, matrix, panel * kPanel, chunk * kChunk, values);
        if (type == Type::bfloat16) read_chunk<BFloat16>(rows, matrix, panel * kPanel, chunk * kChunk, values);
        if (type == Type::float16) read_chunk<Float16>(rows, matrix, panel * kPanel, chunk * kChunk, values);
    }
};

template <class W>
struct Pack : Source {
    static void call(int threads, const Source& source) {
        threads = threads_for(source.matrix.outputs * source.matrix.inputs, threads);
        launch(threads, ceil_div(source.matrix.outputs, kPanel), Pack{source});
    }

    void run(Index panel, int) const {
        char* to = matrix.data + panel * PanelBytes<W>::call(matrix.inputs);
        for (Index chunk = 0; chunk * kChunk < matrix.inputs; ++chunk, to += W::kWeightBytes) {
            float values[kChunk * kPanel];
            read(panel, chunk, values);
            W::pack(values, to);
        }
    }
};

void pack(int threads, const void* const* rows, Type type, const Matrix& matrix) {
    with_own_format<Pack>(matrix.format, threads, Source{rows, type, matrix});
}

template <class W>
struct Repack {
    const Stored& stored;
    const Matrix& matrix;

    static void call(int threads, const Stored& stored, const Matrix& matrix) {
        threads = threads_for(matrix.outputs * matrix.inputs, threads);
        launch(threads, ceil_div(matrix.outputs, kPanel), Repack{stored, matrix});
    }

    void run(Index panel, int) const {
        const int width = int(std::min<Index>(kPanel, matrix.outputs - panel * kPanel));
        char* to = matrix.data + panel * PanelBytes<W>::call(matrix.inputs);
        for (Index block = 0; block < matrix.inputs / (W::kBlockChunks * kChunk); ++block)
            W::repack(stored, matrix.inputs, panel * kPanel, width, block,
                      to + block * W::kBlockChunks * W::kWeightBytes);
    }
};

void repack(int threads, const Stored& stored, const Matrix& matrix) {
    with_block_format<Repack>(matrix.format, threads, stored, matrix);
}

template <class W>
struct Embed {
    const Matrix& table;
    const Index* token_ids;
    float* out;

    static void call(int threads, const Matrix& table, const Window& window, float* out) {
        launch(threads_for(window.tokens * table.inputs, threads), window.tokens, Embed{table, window.token_ids, out});
    }

    void run(Index token, int) const {
        const Index id = token_ids[token];
        const char* panel = table.data + id / kPanel * PanelBytes<W>::call(table.inputs);
        [[maybe_unused]] Decoder decoder = kIsCoded<W> ? CodedFormat::decoder_at(table, id / kPanel) : Decoder{};
        for (Index chunk = 0; chunk * kChunk < table.inputs; ++chunk) {
            float values[kChunk * kPanel];
            const int place = chunk % W::kBlockChunks;
            const char* block = panel + (chunk - place) * W::kWeightBytes;
            alignas(kLine) char decoded[BFloat16Format::kWeightBytes];
            if constexpr (kIsCoded<W>) W::decode(decoder, block, 1, decoded);
            W::unpack(kIsCoded<W> ? decoded : block, place, values);
            for (Index k = 0, column = chunk * kChunk; k < kChunk && column < table.inputs; ++k, ++column)
                out[token * table.inputs + (table.order ? table.order[column] : column)] =
                    values[k * kPanel + id % kPanel];
        }
    }
};

void embed(int threads, const Matrix& table, const Window& window, float* out) {
    with_format<Embed>(table.format, threads, table, window, out);
}
