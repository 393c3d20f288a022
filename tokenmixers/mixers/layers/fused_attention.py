"""Calls of PyTorch's fused attention. q is (B, H, T, N), and k and v are (B, H_kv, S, N), where H_kv divides H."""

import torch
import torch.nn.functional as F
from torch import Tensor


def run_fused_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False
) -> Tensor:
    """`scaled_dot_product_attention`, with grouped heads. All heads share `attn_mask`."""
    if q.shape[1] == k.shape[1]:
        return F.scaled_dot_product_attention(q, k, v, attn_mask, is_causal=is_causal)
    if q.shape[2] == 1 and not is_causal:  # With a group's heads as the queries, the cache is read once and not copied.
        queries = q[:, :, 0].unflatten(1, (k.shape[1], -1))
        return F.scaled_dot_product_attention(queries, k, v, attn_mask).flatten(1, 2)[:, :, None]
    if q.is_cpu:
        return F.scaled_dot_product_attention(q, k, v, attn_mask, is_causal=is_causal, enable_gqa=True)
    # On a GPU, `enable_gqa` with a mask or in float32 can select the unfused kernel, whose memory is quadratic.
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, attn_mask, is_causal=is_causal)


def attend_bidirectionally(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Each query sees the keys that `mask` (B, S) allows, or all of them if it allows none."""
    return run_fused_attention(q, k, v, None if mask is None else (mask | ~mask.any(1, keepdim=True))[:, None, None])


def attend_with_dense_mask(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None, *conditions: Tensor
) -> Tensor:
    """q is the last T of the S tokens. A query sees itself, and the keys that `mask` (B, S) and `conditions` allow.

    Each condition is bool (B or 1, T, S). Padding sees itself too, since some kernels give NaN for an empty row.
    """
    keys = torch.arange(k.shape[2], device=q.device)
    queries = torch.arange(k.shape[2] - q.shape[2], k.shape[2], device=q.device)[:, None]
    if mask is None and not conditions:
        return run_fused_attention(q, k, v, keys <= queries if causal else None)
    is_visible = keys < queries if causal else keys != queries
    for condition in conditions if mask is None else (mask[:, None], *conditions):
        is_visible = is_visible & condition
    return run_fused_attention(q, k, v, (is_visible | (keys == queries))[:, None])


def match_sequences(query_ids: Tensor, key_ids: Tensor) -> Tensor:
    """Whether each query (..., T) is in the same sequence as each key (..., S), as (..., T, S)."""
    return query_ids[..., :, None] == key_ids[..., None, :]
