"""The ops between the RWKV layers' projections and their scans. `mixers/rwkv/shift.py` defines the token shift.

Each is defined here in plain PyTorch, where it takes many passes over memory. In eager mode a kernel takes one pass.
Compilers get the definition, and fuse it themselves.

An argument named `hidden` is the (B, T, R) activation inside a low-rank pair. A Triton kernel multiplies it by the
pair's second factor (R, C) itself. On a CPU the definition does, and then calls an op with a Numba kernel.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmixers.ops.backends import Backend
from tokenmixers.ops.define import Op, define_op
from tokenmixers.ops.linear import linear
from tokenmixers.ops.tensors import get_compute_dtype

NORM_EPSILON = 64e-5
MIN_KEY_NORM = 1e-12
MIN_GOOSE_LOG_DECAY = -math.exp(-0.5)
TRITON_MAX_HEAD_SIZE = 1024


def _find_unsupported(backend: Backend, *inputs: Tensor) -> str | None:
    first = inputs[0]
    if backend == "numba":
        is_supported = first.dtype in (torch.float32, torch.float64) and all(x.dtype == first.dtype for x in inputs)
        return None if is_supported else "needs all inputs in float32, or all in float64"
    if first.dim() == 4 and first.shape[3] > TRITON_MAX_HEAD_SIZE:
        return f"takes heads of up to {TRITON_MAX_HEAD_SIZE} channels, got {first.shape[3]}"
    return "has no float64 kernels" if any(x.dtype == torch.float64 for x in inputs) else None


def _define_op(input_shapes: Callable[..., list[Any]], **kernels: str) -> Callable[..., Op]:
    return define_op(elementwise=True, input_shapes=input_shapes, kernels=kernels, find_unsupported=_find_unsupported)


def _get_low_rank_shapes(x: Tensor, hidden: Tensor) -> list[Any]:
    """The shapes of `hidden` and the second factor, for a product with the tokens and channels of x."""
    return [(*x.shape[:2], hidden.shape[-1]), (hidden.shape[-1], x.shape[2:].numel())]


def _get_channel_shapes(x: Tensor, count: int) -> list[Any]:
    return [(x.shape[2:].numel(),)] * count


def _get_flat_shape(x: Tensor) -> tuple[int, ...]:
    return (*x.shape[:2], x.shape[2:].numel())


def _get_lerp_shapes(x: Tensor, neighbors: Tensor, *coefficients: Tensor) -> list[Any]:
    neighbors_shape = (x.shape[0], 1, x.shape[2]) if neighbors.shape[1] == 1 else x.shape
    return [x.shape, neighbors_shape, *[x.shape if coefficients[0].dim() == 3 else x.shape[2:]] * len(coefficients)]


@_define_op(_get_lerp_shapes, numba=".cpu:NumbaLerpNeighbors")
def lerp_neighbors(x: Tensor, neighbors: Tensor, *coefficients: Tensor) -> tuple[Tensor, ...]:
    """x + (neighbor - x) mu for each mu, which is (C,) or (B, T, C).

    x is (B, T, C). `neighbors` is that too, or (B, 1, C): then it precedes x, and a neighbor is the previous token.
    """
    if neighbors.shape[1] != x.shape[1]:
        neighbors = torch.cat([neighbors, x], dim=1)[:, :-1]
    difference = neighbors - x
    return tuple(x.addcmul(difference, mu) for mu in coefficients)


def _find_unsupported_cast(backend: Backend, *factors: Tensor) -> str | None:
    device = factors[0].device
    is_cast = torch.is_autocast_enabled(device.type) and all(x.dtype == torch.float32 for x in factors)
    return None if is_cast and all(x.device == device for x in factors) else "needs float32 tensors under autocast"


@define_op(elementwise=True, kernels={"triton": ".gpu:CastFactors"}, find_unsupported=_find_unsupported_cast)
def cast_factors(*factors: Tensor) -> tuple[Tensor, ...]:
    """A layer's low-rank factors, for use in matrix products.

    Autocast takes a launch for each factor and for each gradient. The kernel casts them all in one launch each way.
    """
    return factors


@_define_op(lambda x: [], triton=".gpu:SquaredRelu")
def squared_relu(x: Tensor) -> Tensor:
    """relu(x)^2, in the dtype of x. CUDA's autocast would run `square` in float32."""
    x = x.relu()
    return x * x


@_define_op(lambda r, y: [y.shape, r.shape], triton=".gpu:SigmoidGate")
def apply_sigmoid_gate(r: Tensor, y: Tensor) -> Tensor:
    return r.sigmoid() * y


def _get_decay_shapes(hidden: Tensor, weight: Tensor, bias: Tensor) -> list[Any]:
    return [(*hidden.shape[:2], len(weight)), (len(weight), len(bias)), (len(bias),)]


