"""What an op declares: its definition, its shapes, and optionally a portable form and kernels.

All forms take the same positional `arguments`: tensors, None, and options (bool, int, float or str). The first is a
tensor. There are two categories of op:

- A **scan** returns [y] or [y, state]. y has the dtype of the first argument, and the state is at least float32. The
  PyTorch forms and the Numba kernels get all floating-point tensors in the state's dtype. A scan is registered in
  `torch.ops.tokenmixers`, so that compiled and exported programs call its kernels.
- An **elementwise** op returns a tensor or a tuple, and its arguments are never cast. An option may also be a tuple
  of ints. Its kernels run in eager mode only: compilers get the definition, and fuse it.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenmixers.ops.tensors import Arguments, Shape, cast_floating, get_compute_dtype


@dataclass(eq=False)
class OpSpec:
    """The declaration of an op.

    Attributes:
        definition: The op in plain PyTorch, which the other forms are tested against. It is `backend="reference"`.
        kernels: For each back end that has a kernel, "module" or "module:object", relative to the definition's package.
        input_shapes: Maps the arguments to the required shapes of the leading ones, since kernels use raw pointers.
            On a mismatch, a scan raises `UsageError`, and an elementwise op runs its definition, which may broadcast.
        output_shapes: For a scan, maps the arguments to the shapes of the outputs. The default is the first shape.
        portable: The op in PyTorch with no loop over tokens. It is `backend="torch"`, and defaults to the definition.
        find_unsupported: Maps (backend, *arguments) to None, or to the reason why that kernel cannot take them, as in
            "supports at most 256 channels, got 300". Compilers trace it, so it must not import the kernel.
        create_probe: For a scan with a Triton kernel, maps (a `ProbeSampler`, *arguments) to small CPU tensors for the
            leading arguments, including optional ones. It must preserve the sizes that the binaries depend on.
            Each configuration of the kernel is compared with the portable form on these tensors before its first use.
        elementwise: Whether the op is elementwise, rather than a scan.
        is_linear: Whether an elementwise op is linear in its floating-point arguments. They are then not saved for the
            backward pass, whose kernel gets meta tensors instead.
        schema: A scan's schema in `torch.ops`. The default is `(*arguments, save, backend) -> Tensor[]`.
        name: A scan's name in `torch.ops`. The default is the definition's name.
    """

    definition: Callable[..., Any]
    kernels: Mapping[str, str]
    input_shapes: Callable[..., Sequence[Shape]] | None = None
    output_shapes: Callable[..., Sequence[Shape]] = lambda x, *_: [x.shape]
    portable: Callable[..., Any] | None = None
    find_unsupported: Callable[..., str | None] | None = None
    create_probe: Callable[..., Sequence[Tensor]] | None = None
    elementwise: bool = False
    is_linear: bool = False
    schema: str | None = None
    name: str = ""

    def __post_init__(self) -> None:
        self.name = self.name or self.definition.__name__
        self.__doc__ = self.definition.__doc__
        self.parameters = inspect.signature(self.definition).parameters
        self.parameter_names = tuple(self.parameters)

    def run_in_pytorch(self, backend: str, arguments: Arguments) -> Any:
        """Run the portable form if `backend` is "torch", and otherwise the definition."""
        first, portable = arguments[0], self.portable if backend == "torch" else None
        if self.elementwise:
            return (portable or self.definition)(*arguments)
        function = portable if portable and first.numel() != 0 and first.shape[1] > 1 else self.definition
        with torch.autocast("cpu" if first.is_meta else first.device.type, enabled=False):
            y, *states = function(*cast_floating(arguments, get_compute_dtype(first.dtype)))
        return [y.to(first.dtype), *states]

    def find_shape_error(self, arguments: Arguments) -> str | None:
        """A message for the first argument whose shape or device contradicts `input_shapes`, or None."""
        device = arguments[0].device
        for index, shape in enumerate(self.input_shapes(*arguments) if self.input_shapes else ()):
            x = arguments[index]
            if isinstance(x, Tensor) and (x.shape != shape or x.device != device):
                name = self.parameter_names[min(index, len(self.parameter_names) - 1)]
                return f"{name} must be {tuple(shape)} on {device}, got {tuple(x.shape)} on {x.device}"
        return None
