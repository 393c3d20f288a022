"""Rotary position embedding (arXiv 2104.09864)."""

import torch
from torch import Tensor

from tokenmixers.ops.define import define_op
from tokenmixers.ops.tensors import Shape


def _get_input_shapes(q: Tensor, k: Tensor, angles: Tensor) -> list[Shape]:
    angle_shape = (1 if len(angles) == 1 else len(q), q.shape[1], min(angles.shape[2], q.shape[3] // 2))
    return [q.shape, (*q.shape[:2], k.shape[2], q.shape[3]), angle_shape]


def _find_unsupported(backend: str, q: Tensor, k: Tensor, angles: Tensor) -> str | None:
    return None if q.stride(3) == k.stride(3) == 1 else "needs q and k with a last stride of 1"


@define_op(
    elementwise=True, input_shapes=_get_input_shapes, kernels={"triton": ".gpu"}, find_unsupported=_find_unsupported
)
def rotate_pairs(q: Tensor, k: Tensor, angles: Tensor) -> tuple[Tensor, ...]:
    """Rotate channels i and P + i of each head of q and k (B, T, H, N) by `angles` (B or 1, T, P), which are constants.

    Channels from 2 P on are copied. k may have fewer heads than q.
    """
    pairs, cos, sin = angles.shape[2], angles.cos().to(q.dtype)[:, None], angles.sin().to(q.dtype)[:, None]

    def rotate(x: Tensor) -> Tensor:
        # The result is head-major in memory. Attention's rounding may depend on that, and stored bitstreams on both.
        first, second, rest = x.transpose(1, 2).split([pairs, pairs, x.shape[3] - 2 * pairs], dim=-1)
        return torch.cat([first * cos - second * sin, first * sin + second * cos, rest], dim=-1).transpose(1, 2)

    return rotate(q), rotate(k)
