// Number types, vector maths and task launching for all kernels.

constexpr Index kLine = 64;  // bytes in a cache line
// The outputs of a panel and the inputs of a chunk, which formats.h describes. A step is four inputs.
constexpr int kPanel = 2 * kLanes, kChunk = 32, kSteps = kChunk / 4;

// For data that comes from memory.
HWSPEC_INLINE void prefetch(const void* address) {
    enum { kLocality = kTuning.fetches_to_l1 ? 3 : 2 };  // The builtin needs a constant even without optimization.
    __builtin_prefetch(address, 0, kLocality);
}

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

enum class BFloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};

// The nearest bfloat16, in the low half of each word. A value that is one already keeps its bits, even a NaN.
HWSPEC_INLINE Words to_bfloat16(Floats v) {
    const Words bits = Words(v);
    const Words nan = (bits & 0xFFFF) == 0 ? bits : bits | 0x400000;
    return (v == v ? bits + 0x7FFF + (bits >> 16 & 1) : nan) >> 16;
}

// The next bfloat16 from a positive number up. Rounding a scale so before its use keeps that error out of the integers.
HWSPEC_INLINE Floats up_to_bfloat16(Floats v) { return Floats((Words(v) + 0xFFFF) & 0xFFFF0000); }

HWSPEC_INLINE Bytes low_bytes(Words v) {
    return __builtin_convertvector(__builtin_convertvector(v & 0xFF, Shorts), Bytes);
}

HWSPEC_INLINE Floats load(const float* from) { return read<Floats>(from); }
HWSPEC_INLINE Floats load(const BFloat16* from) { return Floats(load_high_shorts(from)); }
HWSPEC_INLINE Floats load(const std::int8_t* from) { return __builtin_convertvector(load_bytes(from), Floats); }
HWSPEC_INLINE Floats load(const Float16* from) { return load_halves(from); }
HWSPEC_INLINE void store(float* to, Floats v) { write(to, v); }
HWSPEC_INLINE void store(BFloat16* to, Floats v) { write(to, __builtin_convertvector(to_bfloat16(v), Shorts)); }
HWSPEC_INLINE void store(Float16* to, Floats v) { store_halves(to, v); }

// For the end of a row: only the first `count` lanes touch memory, and the rest load as zero.
template <class T>
HWSPEC_INLINE Floats load(const T* from, Index count) {
    if (__builtin_expect(count >= kLanes, 1)) return load(from);
    T lanes[kLanes] = {};
    if (count > 0) std::memcpy(lanes, from, count * sizeof(T));
    return load(lanes);
}

template <class T>
HWSPEC_INLINE void store(T* to, Floats v, Index count) {
    if (__builtin_expect(count >= kLanes, 1)) return store(to, v);
    T lanes[kLanes];
    store(lanes, v);
    if (count > 0) std::memcpy(to, lanes, count * sizeof(T));
}

HWSPEC_INLINE Ints lane_numbers() {
    static constexpr std::int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return read<Ints>(numbers);
}

HWSPEC_INLINE Floats load_padded(const float* from, Index count, float padding) {
    if (__builtin_expect(count >= kLanes, 1)) return load(from);
    return lane_numbers() < std::int32_t(count) ? load(from, count) : splat(padding);
}

// NaN in `b` is ignored.
HWSPEC_INLINE Floats larger(Floats a, Floats b) { return b > a ? b : a; }
HWSPEC_INLINE Floats magnitude(Floats v) { return Floats(Words(v) & 0x7FFFFFFF); }

HWSPEC_INLINE float lane_sum(Floats v) {
    float sum = v[0];
    for (int i = 1; i < kLanes; ++i) sum += v[i];
    return sum;
}

HWSPEC_INLINE float lane_max(Floats v) {
    float most = v[0];
    for (int i = 1; i < kLanes; ++i) most = v[i] > most ? v[i] : most;
    return most;
}

inline float row_max(const float* row, Index count) {
    Floats most = splat(-INFINITY);
    for (Index i = 0; i < count; i += kLanes) most = larger(most, load_padded(row + i, count - i, -INFINITY));
    return lane_max(most);
}

// Adding this to a small float leaves the nearest integer in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;

// e^x for x <= 0, to float precision. It keeps NaN, and gives zero well before subnormals, which are slow to multiply.
HWSPEC_INLINE Floats exp_nonpositive(Floats x) {
    const Floats rounded = mul_add(x, splat(1.44269504f), splat(kRounder));
    const Floats n = rounded - kRounder;
    // ln 2 comes in two parts, so that the first product is exact.
    const Floats r = mul_add(n, splat(2.12194440e-4f), mul_add(n, splat(-0.693359375f), x));
    Floats series = splat(1.0f / 5040);
    static constexpr float taylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    HWSPEC_UNROLL
    for (int i = 0; i < 7; ++i) series = mul_add(series, r, splat(taylor[i]));
    const Floats power = Floats((Words(rounded) + 127) << 23);
    return x < -70.0f ? Floats{} : series * power;
}

// cap * tanh(x / cap). It keeps NaN.
HWSPEC_INLINE Floats capped(Floats x, float cap) {
    const Floats t = x / cap, square = t * t, decay = exp_nonpositive(-2.0f * magnitude(t));
    const Floats far = (1.0f - decay) / (1.0f + decay) * cap;
    // Near zero, 1 - decay would lose most of its digits, so the series of tanh(t) / t takes over.
    Floats series = splat(62.0f / 2835);
    static constexpr float taylor[] = {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f};
    HWSPEC_UNROLL
    for (int i = 0; i < 4; ++i) series = mul_add(series, square, splat(taylor[i]));
    return square < 0.0625f ? x * series : (x < 0.0f ? -far : far);
}

// Below this many elements, handing work to another core takes longer than doing it.
constexpr Index kWorthSharing = 8192;

constexpr int threads_for(Index elements, int threads) { return elements < kWorthSharing ? 1 : threads; }

template <class Job>
void run_task(const void* job, Index task, int thread) {
    static_cast<const Job*>(job)->run(task, thread);
}

// Calls job.run(task, thread) for each task.
template <class Job>
void launch(int threads, Index tasks, const Job& job) {
    parallel_for(threads, tasks, run_task<Job>, &job);
}

// Cuts `rows` into the fewest tiles of at most `most`, all of nearly one size: a tile of one row would waste a pass.
struct Tiling {
    Index rows, count;

    Tiling(Index rows, Index most) : rows(rows), count(ceil_div(rows, most)) {}
    Index start(Index tile) const { return tile * rows / count; }
    int size(Index tile) const { return int(start(tile + 1) - start(tile)); }
};
