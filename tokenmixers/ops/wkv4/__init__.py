"""RWKV-4's weighted average."""

from typing import Any

import torch
from torch import Tensor

from tokenmixers.ops.backends import Backend
from tokenmixers.ops.define import Op
from tokenmixers.ops.sequence_ids import normalize_seq_idx
from tokenmixers.ops.tensors import Shape, cast_floating, create_empty_output, get_compute_dtype, zero_masked
from tokenmixers.ops.validation import check_log_decay, check_mask, check_rank, check_shapes, check_state
from tokenmixers.ops.verification import ProbeSampler
from tokenmixers.ops.wkv4.chunked import scan_chunks
from tokenmixers.ops.wkv4.reference import EMPTY_EXPONENT, scan_tokens


def _get_output_shapes(k: Tensor, *arguments: object) -> list[Shape]:
    *_, return_state, _ = arguments
    return [k.shape, (k.shape[0], 3, k.shape[2])] if return_state else [k.shape]


def _create_probe(sampler: ProbeSampler, k: Tensor, *_: object) -> list[Any]:
    """More than two of the kernel's blocks of channels, with decays from weak to strong."""
    channels = sampler.limit_size(k.shape[2], 159)
    k, v = sampler.sample_normal(2, 2, sampler.length, channels)
    log_w, u = -torch.exp(9 * sampler.sample_uniform(channels) - 6), sampler.sample_normal(channels)
    state = sampler.sample_uniform(2, 3, channels) + 0.5
    return [2 * k, v, log_w, u, state, sampler.sample_mask(2), None, None, sampler.sample_seq_idx(2)]


OP = Op(
    scan_tokens,
    name="wkv4",
    portable=scan_chunks,
    kernels={"numba": ".cpu", "triton": ".gpu"},
    output_shapes=_get_output_shapes,
    create_probe=_create_probe,
    schema="(Tensor k, Tensor v, Tensor log_w, Tensor u, Tensor? state, Tensor? mask, "
    "bool bidirectional, bool return_state, bool save, str backend, Tensor? seq_idx=None) "
    "-> (Tensor, Tensor, Tensor)",
)


def wkv4(
    k: Tensor,
    v: Tensor,
    log_w: Tensor,
    u: Tensor,
    state: Tensor | None = None,
    backend: Backend | None = None,
    *,
    mask: Tensor | None = None,
    seq_idx: Tensor | None = None,
    bidirectional: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The WKV operator of RWKV-4 (arXiv 2305.13048): a weighted average of v in each channel.

    For output t, an earlier token i has the weight `exp(k_i + (t-1-i) log_w)`, and token t has `exp(u + k_t)`.

    Args:
        k: The keys, (B, T, C).
        v: The values, (B, T, C).
        log_w: The logarithm of the decay, (C,). It must be at most 0 unless `bidirectional`.
        u: The bonus of the current token, (C,).
        state: (B, 3, C): the numerator, the denominator, and the exponent that scales both. None is an empty state.
        backend: None selects Numba on a CPU, Triton on a GPU that supports it, and otherwise "torch".
        mask: Boolean (B, T). Tokens where it is False are skipped, and their outputs are 0.
        seq_idx: Integer (B, T), for packed sequences. The state is reset at each valid token whose value differs from
            the previous one's. `state` belongs to a row's first sequence, and the final state to its last.
        bidirectional: Whether to average over both directions, with one normalizer. `state` must then be None.

    Returns:
        The output (B, T, C), and the final state, which is None if `bidirectional`.
    """
    check_rank("k", k, "B, T, C")
    (batch, _, channels), device = k.shape, k.device
    check_shapes(device, "B, T, C", k.shape, v=v)
    check_shapes(device, "C,", (channels,), log_w=log_w, u=u)
    if state is not None:
        check_state(state, device, "B, 3, C", (batch, 3, channels), bidirectional)
    check_mask(mask, k)
    seq_idx = normalize_seq_idx(seq_idx, mask, k)
    if not bidirectional:  # Vision-RWKV learns decays of either sign.
        check_log_decay(log_w, mask)
    if k.dtype != v.dtype:
        k, v = cast_floating((k, v), torch.promote_types(k.dtype, v.dtype))
    log_w, u, state = cast_floating((log_w, u, state), get_compute_dtype(k.dtype))
    options = (mask, bidirectional, not bidirectional, seq_idx)
    backend = OP.select_backend(backend, (k, v, log_w, u, state, *options))
    if k.numel() == 0:
        if state is None:
            state = u.new_zeros(batch, 3, channels)
            state[:, 2] = EMPTY_EXPONENT
        return create_empty_output(v, k, log_w, u), None if bidirectional else state
    output_mask = mask if backend == "numba" else None  # Its kernel leaves masked outputs undefined.
    outputs = OP.run(backend, (zero_masked(k, output_mask), zero_masked(v, output_mask), log_w, u, state, *options))
    return zero_masked(outputs[0], output_mask), None if bidirectional else outputs[1]
