"""Which back ends a device can run, and how PyTorch is executing the current call."""

import sys
from typing import Literal, get_args

import torch
from torch import Tensor

from tokenmixers.ops.triton_support import find_triton_error, prefers_triton
from tokenmixers.utils.torch_private import (
    NO_BACKWARD_PASS,
    assume_constant_result,
    count_dispatch_modes,
    get_backward_pass_id,
    is_transformed,
)

Backend = Literal["reference", "torch", "numba", "triton"]
BACKENDS = get_args(Backend)


def get_device_backend(x: Tensor) -> Backend:
    """The fastest back end for the device and dtype of x, if an op has it."""
    if is_transformed():  # A kernel's tangents would silently be 0.
        return "torch"
    if x.is_cpu or x.is_meta:
        return "numba"
    return "triton" if x.is_cuda and x.dtype != torch.float64 and prefers_triton(x.device) else "torch"


def find_backend_error(backend: Backend, x: Tensor) -> str | None:
    """Why the kernels of `backend` cannot run on the device and dtype of x, or None if they can."""
    if is_transformed():
        return "does not work under torch.func or forward-mode AD"
    if backend == "numba":
        return None if x.is_cpu or x.is_meta else f"needs CPU tensors, got tensors on {x.device}"
    if x.dtype == torch.float64:
        return "has no float64 kernels"
    return find_triton_error(x.device)


def can_run_kernel(backend: Backend, x: Tensor) -> bool:
    """Whether `backend` can run on x in this process. On a CPU, Triton needs its interpreter to be enabled."""
    if find_backend_error(backend, x):
        return False
    return backend != "triton" or not x.is_cpu or sys.modules["triton"].knobs.runtime.interpret


def is_eager(x: Tensor) -> bool:
    """Whether x has storage and nothing traces or transforms it, so that a kernel may be called on it directly."""
    return not (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or x.is_meta
        or torch.jit.is_tracing()
        or count_dispatch_modes()
        or is_transformed()
    )


def is_exporting_onnx() -> bool:
    """Whether `torch.onnx.export` is tracing this call with its default exporter, whose sizes may be symbolic."""
    return torch.compiler.is_exporting() and _is_in_onnx_export()


@assume_constant_result
def _is_in_onnx_export() -> bool:
    """After an error the exporter retries with Dynamo, which would replace a direct call by False."""
    return torch.onnx.is_in_onnx_export()


def is_dynamic_in_onnx(size: int) -> bool:
    """Whether `size` is symbolic in an ONNX export, which would silently keep only one side of a branch on it."""
    if not is_exporting_onnx():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # Slow to import outside a compiler.

    return not has_static_value(size)


def is_in_backward_pass() -> bool:
    """True while gradient checkpointing reruns a forward pass."""
    return not torch.compiler.is_compiling() and get_backward_pass_id() != NO_BACKWARD_PASS


def needs_grad(*values: object) -> bool:
    if torch.is_grad_enabled():
        for x in values:
            if isinstance(x, Tensor) and x.requires_grad:
                return True
    return False
