"""Multi-head self-attention."""

from functools import partial

import torch
from torch import Tensor

from tokenmixers.errors import UsageError, require_bool, require_int, require_positive
from tokenmixers.mixers.base import Capabilities, Context, Mixer, State
from tokenmixers.mixers.layers import append_to_cache, count_heads, extend_mask
from tokenmixers.mixers.layers.fused_attention import (
    attend_bidirectionally,
    attend_with_dense_mask,
    match_sequences,
    run_fused_attention,
)
from tokenmixers.mixers.layers.norms import RMSNorm
from tokenmixers.mixers.layers.packed_attention import attend_separately, attend_with_nan_isolation, can_read_lengths
from tokenmixers.mixers.layers.rotary import compute_angles, compute_positions
from tokenmixers.mixers.layers.sliding_window import SlidingWindow
from tokenmixers.mixers.registry import register_mixer
from tokenmixers.ops.backends import is_eager
from tokenmixers.ops.linear import Linear
from tokenmixers.ops.rotary import rotate_pairs
from tokenmixers.ops.scan_order import merge_directions, split_directions

MIN_PACKED_TOKENS = 256  # Below this, a T x T mask costs less than moving the tokens.
QUERY_BLOCK_SIZE = 1024  # Bounds the size of the mask for a long chunk that follows a cache.


@register_mixer("attention")
class Attention(Mixer):
    """Multi-head self-attention (Vaswani et al. 2017, arXiv 1706.03762). The state is a cache of keys and values.

        q, k, v = qkv(x)
        q, k = rotate(q_norm(q)), rotate(k_norm(k))
        y = proj(softmax(q k^T / sqrt(head_size)) v)

    Args:
        num_heads: The number of query heads. Pass either this or `head_size`.
        head_size: By default, the divisor of `dim` nearest to 64.
        rotary: Apply rotary position embeddings (arXiv 2104.09864) by index, or by frame, row and column on a grid.
        bias: Whether the projections have biases.
        num_kv_heads: The number of key and value heads, each of which serves consecutive query heads
            (arXiv 2305.13245). By default, `num_heads`.
        window: A token sees itself and the `window - 1` valid tokens before it, and with `causal=False` as many after
            it. A grid is counted in raster order. Prefix tokens see and are seen at any distance.
        qk_norm: Apply RMSNorm to each head of the queries and the keys, as Qwen3 does.
        rotary_base: The base of the rotary frequencies. By default 10,000 for a sequence and 100 for a grid.
    """

    capabilities = Capabilities(streams=True, uses_grid=True, video_grids=True, packs=True, exports_onnx=True)

    def __init__(
        self,
        dim: int = 512,
        causal: bool = True,
        num_heads: int | None = None,
        head_size: int | None = None,
        rotary: bool = False,
        bias: bool = True,
        num_kv_heads: int | None = None,
        window: int | None = None,
        qk_norm: bool = False,
        rotary_base: float | None = None,
    ) -> None:
        super().__init__(dim, causal)
        require_bool(rotary=rotary, bias=bias, qk_norm=qk_norm)
        self.num_heads = count_heads(dim, num_heads, head_size)
        self.num_kv_heads = self.num_heads if num_kv_heads is None else num_kv_heads
        require_int(1, num_kv_heads=self.num_kv_heads, window=1 if window is None else window)
        if self.num_heads % self.num_kv_heads:
            raise UsageError(f"num_kv_heads={num_kv_heads} does not divide num_heads={self.num_heads} (dim={dim}).")
        head_size = dim // self.num_heads
        if rotary and head_size < 4:
            raise UsageError(f"rotary=True needs a head size of at least 4, got {head_size}.")
        if rotary_base is not None:
            require_positive(rotary_base=rotary_base)
            if not rotary:
                raise UsageError(f"rotary_base={rotary_base} has no effect without rotary=True.")
        self.rotary, self.rotary_base, self.window, self.qk_norm = rotary, rotary_base, window, qk_norm
        self.qkv = Linear(dim, dim + 2 * self.num_kv_heads * head_size, bias=bias)
        self.proj = Linear(dim, dim, bias=bias)
        if qk_norm:
            self.q_norm, self.k_norm = RMSNorm(head_size), RMSNorm(head_size)

    def mix(self, x: Tensor, context: Context, state: State | None) -> tuple[Tensor, State]:
        past_length = 0 if state is None else state["keys"].shape[2]
        mask = extend_mask(state, context.mask, past_length, x)
        next_state = {} if mask is None else {"mask": mask}
        # Splitting before the transpose lets the backward pass join the gradients in the projection's layout.
        head_counts = [self.num_heads, self.num_kv_heads, self.num_kv_heads]
        q, k, v = self.qkv(x).unflatten(2, (sum(head_counts), -1)).split_with_sizes(head_counts, dim=2)
        if self.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.rotary:
            if self.window is None:
                positions = compute_positions(x, past_length, mask, context)
            else:  # The cache drops tokens, so the state counts them.
                positions = compute_positions(x, 0, context.mask, context)
                positions = positions if state is None else positions + state["position"][:, None]
                next_state["position"] = positions[:, -1].expand(x.shape[0]) + 1
            q, k = rotate_pairs(q, k, compute_angles(q, positions, context, self.rotary_base, self.window is not None))
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        next_state = {"keys": k, "values": v} | next_state
        if state is not None:
            k, next_state["keys"] = append_to_cache(state["keys"], k)
            v, next_state["values"] = append_to_cache(state["values"], v)

        window = None
        if self.window is not None:
            window = SlidingWindow(self.window, self.causal, context.num_prefix, context.grid is not None)
            next_state = window.trim_cache(next_state) if context.streaming else next_state
        attend, seq_idx = partial(_attend, causal=self.causal, window=window), context.seq_idx
        if seq_idx is None:
            y = attend(q, k, v, mask)
        elif can_read_lengths(q):
            y = attend_separately(attend, q, k, v, self.causal, mask, seq_idx)
        else:
            y = attend_with_nan_isolation(partial(attend, seq_idx=seq_idx), q, k, v, mask, seq_idx)
        return self.proj(_merge_heads(y)), next_state


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    window: SlidingWindow | None,
    seq_idx: Tensor | None = None,
) -> Tensor:
    """q (B, H, T, N) is the last T of the S tokens in k, v (B, H_kv, S, N), `mask` and `seq_idx` (B, S)."""
    if window is not None and not window.covers(k.shape[2]):
        return window.attend(q, k, v, mask, seq_idx)
    if seq_idx is not None:
        return attend_with_dense_mask(q, k, v, causal, mask, match_sequences(seq_idx, seq_idx))
    if not causal:
        return attend_bidirectionally(q, k, v, mask)
    return _attend_causally(q, k, v, mask) if q.shape[2] == k.shape[2] else _attend_after_cache(q, k, v, mask)


