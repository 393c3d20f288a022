"""Captures a decoding step in a CUDA graph."""

import threading
from collections.abc import Callable
from functools import cache

import torch
from torch import nn
from torch.nn.modules import module as global_hooks

from tokenmixers.utils.torch_private import count_dispatch_modes

_CAPTURABLE_PACKAGES = ("tokenmixers.", "torch.nn.modules.")
_capture_lock = threading.Lock()  # A capture starts by synchronising the device, which would abort another capture.


def is_capturable(model: nn.Module) -> bool:
    """False if there are hooks, overridden methods, third-party modules or dispatch modes, or in a worker thread.

    A replay runs no Python, so it would skip their side effects, and they may synchronise the host. During a capture,
    other workers could not draw from the default CUDA generator.
    """
    if count_dispatch_modes() or threading.current_thread() is not threading.main_thread():
        return False
    if global_hooks._global_forward_hooks or global_hooks._global_forward_pre_hooks:
        return False
    return all(
        type(module).__module__.startswith(_CAPTURABLE_PACKAGES)
        and not (module._forward_hooks or module._forward_pre_hooks or any(map(callable, vars(module).values())))
        for module in model.modules()
    )


def run_and_capture(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Run `step` once, and return a function that replays it. `step` must update its tensors in place.

    The eager run compiles and verifies the kernels, which is not possible during capture.
    """
    graph = torch.cuda.CUDAGraph()
    with _capture_lock, torch.cuda.device(device):
        step()
        # With "thread_local", other threads may use CUDA during the capture, as a DataLoader's pinning thread does.
        with torch.cuda.graph(graph, stream=_get_capture_stream(device), capture_error_mode="thread_local"):
            step()
    return graph.replay


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device: cuBLAS keeps a workspace for every stream that it has run on."""
    return torch.cuda.Stream(device)
