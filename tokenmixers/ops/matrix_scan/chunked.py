"""Helpers for the portable forms of wkv6 and wkv7. Tensors are split into N chunks of L tokens: (B, H, N, L, size).

The weight of token j for a later token i is exp(the sum of log_w strictly between them). Written as a quotient of
cumulative decays, it would overflow under strong decay. Instead a chunk is halved recursively, and each pair (i, j)
belongs to the one level where j is in the left half of a block and i is in the right half. Its weight is then a product
of two factors of at most 1, one from each side of that block's midpoint. All levels are computed in one batch.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tokenmixers.ops.backends import is_eager, needs_grad

MAX_CHUNK_LENGTH = 32
MAX_SEGMENT_VALUES = 1 << 23
"""The maximum number of values of r in one segment. The intermediate tensors hold about 50 times as many."""
MIN_RECOMPUTED_VALUES = 1 << 18
"""If r has at least this many values, the backward pass recomputes the intermediate tensors instead of storing them."""
_MIN_LOG_W = -1000.0  # Its exponential is 0 in float64 too. Unlike -inf, it can be multiplied by 0.

CausalScan = Callable[..., tuple[Tensor, Tensor]]
"""From (r, k, v, log_w, u, state) or (r, k, v, log_w, a, b, state) to y and the final state.

The optional keyword `is_start`, bool (B, T), marks the tokens before which the state is reset to zero.
"""


class Decays(NamedTuple):
    to_midpoint: Tensor
    """(B, H, N, levels, L, K): the decay between each token and the midpoint of its block."""
    level_masks: Tensor
    """(levels, L, L), or (B, 1, N, levels, L, L) for packed sequences: 1 at the pairs (i, j) of each level."""
    from_start: Tensor
    """(B, H, N, L, K): the decay by the chunk's earlier tokens."""
    to_end: Tensor
    """(B, H, N, L, K): the decay by the chunk's later tokens."""
    total: Tensor
    """(B, H, N, K)."""


def split_chunks(*tensors: Tensor) -> list[Tensor]:
    """(B, T, H, size) -> (B, H, N, L, size). The padding is zeros, which leave the state unchanged."""
    length, chunk_length = tensors[0].shape[1], 2
    while chunk_length < min(length, MAX_CHUNK_LENGTH):
        chunk_length *= 2
    padding = (0, 0, 0, -length % chunk_length)
    return [F.pad(x.transpose(1, 2), padding).contiguous().unflatten(2, (-1, chunk_length)) for x in tensors]


def merge_chunks(y: Tensor, length: int) -> Tensor:
    """The inverse of `split_chunks`."""
    return y.flatten(2, 3)[:, :, :length].transpose(1, 2)


def compute_decays(log_w: Tensor, is_start: Tensor | None = None) -> Decays:
    """Each exponent is a sum of terms of one sign, so there is no cancellation."""
    chunk_length, device = log_w.shape[-2], log_w.device
    level_count = int(math.log2(chunk_length))
    # Row l has each token's block index for blocks of 2^l tokens.
    block_sizes = 2 ** torch.arange(level_count + 1, device=device)  # ONNX has no shift for signed integers.
    blocks = torch.arange(chunk_length, device=device) // block_sizes[:, None]
    same_block = (blocks[:, :, None] == blocks[:, None, :]).to(log_w.dtype)
    earlier, later = same_block.tril(-1), same_block.triu(1)
    to_midpoint = torch.where(blocks[:-1, :, None] % 2 == 1, earlier[:-1], later[:-1])
    spans = torch.cat([to_midpoint, earlier[-1:], later[-1:]]).flatten(0, 1)
    log_w = log_w.clamp(min=_MIN_LOG_W)
    factors = (spans @ log_w).exp().unflatten(-2, (-1, chunk_length))
    by_level, from_start, to_end = factors.split([level_count, 1, 1], dim=-3)
    level_masks, total = earlier[1:] - earlier[:-1], log_w.sum(-2).exp()
    decays = Decays(by_level, level_masks, from_start.squeeze(-3), to_end.squeeze(-3), total)
    return decays if is_start is None else _separate_sequences(decays, is_start)


