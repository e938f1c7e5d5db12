// Making a coded matrix. coded.h describes the format.

// Decoding stops for each rare weight, so a matrix with more than one in so many keeps its 16 bits.
constexpr Index kWeightsForEachRare = 256;

// One chunk of one panel in 16 bits, with each step's bytes sorted as `Decoder` has them before it zips them.
struct SplitChunk {
    WideBytes low[kSteps][2], high[kSteps][2];

    SplitChunk(const Source& source, Index panel, Index chunk) {
        float values[kChunk * kPanel];
        WideBytes words[kSteps][2][2];
        source.read(panel, chunk, values);
        BFloat16Format::pack(values, reinterpret_cast<char*>(words));
        for (int step = 0; step < kSteps; ++step) {
            for (int i = 0; i < 2; ++i) {
                low[step][i] = words[step][i][0];
                high[step][i] = words[step][i][1];
                unzip(low[step][i], high[step][i]);
            }
        }
    }
};

// Fills `table` with the commonest high bytes, in a sample that is spread over the matrix.
inline void choose_table(const Source& source, Index panels, Index chunks, char* table) {
    const Index samples = std::min<Index>(panels * chunks, 65536 / (kChunk * kPanel));
    Index counts[256] = {};
    for (Index i = 0; i < samples; ++i) {
        const SplitChunk chunk(source, i * panels / samples, i % chunks);
        const auto* bytes = reinterpret_cast<const std::uint8_t*>(chunk.high);
        for (std::size_t j = 0; j < sizeof chunk.high; ++j) ++counts[bytes[j]];
    }
    // The sample may miss the last panel, and with it the zeros that pad a small matrix.
    counts[0] += samples * kChunk * (panels * kPanel - source.matrix.outputs) / panels;
    for (int code = 0; code < kCodes; ++code) {
        Index* const commonest = std::max_element(counts, counts + 256);
        for (Index i = code; i < kLine; i += kCodes) table[i] = char(commonest - counts);
        *commonest = -1;
    }
}

// Codes the panels, and lists each one's rare weights.
struct CodePanels {
    const Source& source;
    Index chunks;
    const char* table;
    std::vector<Rare>* lists;  // [panels]
    std::atomic<Index>& room;  // for more rare weights; once it is below zero, the work stops

    void run(Index panel, int) const {
        char* to = source.matrix.data + panel * chunks * CodedFormat::kWeightBytes;
        for (Index chunk = 0; chunk < chunks && Index(lists[panel].size()) <= room; ++chunk) {
            const SplitChunk split(source, panel, chunk);
            for (int step = 0; step < kSteps; ++step, to += CodedFormat::kStepBytes) {
                Words codes = {};
                for (int i = 0; i < 2; ++i) {
                    write(to + i * sizeof(Words), split.low[step][i]);
                    codes |= codes_of(split.high[step][i], chunk * kSteps + step, i, lists[panel]) << 4 * i;
                }
                write(to + 2 * sizeof(Words), codes);
            }
        }
        room -= Index(lists[panel].size());
    }

    // For one of a step's two vectors of high bytes. A rare one gets any code.
    HWSPEC_INLINE Words codes_of(WideBytes high, Index step, int vector, std::vector<Rare>& list) const {
        WideBytes codes = {};
        HWSPEC_UNROLL
        for (int code = 1; code < kCodes; ++code)
            codes = high == std::uint8_t(table[code]) ? WideBytes{} + std::uint8_t(code) : codes;
        const Words decoded = look_up(read<Words>(table), Words(codes));
        if (!any(decoded != Words(high))) return Words(codes);
        for (int i = 0; i < 4 * kLanes; ++i)
            if (WideBytes(decoded)[i] != high[i])
                list.push_back({std::uint16_t(step), std::uint8_t(vector * 4 * kLanes + i), high[i]});
        return Words(codes);
    }
};

Index pack_coded(int threads, const void* const* rows, Type type, const Matrix& matrix) {
    const Index panels = ceil_div(matrix.outputs, kPanel), chunks = ceil_div(matrix.inputs, kChunk);
    const Index weights = panels * chunks * kChunk * kPanel;
    if (chunks * kSteps > Rare::kEnd) return 0;
    const Source source{rows, type, matrix};
    const CodeBook book = CodedFormat::book_of(matrix);
    choose_table(source, panels, chunks, book.table);

    std::vector<std::vector<Rare>> lists(panels);
    std::atomic<Index> room{std::min<Index>(weights / kWeightsForEachRare, INT32_MAX)};
    launch(threads_for(weights, threads), panels, CodePanels{source, chunks, book.table, lists.data(), room});
    if (room < 0) return 0;

    Rare* next = book.rares;
    for (Index panel = 0; panel < panels; ++panel) {
        book.starts[panel] = std::uint32_t(next - book.rares);
        next = std::copy(lists[panel].begin(), lists[panel].end(), next);
        *next++ = {Rare::kEnd, 0, 0};
    }
    return reinterpret_cast<char*>(next) - matrix.data;
}
