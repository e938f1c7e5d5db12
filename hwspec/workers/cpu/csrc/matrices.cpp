#include "matrices.h"

#include <algorithm>
#include <stdexcept>

namespace hwspec {
namespace {

struct Described {
    const char* name;
    Format format;
    Index block_size = 0, group_size = 0;  // as in hwspec.ops.packed.Packing; 0 in a format that is made from floats
    bool has_offsets = false, has_zeros = false;
};

constexpr Described kFormats[] = {
    {"float32", Format::float32},
    {"bfloat16", Format::bfloat16},
    {"float16", Format::float16},
    {"coded", Format::coded},
    {"int8", Format::int8},
    {"int4", Format::int4},
    {"q4_0", Format::q4_0, 32, 32},
    {"q5_0", Format::q5_0, 32, 32},
    {"q8_0", Format::q8_0, 32, 32},
    {"q4_k", Format::q4_k, 256, 32, true},
    {"q5_k", Format::q5_k, 256, 32, true},
    {"q6_k", Format::q6_k, 256, 16},
    {"zero_32", Format::zero_32, 32, 32, false, true},
    {"zero_128", Format::zero_128, 128, 128, false, true},
};

const Described& format_named(const std::string& name) {
    std::string names;
    for (const Described& format : kFormats) {
        if (format.name == name) return format;
        names += (names.empty() ? "" : ", ") + std::string(format.name);
    }
    throw std::invalid_argument("the format must be one of " + names);
}

// The data of an array that the format has if `wanted`, and must lack otherwise.
template <class T = void>
const T* data_if(bool wanted, const OptionalArray& array, const char* dtype, const char* name, Index rows,
                 Index width) {
    if (wanted != array.has_value())
        throw std::invalid_argument(std::string("this format ") + (wanted ? "needs " : "has no ") + name);
    return wanted ? static_cast<const T*>(checked_data(*array, py::dtype(dtype), name, {rows, width})) : nullptr;
}

}  // namespace

Index matrix_bytes(const Device& device, const std::string& format, Index outputs, Index inputs) {
    const Described& described = format_named(format);
    require(outputs > 0 && inputs > 0, "a matrix must not be empty");
    require(!described.block_size || inputs % described.block_size == 0, "a row must have whole blocks");
    // A coded matrix's size depends on its weights, and is at most that of bfloat16.
    const Format largest = described.format == Format::coded ? Format::bfloat16 : described.format;
    return device.kernels->matrix_bytes(largest, outputs, inputs);
}

OwnedMatrix::OwnedMatrix(Device& device, const std::string& format, const py::array& weight, const OptionalArray& bias)
    : OwnedMatrix(device, format, std::vector<py::array>{weight}, bias) {}

OwnedMatrix::OwnedMatrix(Device& device, const std::string& format, const std::vector<py::array>& parts,
                         const OptionalArray& bias) {
    require(!format_named(format).block_size, "this format cannot be made from floats");
    require(!parts.empty(), "a matrix must not be empty");
    const Type type = type_of(parts[0]);
    std::vector<const void*> rows;
    Index inputs = kAny;
    for (const py::array& part : parts) {
        const char* data = static_cast<char*>(checked_data(part, parts[0].dtype(), "weight", {kAny, inputs}));
        inputs = part.shape(1);
        require(inputs > 0, "a matrix must not be empty");
        for (Index row = 0; row < part.shape(0); ++row) rows.push_back(data + row * inputs * part.itemsize());
    }
    allocate(device, format, Index(rows.size()), inputs, bias);
    if (matrix.format == Format::coded && code(device, rows.data(), type)) return;
    py::gil_scoped_release unlocked;
    kernels->pack(device.threads, rows.data(), type, matrix);
}

OwnedMatrix::OwnedMatrix(Device& device, const std::string& format, const StoredArgument& stored,
                         const OptionalArray& bias) {
    const auto& [integers, scales, zeros, scale_multipliers, offsets, offset_multipliers, order] = stored;
    const Described& form = format_named(format);
    require(form.block_size, "this format is made from floats");
    Stored from;
    from.integers = data_of<std::uint8_t>(integers, "integers", {kAny, kAny});
    const Index outputs = integers.shape(0), inputs = integers.shape(1);
    allocate(device, format, outputs, inputs, bias);

    const Index blocks = inputs / form.block_size, groups = inputs / form.group_size;
    from.scales = data_if(true, scales, form.has_zeros ? "float32" : "float16", "scales", outputs, blocks);
    from.zeros = data_if<std::uint8_t>(form.has_zeros, zeros, "uint8", "zeros", outputs, blocks);
    from.scale_multipliers =
        data_if<std::int8_t>(groups > blocks, scale_multipliers, "int8", "scale_multipliers", outputs, groups);
    from.offsets = data_if(form.has_offsets, offsets, "float16", "offsets", outputs, blocks);
    from.offset_multipliers =
        data_if<std::int8_t>(form.has_offsets, offset_multipliers, "int8", "offset_multipliers", outputs, groups);
    if (order) {
        const std::int32_t* columns = data_of<std::int32_t>(*order, "order", {inputs});
        order_ = std::make_shared<std::vector<std::int32_t>>(columns, columns + inputs);
        std::vector<bool> seen(inputs);
        for (const std::int32_t input : *order_) {
            require(input >= 0 && input < inputs && !seen[input], "order must name each input once");
            seen[input] = true;
        }
        matrix.order = order_->data();
    }
    py::gil_scoped_release unlocked;
    kernels->repack(device.threads, from, matrix);
}

OwnedMatrix::OwnedMatrix(const OwnedMatrix& top, const std::shared_ptr<OwnedMatrix>& below) : OwnedMatrix(top) {
    require(below && below->kernels == kernels, "the matrix was not packed for this instruction set");
    require(!below_ && below->matrix.inputs == matrix.inputs, "the top must have one format, and as many inputs");
    below_ = below;
    matrix.below = &below->matrix;
    bytes += below->bytes;
}

bool OwnedMatrix::code(Device& device, const void* const* rows, Type type) {
    Index used;
    {
        py::gil_scoped_release unlocked;
        used = kernels->pack_coded(device.threads, rows, type, matrix);
    }
    if (!used) {
        matrix.format = Format::bfloat16;
        return false;
    }
    device.arena.shorten(memory_.get(), bytes, used);
    device.bytes_saved += bytes - used;
    bytes = used;
    return true;
}

void OwnedMatrix::allocate(Device& device, const std::string& format, Index outputs, Index inputs,
                           const OptionalArray& bias) {
    if (bias) {
        const float* values = data_of<float>(*bias, "bias", {outputs});
        padded_bias_ = std::make_shared<std::vector<float>>(values, values + outputs);
        padded_bias_->resize((outputs / kBiasPadding + 1) * kBiasPadding);
    }
    kernels = device.kernels;
    bytes = matrix_bytes(device, format, outputs, inputs);
    memory_ = device.arena.take(bytes);
    matrix = {format_named(format).format, outputs, inputs, memory_.get(), bias ? padded_bias_->data() : nullptr};
}

}  // namespace hwspec
