"""Rounding and exponentials that all Triton kernels share."""

import math

import triton
import triton.language as tl

IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def round_mantissa(x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """float32 `x` rounded to the nearest number whose last BITS bits are zero."""
    bits = (x.to(tl.uint32, bitcast=True) + (1 << (BITS - 1))) >> BITS << BITS
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@triton.jit
def cast_for_store(x: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """float32 `x` in the dtype that `pointer` holds."""
    if IS_INTERPRETED and pointer.dtype.element_ty == tl.bfloat16:
        x = round_mantissa(x, 16)  # The interpreter would truncate.
    return x.to(pointer.dtype.element_ty)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Two instructions. tl.exp spends three more on denormal results."""
    return tl.exp2(x.to(tl.float32) * LOG2_E)
