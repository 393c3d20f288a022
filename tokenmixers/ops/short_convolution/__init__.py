"""The short causal convolution that Mamba and Gated DeltaNet apply before their scans."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmixers.ops.define import define_op
from tokenmixers.ops.scan_order.boundaries import check_no_state, delay_tokens
from tokenmixers.ops.tensors import Shape, gather_tokens
from tokenmixers.ops.verification import ProbeSampler


def _get_input_shapes(
    x: Tensor, taps: Tensor, _: object, history: Tensor | None, seq_idx: Tensor | None
) -> list[Shape]:
    check_no_state(seq_idx, "history", history)
    batch, channels, size = x.shape[0], x.shape[2], taps.shape[0]
    return [x.shape, (size, channels), (channels,), (batch, size - 1, channels), x.shape[:2]]


def _create_probe(sampler: ProbeSampler, x: Tensor, taps: Tensor, *_: object) -> list[Tensor]:
    size, channels = len(taps), sampler.limit_size(x.shape[2], 160)
    shapes = [(2, sampler.length, channels), (size, channels), (channels,), (2, size - 1, channels)]
    return [*(sampler.sample_normal(*shape) for shape in shapes), sampler.sample_seq_idx(2)]


@define_op(
    input_shapes=_get_input_shapes,
    create_probe=_create_probe,
    kernels={"numba": ".cpu", "triton": ".gpu"},
    schema='(Tensor? x, Tensor? taps, Tensor? bias, Tensor? history, bool save=False, str backend="numba", '
    "Tensor? seq_idx=None) -> Tensor[]",
)
def short_convolution(
    x: Tensor, taps: Tensor, bias: Tensor | None, history: Tensor | None, seq_idx: Tensor | None
) -> list[Tensor]:
    """SiLU of a depth-wise convolution of x (B, T, C) with taps (K, C), whose last row multiplies the current token.

    `history` (B, K - 1, C) precedes x; None is zeros. A token reads only tokens with its own `seq_idx` (B, T).
    """
    joined = F.pad(x, (0, 0, len(taps) - 1, 0)) if history is None else torch.cat([history, x], dim=1)
    y = x.new_zeros(()) if bias is None else bias
    for k, tap in enumerate(taps.unbind()):
        tokens = joined[:, k : k + x.shape[1]] if seq_idx is None else delay_tokens(x, seq_idx, len(taps) - 1 - k)
        y = y.addcmul(tokens, tap)
    return [F.silu(y)]


def _get_history_shapes(history: Tensor, x: Tensor, _: object) -> list[Shape]:
    batch, _length, channels = history.shape
    return [history.shape, (batch, x.shape[1], channels), (batch,)]


@define_op(elementwise=True, input_shapes=_get_history_shapes, kernels={"triton": ".gpu:UpdateHistory"})
def update_history(history: Tensor, x: Tensor, lengths: Tensor | None) -> Tensor:
    """The last N tokens of history (B, N, C) followed by x (B, T, C), or by the first `lengths` (B,) tokens of x."""
    joined = torch.cat([history, x], dim=1)
    if lengths is None:
        return joined[:, x.shape[1] :].clone()  # A view would keep the whole chunk alive.
    return gather_tokens(joined, lengths[:, None] + torch.arange(history.shape[1], device=x.device))
