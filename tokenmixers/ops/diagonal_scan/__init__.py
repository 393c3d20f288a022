"""S4D's time-invariant scan (arXiv 2206.11893). A complex tensor has its real and imaginary parts on an axis of 2."""

from typing import Any

import torch
from torch import Tensor

from tokenmixers.ops.define import define_op
from tokenmixers.ops.diagonal_scan.portable import run_portable_scan
from tokenmixers.ops.precise_math import compute_expm1
from tokenmixers.ops.recurrence import run_recurrence
from tokenmixers.ops.scan_order.boundaries import check_no_state, find_resets
from tokenmixers.ops.scan_order.pairwise import clear_at_resets
from tokenmixers.ops.tensors import Shape, get_compute_dtype, zero_masked
from tokenmixers.ops.verification import ProbeSampler


def _get_input_shapes(u: Tensor, w: Tensor, *others: Any) -> list[Shape]:
    *_, state, seq_idx = others
    check_no_state(seq_idx, "state", state)
    modes = (2, w.shape[1], u.shape[2])
    return [u.shape, modes, modes, u.shape[2:], u.shape[:1], (u.shape[0], *modes), u.shape[:2]]


def _create_probe(sampler: ProbeSampler, u: Tensor, w: Tensor, *_: object) -> list[Tensor]:
    shape = (w.shape[1], sampler.limit_size(u.shape[2], 48))
    radius, angle = 1 - 0.1 * sampler.sample_uniform(*shape), sampler.sample_normal(*shape)
    u, w = sampler.sample_normal(2, sampler.length, shape[1]), radius * torch.stack([angle.cos(), angle.sin()])
    c, D, state = sampler.sample_normal(2, *shape), sampler.sample_normal(shape[1]), sampler.sample_normal(2, 2, *shape)
    return [u, w, c, D, torch.tensor([sampler.length, sampler.length // 3]), state, sampler.sample_seq_idx(2)]


def _step_state(
    h: tuple[Tensor, Tensor], u: Tensor, is_valid: Tensor | None, reset: Tensor | None, w: Tensor, c: Tensor
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """One token, in real arithmetic, since ONNX has no complex numbers."""
    old_real, old_imag = (clear_at_resets(part, reset) for part in h)
    real = w[0] * old_real - w[1] * old_imag + c[0] * u[:, None]
    imag = w[0] * old_imag + w[1] * old_real + c[1] * u[:, None]
    if is_valid is not None:
        real, imag = real.where(is_valid[:, None, None], old_real), imag.where(is_valid[:, None, None], old_imag)
    # The strides of a complex tensor's real part set the order of the sum, on which stored bitstreams depend.
    return torch.stack([real, imag], dim=-1)[..., 0].sum(1), (real, imag)


@define_op(
    input_shapes=_get_input_shapes,
    output_shapes=lambda u, w, c, D, lengths, state, _: [u.shape] if state is None else [u.shape, state.shape],
    portable=run_portable_scan,
    create_probe=_create_probe,
    kernels={"numba": ".cpu", "triton": ".gpu"},
    schema="(Tensor? u, Tensor? w, Tensor? c, Tensor? D, Tensor? lengths, Tensor? state, bool save=False, "
    'str backend="numba", Tensor? seq_idx=None) -> Tensor[]',
)
def diagonal_scan(
    u: Tensor, w: Tensor, c: Tensor, D: Tensor, lengths: Tensor | None, state: Tensor | None, seq_idx: Tensor | None
) -> list[Tensor]:
    """h_t = w h_{t-1} + c u_t, and y_t = Re(the sum of h_t over modes) + D u_t.

    u and y are (B, T, C); w and c (2, N, C); D (C,); the state (B, 2, N, C). Given int64 `lengths` (B,), a sample's
    final state is its state after that many tokens, and its later outputs are unspecified. h_{t-1} is 0 where
    `seq_idx` (B, T) changes.
    """
    h = (u.new_zeros(u.shape[0], *w.shape) if state is None else state).unbind(1)
    mask = None if lengths is None else torch.arange(u.shape[1], device=u.device) < lengths[:, None]
    y, h = run_recurrence(_step_state, h, (u, mask, None if seq_idx is None else find_resets(seq_idx)), (w, c))
    y = zero_masked(y + D * u, mask)
    return [y] if state is None else [y, torch.stack(h, dim=1)]


@define_op(
    elementwise=True,
    input_shapes=lambda dt, A_log, *_: [A_log.shape[1:], A_log.shape[:2], A_log.shape, (2, *A_log.shape)],
    kernels={"triton": ".gpu_discretization"},
)
def discretize_modes(dt: Tensor, A_log: Tensor, A_imag: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    """`diagonal_scan`'s w = exp(dt A) and c = 2 C (w - 1) / A: the zero-order hold of A = -exp(A_log) + i A_imag.

    dt is (C,); A_log and A_imag (N, C); C, w and c (2, N, C). The results are at least float32. Real arithmetic
    compiles, and is faster than complex.
    """
    dtype = get_compute_dtype(C.dtype)
    a, b, (p, q) = -A_log.to(dtype).exp(), A_imag.to(dtype), C
    radius_minus_one, angle = compute_expm1(dt * a), dt * b
    radius = 1 + radius_minus_one
    # w - 1, without cancellation.
    real, imag = radius_minus_one - 2 * radius * (angle / 2).sin().square(), radius * angle.sin()
    scale = 2 / (a * a + b * b)
    p, q = (p * a + q * b) * scale, (q * a - p * b) * scale  # 2 C / A
    return torch.stack([1 + real, imag]), torch.stack([p * real - q * imag, p * imag + q * real])
