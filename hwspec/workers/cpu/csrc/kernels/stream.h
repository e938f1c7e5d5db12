// A read with next to no arithmetic, to measure memory bandwidth.

struct Stream {
    static constexpr Index kTaskBytes = 1 << 20;
    const char* data;
    int streams;
    Index prefetch_distance;
    std::atomic<std::uint32_t>& seen;

    template <int Streams>
    Words read_all(const char* from) const {
        constexpr Index kLength = kTaskBytes / Streams;
        Words bits[Streams] = {};
        for (const char* end = from + kLength; from < end; from += kLine) {
            HWSPEC_UNROLL
            for (int s = 0; s < Streams; ++s) {
                if (prefetch_distance) prefetch(from + s * kLength + prefetch_distance);
                for (Index i = 0; i < kLine; i += sizeof(Words)) bits[s] |= read<Words>(from + s * kLength + i);
            }
        }
        for (int s = 1; s < Streams; ++s) bits[0] |= bits[s];
        return bits[0];
    }

    void run(Index task, int) const {
        const char* from = data + task * kTaskBytes;
        const Words bits = streams == 1 ? read_all<1>(from) : streams == 2 ? read_all<2>(from) : read_all<4>(from);
        std::uint32_t word = 0;
        for (int lane = 0; lane < kLanes; ++lane) word |= bits[lane];
        seen |= word;
    }
};

std::uint32_t stream(int threads, const char* data, Index bytes, int streams, Index prefetch_distance) {
    std::atomic<std::uint32_t> seen{0};
    launch(threads, bytes / Stream::kTaskBytes, Stream{data, streams, prefetch_distance, seen});
    return seen;
}
