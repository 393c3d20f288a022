"""Checks of the names, shapes and values of a checkpoint's tensors. `label` names it in error messages."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.integrations.rwkv.config import DTYPES
from tokenmixers.utils.lists import format_truncated_list


def validate_shapes(weights: Mapping[str, Tensor], expected: Mapping[str, Tensor], label: str) -> None:
    """Raise UsageError for missing keys, unexpected keys and different shapes. Axes of size 1 are ignored."""
    errors = []
    if missing := [name for name in expected if name not in weights]:
        errors.append(f"is missing {format_truncated_list(missing)}")
    if unexpected := [name for name in weights if name not in expected]:
        errors.append(f"has unexpected weights, which would be ignored: {format_truncated_list(unexpected)}")
    if errors:
        raise UsageError(f"{label} {', and '.join(errors)}.")
    if mismatches := [
        f"{name} is {tuple(weights[name].shape)} instead of {tuple(x.shape)}"
        for name, x in expected.items()
        if weights[name].squeeze().shape != x.squeeze().shape
    ]:
        raise UsageError(f"{label} has inconsistent shapes: {format_truncated_list(mismatches)}.")


def is_finite(x: Tensor) -> bool:
    return x.is_meta or all(bound.isfinite() for bound in x.aminmax())


def validate_finite(x: Tensor, label: str) -> None:
    if not is_finite(x):
        raise UsageError(f"{label} has non-finite values (NaN or infinity) in {x.dtype}.")


def validate_dense_floats(weights: Mapping[str, Tensor], label: str) -> None:
    for name, x in weights.items():
        if x.dtype not in DTYPES:
            raise UsageError(f"{label}: {name} is {x.dtype}. Quantised and integer weights are not supported.")
        if x.is_meta or x.layout != torch.strided or x.numel() == 0:
            raise UsageError(f"{label}: {name} is an empty, sparse or meta tensor, as a sharded trainer may write.")
