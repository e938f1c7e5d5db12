// From a format's name to its code.

// Returns Op<the format's struct>::call(arguments...), for a format that is made from floats.
template <template <class> class Op, class... Arguments>
auto with_own_format(Format format, const Arguments&... arguments) {
    if (format == Format::float32) return Op<FloatFormat<float>>::call(arguments...);
    if (format == Format::bfloat16) return Op<BFloat16Format>::call(arguments...);
    if (format == Format::float16) return Op<FloatFormat<Float16>>::call(arguments...);
    if (format == Format::int8) return Op<IntegerFormat<Int8>>::call(arguments...);
    return Op<IntegerFormat<Int4>>::call(arguments...);
}

// The same for one that keeps a checkpoint's blocks.
template <template <class> class Op, class... Arguments>
auto with_block_format(Format format, const Arguments&... arguments) {
    if (format == Format::q4_0) return Op<BlockFormat<4, 8, HalfScale>>::call(arguments...);
    if (format == Format::q5_0) return Op<BlockFormat<5, 16, HalfScale>>::call(arguments...);
    if (format == Format::q8_0) return Op<BlockFormat<8, 128, HalfScale>>::call(arguments...);
    if (format == Format::q4_k) return Op<BlockFormat<4, 0, TwoLevels<true>>>::call(arguments...);
    if (format == Format::q5_k) return Op<BlockFormat<5, 0, TwoLevels<true>>>::call(arguments...);
    if (format == Format::q6_k) return Op<BlockFormat<6, 32, TwoLevels<false>>>::call(arguments...);
    if (format == Format::zero_32) return Op<BlockFormat<4, 0, ScaleAndZero<1>>>::call(arguments...);
    return Op<BlockFormat<4, 0, ScaleAndZero<4>>>::call(arguments...);
}

template <template <class> class Op, class... Arguments>
auto with_format(Format format, const Arguments&... arguments) {
    if (format == Format::coded) return Op<CodedFormat>::call(arguments...);
    if (format <= Format::int4) return with_own_format<Op>(format, arguments...);
    return with_block_format<Op>(format, arguments...);
}
