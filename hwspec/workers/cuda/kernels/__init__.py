"""Triton kernels. `TritonOps` launches them.

Arguments in capitals are constants of the model, fixed at compile time. Whatever changes from step to step is in
`do_not_specialize`, since Triton would otherwise compile again for a count of 1, a multiple of 16, or an index tensor
that starts at another alignment. Tensors are contiguous, and offsets that grow with a batch or the cache are int64.
"""
