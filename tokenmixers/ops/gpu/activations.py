"""The activation functions that Triton kernels share, for float32 tiles."""

import triton
import triton.language as tl

from tokenmixers.ops.gpu.precision import LOG2_E, exp


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp2(x * -LOG2_E))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@triton.jit
def silu_derivative(x: tl.tensor) -> tl.tensor:
    gate = sigmoid(x)
    return gate * (1 + x * (1 - gate))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + exp(x)), with float32's relative precision for very negative x too.

    log(1 + e) = 2 atanh(e / (2 + e)). For e <= 1, seven terms of that series have a relative error of 2e-8.
    """
    e = exp(-tl.abs(x))
    ratio = e / (2 + e)
    square = ratio * ratio
    series = square * (2 / 13) + 2 / 11
    for power in tl.static_range(9, 0, -2):
        series = series * square + 2 / power
    return tl.maximum(x, 0.0) + ratio * series