def _attend_causally(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Moving the padding to the end, after every valid token, avoids a T x T mask."""
    if mask is None:
        return run_fused_attention(q, k, v, is_causal=True)
    if is_eager(q) and q.shape[2] < MIN_PACKED_TOKENS:
        return _attend_after_cache(q, k, v, mask)
    ranks, head_size = mask.cumsum(1), q.shape[3]
    packed = split_directions(_merge_heads(q), mask, ranks, False, _merge_heads(k), _merge_heads(v))
    q, k, v = (_split_heads(x, head_size) for x in packed)
    y = run_fused_attention(q, k, v, is_causal=True)
    return _split_heads(merge_directions(_merge_heads(y), None, mask, ranks), head_size)


def _attend_after_cache(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    if is_eager(q) and q.shape[2] > QUERY_BLOCK_SIZE:
        blocks, stop = [], k.shape[2] - q.shape[2]
        for block in q.split(QUERY_BLOCK_SIZE, dim=2):
            stop += block.shape[2]
            block_mask = None if mask is None else mask[:, :stop]
            blocks.append(_attend_after_cache(block, k[:, :, :stop], v[:, :, :stop], block_mask))
        return torch.cat(blocks, dim=2)
    if mask is None and q.shape[2] == 1:
        return run_fused_attention(q, k, v)
    return attend_with_dense_mask(q, k, v, True, mask)


def _merge_heads(x: Tensor) -> Tensor:
    """(B, H, T, N) -> (B, T, H N)."""
    return x.transpose(1, 2).flatten(2)


def _split_heads(x: Tensor, head_size: int) -> Tensor:
    return x.unflatten(2, (-1, head_size)).transpose(1, 2)