def _separate_sequences(decays: Decays, is_start: Tensor) -> Decays:
    """`decays` with 0 for every factor that crosses the start of a sequence. `is_start` is (B, T)."""
    start_counts = split_chunks(is_start[:, :, None, None].int())[0].cumsum(-2)  # (B, 1, N, L, 1)
    is_same_sequence = start_counts == start_counts.transpose(-1, -2)
    reads_state = (start_counts == 0).to(decays.total.dtype)
    return decays._replace(
        level_masks=decays.level_masks * is_same_sequence.unsqueeze(-3),
        from_start=decays.from_start * reads_state,
        to_end=decays.to_end * is_same_sequence[..., -1:].to(reads_state.dtype),
        total=decays.total * reads_state[..., -1, :],
    )


def compute_level_scores(queries: Tensor, keys: Tensor, decays: Decays) -> Tensor:
    """The decayed products of each query with the earlier keys of its chunk, by level: (B, H, N, levels, L, L).

    `queries` and `keys` are (B, H, N, levels, L, K), already multiplied by `decays.to_midpoint`.
    """
    return (queries @ keys.transpose(-1, -2)) * decays.level_masks


def scan_chunk_states(
    transitions: Tensor, writes: Tensor, state: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """The state before each chunk, and the final state, where chunk n maps S to multiply(transitions_n, S) + writes_n.

    `transitions` is (B, H, N, K, 1) for `torch.mul` or (B, H, N, K, K) for `torch.matmul`; `writes` is (B, H, N, K, V).
    """
    states = _scan_in_pairs(transitions, writes, state, multiply)
    return states, multiply(transitions[:, :, -1], states[:, :, -1]) + writes[:, :, -1]


def _scan_in_pairs(
    transitions: Tensor, writes: Tensor, state: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Each recursion composes neighbouring chunks, so the depth is log2(N)."""
    count = writes.shape[2]
    if count == 1:
        return state[:, :, None]
    if count % 2:
        transitions, writes = (F.pad(x, (0, 0, 0, 0, 0, 1)) for x in (transitions, writes))
    (first, second), (first_write, second_write) = (x.unflatten(2, (-1, 2)).unbind(3) for x in (transitions, writes))
    even = _scan_in_pairs(multiply(second, first), multiply(second, first_write) + second_write, state, multiply)
    return torch.stack([even, multiply(first, even) + first_write], dim=3).flatten(2, 3)[:, :, :count]


def limit_memory(scan: CausalScan) -> CausalScan:
    """`scan` over segments of at most MAX_SEGMENT_VALUES values. The backward pass recomputes large ones."""

    def scan_in_segments(*arguments: Tensor, is_start: Tensor | None = None) -> tuple[Tensor, Tensor]:
        *inputs, state = arguments
        r, outputs = inputs[0], []
        batch, length, heads, key_size = r.shape
        segment_length = MAX_CHUNK_LENGTH * max(1, MAX_SEGMENT_VALUES // (batch * MAX_CHUNK_LENGTH * heads * key_size))
        tokens, bonus = [x for x in inputs if x.dim() == 4], [x for x in inputs if x.dim() == 2]
        # torch.func forbids checkpointing, and a compiler decides for itself what to recompute.
        recomputes = is_eager(r) and r.numel() >= MIN_RECOMPUTED_VALUES and needs_grad(*arguments)
        segments = zip(*(x.split(segment_length, 1) for x in tokens), strict=True)
        for index, segment in enumerate(segments if length > segment_length else [tokens]):
            starts = None if is_start is None else is_start[:, index * segment_length : (index + 1) * segment_length]
            segment_arguments = (*segment, *bonus, state, starts)
            if recomputes:
                y, state = checkpoint(scan, *segment_arguments, use_reentrant=False, preserve_rng_state=False)
            else:
                y, state = scan(*segment_arguments)
            outputs.append(y)
        return torch.cat(outputs, dim=1), state

    return scan_in_segments
