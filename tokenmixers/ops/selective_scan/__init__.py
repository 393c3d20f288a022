"""Mamba's selective scan (arXiv 2312.00752)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tokenmixers.ops.backends import is_eager, needs_grad
from tokenmixers.ops.define import define_op
from tokenmixers.ops.recurrence import run_recurrence
from tokenmixers.ops.scan_order.boundaries import check_no_state, find_resets
from tokenmixers.ops.scan_order.pairwise import clear_at_resets, compute_states
from tokenmixers.ops.tensors import Shape
from tokenmixers.ops.verification import ProbeSampler

MAX_EXPANDED_SIZE = 1 << 25
"""The maximum number of elements of a (B, T, N, C) tensor in `scan_in_pairs`."""


def _get_input_shapes(x: Tensor, _dt: Tensor, A: Tensor, *others: Any) -> list[Shape]:
    *_, initial_state, _mask, seq_idx = others
    check_no_state(seq_idx, "state", initial_state)
    (batch, length, channels), modes = x.shape, A.shape[0]
    shared, state = (batch, length, modes), (batch, modes, channels)
    return [x.shape, x.shape, (modes, channels), shared, shared, (channels,), x.shape, state, *[(batch, length)] * 2]


def _create_probe(sampler: ProbeSampler, x: Tensor, _: Tensor, A: Tensor, *__: object) -> list[Tensor]:
    modes, channels = len(A), sampler.limit_size(x.shape[2], 160)
    x, dt, z = sampler.sample_normal(3, 2, sampler.length, channels)
    (B, C), D = sampler.sample_normal(2, 2, sampler.length, modes), sampler.sample_normal(channels)
    A, state = -sampler.sample_normal(modes, channels).exp(), sampler.sample_normal(2, modes, channels)
    return [x, dt - 3, A, B, C, D, z, state, sampler.sample_mask(2), sampler.sample_seq_idx(2)]


def mask_step_logits(dt: Tensor, mask: Tensor | None) -> Tensor:
    """dt with -inf at masked tokens. That is a step of 0, which leaves the state unchanged."""
    return dt if mask is None else torch.where(mask[..., None], dt, -torch.inf)


def _compute_steps(dt: Tensor, mask: Tensor | None) -> Tensor:
    return F.softplus(mask_step_logits(dt, mask), threshold=40)  # The default threshold is exact only to float32.


def _scan_chunk(
    x: Tensor, step: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None, resets: Tensor | None
) -> tuple[Tensor, ...]:
    decay, update = (step[:, :, None] * A).exp(), B[..., None] * (step * x)[:, :, None]
    if state is not None:
        update[:, 0] += decay[:, 0] * clear_at_resets(state, None if resets is None else resets[:, 0])
    h = compute_states(decay, update, resets)
    return (C[:, :, None] @ h)[:, :, 0], h[:, -1].clone()  # A view would keep every state alive.


def scan_in_pairs(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor, state: Tensor | None,
    mask: Tensor | None, seq_idx: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    """The portable form of `selective_scan`. It runs chunk by chunk, and the backward pass recomputes each chunk."""
    chunk_size, h, outputs = max(1, MAX_EXPANDED_SIZE // (x.shape[0] * A.numel())), state, []
    may_recompute = is_eager(x) or torch.compiler.is_compiling()  # torch.func forbids it.
    chunks = (tensor.split(chunk_size, dim=1) for tensor in (x, _compute_steps(dt, mask), B, C))
    resets = None if seq_idx is None else find_resets(seq_idx).split(chunk_size, dim=1)
    for index, (x_i, step, B_i, C_i) in enumerate(zip(*chunks, strict=True)):
        chunk = (x_i, step, A, B_i, C_i, h, None if resets is None else resets[index])
        recomputes = may_recompute and needs_grad(*chunk)
        y, h = checkpoint(_scan_chunk, *chunk, use_reentrant=False) if recomputes else _scan_chunk(*chunk)
        outputs.append(y)
    y = (torch.cat(outputs, dim=1) + D * x) * F.silu(z)
    return [y] if state is None or h is None else [y, h]


def _step_state(
    h: Tensor, x: Tensor, step: Tensor, B: Tensor, C: Tensor, reset: Tensor | None, A: Tensor
) -> tuple[Tensor, Tensor]:
    h = (step[:, None] * A).exp() * clear_at_resets(h, reset) + B[..., None] * (step * x)[:, None]
    return (C[..., None] * h).sum(1), h


@define_op(
    input_shapes=_get_input_shapes,
    output_shapes=lambda x, dt, A, B, C, D, z, state, *_: [x.shape] if state is None else [x.shape, state.shape],
    portable=scan_in_pairs,
    create_probe=_create_probe,
    kernels={"numba": ".cpu", "triton": ".gpu"},
    schema="(Tensor? x, Tensor? dt, Tensor? A, Tensor? B, Tensor? C, Tensor? D, Tensor? z, Tensor? state, "
    'Tensor? mask=None, bool save=False, str backend="numba", Tensor? seq_idx=None) -> Tensor[]',
)
def selective_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor, state: Tensor | None,
    mask: Tensor | None, seq_idx: Tensor | None,
) -> list[Tensor]:  # fmt: skip
    """With s = softplus(dt): h_t = exp(s_t A) h_{t-1} + s_t B_t x_t, and y_t = (C_t . h_t + D x_t) SiLU(z_t).

    x, dt, z and y are (batch, T, channels); A (N, channels); B and C (batch, T, N); D (channels,); the state
    (batch, N, channels). Where the bool `mask` (batch, T) is False, s is 0, so the token leaves the state unchanged.
    h_{t-1} is 0 where `seq_idx` (batch, T) changes.
    """
    h = x.new_zeros(x.shape[0], *A.shape) if state is None else state
    resets = None if seq_idx is None else find_resets(seq_idx)
    y, h = run_recurrence(_step_state, h, (x, _compute_steps(dt, mask), B, C, resets), (A,))
    y = (y + D * x) * F.silu(z)
    return [y] if state is None else [y, h]
