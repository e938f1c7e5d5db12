// A KV cache of 8-bit integers.
//
// Keys and queries are rounded as `Int8` rounds weights and inputs, so that a score is a product of integers. Its
// rotation matters here too, since a few dimensions of most models' keys are far larger than the others.
// An entry's integers depend on that entry alone, so results are as independent of the batch as with floats.

struct Int8Cache : HeadBlocks {
    using HeadBlocks::HeadBlocks;
    using Value = std::int8_t;
    using Query = IntegerFormat<Int8>;
    static constexpr bool kScalesValues = true;
    static_assert(kKeyGroup == kChunk);

    char* value_scales(Index block) const { return values(block) + block_size * value_stride; }

    void put(Index block, Index offset, const float* key, const float* value) const {
        for (Index group = 0; group < key_groups(head_dim); ++group) put_key_group(keys(block), offset, group, key);
        put_value(block, offset, value);
    }

    void copy_key(KeyVector from, char* to, Index lane) const {
        for (Index group = 0; group < key_groups(head_dim); ++group) {
            for (Index step = group * kSteps; step < (group + 1) * kSteps; ++step)
                std::memcpy(to + word_at(step, lane, kLanes), from.block + word_at(step, from.offset, block_size), 4);
            std::memcpy(to + scale_at(group, lane, kLanes), from.block + scale_at(group, from.offset, block_size), 2);
        }
    }

    void stage_query(const float* query, float* staged) const {
        for (Index group = 0; group < key_groups(head_dim); ++group)
            Query::stage(query + group * kChunk, head_dim - group * kChunk,
                         reinterpret_cast<char*>(staged) + group * Query::kInputBytes);
    }

    template <int Rows, int Vectors>
    HWSPEC_INLINE void score(Floats (&dots)[Rows][Vectors], const KeyVector (&vectors)[Vectors], Index size,
                             const float* queries, Index query_stride, EntryPrefetcher& ahead) const {
        unsigned line = ahead.fetched;
        for (Index group = 0; group < key_groups(head_dim); ++group) {
            const char* staged = reinterpret_cast<const char*>(queries) + group * Query::kInputBytes;
            const Index stride = query_stride * sizeof(float);
            Ints sums[Rows][Vectors];
            HWSPEC_UNROLL
            for (int r = 0; r < Rows; ++r) {
                HWSPEC_UNROLL
                for (int v = 0; v < Vectors; ++v)
                    sums[r][v] = Ints{} + read<std::int32_t>(staged + r * stride + Query::kStart);
            }
            ahead.fetch<ceil_div(Vectors * kLanes * sizeof(BFloat16), kLine)>(line);
            HWSPEC_NO_UNROLL
            for (int step = 0; step < kSteps; ++step) {
                Ints key[Vectors];
                HWSPEC_UNROLL
                for (int v = 0; v < Vectors; ++v)
                    key[v] = read<Ints>(vectors[v].block + word_at(group * kSteps + step, vectors[v].offset, size));
                ahead.fetch<ceil_div(Vectors * sizeof(Ints), kLine)>(line);
                HWSPEC_UNROLL
                for (int r = 0; r < Rows; ++r) {
                    const Ints query = Ints{} + read<std::int32_t>(staged + r * stride + 4 * step);
                    HWSPEC_UNROLL
                    for (int v = 0; v < Vectors; ++v) sums[r][v] = dot_bytes(sums[r][v], key[v], query);
                }
            }
            HWSPEC_UNROLL
            for (int v = 0; v < Vectors; ++v) {
                const char* scales = vectors[v].block + scale_at(group, vectors[v].offset, size);
                const Floats key_scales = load(reinterpret_cast<const BFloat16*>(scales));
                HWSPEC_UNROLL
                for (int r = 0; r < Rows; ++r) {
                    const Floats scale = key_scales * read<float>(staged + r * stride + kChunk);
                    dots[r][v] = mul_add(__builtin_convertvector(dot_total(sums[r][v]), Floats), scale, dots[r][v]);
                }
            }
        }
        ahead.fetched = line;
    }

private:
    // Where these are among the keys of a block of `size`.
    static Index word_at(Index step, Index offset, Index size) { return 4 * (step * size + offset); }
    Index scale_at(Index group, Index offset, Index size) const {
        return word_at(key_groups(head_dim) * kSteps, 0, size) + 2 * (group * size + offset);
    }

    void put_key_group(char* block, Index offset, Index group, const float* key) const {
        Quad rotated[kQuads], extremes = {}, poison = {};
        for (Index i = 0, d = group * kChunk; i < kChunk; i += kLanes, d += kLanes)
            write(rotated + i / 4, load(key + d, head_dim - d));
        const float as_input = Int8::prepare_inputs(rotated);
        for (const Quad v : rotated) extremes = widen(extremes, v), poison += v * 0.0f;
        // Rotating both sides multiplies a product by kChunk, so the stored scale is that much below the step.
        const float least = std::max({as_input, largest(extremes) / Int8::kMostWeight, kChunk * kLeastScale});
        const float scale = up_to_bfloat16(splat(least / kChunk))[0], inverse = 1.0f / (scale * kChunk);
        for (int step = 0; step < kSteps; ++step) {
            const Quad rounded = rotated[step] * inverse + (kRounder + Int8::kOffset);
            const auto words = read<std::array<std::uint32_t, 4>>(&rounded);
            for (int i = 0; i < 4; ++i) block[word_at(group * kSteps + step, offset, block_size) + i] = char(words[i]);
        }
        const float stored = scale + (poison[0] + poison[1] + poison[2] + poison[3]);
        store(reinterpret_cast<BFloat16*>(block + scale_at(group, offset, block_size)), splat(stored), 1);
    }

    void put_value(Index block, Index offset, const float* value) const {
        Floats most = splat(kLeastScale), poison = {};
        for (Index i = 0; i < head_dim; i += kLanes) {
            most = larger(most, magnitude(load(value + i, head_dim - i)));
            poison += load(value + i, head_dim - i) * 0.0f;
        }
        const float scale = std::max(lane_max(most) / 127, kLeastScale), inverse = 1.0f / scale;
        for (Index i = 0; i < head_dim; i += kLanes) {
            const Words rounded = Words(load(value + i, head_dim - i) * inverse + kRounder);
            write(values(block) + offset * value_stride + i, low_bytes(rounded));
        }
        write(value_scales(block) + offset * sizeof(float), scale + lane_sum(poison));
    }
};

// Returns Op<the cache's kind>::call(arguments...).
template <template <class> class Op, class... Arguments>
void with_cache(Type type, const Arguments&... arguments) {
    if (type == Type::float32) return Op<FloatCache<float>>::call(arguments...);
    if (type == Type::bfloat16) return Op<FloatCache<BFloat16>>::call(arguments...);
    if (type == Type::float16) return Op<FloatCache<Float16>>::call(arguments...);
    Op<Int8Cache>::call(arguments...);
}
