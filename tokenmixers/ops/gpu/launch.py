"""What the launchers share: the launch itself, the limits of the device, and pointers for absent tensors."""

import functools
import json
import tempfile
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from tokenmixers.errors import UsageError


class DeviceLimits(NamedTuple):
    multiprocessor_count: int
    shared_memory_bytes: int
    """The most that one program may use."""


limits_without_gpu = DeviceLimits(132, 227 * 1024)
"""For the interpreter and for ahead-of-time compilation: those of an H100."""


def get_device_limits(device: torch.device) -> DeviceLimits:
    return _query_device_limits(device.index) if device.type == "cuda" else limits_without_gpu


@functools.cache
def _query_device_limits(index: int) -> DeviceLimits:
    properties = triton.runtime.driver.active.utils.get_device_properties(index)
    return DeviceLimits(properties["multiprocessor_count"], properties["max_shared_mem"])


def launch(kernel: Any, programs: int, *args: Any, num_warps: int = 4, **constants: Any) -> None:
    """Run `kernel` on a 1-D grid, on the device of its first argument. Loops are pipelined only where they ask."""
    device = args[0].device
    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise UsageError(f"backend='triton' needs tensors on a GPU (or TRITON_INTERPRET=1), not on {device}")
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        run_kernel(kernel, *args, grid=(programs,), warmup=False, num_warps=num_warps, num_stages=1, **constants)


def run_kernel(kernel: Any, *args: Any, **options: Any) -> Any:
    """`kernel.run`. If a file in Triton's disk cache is damaged, the kernel is compiled without that cache."""
    try:
        return kernel.run(*args, **options)
    except (json.JSONDecodeError, UnicodeDecodeError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "kernel image is invalid" not in str(error):
            raise
    kernel.device_caches.clear()  # It may hold the damaged binary.
    with tempfile.TemporaryDirectory() as directory, triton.knobs.cache.scope():
        triton.knobs.cache.dir = directory
        return kernel.run(*args, **options)


def is_amd() -> bool:
    return torch.version.hip is not None


@functools.cache
def _get_empty(device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


def get_pointer(x: Tensor | None, like: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """`x`, or a pointer that the kernel never follows, so that one binary serves both cases."""
    return _get_empty(like.device, dtype) if x is None else x
