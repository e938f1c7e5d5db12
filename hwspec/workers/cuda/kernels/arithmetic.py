"""Functions that several kernels call."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if _INTERPRETED:  # the interpreter would multiply the bits of bfloat16 as integers
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, input_precision="ieee")  # float32 would otherwise be cut to tf32


@triton.jit
def rounded(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    """`x` in float32, with the precision of what the pointer `like` points at."""
    return x.to(like.dtype.element_ty).to(tl.float32)
