"""Sliding-window attention in time and memory linear in the length, with a streaming cache of bounded size."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenmixers.mixers.context import State
from tokenmixers.mixers.layers.cache import keep_newest_tokens
from tokenmixers.mixers.layers.fused_attention import (
    attend_bidirectionally,
    attend_with_dense_mask,
    match_sequences,
    run_fused_attention,
)
from tokenmixers.mixers.layers.padding import Packing
from tokenmixers.ops.backends import is_eager
from tokenmixers.ops.tensors import gather_tokens

BLOCK_SIZE_MULTIPLE = 32
BLOCKS_PER_WINDOW = 4
"""More blocks compute fewer scores that are then masked, but copy each key more often."""


@dataclass(frozen=True)
class SlidingWindow:
    """A query sees the keys that are less than `size` valid tokens away. Pairs with a prefix token have no such limit.

    In all methods, q (B, H, T, N) is the last T of the S tokens of k, v (B, H_kv, S, N), and `mask` is (B, S).
    """

    size: int
    causal: bool
    num_prefix: int
    is_grid: bool

    def covers(self, length: int) -> bool:
        """Whether the window is known to hide nothing among `length` tokens."""
        return _can_branch_on(length) and length <= self.num_prefix + self.size

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seq_idx: Tensor | None) -> Tensor:
        """Return the output (B, H, T, N). `seq_idx` (B, S) requires that T = S and that there is no prefix."""
        length, key_count = q.shape[2], k.shape[2]
        reach = (self.size - 1) * (1 if self.causal else 2)
        block_size = BLOCK_SIZE_MULTIPLE * (reach // (BLOCKS_PER_WINDOW * BLOCK_SIZE_MULTIPLE) + 1)
        span = block_size + reach
        is_long = _can_branch_on(length) and length > block_size
        if is_long and _can_branch_on(key_count) and key_count > self.num_prefix + span + block_size:
            return self._attend_in_blocks(q, k, v, mask, seq_idx, block_size, span)
        ranks = self._compute_ranks(k, mask)
        # Export cannot infer that a slice from a dynamic start has `length` elements.
        queries = torch.arange(key_count - length, key_count, device=q.device)
        query_ranks, key_ranks = ranks.index_select(1, queries)[..., None], ranks[:, None]
        is_near = (key_ranks > query_ranks - self.size) & (key_ranks < query_ranks + self.size)
        if self.num_prefix:
            is_near = is_near | (key_ranks < self.num_prefix) | (query_ranks < self.num_prefix)
        conditions = [is_near] if seq_idx is None else [is_near, match_sequences(seq_idx, seq_idx)]
        return attend_with_dense_mask(q, k, v, self.causal, mask, *conditions)

    def trim_cache(self, state: State) -> State:
        """Return `state` with only the tokens that a later query can see: the prefix and the newest `size - 1`."""
        k, v, mask = state["keys"], state["values"], state.get("mask")
        key_count, capacity = k.shape[2], self.num_prefix + self.size - 1
        if is_eager(k):
            if key_count <= capacity:
                return state
            start = key_count - capacity
            if self.num_prefix == 0 and (mask is None or (mask.is_cpu and mask[:, start:].all())):
                state = state | {"keys": keep_newest_tokens(k, capacity), "values": keep_newest_tokens(v, capacity)}
                return state if mask is None else state | {"mask": mask[:, start:].clone()}
        # Under torch.jit.trace, a size is a tensor.
        length: Any
        length = key_count.clamp(max=capacity) if isinstance(key_count, Tensor) else torch.sym_min(key_count, capacity)
        slots = torch.arange(length, device=k.device)
        newest = slots + (key_count - length)
        if mask is None:
            index = torch.where(slots < self.num_prefix, slots, newest)
            return state | {"keys": k.index_select(2, index), "values": v.index_select(2, index)}
        packing = Packing(self._find_counted_tokens(mask))
        dropped_count = (packing.counts - capacity).clamp(min=0)
        index = packing.sources.gather(1, torch.where(slots < self.num_prefix, slots, slots + dropped_count))
        index = torch.where(newest == slots, slots, index)  # As in eager mode, a cache that fits keeps its order.
        k, v = (x.gather(2, index[:, None, :, None].expand(-1, x.shape[1], -1, x.shape[3])) for x in (k, v))
        return state | {"keys": k, "values": v, "mask": mask.gather(1, index)}

    def _find_counted_tokens(self, mask: Tensor) -> Tensor:
        """The valid tokens, and the prefix of a grid, which consists of the first tokens even if they are padding."""
        if not (self.is_grid and self.num_prefix):
            return mask
        return mask | (torch.arange(mask.shape[1], device=mask.device) < self.num_prefix)

    def _compute_ranks(self, k: Tensor, mask: Tensor | None) -> Tensor:
        """The number of counted tokens before each counted token, as (B or 1, S)."""
        if mask is None:
            return torch.arange(k.shape[2], device=k.device)[None]
        return self._find_counted_tokens(mask).long().cumsum(1) - 1

    def _attend_in_blocks(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seq_idx: Tensor | None, block_size: int, span: int
    ) -> Tensor:
        """Each block of queries, with the prefix and the `span` keys around the block, is one sample of a batch."""
        batch, length, key_count, device = q.shape[0], q.shape[2], k.shape[2], q.device
        past_length, block_count = key_count - length, (length + block_size - 1) // block_size
        counted = None if mask is None else self._find_counted_tokens(mask)
        sources = None if counted is None else Packing(counted).sources

        def find_tokens(ranks: Tensor) -> Tensor:
            """The index (B, ...) of the token with each rank. Padding has the ranks after the counted tokens."""
            ranks = ranks.clamp(0, key_count - 1).expand(batch, *ranks.shape[1:])
            return ranks if sources is None else gather_tokens(sources, ranks.flatten(1)).view(ranks.shape)

        def gather_blocks(x: Tensor, index: Tensor) -> Tensor:
            """x (B, H, S, N) at index (B, blocks, L), as (B blocks, H, L, N)."""
            tokens = gather_tokens(x.transpose(1, 2), index.flatten(1))
            return tokens.unflatten(1, index.shape[1:]).flatten(0, 1).transpose(1, 2)

        # Ranks are (B or 1, blocks, tokens of a block).
        first_rank = past_length if counted is None else counted[:, :past_length].sum(1, keepdim=True)
        starts = (first_rank + block_size * torch.arange(block_count, device=device)[None])[..., None]
        rows, columns = torch.arange(block_size, device=device), torch.arange(span, device=device) - (self.size - 1)
        query_ranks, key_ranks, distances = starts + rows, starts + columns, rows[:, None] - columns
        is_visible = (distances < self.size) & (distances > (0 if self.causal else -self.size))
        is_visible = is_visible & ((key_ranks >= 0) & (key_ranks < key_count))[:, :, None]
        is_self = distances == 0
        if self.num_prefix:  # These extra keys are only for the queries whose window has passed them.
            prefix = torch.arange(self.num_prefix, device=device)
            key_ranks = torch.cat([key_ranks, prefix.expand(*key_ranks.shape[:2], -1)], dim=2)
            is_visible = torch.cat([is_visible, prefix <= query_ranks[..., None] - self.size], dim=3)
            is_self = torch.cat([is_self, is_self.new_zeros(block_size, self.num_prefix)], dim=1)
        queries, keys = find_tokens(query_ranks), find_tokens(key_ranks)
        if mask is not None:
            is_visible = is_visible & mask.gather(1, keys.flatten(1)).view(keys.shape)[:, :, None]
        if seq_idx is not None:
            ids = (seq_idx.gather(1, index.flatten(1)).view(index.shape) for index in (queries, keys))
            is_visible = is_visible & match_sequences(*ids)
        attn_mask = (is_visible | is_self).expand(batch, -1, -1, -1).flatten(0, 1)[:, None]
        query_blocks = gather_blocks(q, (queries - past_length).clamp(min=0))
        y = run_fused_attention(query_blocks, gather_blocks(k, keys), gather_blocks(v, keys), attn_mask)
        y = y.transpose(1, 2).unflatten(0, (batch, block_count)).flatten(1, 2)
        if self.num_prefix and not self.causal:
            prefix_queries = gather_blocks(q, find_tokens(prefix[None, None]))
            y_prefix = attend_bidirectionally(prefix_queries, k, v, mask).transpose(1, 2)
            y = torch.cat([y_prefix, y[:, self.num_prefix :]], dim=1)
        if mask is None:
            return y[:, :length].transpose(1, 2)
        ranks = self._compute_ranks(k, mask)[:, past_length:]
        return gather_tokens(y, (ranks - first_rank).clamp(min=0)).transpose(1, 2)


def _can_branch_on(size: int) -> bool:
    """False if the graph that is being recorded must serve other sizes too. torch.compile traces again instead."""
    if not torch.compiler.is_exporting():
        return not torch.jit.is_tracing()
    from torch.fx.experimental.symbolic_shapes import has_static_value  # Slow to import outside a compiler.

    return has_static_value(size)
