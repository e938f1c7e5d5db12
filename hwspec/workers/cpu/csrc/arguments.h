// Checked forms of what Python passes in. Every failed check raises ValueError.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels.h"
#include "memory.h"

namespace hwspec {

namespace py = pybind11;

constexpr Index kAny = -1;

void require(bool condition, const char* message);
void require_below(Index value, Index limit, const char* name);

// The data of an array, which must be contiguous and of this dtype and shape. kAny stands for any size.
void* checked_data(const py::array& array, const py::dtype& dtype, const char* name,
                   std::initializer_list<Index> shape);

template <class T>
T* data_of(const py::array& array, const char* name, std::initializer_list<Index> shape) {
    return static_cast<T*>(checked_data(array, py::dtype::of<T>(), name, shape));
}

// The element type of a weight or a cache. NumPy has no bfloat16, so that comes as int16.
Type type_of(const py::array& array);

// One layer's KV cache, which may also be int8.
Cache checked_cache(const py::array& cache, Index num_kv_heads, Index head_dim);

// An instruction set, a number of threads and the memory for one model's matrices.
struct Device {
    Device(const std::string& instruction_set, int threads);

    const Kernels* kernels;
    int threads;
    Arena arena;
    Index bytes_saved = 0;  // by coding, over all matrices so far
};

// A consistent copy of a window: no other thread can change it between the checks and the kernels.
class CheckedWindow {
public:
    CheckedWindow(const py::array& token_ids, const py::array& positions, const py::array& cache_rows,
                  const py::array& query_starts, const py::array& context_lens, const py::array& block_tables,
                  const std::optional<py::array>& tree_mask, const std::optional<py::array>& recurrent_rows,
                  const std::optional<py::array>& settled_lens);

    Window view() const;

    // The highest of each, for ops to compare with their own limits. None is negative.
    Index last_token_id, last_position, last_cache_row, last_block, longest_context;

private:
    void keep_recurrent_rows(const py::array& rows, const py::array& settled_lens);

    std::vector<Index> token_ids_, positions_, cache_rows_, query_starts_, context_lens_, block_tables_;
    std::vector<Index> recurrent_rows_, settled_lens_;
    std::vector<std::uint8_t> tree_mask_;
    Index table_width_, tree_width_ = 0;
};

}  // namespace hwspec
