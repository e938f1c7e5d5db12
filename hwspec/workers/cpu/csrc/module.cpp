// The Python module. _kernels.pyi has the signatures.
#include "cache_blocks.h"
#include "machine.h"
#include "program.h"

namespace hwspec {
namespace {

std::vector<std::string> instruction_sets() {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
    return names;
}

double measure_bandwidth(const Device& device) {
    py::gil_scoped_release unlocked;
    return read_bandwidth(*device.kernels, device.threads);
}

Index int8_entry_bytes(Index head_dim) { return entry_bytes(Type::int8, head_dim); }

void move_kv(const py::array& array, const std::vector<Index>& sources, const std::vector<Index>& destinations) {
    require(sources.size() == destinations.size(), "each source needs a destination");
    require(array.ndim() == 5, "the cache must have five dimensions");
    const Index head_dim = array.itemsize() == 1 ? int8_head_dim(array.shape(4)) : array.shape(4);
    const Cache cache = checked_cache(array, kAny, head_dim);
    for (std::size_t i = 0; i < sources.size(); ++i) {
        require(sources[i] >= 0 && destinations[i] >= 0, "cache rows must not be negative");
        require_below(std::max(sources[i], destinations[i]), array.shape(0) * cache.block_size, "cache row");
    }
    for (std::size_t i = 0; i < sources.size(); ++i)
        move_entry(cache, array.shape(1), head_dim, sources[i], destinations[i]);
}

const float* checked_scores(const py::array& scores) {
    const float* data = data_of<float>(scores, "scores", {kAny, kAny});
    require(scores.shape(1) > 0, "scores must have a column");
    return data;
}

void cutoff(const Device& device, const py::array& scores, const py::array& top_k, const py::array& top_p,
            const py::array& out) {
    const float* from = checked_scores(scores);
    const Index rows = scores.shape(0), width = scores.shape(1);
    const Index* k = data_of<Index>(top_k, "top_k", {rows});
    const float* p = data_of<float>(top_p, "top_p", {rows});
    float* to = data_of<float>(out, "out", {rows});
    for (Index row = 0; row < rows; ++row) {
        require(k[row] >= 1 && k[row] <= width, "top_k must be from 1 to the number of scores");
        require(p[row] > 0 && p[row] <= 1, "top_p must be in (0, 1]");
    }
    py::gil_scoped_release unlocked;
    if (rows) device.kernels->cutoff(device.threads, from, rows, width, k, p, to);
}

void sample(const Device& device, const py::array& scores, const std::optional<py::array>& noisy,
            const py::array& seeds, const py::array& positions, const py::array& out) {
    const float* from = checked_scores(scores);
    const Index rows = scores.shape(0), width = scores.shape(1);
    const auto* flags = noisy ? reinterpret_cast<std::uint8_t*>(data_of<bool>(*noisy, "noisy", {rows})) : nullptr;
    const Index *seed = data_of<Index>(seeds, "seeds", {rows}), *at = data_of<Index>(positions, "positions", {rows});
    Index* to = data_of<Index>(out, "out", {rows});
    py::gil_scoped_release unlocked;
    device.kernels->sample(device.threads, from, rows, width, flags, seed, at, to);
}

}  // namespace
}  // namespace hwspec

PYBIND11_MODULE(_kernels, module) {
    using namespace hwspec;
    using Array = const py::array&;
    using Optional = const OptionalArray&;

    module.def("instruction_sets", instruction_sets);
    module.def("recurrent_row_size", recurrent_row_size);
    module.def("int8_entry_bytes", int8_entry_bytes);
    module.def("move_kv", move_kv);

    py::class_<Device>(module, "Device")
        .def(py::init<const std::string&, int>())
        .def_property_readonly("codes_weights", [](const Device& device) { return device.kernels->codes_weights; })
        .def_readonly("bytes_saved", &Device::bytes_saved)
        .def("matrix_bytes", matrix_bytes)
        .def("read_bandwidth", measure_bandwidth)
        .def("cutoff", cutoff)
        .def("sample", sample);

    py::class_<OwnedMatrix, std::shared_ptr<OwnedMatrix>>(module, "Matrix")
        .def(py::init<Device&, const std::string&, Array, Optional>())
        .def(py::init<Device&, const std::string&, const std::vector<py::array>&, Optional>())
        .def_static("from_stored",
                    [](Device& device, const std::string& format, const StoredArgument& stored, Optional bias) {
                        return std::make_shared<OwnedMatrix>(device, format, stored, bias);
                    })
        .def("above",
             [](const OwnedMatrix& top, const std::shared_ptr<OwnedMatrix>& below) {
                 return std::make_shared<OwnedMatrix>(top, below);
             })
        .def_property_readonly("outputs", [](const OwnedMatrix& owned) { return owned.matrix.all_outputs(); })
        .def_property_readonly("inputs", [](const OwnedMatrix& owned) { return owned.matrix.inputs; })
        .def_readonly("nbytes", &OwnedMatrix::bytes);

    py::class_<CheckedWindow>(module, "Window")
        .def(py::init<Array, Array, Array, Array, Array, Array, Optional, Optional, Optional>());

    py::class_<Program>(module, "Program")
        .def(py::init<const Device&, Index>())
        .def("embed", &Program::embed)
        .def("linear", &Program::linear)
        .def("norm", &Program::norm)
        .def("activation", &Program::activation)
        .def("experts", &Program::experts)
        .def("add_gated", &Program::add_gated)
        .def("add", &Program::add)
        .def("concat", &Program::concat)
        .def("sigmoid_gate", &Program::sigmoid_gate)
        .def("multiply", &Program::multiply)
        .def("softcap", &Program::softcap)
        .def("rotate_and_cache", &Program::rotate_and_cache)
        .def("attention", &Program::attention)
        .def("recurrence", &Program::recurrence)
        .def("run", &Program::run);
}