@_define_op(_get_decay_shapes, triton=".gpu:FinchDecay")
def compute_finch_decay(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """log_w = -exp(bias + hidden weight), (B, T, C). It is at least float32, except from the bfloat16 kernel."""
    return -(bias + linear(hidden, weight.T).to(get_compute_dtype(hidden.dtype))).exp()


def _get_norm_shapes(y: Tensor, *_: Tensor) -> list[Any]:
    return [y.shape, _get_flat_shape(y), *_get_channel_shapes(y, 2)]


def _normalize_heads(y: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(y, y.shape[-1:], eps=NORM_EPSILON).flatten(2) * weight + bias


@_define_op(_get_norm_shapes, numba=".cpu:NumbaNormalizeAndGate", triton=".gpu:NormalizeAndGate")
def normalize_and_gate(y: Tensor, gate: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """GroupNorm(y) SiLU(gate), (B, T, C). y is (B, T, H, N), gate is (B, T, C), and weight and bias are (C,)."""
    return (_normalize_heads(y, weight, bias) * F.silu(gate)).to(y.dtype)


def _get_residual_shapes(v: Tensor, v_first: Tensor, hidden: Tensor, *_: Tensor) -> list[Any]:
    return [_get_flat_shape(v), v.shape, *_get_low_rank_shapes(v, hidden), *_get_channel_shapes(v, 1)]


@_define_op(_get_residual_shapes, triton=".gpu:ValueResidual")
def add_value_residual(v: Tensor, v_first: Tensor, hidden: Tensor, v2: Tensor, v0: Tensor) -> Tensor:
    """lerp(v, v_first, sigmoid(v0 + hidden v2)), for v and v_first (B, T, C)."""
    return torch.lerp(v, v_first, torch.sigmoid(linear(hidden, v2.T, v0)))


def _get_update_shapes(
    r: Tensor, k: Tensor, decay_hidden: Tensor, w2: Tensor, rate_hidden: Tensor, *_: Any
) -> list[Any]:
    low_rank_shapes = [*_get_low_rank_shapes(k, decay_hidden), *_get_low_rank_shapes(k, rate_hidden)]
    return [k.shape, r.shape, *low_rank_shapes, *_get_channel_shapes(k, 5)]


@_define_op(_get_update_shapes, triton=".gpu:GooseUpdate")
def compute_goose_update(
    r: Tensor, k: Tensor, decay_hidden: Tensor, w2: Tensor, rate_hidden: Tensor, a2: Tensor,
    w0: Tensor, a0: Tensor, k_k: Tensor, k_a: Tensor, r_k: Tensor,
) -> tuple[Tensor, ...]:  # fmt: skip
    """wkv7's r, k, log_w, a and b, all (B, T, H, N) like r and k, and the bonus (B, T, H, 1). w0 to r_k are (C,).

    r is returned unchanged, so that the backward kernel can add the scan's gradient of r to that of the bonus.
    log_w is at least float32, except from the bfloat16 kernel.
    """
    decay, rate = linear(decay_hidden, w2.T), linear(rate_hidden, a2.T, a0)
    return r, *compute_update_from_logits(r, k, decay, rate, w0, k_k, k_a, r_k)


@_define_op(
    lambda r, k, *_: [k.shape, r.shape, *[_get_flat_shape(k)] * 2, *_get_channel_shapes(k, 4)],
    numba=".cpu:NumbaGooseUpdate",
)
def compute_update_from_logits(
    r: Tensor, k: Tensor, decay: Tensor, rate: Tensor, w0: Tensor, k_k: Tensor, k_a: Tensor, r_k: Tensor
) -> tuple[Tensor, ...]:
    """k, log_w, a, b and the bonus, from the logits (B, T, C) of the decay, without w0, and of the learning rate."""
    key, decay, rate = (x.reshape(k.shape).to(get_compute_dtype(k.dtype)) for x in (k, decay, rate))
    w0, k_k, k_a, r_k = (x.view(k.shape[2:]) for x in (w0, k_k, k_a, r_k))
    log_w, rate = MIN_GOOSE_LOG_DECAY * torch.sigmoid(w0 + decay), rate.sigmoid()
    scaled_key = key * k_k  # F.normalize would give NaN second derivatives for a zero key, as on padding.
    removal_key = scaled_key / scaled_key.square().sum(-1, keepdim=True).clamp(min=MIN_KEY_NORM**2).sqrt()
    new_k = (key * (1 + (rate - 1) * k_a)).to(k.dtype)
    bonus = (r * new_k * r_k).sum(-1, keepdim=True)
    return new_k, log_w, -removal_key.to(k.dtype), (removal_key * rate).to(k.dtype), bonus


def _get_output_shapes(y: Tensor, bonus: Tensor, v: Tensor, hidden: Tensor, *_: Tensor) -> list[Any]:
    return [v.shape, (*y.shape[:3], 1), y.shape, *_get_low_rank_shapes(y, hidden), *_get_channel_shapes(y, 2)]


@_define_op(_get_output_shapes, triton=".gpu:GooseOutput")
def compute_goose_output(
    y: Tensor, bonus: Tensor, v: Tensor, hidden: Tensor, g2: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    """(GroupNorm(y) + bonus v) (hidden g2), (B, T, C). y and v are (B, T, H, N), and weight and bias are (C,)."""
    return compute_output_from_gate(y, linear(hidden, g2.T), weight, bias, bonus, v)


@_define_op(lambda y, *_: [*_get_norm_shapes(y), (*y.shape[:3], 1), y.shape], numba=".cpu:NumbaNormalizeAndGate")
def compute_output_from_gate(y: Tensor, gate: Tensor, weight: Tensor, bias: Tensor, bonus: Tensor, v: Tensor) -> Tensor:
    return ((_normalize_heads(y, weight, bias) + (bonus * v).flatten(2)) * gate).to(y.dtype)
