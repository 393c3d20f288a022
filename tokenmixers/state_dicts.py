"""Loading of external state dicts: the key segments that wrappers add, and the sizes that tensors declare."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tokenmixers.errors import UsageError

MAX_EXPANSION = 4
"""Declared sizes may exceed stored ones by this factor, as tied weights and compressed archives do."""
_SLACK_BYTES = 1 << 24
_MAX_DEPTH = 32  # Bounds the work for a key, which is quadratic in its number of segments.
_WRAPPER_ATTRIBUTES = ("module", "_orig_mod")  # Those of DataParallel and DDP, and of torch.compile.


def unwrap_model(model: Any) -> Any:
    """The module inside any DataParallel, DistributedDataParallel and `torch.compile` wrappers."""
    while True:
        if isinstance(model, nn.DataParallel | DistributedDataParallel):
            model = model.module
        elif hasattr(model, "_orig_mod"):
            model = model._orig_mod
        else:
            return model


def unwrap_keys(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the wrappers' key segments, at any depth: `module.blocks.0._orig_mod.weight` becomes `blocks.0.weight`."""
    return dict(zip(_unwrap_names(state_dict), state_dict.values(), strict=True))


def strip_wrapper_segments(path: str) -> str:
    """One module path or key without any segment that a wrapper could have added. For lookups: paths may collide."""
    return ".".join(segment for segment in path.split(".") if segment not in _WRAPPER_ATTRIBUTES)


def match_keys(state_dict: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """`state_dict` under the keys of `model`, whichever parts of either were wrapped."""
    model_keys = list(model.state_dict())
    keys_by_name = dict(zip(_unwrap_names(model_keys), model_keys, strict=True))
    return {keys_by_name.get(name, name): value for name, value in unwrap_keys(state_dict).items()}


def validate_storage(state_dict: Mapping[str, Tensor], label: object, file_size: int | None = None) -> None:
    """Raise UsageError if the tensors declare far more bytes than they store, as a stride of 0 lets them.

    A pickle can also declare storages that it does not contain, so pass the `file_size` in bytes if there is a file.
    """
    declared_size, storage_sizes = 0, {}
    for name, tensor in state_dict.items():
        if not isinstance(tensor, Tensor):
            continue
        if tensor.is_meta or tensor.layout != torch.strided:
            raise UsageError(f"{label}: {name} is a sparse or meta tensor, as a sharded trainer may leave.")
        declared_size += tensor.numel() * tensor.element_size()
        storage_sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
    validate_declared_size(declared_size, sum(storage_sizes.values()), label)
    if file_size is not None:
        validate_declared_size(declared_size, file_size, label)


def validate_declared_size(declared_size: int, stored_size: int, label: object) -> None:
    """Raise UsageError if `declared_size` exceeds `stored_size` by more than `MAX_EXPANSION`. Both are in bytes."""
    if declared_size > MAX_EXPANSION * stored_size + _SLACK_BYTES:
        raise UsageError(f"{label} declares {declared_size:,} bytes of tensors, but stores only {stored_size:,}.")


def _unwrap_names(names: Iterable[str]) -> list[str]:
    """A wrapper has exactly one child, which distinguishes it from a model with a submodule named `module`."""
    paths = [name.split(".", _MAX_DEPTH) for name in names]
    children = defaultdict(set)
    for path in paths:
        for index, segment in enumerate(path):
            children[tuple(path[:index])].add(segment)

    def is_wrapper_segment(path: list[str], index: int) -> bool:
        return path[index] in _WRAPPER_ATTRIBUTES and index < len(path) - 1 and len(children[tuple(path[:index])]) == 1

    return [".".join(part for index, part in enumerate(path) if not is_wrapper_segment(path, index)) for path in paths]
