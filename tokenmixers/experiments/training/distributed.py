"""The device, the precision and the `torch.distributed` processes that an experiment runs on."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from tokenmixers.errors import UsageError, create_unknown_name_error

DEVICES = ("auto", "cpu", "cuda")
AUTOCAST_DTYPES = {"no": None, "bf16": torch.bfloat16, "fp16": torch.float16}
BARRIER_TIMEOUT = timedelta(days=14)

T = TypeVar("T")


@dataclass(frozen=True)
class Accelerator:
    """One process's device, precision and rank. The members have the same names as in Hugging Face Accelerate."""

    device: torch.device
    mixed_precision: str
    process_index: int = 0
    num_processes: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, the only process that reads and writes the output directory."""
        return self.process_index == 0

    def autocast(self) -> torch.autocast:
        """Return a context manager for mixed precision, which is disabled if `mixed_precision` is "no"."""
        dtype = AUTOCAST_DTYPES[self.mixed_precision]
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)

    def wait_for_everyone(self) -> None:
        """Block until every process has called this."""
        all_gather_object(self, None)


def create_accelerator(device: str = "auto", precision: str = "no") -> Accelerator:
    """Select a device and a precision. Under `torchrun`, every process must call this to join the process group.

    Args:
        device: "cpu", "cuda", or "auto" for PyTorch's current accelerator if there is one.
        precision: "no" for float32, or "bf16" or "fp16" for autocast.

    Raises:
        UsageError: If the device is unavailable, or the processes cannot form a group on it.
    """
    if device not in DEVICES:
        raise create_unknown_name_error("device", device, DEVICES)
    if precision not in AUTOCAST_DTYPES:
        raise create_unknown_name_error("precision", precision, AUTOCAST_DTYPES)
    if device == "cuda" and not torch.cuda.is_available():
        raise UsageError("device is 'cuda', but PyTorch finds no CUDA device.")
    is_launched = "LOCAL_RANK" in os.environ
    if device == "auto":
        detected = torch.accelerator.current_accelerator(check_available=True)
        device = "cpu" if detected is None or (is_launched and detected.type == "mps") else detected.type
    if not is_launched:
        if (world_size := int(os.environ.get("WORLD_SIZE", "1"))) != 1:
            raise UsageError(f"WORLD_SIZE is {world_size}, but LOCAL_RANK is unset. Start the command with torchrun.")
        return Accelerator(torch.device(device), precision)
    accelerator = Accelerator(_join_process_group(device), precision, dist.get_rank(), dist.get_world_size())
    accelerator.wait_for_everyone()
    return accelerator


def all_gather_object(accelerator: Accelerator, value: T) -> list[T]:
    """Return every process's `value`, ordered by rank. All processes must call this."""
    values = [value] * accelerator.num_processes
    if accelerator.num_processes > 1:
        try:
            dist.all_gather_object(values, value, group=_get_barrier_group())
        except RuntimeError as error:
            raise UsageError("Another process of this run has stopped: see its error.") from error
    return values


def run_on_main_process(accelerator: Accelerator, function: Callable[[], T]) -> T:
    """Call `function` in the main process only. All processes must call this, and all get its result or its error."""
    result: list[T | None] = [None]
    if accelerator.is_main_process:
        try:
            result[0] = function()
        except (UsageError, OSError) as error:
            all_gather_object(accelerator, error)
            raise
    if main_error := all_gather_object(accelerator, None)[0]:
        raise main_error
    if accelerator.num_processes > 1:
        dist.broadcast_object_list(result, src=0, group=_get_barrier_group())
    return cast(T, result[0])


def _join_process_group(device_type: str) -> torch.device:
    """Initialize the default process group unless it exists, and return this process's device."""
    device = torch.device(device_type)
    if device_type != "cpu":
        local_rank, device_count = int(os.environ["LOCAL_RANK"]), torch.accelerator.device_count()
        if local_rank >= device_count:
            raise UsageError(f"LOCAL_RANK is {local_rank}, but this machine has {device_count} GPUs.")
        device = torch.device(device_type, local_rank)
        torch.accelerator.set_device_index(local_rank)
    backend = dist.get_default_backend_for_device(device)
    if not dist.is_initialized():
        try:
            dist.init_process_group(backend)
        except ValueError as error:
            raise UsageError(f"Cannot initialize the process group on {device}: {error}") from error
    if backend not in dist.get_backend_config():
        raise UsageError(f"The process group uses {dist.get_backend()}, but the device {device} needs {backend}.")
    return device


@cache
def _get_barrier_group() -> dist.ProcessGroup:
    """Long waits use gloo, which idles and detects a dead peer at once. Gradients keep the default group's timeout."""
    atexit.register(_destroy_gloo_groups)
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=BARRIER_TIMEOUT))


def _destroy_gloo_groups() -> None:
    """Stop gloo's threads before the interpreter exits. Destroying an NCCL group could block on a failed peer."""
    if dist.is_initialized():
        dist.destroy_process_group(None if dist.get_backend() == "gloo" else _get_barrier_group())
    _get_barrier_group.cache_clear()
