"""The portable forms of `diagonal_scan`: an FFT convolution, and a blocked scan for packed sequences."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmixers.ops.scan_order.pairwise import compute_states
from tokenmixers.ops.tensors import zero_masked

_BLOCK_LENGTH = 64


def _to_complex(x: Tensor) -> Tensor:
    return torch.complex(*x.unbind(-3))


def _compute_powers(w: Tensor, count: int) -> Tensor:
    """w^0 to w^(count - 1), on a new first axis. The backward pass of `cumprod` would synchronize with the host."""
    powers = torch.ones_like(w[None])
    while len(powers) < count:
        powers, w = torch.cat([powers, powers[: count - len(powers)] * w]), w * w
    return powers


def _zero_padding(y: Tensor, lengths: Tensor | None) -> Tensor:
    return y if lengths is None else zero_masked(y, torch.arange(y.shape[1], device=y.device) < lengths[:, None])


def _scan_by_fft(
    u: Tensor, w: Tensor, c: Tensor, D: Tensor, lengths: Tensor | None, state: Tensor | None
) -> list[Tensor]:
    """w^t is two factors of sqrt(T) values each, so no tensor is (T, N, C)."""
    w, c, length = _to_complex(w), _to_complex(c), u.shape[1]
    block_length = math.isqrt(length) + 1
    fine = _compute_powers(w, block_length)
    coarse = _compute_powers(fine[-1] * w, block_length)

    def compute_response(h: Tensor) -> Tensor:
        """Re sum_n h w^t for t < T: (B, N, C) -> (B, T, C)."""
        return torch.einsum("binc,jnc->bijc", h[:, None] * coarse, fine).real.flatten(1, 2)[:, :length]

    size = 2 * length  # Twice the length, so that the end does not wrap around to the start.
    spectrum = torch.fft.rfft(u, size, dim=1) * torch.fft.rfft(compute_response(c[None]), size, dim=1)
    y = torch.fft.irfft(spectrum, size, dim=1)[:, :length] + D * u
    if state is None:
        return [_zero_padding(y, lengths)]
    counts = torch.full((len(u),), length, device=u.device) if lengths is None else lengths
    index_by_lag = counts[:, None] - 1 - torch.arange(block_length * block_length, device=u.device)
    past = F.pad(u, (0, 0, 1, 0)).take_along_dim((index_by_lag + 1).clamp(min=0)[..., None], dim=1).to(w.dtype)
    update = (torch.einsum("bijc,jnc->binc", past.unflatten(1, (block_length, block_length)), fine) * coarse).sum(1)
    h = _to_complex(state) * coarse[counts // block_length] * fine[counts % block_length] + c * update
    return [_zero_padding(y + compute_response(_to_complex(state) * w), lengths), torch.stack([h.real, h.imag], dim=1)]


def _convolve_blocks(u: Tensor, taps: Tensor, ids: Tensor) -> Tensor:
    """The causal convolution of u (C, rows, L) with taps (C, L), within each sequence of ids (rows, L).

    At each scale, the first half of every span is applied to its second half. Only the sequence that contains the
    middle can be in both, so one selection on each side replaces a mask over pairs of tokens.
    """
    y, half = u * taps[:, :1, None], 1
    while half < u.shape[2]:
        first_ids, second_ids = ids.reshape(-1, 2, half).unbind(1)
        inputs = torch.where(first_ids == first_ids[:, -1:], u.reshape(len(u), -1, 2 * half)[..., :half], 0)
        toeplitz = taps[:, 1 : 2 * half].unfold(1, half, 1).flip(1)
        outputs = torch.where(second_ids == first_ids[:, -1:], inputs @ toeplitz, 0)
        y, half = y + F.pad(outputs, (half, 0)).view(y.shape), 2 * half
    return y


def _scan_in_blocks(u: Tensor, w: Tensor, c: Tensor, D: Tensor, seq_idx: Tensor) -> Tensor:
    """An FFT cannot restart, so this convolves within blocks of tokens, and scans the states between the blocks."""
    (batch, length, channels), padding = u.shape, -u.shape[1] % _BLOCK_LENGTH
    blocks = F.pad(u, (0, 0, 0, padding)).permute(2, 0, 1).contiguous().view(channels, batch, -1, _BLOCK_LENGTH)
    ids = F.pad(seq_idx, (0, padding), value=-1).unflatten(1, (-1, _BLOCK_LENGTH))
    last_ids = ids[..., -1:]
    previous_ids = F.pad(last_ids, (0, 0, 1, -1))
    powers = _compute_powers(_to_complex(w), _BLOCK_LENGTH + 1)
    responses = torch.view_as_real(_to_complex(c) * powers[:-1])
    y = _convolve_blocks(blocks.flatten(1, 2), responses[..., 0].sum(1).T, ids.flatten(0, 1)).view(blocks.shape)

    parts = torch.einsum("cbkl,lncp->bkncp", torch.where(ids == last_ids, blocks, 0), responses.flip(0))
    updates = torch.complex(*parts.unbind(-1))
    h = compute_states(powers[-1].expand_as(updates), updates, (last_ids != previous_ids)[..., 0])
    previous_h = torch.view_as_real(F.pad(h, (0, 0, 0, 0, 1, -1)))
    carried = torch.einsum("bkncp,lncp->cbkl", previous_h, torch.stack([powers[1:].real, -powers[1:].imag], dim=-1))
    y = y + torch.where(ids == previous_ids, carried, 0)
    return D * u + y.flatten(2)[..., :length].permute(1, 2, 0)


def run_portable_scan(
    u: Tensor, w: Tensor, c: Tensor, D: Tensor, lengths: Tensor | None, state: Tensor | None, seq_idx: Tensor | None
) -> list[Tensor]:
    if seq_idx is None:
        return _scan_by_fft(u, w, c, D, lengths, state)
    return [_zero_padding(_scan_in_blocks(u, w, c, D, seq_idx), lengths)]
