// bfloat16 weights in 12 bits, with nothing lost.
//
// A weight's high byte has its sign and most of its exponent, and 16 values of it cover all but about one weight in
// 4,000. So it is stored as a four-bit code for a table of those. The others are rare: they stand in a list, and are
// put back before any product. Decoding gives the very bytes of `BFloat16Format`, and so the same results.
//
// A step's four vectors become three: two of low bytes, and one with the codes for both.

constexpr int kCodes = 16;

struct Rare {
    static constexpr unsigned kEnd = 0xFFFF;  // the step of the entry that ends each panel's list
    std::uint16_t step;                       // within the panel
    std::uint8_t place, high_byte;            // among the step's high bytes
};

// What follows a coded matrix's panels.
struct CodeBook {
    char* table;            // kCodes high bytes, repeated to fill a cache line
    std::uint32_t* starts;  // [panels] of each panel's list in `rares`
    Rare* rares;

    CodeBook(char* after_panels, Index panels)
        : table(after_panels),
          starts(reinterpret_cast<std::uint32_t*>(table + kLine)),
          rares(reinterpret_cast<Rare*>(starts + panels)) {}
};

template <int... Byte>
HWSPEC_INLINE WideBytes byte_numbers(std::integer_sequence<int, Byte...>) {
    return WideBytes{Byte...};
}

// Within each 16 bytes: the first or the second eight of `even` and of `odd`, by turns.
template <int Half, int... Byte>
HWSPEC_INLINE WideBytes zipped(WideBytes even, WideBytes odd, std::integer_sequence<int, Byte...>) {
    return HWSPEC_SHUFFLE(WideBytes, even, odd, (Byte / 16 * 16 + Half * 8 + Byte % 16 / 2 + Byte % 2 * 4 * kLanes)...);
}

constexpr std::make_integer_sequence<int, 4 * kLanes> kEveryByte;

HWSPEC_INLINE void zip(WideBytes& first, WideBytes& second) {
    const WideBytes even = first;
    first = zipped<0>(even, second, kEveryByte);
    second = zipped<1>(even, second, kEveryByte);
}

// A zip is a perfect shuffle of 32 bytes, and five of those restore the order.
HWSPEC_INLINE void unzip(WideBytes& first, WideBytes& second) {
    HWSPEC_UNROLL
    for (int i = 0; i < 4; ++i) zip(first, second);
}

// Reads one panel, a step at a time.
struct Decoder {
    const char* table;
    const Rare* rare;  // the next one
    unsigned step;

    HWSPEC_INLINE void decode(const char* from, WideBytes (&weights)[4]) {
        const Words codes = read<Words>(from + 2 * sizeof(Words)), known = read<Words>(table);
        weights[0] = read<WideBytes>(from);
        weights[1] = WideBytes(look_up(known, codes & 0x0F0F0F0F));
        weights[2] = read<WideBytes>(from + sizeof(Words));
        weights[3] = WideBytes(look_up(known, codes >> 4 & 0x0F0F0F0F));
        for (; __builtin_expect(rare->step == step, 0); ++rare) {
            const WideBytes place = WideBytes{} + rare->place, high = WideBytes{} + rare->high_byte;
            weights[1] = byte_numbers(kEveryByte) == place ? high : weights[1];
            weights[3] = byte_numbers(kEveryByte) + std::uint8_t(4 * kLanes) == place ? high : weights[3];
        }
        ++step;
        zip(weights[0], weights[1]);
        zip(weights[2], weights[3]);
    }
};

struct CodedFormat : BFloat16Format {
    static constexpr Index kWeightBytes = BFloat16Format::kWeightBytes * 3 / 4, kStepBytes = kWeightBytes / kSteps;

    static CodeBook book_of(const Matrix& matrix) {
        const Index panels = ceil_div(matrix.outputs, kPanel);
        return {matrix.data + panels * ceil_div(matrix.inputs, kChunk) * kWeightBytes, panels};
    }

    static Decoder decoder_at(const Matrix& matrix, Index panel) {
        const CodeBook book = book_of(matrix);
        const Rare* rares = book.rares + book.starts[panel];
        prefetch(reinterpret_cast<const char*>(rares) + 2 * kLine);  // for the next panel
        return {book.table, rares, 0};
    }

    // Writes the chunks as `BFloat16Format` has them, and moves `progress` past them.
    static void decode(Decoder& progress, const char* from, Index chunks, char* to) {
        Decoder decoder = progress;  // a copy can stay in registers
        for (const char* end = from + chunks * kWeightBytes; from < end; from += kStepBytes) {
            WideBytes weights[4];
            decoder.decode(from, weights);
            HWSPEC_UNROLL
            for (int v = 0; v < 4; ++v, to += sizeof(WideBytes)) write(to, weights[v]);
        }
        progress = decoder;
    }

    template <int Rows, int Panels>
    static HWSPEC_INLINE void accumulate(Floats (&sums)[Rows][2 * Panels], const char* chunk,
                                         Decoder (&decoders)[Panels], Index second_panel, const char* staged,
                                         Prefetcher ahead) {
        HWSPEC_NO_UNROLL
        for (int step = 0; step < kSteps; ++step, chunk += kStepBytes, staged += kInputBytes / kSteps) {
            HWSPEC_UNROLL
            for (int p = 0; p < Panels; ++p) {
                WideBytes weights[4];
                ahead.fetch_all<kWeightBytes, Panels>(p);
                decoders[p].decode(chunk + p * second_panel, weights);
                add_step<Rows, Panels>(sums, p, weights, staged);
            }
            ahead.next_step<kWeightBytes, Panels>();
        }
    }
};

template <class W>
constexpr bool kIsCoded = std::is_same_v<W, CodedFormat>;
