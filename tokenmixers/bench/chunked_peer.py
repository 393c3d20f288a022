"""The chunked form of wkv6 and wkv7 in plain PyTorch, as the peer that needs no custom kernel.

It divides by cumulative decays, so it overflows under strong decay, which the benchmark's inputs do not have.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_chunked_wkv(r: Tensor, k: Tensor, v: Tensor, log_w: Tensor, *u_or_a_b: Tensor, chunk_size: int) -> Tensor:
    """Takes the arguments of `wkv6` or `wkv7`, and returns y."""
    length, is_wkv7 = r.shape[1], len(u_or_a_b) == 2
    bonus = 0 if is_wkv7 else (r * u_or_a_b[0] * k).sum(-1, keepdim=True) * v

    def split_chunks(x: Tensor) -> Tensor:
        """(B, T, H, N) -> (chunks, B, H, chunk_size, N)."""
        padded = F.pad(x, (0, 0, 0, 0, 0, -length % chunk_size))
        return padded.unflatten(1, (-1, chunk_size)).permute(1, 0, 3, 2, 4).contiguous()

    r, k, v, log_w = map(split_chunks, (r, k, v, log_w))
    log_decay = log_w.cumsum(-2)
    inclusive_decay, exclusive_decay, inverse_decay = log_decay.exp(), (log_decay - log_w).exp(), (-log_decay).exp()
    r, k = r * (inclusive_decay if is_wkv7 else exclusive_decay), k * inverse_decay
    y, updates = (r @ k.mT).tril(0 if is_wkv7 else -1) @ v, k.mT @ v
    chunk_decays, state, states = inclusive_decay[..., -1, :, None], torch.zeros_like(updates[0]), []
    if is_wkv7:
        a, b = split_chunks(u_or_a_b[0]) * exclusive_decay, split_chunks(u_or_a_b[1]) * inverse_decay
        right_side = torch.cat([a, (a @ k.mT).tril(-1) @ v], dim=-1)
        solution = torch.linalg.solve_triangular(-(a @ b.mT).tril(-1), right_side, upper=False, unitriangular=True)
        weights, offsets = solution.split([a.shape[-1], v.shape[-1]], dim=-1)
        removals = []
        for decay, update, b_chunk, weight, offset in zip(chunk_decays, updates, b, weights, offsets, strict=True):
            states.append(state)
            removals.append(weight @ state + offset)
            state = decay * (state + update + b_chunk.mT @ removals[-1])
        y = y + (r @ b.mT).tril() @ torch.stack(removals)
    else:
        for decay, update in zip(chunk_decays, updates, strict=True):
            states.append(state)
            state = decay * (state + update)
    y = y + r @ torch.stack(states)
    return y.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :length] + bonus
