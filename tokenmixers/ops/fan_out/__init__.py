"""Shares one input between several projections."""

from torch import Tensor

from tokenmixers.ops.define import define_op


@define_op(elementwise=True, is_linear=True, input_shapes=lambda x, _: [x.shape[:3]], kernels={"triton": ".gpu"})
def replicate_input(x: Tensor, count: int) -> tuple[Tensor, ...]:
    """x (B, T, C) `count` times, without copies.

    On a GPU, x is cast to autocast's dtype once, and its gradients are summed in one pass. Otherwise each projection
    would cast x and its gradient, and autograd would add the gradients in pairs.
    """
    return (x,) * count
