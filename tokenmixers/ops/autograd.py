"""Connects kernels to autograd: by an `autograd.Function` in eager mode, and otherwise by a registered op."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from tokenmixers.ops import tensors
from tokenmixers.ops.backends import can_run_kernel, is_eager
from tokenmixers.ops.kernel import load_kernel
from tokenmixers.ops.spec import OpSpec
from tokenmixers.ops.tensors import Arguments, Gradients, is_floating
from tokenmixers.utils.torch_private import parse_schema

_SCHEMA_TYPES = {bool: "bool", int: "int", float: "float", str: "str"}


class RegisteredScan:
    """A scan and its backward pass in `torch.ops.tokenmixers`, for `torch.compile` and `torch.export`.

    Exported programs store the name and the schema, so a schema may only gain trailing arguments with defaults.
    The registered op returns (y, state, saved). It cannot return None, so an omitted result is an empty tensor.
    """

    def __init__(self, spec: OpSpec) -> None:
        declarations = [_declare_parameter(parameter) for parameter in spec.parameters.values()]
        schema = spec.schema or f'({", ".join(declarations)}, bool save=False, str backend="numba") -> Tensor[]'
        parsed_schema = parse_schema(spec.name + schema)
        schema_names = [argument.name for argument in parsed_schema.arguments]
        names = [*spec.parameter_names, "save", "backend"]
        self._spec = spec
        self._defaults = [argument.default_value for argument in parsed_schema.arguments]
        self._schema_order = [names.index(name) for name in schema_names]
        self._definition_order = [schema_names.index(name) for name in names]
        self._returns_list = len(parsed_schema.returns) == 1
        self._forward_op = _register_op(spec.name, schema, self._run_forward, self._run_fake_forward)
        torch.library.register_autograd(self._forward_op, self._backward, setup_context=self._setup_context)

        parameters = ", ".join(declaration.partition("=")[0] for declaration in declarations)
        schema = f"(str backend, Tensor? saved, Tensor?[] d_outputs, {parameters}) -> Tensor[]"
        self._backward_op = _register_op(f"{spec.name}_backward", schema, self._run_backward, self._run_fake_backward)

    def call_forward(self, backend: str, arguments: Arguments, save: bool) -> Sequence[Tensor]:
        values = (*arguments, save, backend)
        results = self._forward_op(*[values[index] for index in self._schema_order])
        return results[: len(self._spec.output_shapes(*arguments))]

    def call_backward(
        self, backend: str, arguments: Arguments, saved: Tensor | None, d_outputs: Gradients
    ) -> Gradients:
        gradients = iter(self._backward_op(backend, saved, list(d_outputs), *arguments))
        return [next(gradients) if is_floating(x) else None for x in arguments]

    def _unpack_arguments(self, values: Arguments) -> tuple[Arguments, bool, str]:
        """(arguments, save, backend). The dispatcher omits trailing values that equal their defaults."""
        values = [*values, *self._defaults[len(values) :]]
        *arguments, save, backend = (values[index] for index in self._definition_order)
        # The program may have been exported on a machine with another back end.
        return arguments, save, backend if backend != "torch" and can_run_kernel(backend, arguments[0]) else "torch"

    def _pack_results(self, outputs: Sequence[Tensor], saved: Tensor | None) -> Sequence[Tensor]:
        y, *states = outputs
        saved = y.new_empty(0) if saved is None else saved.clone() if saved is y else saved  # Results must not alias.
        results = (y, *(states or [y.new_empty(0)]), saved)
        return list(results) if self._returns_list else results

    def _allocate_saved(self, arguments: Arguments, save: bool, backend: str) -> Tensor | None:
        allocate = load_kernel(self._spec, backend).allocate_saved if save else None
        return None if allocate is None else allocate(*arguments)

    def _run_forward(self, *values: Any) -> Sequence[Tensor]:
        arguments, save, backend = self._unpack_arguments(values)
        outputs, saved, _ = load_kernel(self._spec, backend).run_forward(arguments, save)
        return self._pack_results(outputs, self._allocate_saved(arguments, save, backend) if saved is None else saved)

    def _run_fake_forward(self, *values: Any) -> Sequence[Tensor]:
        arguments, save, backend = self._unpack_arguments(values)
        first, (y_shape, *state_shapes) = arguments[0], self._spec.output_shapes(*arguments)
        states = [first.new_empty(shape, dtype=tensors.get_compute_dtype(first.dtype)) for shape in state_shapes]
        return self._pack_results([first.new_empty(y_shape), *states], self._allocate_saved(arguments, save, backend))

    def _run_backward(self, backend: str, saved: Tensor | None, d_outputs: Gradients, *arguments: Any) -> list[Tensor]:
        gradients = load_kernel(self._spec, backend).run_backward(arguments, saved, d_outputs, None)
        pairs = zip(tensors.reduce_gradients(gradients, arguments), arguments, strict=True)
        return tensors.make_contiguous(gradient for gradient, x in pairs if is_floating(x))

    def _run_fake_backward(self, backend: str, saved: object, d_outputs: Gradients, *arguments: Any) -> list[Tensor]:
        return [x.new_empty(x.shape) for x in arguments if is_floating(x)]

    def _setup_context(self, ctx: Any, inputs: Arguments, output: Sequence[Tensor]) -> None:
        arguments, save, ctx.backend = self._unpack_arguments(inputs)
        ctx.spec, ctx.registered, ctx.config = self._spec, self, None
        ctx.op_output_count = len(self._spec.output_shapes(*arguments))
        _save_arguments(ctx, arguments, output[-1] if save else None)
        ctx.mark_non_differentiable(*output[ctx.op_output_count :])

    def _backward(self, ctx: Any, *d_results: Any) -> Gradients:
        d_outputs = (d_results[0] if self._returns_list else d_results)[: ctx.op_output_count]
        gradients = [*_compute_argument_gradients(ctx, d_outputs), None, None]
        return tuple(gradients[index] for index in self._schema_order[: len(ctx.needs_input_grad)])


class KernelFunction(torch.autograd.Function):
    """A kernel with its gradients, in eager mode."""

    @staticmethod
    def forward(ctx: Any, spec: OpSpec, registered: RegisteredScan | None, backend: str, *arguments: Any) -> Any:
        ctx.spec, ctx.registered, ctx.backend = spec, registered, backend
        outputs, saved, ctx.config = load_kernel(spec, backend).run_forward(arguments, True)
        _save_arguments(ctx, arguments, saved)
        is_autocast = spec.elementwise and torch.is_autocast_enabled(device_type := arguments[0].device.type)
        ctx.autocast = (device_type, torch.get_autocast_dtype(device_type)) if is_autocast else None
        return outputs if isinstance(outputs, Tensor) else tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor | None) -> Gradients:
        # With create_graph=True the definition runs, and its matrix products may rely on autocast.
        with torch.autocast(*ctx.autocast) if ctx.autocast and torch.is_grad_enabled() else nullcontext():
            return None, None, None, *_compute_argument_gradients(ctx, d_outputs)


def _save_arguments(ctx: Any, arguments: Arguments, saved: Tensor | tuple[Tensor | None, ...] | None) -> None:
    """Save the arguments and the kernel's `saved`. A linear op's floating-point arguments become meta tensors."""
    is_linear, ctx.saves_tuple = ctx.spec.is_linear, isinstance(saved, tuple)
    inputs = [x if isinstance(x, Tensor) and not (is_linear and is_floating(x)) else None for x in arguments]
    ctx.save_for_backward(*inputs, *(saved if isinstance(saved, tuple) else (saved,)))
    options: Arguments = [x if tensor is None else None for x, tensor in zip(arguments, inputs, strict=True)]
    ctx.options = [torch.empty_like(x, device="meta") if is_floating(x) else x for x in options]
    ctx.set_materialize_grads(ctx.spec.elementwise)


def _compute_argument_gradients(ctx: Any, d_outputs: Arguments) -> Gradients:
    """One gradient for each argument that `_save_arguments` saved."""
    spec, saved_tensors, count = ctx.spec, ctx.saved_tensors, len(ctx.options)
    arguments = [option if x is None else x for x, option in zip(saved_tensors, ctx.options, strict=False)]
    saved = saved_tensors[count:] if ctx.saves_tuple else saved_tensors[count]
    if d_outputs[0] is None:  # Only the state of a scan was used.
        d_outputs = (arguments[0].new_zeros(spec.output_shapes(*arguments)[0]), *d_outputs[1:])
    if torch.is_grad_enabled():  # create_graph=True
        if spec.is_linear:
            options = {"device": d_outputs[0].device, "requires_grad": True}
            arguments = [torch.zeros_like(x, **options) if is_floating(x) else x for x in arguments]
        views = [x.view_as(x) if is_floating(x) else x for x in arguments]  # A tensor may be several arguments.
        return tensors.compute_gradients(spec.run_in_pytorch("torch", views), views, d_outputs, create_graph=True)
    if spec.elementwise or is_eager(d_outputs[0]):
        return load_kernel(spec, ctx.backend).run_backward(arguments, saved, d_outputs, ctx.config)
    return ctx.registered.call_backward(ctx.backend, arguments, saved, d_outputs)


def _declare_parameter(parameter: inspect.Parameter) -> str:
    declaration = f"{_SCHEMA_TYPES.get(parameter.annotation, 'Tensor?')} {parameter.name}"
    return declaration if parameter.default is parameter.empty else f"{declaration}={parameter.default!r}"


def _register_op(name: str, schema: str, run: Callable[..., Any], run_fake: Callable[..., Any]) -> Any:
    """As `torch.library.custom_op`, whose first call spends most of a second importing the compiler."""
    torch.library.define(f"tokenmixers::{name}", schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(f"tokenmixers::{name}", "default", run)
    torch.library.register_fake(f"tokenmixers::{name}", run_fake)
    return getattr(torch.ops.tokenmixers, name).default
