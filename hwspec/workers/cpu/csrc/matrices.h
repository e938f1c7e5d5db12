// Matrices in the kernels' formats, made from checked arrays.
#pragma once

#include "arguments.h"

namespace hwspec {

using OptionalArray = std::optional<py::array>;

Index matrix_bytes(const Device& device, const std::string& format, Index outputs, Index inputs);

// The fields of hwspec.ops.packed.Packed, from `integers` to `order`.
using StoredArgument =
    std::tuple<py::array, py::array, OptionalArray, OptionalArray, OptionalArray, OptionalArray, OptionalArray>;

// A `Matrix` and its memory. It cannot change once it is made.
class OwnedMatrix {
public:
    OwnedMatrix(Device& device, const std::string& format, const py::array& weight, const OptionalArray& bias);
    // The rows of all parts, in order, which saves a loader from joining them first.
    OwnedMatrix(Device& device, const std::string& format, const std::vector<py::array>& parts,
                const OptionalArray& bias);
    OwnedMatrix(Device& device, const std::string& format, const StoredArgument& stored, const OptionalArray& bias);
    // The rows of `top`, which has one format, and then those of `below`.
    OwnedMatrix(const OwnedMatrix& top, const std::shared_ptr<OwnedMatrix>& below);

    const Kernels* kernels;
    Matrix matrix;
    Index bytes;

private:
    // Packs the rows in 12 bits. If they do not suit that, it returns false and leaves the matrix to be bfloat16.
    bool code(Device& device, const void* const* rows, Type type);
    void allocate(Device& device, const std::string& format, Index outputs, Index inputs, const OptionalArray& bias);

    std::shared_ptr<char> memory_;
    std::shared_ptr<std::vector<float>> padded_bias_;
    std::shared_ptr<std::vector<std::int32_t>> order_;
    std::shared_ptr<OwnedMatrix> below_;
};

}  // namespace hwspec
