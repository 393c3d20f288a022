"""The portable form of wkv6: matrix products over chunks, as `matrix_scan/chunked.py` describes."""

import torch
from torch import Tensor

from tokenmixers.ops.matrix_scan.chunked import (
    compute_decays,
    compute_level_scores,
    merge_chunks,
    scan_chunk_states,
    split_chunks,
)


def scan_chunks(
    r: Tensor, k: Tensor, v: Tensor, log_w: Tensor, u: Tensor, state: Tensor, is_start: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    length, current_token = r.shape[1], (r * u * k).sum(-1, keepdim=True) * v
    r, k, v, log_w = split_chunks(r, k, v, log_w)
    decays = compute_decays(log_w, is_start)
    r_by_level, k_by_level = (x.unsqueeze(-3) * decays.to_midpoint for x in (r, k))
    scores = compute_level_scores(r_by_level, k_by_level, decays).sum(-3)
    states, state = scan_chunk_states(
        decays.total[..., None], (k * decays.to_end).transpose(-1, -2) @ v, state, torch.mul
    )
    y = (r * decays.from_start) @ states + scores @ v
    return current_token + merge_chunks(y, length), state
