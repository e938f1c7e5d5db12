#include "arguments.h"

#include <algorithm>
#include <stdexcept>

#include "cache_blocks.h"
#include "machine.h"
#include "pool.h"

namespace hwspec {
namespace {

template <class Sizes>
std::string describe(const py::dtype& dtype, const Sizes& shape) {
    std::string sizes;
    for (Index size : shape) sizes += (sizes.empty() ? "" : ", ") + (size == kAny ? "any" : std::to_string(size));
    return std::string(py::str(dtype)) + " [" + sizes + "]";
}

std::vector<Index> copy_of(const py::array& array, const char* name, std::initializer_list<Index> shape) {
    const Index* data = data_of<Index>(array, name, shape);
    std::vector<Index> copy(data, data + array.size());
    if (std::any_of(copy.begin(), copy.end(), [](Index value) { return value < 0; }))
        throw std::invalid_argument(std::string(name) + " must not be negative");
    return copy;
}

Index highest(const std::vector<Index>& values) {
    return values.empty() ? -1 : *std::max_element(values.begin(), values.end());
}

}  // namespace

void require(bool condition, const char* message) {
    if (!condition) throw std::invalid_argument(message);
}

void require_below(Index value, Index limit, const char* name) {
    if (value >= limit)
        throw std::invalid_argument(std::string(name) + " " + std::to_string(value) +
                                    " is out of range: it must be below " + std::to_string(limit));
}

void* checked_data(const py::array& array, const py::dtype& dtype, const char* name,
                   std::initializer_list<Index> shape) {
    const auto fits = [](Index wanted, Index size) { return wanted == kAny || wanted == size; };
    if (!array.dtype().equal(dtype) ||
        !std::equal(shape.begin(), shape.end(), array.shape(), array.shape() + array.ndim(), fits)) {
        const std::vector<Index> actual(array.shape(), array.shape() + array.ndim());
        throw std::invalid_argument(std::string(name) + " must be " + describe(dtype, shape) + ", not " +
                                    describe(array.dtype(), actual));
    }
    if (!(array.flags() & py::array::c_style) || !array.writeable())
        throw std::invalid_argument(std::string(name) + " must be contiguous and writable");
    return const_cast<void*>(array.data());
}

Type type_of(const py::array& array) {
    if (array.dtype().equal(py::dtype::of<float>())) return Type::float32;
    if (array.dtype().equal(py::dtype::of<std::int16_t>())) return Type::bfloat16;
    require(array.dtype().equal(py::dtype("float16")), "weights and caches must be float32, bfloat16 or float16");
    return Type::float16;
}

Cache checked_cache(const py::array& cache, Index num_kv_heads, Index head_dim) {
    const Type type = cache.dtype().equal(py::dtype::of<std::int8_t>()) ? Type::int8 : type_of(cache);
    const Index entry_size = entry_bytes(type, head_dim) / element_bytes(type);
    void* data = checked_data(cache, cache.dtype(), "the cache", {kAny, num_kv_heads, 2, kAny, entry_size});
    require(cache.shape(3) > 0, "the block size must be positive");
    return {type, cache.shape(3), data};
}

Device::Device(const std::string& instruction_set, int threads) : kernels(nullptr), threads(threads) {
    std::string names;
    for (const Kernels* usable : usable_kernels()) {
        if (usable->name == instruction_set) kernels = usable;
        names += (names.empty() ? "" : ", ") + std::string(usable->name);
    }
    if (!kernels) throw std::invalid_argument("this machine cannot run '" + instruction_set + "'; it has " + names);
    if (threads < 1 || threads > kMaxThreads)
        throw std::invalid_argument("num_threads must be from 1 to " + std::to_string(kMaxThreads));
}

CheckedWindow::CheckedWindow(const py::array& token_ids, const py::array& positions, const py::array& cache_rows,
                             const py::array& query_starts, const py::array& context_lens,
                             const py::array& block_tables, const std::optional<py::array>& tree_mask,
                             const std::optional<py::array>& recurrent_rows,
                             const std::optional<py::array>& settled_lens) {
    const Index tokens = token_ids.size(), sequences = context_lens.size();
    token_ids_ = copy_of(token_ids, "token_ids", {tokens});
    positions_ = copy_of(positions, "positions", {tokens});
    cache_rows_ = copy_of(cache_rows, "cache_rows", {tokens});
    query_starts_ = copy_of(query_starts, "query_starts", {sequences + 1});
    context_lens_ = copy_of(context_lens, "context_lens", {sequences});
    block_tables_ = copy_of(block_tables, "block_tables", {sequences, kAny});
    table_width_ = block_tables.shape(1);
    if (tree_mask) {
        const auto* mask = reinterpret_cast<std::uint8_t*>(data_of<bool>(*tree_mask, "tree_mask", {tokens, kAny}));
        tree_mask_.assign(mask, mask + tree_mask->size());
        tree_width_ = tree_mask->shape(1);
    }
    require(query_starts_.front() == 0 && query_starts_.back() == tokens,
            "query_starts must run from 0 to the number of tokens");
    for (Index s = 0; s < sequences; ++s) {
        const Index count = query_starts_[s + 1] - query_starts_[s];
        require(count > 0, "query_starts must give each sequence a token");
        require(count <= context_lens_[s], "context_lens must include the window's tokens");
    }
    require(bool(recurrent_rows) == bool(settled_lens), "recurrent_rows and settled_lens must be given together");
    if (recurrent_rows) keep_recurrent_rows(*recurrent_rows, *settled_lens);
    last_token_id = highest(token_ids_);
    last_position = highest(positions_);
    last_cache_row = highest(cache_rows_);
    last_block = highest(block_tables_);
    longest_context = highest(context_lens_);
}

void CheckedWindow::keep_recurrent_rows(const py::array& rows, const py::array& settled_lens) {
    const Index sequences = Index(context_lens_.size());
    recurrent_rows_ = copy_of(rows, "recurrent_rows", {sequences});
    settled_lens_ = copy_of(settled_lens, "settled_lens", {sequences});
    for (Index s = 0; s < sequences; ++s)
        require(settled_lens_[s] < context_lens_[s], "settled_lens must be below context_lens");
    std::vector<Index> sorted = recurrent_rows_;
    std::sort(sorted.begin(), sorted.end());
    require(std::adjacent_find(sorted.begin(), sorted.end()) == sorted.end(),
            "recurrent_rows must give each sequence its own row");
}

Window CheckedWindow::view() const {
    Window window;
    window.tokens = Index(token_ids_.size());
    window.sequences = Index(context_lens_.size());
    window.table_width = table_width_;
    window.tree_width = tree_width_;
    window.token_ids = token_ids_.data();
    window.positions = positions_.data();
    window.cache_rows = cache_rows_.data();
    window.query_starts = query_starts_.data();
    window.context_lens = context_lens_.data();
    window.block_tables = block_tables_.data();
    window.tree_mask = tree_mask_.empty() ? nullptr : tree_mask_.data();
    window.recurrent_rows = recurrent_rows_.empty() ? nullptr : recurrent_rows_.data();
    window.settled_lens = settled_lens_.data();
    return window;
}

}  // namespace hwspec
