"""Linear layers that select the fastest matrix product on a CPU.

F.linear runs float32 on MKL, which on an AMD EPYC has half the speed of oneDNN. oneDNN's op has no autograd formula.
For a few tokens and a large weight, as in generation, a Numba kernel is faster than either.
"""

import functools
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenmixers.ops.backends import is_eager, needs_grad
from tokenmixers.utils.modules import InitializerMixin
from tokenmixers.utils.torch_private import is_onednn_enabled, run_onednn_linear

# Below this, oneDNN's per-call overhead exceeds its speedup. Changing it changes float32 rounding, so existing
# CompressAI bitstreams may fail to decode.
MIN_MULTIPLY_ADDS = 1 << 22
MAX_FEW_ROWS = 8  # Above this, arithmetic takes longer than reading the weight.
MIN_FEW_ROWS_WIDTH = 512  # A smaller weight stays in cache.
# oneDNN caches 0.6 MB of code for each of up to 1,024 shapes, and takes a millisecond to generate it.
MAX_EXACT_SHAPES = 48  # Later shapes are computed in blocks of rows, whose sizes are powers of two.
MIN_BLOCK_ROWS = 32

_exact_shapes: set[tuple[int, ...]] = set()
_pinned_layers: ContextVar[Container[nn.Module] | None] = ContextVar("pinned", default=None)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, on the fastest matrix product for the sizes, dtype and device of its arguments."""
    if bias is None and is_eager(x) and _has_few_rows(x, weight) and _pinned_layers.get() is None:
        return _load_few_rows_kernel()(x, weight)
    if is_eager(x) and x.numel() * len(weight) >= MIN_MULTIPLY_ADDS and _can_use_onednn(x, weight, bias):
        return (_OneDNNLinear.apply if needs_grad(x, weight, bias) else _run_onednn_in_blocks)(x, weight, bias)
    return F.linear(x, weight, bias)


@functools.cache
def _load_few_rows_kernel() -> Callable[[Tensor, Tensor], Tensor]:
    from tokenmixers.ops.decode.linear import apply_few_rows_linear  # Deferred, since Numba is slow to import.

    return apply_few_rows_linear


class _EqualToTorchLinear(type):
    """Makes `Linear == nn.Linear`, so that `quantize_dynamic(model, {nn.Linear})` quantizes these layers.

    That function looks up the exact type of each layer in the caller's set, and silently skips any subclass.
    """

    def __eq__(cls, other: object) -> bool:
        return cls is other or (other is nn.Linear and cls is Linear)

    def __hash__(cls) -> int:
        return hash(nn.Linear)


class Linear(InitializerMixin, nn.Linear, metaclass=_EqualToTorchLinear):
    """`nn.Linear`, with the same parameters and function, on the fastest matrix product."""

    def __setattr__(self, name: str, value: Any) -> None:
        # FSDP2 assigns a subclass from a cache that is keyed by type, so it may derive from nn.Linear instead.
        if name == "__class__" and InitializerMixin not in value.__mro__ and nn.Linear in value.__bases__:
            bases = tuple(Linear if base is nn.Linear else base for base in value.__bases__)
            value = _EqualToTorchLinear(value.__name__, bases, dict(vars(value)))
        super().__setattr__(name, value)

    def forward(self, input: Tensor) -> Tensor:
        uses_torch_linear = torch.compiler.is_compiling() or self in (_pinned_layers.get() or ())
        return (F.linear if uses_torch_linear else linear)(input, self.weight, self.bias)


@contextmanager
def pin_matrix_products(torch_linear_layers: Container[nn.Module]) -> Iterator[None]:
    """Reproduce the rounding of stored bitstreams: `torch_linear_layers` use F.linear, and none uses Numba."""
    token = _pinned_layers.set(torch_linear_layers)
    try:
        yield
    finally:
        _pinned_layers.reset(token)


def _compute_block_sizes(row_count: int) -> list[int]:
    """The powers of two from `MIN_BLOCK_ROWS` up in `row_count`, descending, and then the remainder, which may be 0."""
    powers = (MIN_BLOCK_ROWS << shift for shift in reversed(range((row_count // MIN_BLOCK_ROWS).bit_length())))
    return [*(power for power in powers if row_count & power), row_count % MIN_BLOCK_ROWS]


def _run_onednn_in_blocks(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, with a bounded number of shapes in oneDNN's cache however the row count of x varies."""
    shape = (x.numel(), *weight.shape, weight.stride(0))
    if len(_exact_shapes) < MAX_EXACT_SHAPES:
        _exact_shapes.add(shape)
    if shape in _exact_shapes or _pinned_layers.get() is not None:
        return run_onednn_linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1])
    *blocks, remainder = rows.split_with_sizes(_compute_block_sizes(len(rows)))
    outputs = [run_onednn_linear(block, weight, bias) for block in blocks]
    if count := len(remainder):  # It is padded, since F.linear would round these rows differently.
        outputs.append(run_onednn_linear(F.pad(remainder, (0, 0, 0, MIN_BLOCK_ROWS - count)), weight, bias)[:count])
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).view(*x.shape[:-1], -1)


