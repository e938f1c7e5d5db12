// The layout of the KV cache: [blocks, kv_heads, 2, block_size, an entry's size], with the keys before the values.
//
// Keys are transposed within a block, so that a vector holds a part of neighbouring entries, and a score needs no sum
// across lanes.
//
//   floats   keys    [head_dim][block_size]
//            values  [block_size][head_dim]
//   int8     keys    [8 * groups][block_size][4], then bfloat16 scales as [groups][block_size]
//            values  [block_size][32 * groups], then a float scale for each
//
// In int8 each key has a scale for every group of 32 dimensions, and each value has one for all.
#pragma once

#include <cstring>

#include "kernels.h"

namespace hwspec {

constexpr Index kKeyGroup = 32;

constexpr Index key_groups(Index head_dim) { return (head_dim + kKeyGroup - 1) / kKeyGroup; }
constexpr Index element_bytes(Type type) { return type == Type::float32 ? 4 : type == Type::int8 ? 1 : 2; }

// The room for a value's elements. With whole groups, the shape of an int8 cache tells where everything in it is.
constexpr Index value_size(Type type, Index head_dim) {
    return type == Type::int8 ? key_groups(head_dim) * kKeyGroup : head_dim;
}

// Of one key or one value. In int8 it has room for the scales of either, and keeps floats aligned.
constexpr Index entry_bytes(Type type, Index head_dim) {
    const Index groups = key_groups(head_dim);
    return type == Type::int8 ? groups * kKeyGroup + (groups + 1) / 2 * 4 : head_dim * element_bytes(type);
}

// The largest head_dim whose int8 entries have this size. The smaller ones have the same layout.
// Each group takes two bytes for its scale, and the padding after those is less than a group.
constexpr Index int8_head_dim(Index bytes) { return bytes / (kKeyGroup + 2) * kKeyGroup; }

// Copies one entry of every KV head from a cache row to another.
inline void move_entry(const Cache& cache, Index num_kv_heads, Index head_dim, Index source, Index destination) {
    const Index size = cache.block_size, half = size * entry_bytes(cache.type, head_dim);
    char* from = static_cast<char*>(cache.data) + source / size * num_kv_heads * 2 * half;
    char* to = static_cast<char*>(cache.data) + destination / size * num_kv_heads * 2 * half;
    // Moves this entry's `bytes` in each of `rows` rows of [block_size], and returns where those end.
    const auto move_rows = [&](Index start, Index rows, Index bytes) {
        const Index read = source % size * bytes, written = destination % size * bytes;
        for (Index row = 0; row < rows; ++row, start += size * bytes)
            std::memmove(to + start + written, from + start + read, bytes);
        return start;
    };
    const Index groups = key_groups(head_dim), element = element_bytes(cache.type);
    for (Index keys = 0; keys < num_kv_heads * 2 * half; keys += 2 * half) {
        const Index after_values = move_rows(keys + half, 1, value_size(cache.type, head_dim) * element);
        if (cache.type == Type::int8) {
            move_rows(after_values, 1, sizeof(float));
            move_rows(move_rows(keys, groups * kKeyGroup / 4, 4), groups, 2);
        } else {
            move_rows(keys, head_dim, element);
        }
    }
}

}  // namespace hwspec
