"""Whether this installation and a GPU can run the Triton kernels."""

import functools
import importlib.util
import os
import shutil
import sys
import warnings

import torch

from tokenmixers.utils.torch_private import assume_constant_result

MIN_TRITON_VERSION = (3, 6)
MIN_NVIDIA_CAPABILITY = (8, 0)
"""Older GPUs have no bfloat16 or TF32 tensor cores, and at most 96 KB of shared memory."""
AMD_ARCHITECTURES = ("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")
"""The prefixes of CDNA 2 and later, and of RDNA 3 and later."""


class FallbackWarning(UserWarning):
    """An op falls back to its slower portable form, because its Triton kernel is unavailable or failed verification."""


@assume_constant_result
def find_triton_error(device: torch.device) -> str | None:
    """Why the kernels cannot run on `device`, as in "needs ...", or None. A CPU runs them in Triton's interpreter."""
    return _find_triton_error(device)


@assume_constant_result
def prefers_triton(device: torch.device) -> bool:
    """Whether Triton is the default on a CUDA or ROCm `device`. Warns once if only the installation prevents it."""
    return _prefers_triton(device)


@functools.cache
def _find_triton_error(device: torch.device) -> str | None:
    if device.type in ("cpu", "meta"):
        return _find_package_error()
    return _find_hardware_error(device) or _find_package_error() or _find_build_error()


@functools.cache
def _prefers_triton(device: torch.device) -> bool:
    error = _find_triton_error(device)
    if error and sys.platform == "linux" and error != _find_hardware_error(device):  # PyTorch has Triton only on Linux.
        message = f"Every tokenmixers op uses its portable form, which is slower, because backend='triton' {error}."
        warnings.warn(message, FallbackWarning, stacklevel=1)
    return error is None


def _find_hardware_error(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"needs a CUDA or ROCm device, not {device}"
    if not torch.cuda.is_available():  # Fake tensors, as in an export for another machine.
        return None
    if torch.version.hip is not None:
        architecture = torch.cuda.get_device_properties(device).gcnArchName
        is_supported = architecture.startswith(AMD_ARCHITECTURES)
        return None if is_supported else f"needs an AMD GPU of CDNA 2, RDNA 3 or later, but {device} is {architecture}"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < MIN_NVIDIA_CAPABILITY:
        return f"needs compute capability {MIN_NVIDIA_CAPABILITY[0]}.0 or later, but {device} has {major}.{minor}"
    return None


def _find_package_error() -> str | None:
    remedy = "install a GPU build of PyTorch for Linux with its dependencies, which include the matching Triton"
    if importlib.util.find_spec("triton") is None:
        return f"needs Triton, which is not installed: {remedy}"
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < MIN_TRITON_VERSION:
        return f"needs Triton {'.'.join(map(str, MIN_TRITON_VERSION))} or later, not {triton.__version__}: {remedy}"
    return None


def _find_build_error() -> str | None:
    """Triton builds its driver bindings and launchers from C at run time."""
    import triton

    if not torch.cuda.is_available():
        return None
    remedy = "install gcc or clang and Python's headers (on Debian, build-essential and python3-dev), or set CC"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if sys.platform == "linux" and not any(map(shutil.which, compilers)):
        return f"needs a C compiler, and {' or '.join(compilers)} was not found: {remedy}"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # A missing header, libcuda or cache directory raises a different type.
        return f"could not build Triton's driver bindings ({type(error).__name__}: {error}): {remedy}"
    return None
