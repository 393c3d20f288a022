"""Checks of the arguments of the public functions."""

import torch
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.ops.backends import is_eager
from tokenmixers.ops.tensors import zero_masked


def describe_value(x: object) -> str:
    """A tensor's dtype and shape, or any other value's type, for an error message."""
    return f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__


def check_rank(name: str, x: Tensor, axes: str) -> None:
    """Raise unless x is a floating-point tensor with one axis for each letter in `axes`, such as "B, T, C"."""
    if not isinstance(x, Tensor) or x.dim() != axes.count(",") + 1 or not x.is_floating_point():
        raise UsageError(f"{name} must be a floating-point tensor of shape ({axes}), got {describe_value(x)}.")


def check_shapes(device: torch.device, axes: str, shape: tuple[int, ...], **tensors: Tensor | None) -> None:
    """Raise unless each of `tensors` is a floating-point tensor of `shape` on `device`."""
    for name, x in tensors.items():
        if not isinstance(x, Tensor) or x.shape != shape or not x.is_floating_point():
            raise UsageError(
                f"{name} must be a floating-point tensor of shape ({axes}) = {tuple(shape)}, got {describe_value(x)}."
            )
        if x.device != device:
            raise UsageError(f"{name} is on {x.device}, but the first argument is on {device}.")


def check_state(state: Tensor, device: torch.device, axes: str, shape: tuple[int, ...], bidirectional: bool) -> None:
    check_shapes(device, axes, shape, state=state)
    if bidirectional:
        raise UsageError(f"state must be None when bidirectional=True, got {describe_value(state)}.")


def check_mask(mask: Tensor | None, x: Tensor) -> None:
    """Raise unless `mask` is None or a bool (B, T) tensor on the device of x (B, T, ...)."""
    if mask is None:
        return
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != x.shape[:2]:
        raise UsageError(
            f"mask must be a bool tensor of shape (B, T) = {tuple(x.shape[:2])}, True on valid tokens; "
            f"got {describe_value(mask)}."
        )
    if mask.device != x.device:
        raise UsageError(f"mask is on {mask.device}, but the input is on {x.device}.")


def check_log_decay(log_w: Tensor, mask: Tensor | None) -> None:
    """Raise if a valid token has log_w > 0. Only eager CPU tensors are checked, to avoid a device synchronization."""
    if not log_w.is_cpu or log_w.numel() == 0 or not is_eager(log_w := log_w.detach()) or log_w.max().item() <= 0:
        return
    valid = zero_masked(log_w, mask) if log_w.dim() == 4 else log_w
    if (is_positive := valid > 0).any():
        raise UsageError(
            f"log_w must be at most 0, got values up to {valid[is_positive].max().item():.3g}. "
            "It is the logarithm of the decay w: pass w.log()."
        )