def _sum_outer_products(left: Tensor, right: Tensor) -> Tensor:
    """left.T @ right, contiguous, for left (N, A) and right (N, B).

    It always uses blocks of rows, so that its rounding does not depend on the shapes that the process has seen.
    """
    if torch.is_grad_enabled() or not (is_eager(left) and _can_use_onednn(left, right)):
        return left.T @ right
    # The op copies its first argument to row-major order, so the smaller matrix goes first.
    first, second = (right, left) if (is_transposed := left.shape[1] > right.shape[1]) else (left, right)
    total, start = None, 0
    for size in _compute_block_sizes(len(left))[:-1]:
        if size * left.shape[1] * right.shape[1] < MIN_MULTIPLY_ADDS:
            break
        product = run_onednn_linear(first[start : start + size].T, second[start : start + size].T)
        total, start = product if total is None else total.add_(product), start + size
    if total is None:
        return left.T @ right
    if start < len(left):
        total.addmm_(first[start:].T, second[start:])
    return total.T.contiguous() if is_transposed else total


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        ctx.is_weight_transposed = weight.stride(0) < weight.stride(1)
        return _run_onednn_in_blocks(x, weight, bias).detach()  # As a view it could not be changed in place.

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows, d_weight = d_y.reshape(-1, d_y.shape[-1]).contiguous(), None
        if x is not None:
            x = x.reshape(-1, x.shape[-1]).contiguous()
            # The gradient has the layout of the weight, which may be the transpose of a parameter.
            d_weight = _sum_outer_products(x, rows).T if ctx.is_weight_transposed else _sum_outer_products(rows, x)
        d_x = None if weight is None else linear(rows.view_as(d_y), weight.T)
        return d_x, d_weight, rows.sum(0) if ctx.needs_input_grad[2] else None


def _has_few_rows(x: Tensor, weight: Tensor) -> bool:
    """The kernel uses raw pointers, so F.linear handles any other layout and reports mismatched shapes."""
    shape = weight.shape
    return (
        len(shape) == 2
        and min(shape) >= MIN_FEW_ROWS_WIDTH
        and 0 < x.numel() <= MAX_FEW_ROWS * shape[1]
        and x.shape[-1:] == shape[1:]
        and not needs_grad(x, weight)
        and _are_dense_cpu_float32(x, weight)
        and weight.is_contiguous()
    )


def _can_use_onednn(*tensors: Tensor | None) -> bool:
    return _are_dense_cpu_float32(*tensors) and torch.backends.mkldnn.is_available() and is_onednn_enabled()


def _are_dense_cpu_float32(*tensors: Tensor | None) -> bool:
    return not torch.is_autocast_enabled("cpu") and all(
        x is None
        or (type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype == torch.float32 and x.layout == torch.strided)
        for x in tensors
    )
