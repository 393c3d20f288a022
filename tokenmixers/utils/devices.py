"""Device names, and transfers between the host and a device."""

import torch
from torch import Tensor

from tokenmixers.errors import UsageError

CUDA_READ_INTERVAL = 32


def resolve_device(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"The device {device!r} is not available: {str(error).splitlines()[0]}") from error


def get_read_interval(device: torch.device) -> int:
    """The number of training steps between two reads of the losses by the host."""
    return CUDA_READ_INTERVAL if device.type == "cuda" else 1


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`. A copy from the CPU to a CUDA device does not synchronise the host."""
    if not (tensor.is_cpu and device.type == "cuda"):
        return tensor.to(device)
    # `pin_memory` would return an already pinned tensor itself, which the caller may overwrite during the transfer.
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)
