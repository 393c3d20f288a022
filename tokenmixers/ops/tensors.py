"""Small tensor functions that the ops share."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

Arguments = Sequence[Any]
"""The positional arguments of an op: tensors, None and options."""
Shape = Sequence[int]
Gradients = Sequence[Tensor | None]


def get_compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of states and sums for inputs of `dtype`."""
    return dtype if dtype == torch.float64 else torch.float32


def is_floating(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def cast_floating(values: Iterable[Any], dtype: torch.dtype) -> list[Any]:
    """`values`, with each floating-point tensor in `dtype`."""
    return [x.to(dtype) if isinstance(x, Tensor) and x.dtype != dtype and x.is_floating_point() else x for x in values]


def make_contiguous(values: Iterable[Any]) -> list[Any]:
    """`values`, with each tensor contiguous."""
    return [x.contiguous() if isinstance(x, Tensor) else x for x in values]


def zero_masked(x: Any, mask: Tensor | None) -> Any:
    """x with zeros where `mask` (B, T) is False. x is None, (B, T, C), (B, T, H, N), or (H, N), which is broadcast."""
    if mask is None or x is None:
        return x
    return torch.where(mask[:, :, None] if x.dim() == 3 else mask[:, :, None, None], x, 0.0)


def gather_tokens(x: Tensor, index: Tensor) -> Tensor:
    """x (B, S, ...) at index (B, T). It copies whole rows, which is faster than `torch.gather`."""
    rows = index + x.shape[1] * torch.arange(x.shape[0], device=x.device)[:, None]
    return x.flatten(0, 1).index_select(0, rows.flatten()).view(*index.shape, *x.shape[2:])


def create_empty_output(v: Tensor, *others: Tensor | None) -> Tensor:
    """Zeros like v that depend on every input, so that every parameter gets a gradient from an empty batch."""
    return v * sum(x[:0].sum() for x in others if x is not None)


def reduce_gradients(gradients: Gradients, inputs: Arguments) -> list[Any]:
    """Sum each gradient over the axes that its input lacks, and cast it to the input's dtype."""
    return [
        None if x is None or gradient is None else gradient.sum_to_size(x.shape).to(x.dtype)
        for gradient, x in zip(gradients, inputs, strict=False)
    ]


def compute_gradients(
    outputs: Tensor | Sequence[Tensor], arguments: Arguments, d_outputs: Gradients, create_graph: bool
) -> list[Tensor | None]:
    """The autograd gradient of each argument that requires one, and None for the other arguments."""
    pairs = zip([outputs] if isinstance(outputs, Tensor) else outputs, d_outputs, strict=True)
    ys, dys = zip(*((y, dy) for y, dy in pairs if dy is not None and y.requires_grad), strict=True)
    is_leaf = [isinstance(x, Tensor) and x.requires_grad for x in arguments]
    leaves = list(itertools.compress(arguments, is_leaf))
    gradients = iter(torch.autograd.grad(ys, leaves, dys, create_graph=create_graph, materialize_grads=True))
    return [next(gradients) if has_gradient else None for has_gradient in is_leaf]
