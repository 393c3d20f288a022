"""The recurrence of Mamba-2, which its paper calls SSD (state space duality). It is a case of `wkv6`.

`wkv6` needs a copy of B, C and the decay for each head and key channel. The Numba kernel avoids those copies. The op is
declared elementwise, so that the kernel runs in eager mode only, and compilers and exporters get `wkv6`.
"""

from typing import Any

import torch
from torch import Tensor

from tokenmixers.ops.backends import Backend
from tokenmixers.ops.define import define_op
from tokenmixers.ops.head_elementwise import add_current_value, prepare_state_space
from tokenmixers.ops.tensors import Shape, is_floating
from tokenmixers.ops.wkv6 import wkv6


def _get_input_shapes(x: Tensor, B: Tensor, *_: object) -> list[Shape]:
    group_shape, head_shape = (*x.shape[:2], *B.shape[2:]), x.shape[2:3]
    return [x.shape, group_shape, group_shape, x.shape[:3], head_shape, head_shape, head_shape, x.shape[:2]]


def _find_unsupported(backend: Backend, *arguments: Any) -> str | None:
    if any(argument is not None for argument in arguments[-2:]):
        return "takes no state and no mask"
    return "needs float32 inputs" if any(is_floating(x) and x.dtype != torch.float32 for x in arguments) else None


@define_op(
    elementwise=True, input_shapes=_get_input_shapes, find_unsupported=_find_unsupported, kernels={"numba": ".cpu"}
)
def ssd_scan(
    x: Tensor, B: Tensor, C: Tensor, step: Tensor, A_log: Tensor, dt_bias: Tensor, D: Tensor,
    seq_idx: Tensor | None, state: Tensor | None, mask: Tensor | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """S_t = exp(-exp(A_log) dt_t) S_{t-1} + dt_t B_t^T x_t and y_t = C_t S_t + D x_t.

    dt = softplus(step + dt_bias).
    x is (batch, T, H, P). B and C are (batch, T, G, N), and H / G consecutive heads share a group. step is
    (batch, T, H); A_log, dt_bias and D are (H,). Returns (y,), or (y, S) if `state` (batch, H, N, P) is given.
    """
    r, k, log_w, diagonal_score = prepare_state_space(B, C, step, A_log, dt_bias, D)
    zero_bonus = log_w.new_zeros(r.shape[2:])
    y, state = wkv6(r, k, x, log_w, zero_bonus, state, mask=mask, seq_idx=seq_idx, return_state=state is not None)
    y = add_current_value(y, diagonal_score, x)
    return (y,) if state is None else (y, state)
