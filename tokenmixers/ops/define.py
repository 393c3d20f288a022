"""The one way to define an op, and the selection of a back end for each call.

    @define_op(input_shapes=..., portable=scan_in_chunks, kernels={"numba": ".cpu", "triton": ".gpu"})
    def my_scan(x: Tensor, decay: Tensor) -> list[Tensor]: ...

`spec.py` describes the options, and `kernel.py` the interface that a kernel implements.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tokenmixers.errors import UsageError, create_unknown_name_error
from tokenmixers.ops.autograd import KernelFunction, RegisteredScan
from tokenmixers.ops.backends import (
    BACKENDS,
    Backend,
    find_backend_error,
    get_device_backend,
    is_eager,
    is_exporting_onnx,
    needs_grad,
)
from tokenmixers.ops.kernel import load_kernel
from tokenmixers.ops.spec import OpSpec
from tokenmixers.ops.tensors import Arguments
from tokenmixers.utils.torch_private import is_transformed

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, type(None), bool, int, float, str, tuple))


class Op(OpSpec):
    """A callable op. It takes its definition's arguments by position, and an optional `backend` keyword."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._registered = None if self.elementwise else RegisteredScan(self)

    def __call__(self, *arguments: Any, backend: Backend | None = None) -> Any:
        if not self.elementwise and (error := self.find_shape_error(arguments)):
            raise UsageError(f"{error}.")
        return self.run(self.select_backend(backend, arguments), arguments)

    def select_backend(self, backend: Backend | None, arguments: Arguments) -> Backend:
        """The fastest back end for `arguments` if `backend` is None. Otherwise `backend`, if it supports them."""
        if backend is None:
            backend = get_device_backend(arguments[0])
            return backend if backend in self.kernels and not self._find_kernel_error(backend, arguments) else "torch"
        if backend not in BACKENDS:
            raise create_unknown_name_error("backend", backend, BACKENDS)
        if backend in ("reference", "torch"):
            return backend
        if backend not in self.kernels:
            raise UsageError(f"{self.name} has no kernel for backend={backend!r}. Pass backend=None.")
        if error := find_backend_error(backend, arguments[0]) or self._find_kernel_error(backend, arguments):
            raise UsageError(f"backend={backend!r} {error}. Pass backend=None.")
        return backend

    def run(self, backend: Backend, arguments: Arguments) -> Any:
        """Run the op on a back end from `select_backend`, without checking the shapes."""
        if is_exporting_onnx():  # ONNX lacks the registered ops, and a portable form would fix the length.
            return self.run_in_pytorch("reference", arguments)
        if torch.jit.is_tracing() and torch.onnx.is_in_onnx_export():  # The legacy exporter has no Scan node.
            return self.run_in_pytorch("torch", arguments)
        first, registered, save = arguments[0], self._registered, needs_grad(*arguments)
        if backend == "torch" and self.portable and registered is not None and _must_hide_from_compiler(first, save):
            return registered.call_forward(backend, arguments, save)
        if backend in ("reference", "torch") or first.numel() == 0:
            return self.run_in_pytorch(backend, arguments)
        if registered is not None and not (is_eager(first) and has_plain_types(arguments)):
            # torch.jit.trace requires the same graph with and without gradients. The backward pass can recompute.
            return registered.call_forward(backend, arguments, save and not torch.jit.is_tracing())
        # Eager calls bypass PyTorch's dispatcher, which would take longer than a short kernel.
        if save:
            return KernelFunction.apply(self, registered, backend, *arguments)
        return load_kernel(self, backend).run_forward(arguments, False)[0]

    def _find_kernel_error(self, backend: Backend, arguments: Arguments) -> str | None:
        if self.elementwise:
            first = arguments[0]
            is_weight = backend == "triton" and type(first) is torch.nn.Parameter and not torch.compiler.is_compiling()
            if not (is_eager(first.detach() if is_weight else first) and has_plain_types(arguments)):
                return "runs in eager mode only, on plain tensors"
            if error := self.find_shape_error(arguments):
                return f"does not broadcast: {error}"
        return None if self.find_unsupported is None else self.find_unsupported(backend, *arguments)


def define_op(**options: Any) -> Callable[[Callable[..., Any]], Op]:
    """A decorator that turns a definition into an `Op`. The options are the other attributes of `OpSpec`."""
    return functools.partial(Op, **options)


def has_plain_types(arguments: Arguments) -> bool:
    """Whether no argument is a tensor subclass, such as DTensor, whose memory a kernel cannot address."""
    return _PLAIN_TYPES.issuperset(map(type, arguments))


def _must_hide_from_compiler(x: Tensor, needs_gradients: bool) -> bool:
    """Whether tracing a portable form would specialize a dynamic size, or apply autocast to its backward pass."""
    if not torch.compiler.is_compiling() or is_transformed():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # Slow to import outside a compiler.

    if needs_gradients and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return True
    return not all(has_static_value(size) for size in x.shape)
