"""The optimizer of a transformers conversion.

A conversion takes few steps on small batches. There, Muon's orthogonalization takes twice as long as the forward and
backward passes. Shampoo needs 4 matrix products for each weight instead of 15, plus an occasional eigendecomposition.
"""

from typing import Any

import torch
from torch import Tensor, nn

_PROJECTION_RATE = 0.03  # Relative to the weight's RMS.
_FACTOR_RATE, _VECTOR_RATE = 0.008, 0.05
_MIN_RMS = 1e-3  # A weight that starts at zero must move too.
_MOMENTUM, _STATISTICS_DECAY, _ADAM_DECAY = 0.8, 0.95, 0.98
_EXPONENT, _DAMPING, _REFRESH_INTERVAL = -0.375, 1e-3, 16


class Shampoo(torch.optim.Optimizer):
    """Shampoo (Gupta et al. 2018, arXiv 1802.09568) for matrices, and Adam for all other parameters.

    A matrix's update is L^p M R^p, scaled to an RMS of `lr`. M is the Nesterov momentum of the normalized gradient G,
    and L and R are moving averages of G G^T and G^T G.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                state["step"] = state.get("step", 0) + 1
                compute_update = _compute_shampoo_update if parameter.dim() == 2 else _compute_adam_update
                with torch.autocast(parameter.device.type, enabled=False):  # The powers amplify rounding errors.
                    parameter.sub_(compute_update(parameter.grad, state), alpha=group["lr"])


def create_optimizer(mixers: nn.Module, scale: float) -> Shampoo:
    """A linear layer's learning rates are proportional to its weight's RMS, which varies widely between layers."""
    rates: dict[Tensor, float] = {p: _VECTOR_RATE if p.dim() < 2 else _FACTOR_RATE for p in mixers.parameters()}
    for layer in mixers.modules():
        if isinstance(layer, nn.Linear):
            rate = _PROJECTION_RATE * max(layer.weight.detach().square().mean().sqrt().item(), _MIN_RMS)
            rates |= {layer.weight: rate, layer.bias: rate * layer.in_features**0.5}  # Unused if there is no bias.
    return Shampoo([{"params": [parameter], "lr": scale * rates[parameter]} for parameter in mixers.parameters()])


def _compute_shampoo_update(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    gradient, step = _normalize_rms(gradient), state["step"]
    if step == 1:
        state["momentum"] = torch.zeros_like(gradient)
        state["statistics"] = [gradient.new_zeros(size, size) for size in gradient.shape]
    for statistic, factor in zip(state["statistics"], (gradient, gradient.T), strict=True):
        statistic.addmm_(factor, factor.T, beta=_STATISTICS_DECAY)
    if step % _REFRESH_INTERVAL == 0 or _REFRESH_INTERVAL % step == 0:  # The statistics change fastest at first.
        state["preconditioners"] = [_compute_power(statistic) for statistic in state["statistics"]]
    left, right = state["preconditioners"]
    return _normalize_rms(left @ gradient.lerp(state["momentum"].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM) @ right)


def _compute_adam_update(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    if state["step"] == 1:
        state["momentum"], state["square"] = torch.zeros_like(gradient), torch.zeros_like(gradient)
    momentum = state["momentum"].lerp_(gradient, 1 - _MOMENTUM) / (1 - _MOMENTUM ** state["step"])
    square = state["square"].lerp_(gradient.square(), 1 - _ADAM_DECAY) / (1 - _ADAM_DECAY ** state["step"])
    return momentum / (square.sqrt() + 1e-12)


def _compute_power(statistic: Tensor) -> Tensor:
    """A non-finite gradient must reach the loss, which reports it, and not raise in `eigh`."""
    values, vectors = torch.linalg.eigh(statistic.nan_to_num(0, 0, 0))
    values = values.clamp(min=0)
    return (vectors * (values + _DAMPING * values.mean() + 1e-12) ** _EXPONENT) @ vectors.T


def _normalize_rms(x: Tensor) -> Tensor:
    return x / (x.norm() / x.numel() ** 0.5).clamp(min=1e-30)
