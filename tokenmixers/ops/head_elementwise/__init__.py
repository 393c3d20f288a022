"""The elementwise ops of GLA, Mamba-2 and the delta rules between their projections and their scan, and a norm.

Each op works on one head of one token at a time. On a GPU, its forward and backward pass are one kernel each.
"""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from tokenmixers.ops.backends import Backend
from tokenmixers.ops.define import Op, define_op
from tokenmixers.ops.precise_math import compute_log_sigmoid
from tokenmixers.ops.tensors import Shape, get_compute_dtype

RMS_NORM_EPSILON = 1e-5
L2_NORM_EPSILON = 1e-6
GATE_TEMPERATURE = 16
TRITON_MAX_GROUP_SIZE = 8192


def _define_head_op(kernel: str, input_shapes: Callable[..., list[Shape]]) -> Callable[..., Op]:
    return define_op(elementwise=True, input_shapes=input_shapes, kernels={"triton": f".gpu:{kernel}"})


def _compute_inverse_norm(x: Tensor, scale: float, epsilon: float) -> Tensor:
    """1 / sqrt(scale |x|^2 + epsilon) over the last axis, which is kept. At least float32."""
    return (scale * x.to(get_compute_dtype(x.dtype)).square().sum(-1, keepdim=True) + epsilon).rsqrt()


@_define_head_op("GatedRMSNorm", lambda x, *_: [x.shape, x.shape, x.shape[3:]])
def apply_gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, uses_sigmoid: bool = False) -> Tensor:
    """RMSNorm(x) times SiLU(gate) or sigmoid(gate), for x and gate (B, T, H, N) and a weight (N,) for all heads."""
    normalized = x * _compute_inverse_norm(x, 1 / len(weight), RMS_NORM_EPSILON).to(x.dtype) * weight
    return (normalized * (gate.sigmoid() if uses_sigmoid else F.silu(gate))).to(x.dtype)


def _find_unsupported_norm(backend: Backend, x: Tensor, *_: Tensor) -> str | None:
    size = x.shape[3]
    return (
        None if size <= TRITON_MAX_GROUP_SIZE else f"takes groups of up to {TRITON_MAX_GROUP_SIZE} channels, got {size}"
    )


@define_op(
    elementwise=True,
    input_shapes=lambda x, *_: [x.shape, x.shape, (x.shape[2:].numel(),)],
    find_unsupported=_find_unsupported_norm,
    kernels={"triton": ".gpu:NormAfterGate"},
)
def normalize_after_gate(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    """Mamba-2's RMSNorm(x SiLU(gate)), for x and gate (B, T, G, N) and a weight (G N,). A norm covers one group."""
    normalized = F.rms_norm(x * F.silu(gate), x.shape[3:], eps=RMS_NORM_EPSILON)
    return (normalized * weight.view(x.shape[2:])).to(x.dtype)


def _get_delta_rule_shapes(q: Tensor, k: Tensor, decay: Tensor, *_: object) -> list[Shape]:
    decay_shape = q.shape if decay.dim() == 4 else q.shape[:3]
    return [q.shape, q.shape, decay_shape, q.shape[:3], q.shape[2:3], decay_shape[2:]]


@_define_head_op("DeltaRuleInputs", _get_delta_rule_shapes)
def prepare_delta_rule(
    q: Tensor, k: Tensor, decay: Tensor, rate: Tensor, A_log: Tensor, dt_bias: Tensor, max_rate: float = 1.0
) -> tuple[Tensor, ...]:
    """The r, k, log_w, a and b that make `wkv7` the gated delta rule, with q and k normalized to unit length.

    alpha = exp(-exp(A_log) softplus(decay + dt_bias)) and beta = max_rate sigmoid(rate). Then r = q / sqrt(N),
    w = alpha, a = -alpha k, and both the key and b are beta k.

    q, k and the results are (B, T, H, N); decay and rate (B, T, H); A_log and dt_bias (H,). log_w is at least float32.
    For one alpha in each channel, decay is (B, T, H, N) and dt_bias is (H, N). A decay of -inf gives alpha = 1.
    """
    dtype = get_compute_dtype(k.dtype)
    A, dt = -A_log.to(dtype).exp(), F.softplus(decay.to(dtype) + dt_bias)
    log_alpha = A[:, None] * dt if decay.dim() == 4 else (A * dt)[..., None]
    beta, inverse_norm = max_rate * rate.sigmoid()[..., None], _compute_inverse_norm(k, 1.0, L2_NORM_EPSILON)
    r = q * (_compute_inverse_norm(q, 1.0, L2_NORM_EPSILON) * q.shape[3] ** -0.5).to(q.dtype)
    a, b = k * (-log_alpha.exp() * inverse_norm).to(k.dtype), k * (beta * inverse_norm).to(k.dtype)
    return r, b, log_alpha.expand_as(k), a, b


@_define_head_op("GatedAttentionInputs", lambda q, *_: [q.shape] * 3)
def prepare_gated_attention(q: Tensor, k: Tensor, decay: Tensor) -> tuple[Tensor, ...]:
    """GLA's r and log_w for `wkv6`, and each token's score for its own value, with q scaled by 1 / sqrt(N).

    w = sigmoid(decay)^(1/16). `wkv6` reads its state before the update and GLA after it, so r = q w, and the score,
    q . k, is for `add_current_value`. All are (B, T, H, N) except the score, (B, T, H, 1). log_w is at least float32.
    """
    q, log_w = q * q.shape[3] ** -0.5, compute_log_sigmoid(decay.to(get_compute_dtype(q.dtype))) / GATE_TEMPERATURE
    return (q * log_w.exp()).to(q.dtype), log_w, (q * k).sum(3, keepdim=True)


def _get_state_space_shapes(B: Tensor, C: Tensor, step: Tensor, *_: object) -> list[Shape]:
    return [B.shape, B.shape, (*B.shape[:2], step.shape[2]), *[step.shape[2:]] * 3]


@_define_head_op("StateSpaceInputs", _get_state_space_shapes)
def prepare_state_space(
    B: Tensor, C: Tensor, step: Tensor, A_log: Tensor, dt_bias: Tensor, D: Tensor
) -> tuple[Tensor, ...]:
    """Mamba-2's r, k and log_w for `wkv6`, and each token's score for its own value. See `ssd_scan` for the arguments.

    k = dt B and w = exp(-exp(A_log) dt). As in `prepare_gated_attention`, r = C w, and the score is C . k + D.
    """
    dtype, heads_per_group = get_compute_dtype(B.dtype), step.shape[2] // B.shape[2]
    dt = F.softplus(step.to(dtype) + dt_bias)[..., None]
    log_w = -A_log.to(dtype).exp()[:, None] * dt
    overlap = (B * C).sum(3, keepdim=True, dtype=dtype)
    B, C, overlap = (x[:, :, :, None].expand(-1, -1, -1, heads_per_group, -1).flatten(2, 3) for x in (B, C, overlap))
    return (C * log_w.exp()).to(C.dtype), (B * dt).to(B.dtype), log_w.expand_as(B), overlap * dt + D[:, None]


@_define_head_op("CurrentValue", lambda y, *_: [y.shape, (*y.shape[:3], 1), y.shape])
def add_current_value(y: Tensor, score: Tensor, v: Tensor) -> Tensor:
    """y + score v, for y and v (B, T, H, N) and a score (B, T, H, 1)."""
    return y.addcmul(score, v).to(y.dtype)
