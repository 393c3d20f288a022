"""Loads and calls an op's kernels. A kernel is a module, or an object in one, with these attributes:

    forward(*arguments, save) -> (outputs, saved)
        `saved` is None, or with save=True, optionally a tensor for the backward pass. An elementwise op may also
        save a tuple of tensors and Nones.
    backward(*arguments, saved, d_outputs) -> gradients
        One for each argument up to the last floating-point tensor, with None for the other arguments.
        For a scan, the gradient of an unused state is None in `d_outputs`.
    allocate_saved(*arguments) -> Tensor
        Only for a scan that saves a tensor: an uninitialized one of the same shape and dtype. Sizes may be symbolic.
    get_config(*arguments) -> Hashable
        Optional: what determines the binaries, besides the dtypes, the options and which arguments are None.
        `forward` and `backward` then get it as `config=`, and must accept it for the op's smaller probe too.
    ACCEPTS_STRIDES = True
        Optional: pass the arguments unchanged. Otherwise they are made contiguous, as `d_outputs` always are.

A Triton kernel gets each tensor in its original dtype.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from tokenmixers.ops import tensors
from tokenmixers.ops.spec import OpSpec
from tokenmixers.ops.tensors import Arguments, Gradients, cast_floating, is_floating, make_contiguous
from tokenmixers.ops.verification import Verifier


class PortableKernel:
    """The portable form in the role of a kernel. Its backward pass recomputes the forward pass."""

    allocate_saved: Callable[..., Tensor] | None = None

    def __init__(self, spec: OpSpec) -> None:
        self.spec = spec

    def run_forward(self, arguments: Arguments, save: bool) -> tuple[Any, Tensor | None, Hashable]:
        """(outputs, saved, config)."""
        return make_contiguous(self.spec.run_in_pytorch("torch", arguments)), None, None

    def run_backward(self, arguments: Arguments, saved: Any, d_outputs: Gradients, config: Hashable) -> Gradients:
        """One gradient for each argument. `config` is that of the forward pass, or None in a compiled graph."""
        with torch.inference_mode(False):  # Unlike enable_grad, this also enables autograd inside a registered op.
            leaves = [x.detach().requires_grad_() if is_floating(x) else x for x in arguments]
            outputs = self.spec.run_in_pytorch("torch", leaves)
            return tensors.compute_gradients(outputs, leaves, d_outputs, create_graph=False)


class CompiledKernel(PortableKernel):
    """A Numba or Triton kernel. A configuration that fails verification falls back to the portable form."""

    def __init__(self, spec: OpSpec, backend: str) -> None:
        super().__init__(spec)
        module_name, _, attribute = spec.kernels[backend].partition(":")
        module = importlib.import_module(module_name, sys.modules[spec.definition.__module__].__package__)
        self.module = module = getattr(module, attribute) if attribute else module
        self.allocate_saved = getattr(module, "allocate_saved", None)
        self.get_config = getattr(module, "get_config", None)
        self.accepts_strides = getattr(module, "ACCEPTS_STRIDES", False)
        self.promotes = backend == "numba" and not spec.elementwise
        is_verified = backend == "triton" and spec.create_probe is not None
        self.verifier = Verifier(spec, self._call_forward, self._call_backward) if is_verified else None
        self.has_fallen_back = False

    def run_forward(self, arguments: Arguments, save: bool) -> tuple[Any, Tensor | None, Hashable]:
        inputs = self._convert_arguments(arguments)
        config = None if self.get_config is None else self.get_config(*inputs)
        if self.verifier is not None and not self.verifier.verify_config(inputs, config, save):
            self.has_fallen_back = True
            return super().run_forward(arguments, save)
        outputs, saved = self._call_forward(inputs, save, config)
        if self.promotes and arguments[0].itemsize < 4:
            outputs = [outputs[0].to(arguments[0].dtype), *outputs[1:]]
        return outputs, saved, config

    def run_backward(self, arguments: Arguments, saved: Any, d_outputs: Gradients, config: Hashable) -> Gradients:
        inputs, d_outputs = self._convert_arguments(arguments), self._align_tensors(make_contiguous(d_outputs))
        if self.promotes:
            d_outputs = cast_floating(d_outputs, inputs[0].dtype)
        if config is None:
            config = None if self.get_config is None else self.get_config(*inputs)
            if self.has_fallen_back:  # The portable form may have run, and left `saved` uninitialized.
                saved = None
        if self.verifier is not None and not self.verifier.verify_config(inputs, config, True, d_outputs):
            return super().run_backward(arguments, saved, d_outputs, config)
        if saved is None and self.allocate_saved is not None:  # Also if a graph was traced without gradients.
            saved = self._call_forward(inputs, True, config)[1]
        saved = saved.contiguous() if isinstance(saved, Tensor) else saved
        gradients = self._call_backward(inputs, saved, d_outputs, config)
        gradients = tensors.reduce_gradients(gradients, arguments) if self.promotes else gradients
        return [*gradients, *[None] * (len(arguments) - len(gradients))]

    def _convert_arguments(self, arguments: Arguments) -> Arguments:
        if self.promotes:
            arguments = cast_floating(arguments, tensors.get_compute_dtype(arguments[0].dtype))
        return self._align_tensors(arguments if self.accepts_strides else make_contiguous(arguments))

    def _align_tensors(self, values: Arguments) -> Arguments:
        """Triton compiles another binary for an address that is not a multiple of 16, and no probe verifies it."""
        if self.verifier is None:
            return values
        return [x.clone() if isinstance(x, Tensor) and x.data_ptr() % 16 else x for x in values]

    def _call_forward(self, inputs: Arguments, save: bool, config: Hashable) -> tuple[Any, Any]:
        if self.get_config is None:
            return self.module.forward(*inputs, save=save)
        return self.module.forward(*inputs, save=save, config=config)

    def _call_backward(self, inputs: Arguments, saved: Any, d_outputs: Gradients, config: Hashable) -> Gradients:
        if self.get_config is None:
            return self.module.backward(*inputs, saved=saved, d_outputs=d_outputs)
        return self.module.backward(*inputs, saved=saved, d_outputs=d_outputs, config=config)


@functools.cache
def load_kernel(spec: OpSpec, backend: str) -> PortableKernel:
    """The op's kernel for `backend`. It is imported on first use, since Numba and Triton are slow to import."""
    return PortableKernel(spec) if backend == "torch" else CompiledKernel(spec, backend)
