"""The private PyTorch names that the package uses. After a PyTorch upgrade, check this file first."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import (
    KeyPath,
    MappingKey,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_map_with_path,
    tree_unflatten,
)

__all__ = [
    "KeyPath",
    "MappingKey",
    "TorchDispatchMode",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_map_with_path",
    "tree_unflatten",
]

_Function = TypeVar("_Function", bound=Callable[..., object])

EXTENSION_PATH = torch._C.__file__
"""The shared library of PyTorch's Python bindings."""
NO_BACKWARD_PASS = -1

get_backward_pass_id = torch._C._current_graph_task_id
"""An integer that identifies this thread's running backward pass, or `NO_BACKWARD_PASS`."""
count_dispatch_modes = torch._C._len_torch_dispatch_stack
"""The number of active `TorchDispatchMode`s."""
get_data_address: Callable[[Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]
"""The address of a tensor's storage. Unlike `data_ptr`, it does not materialize a copy-on-write tensor."""
clone_lazily = torch._lazy_clone
"""A copy-on-write clone of a tensor."""
assert_async = torch._assert_async
"""An assertion on a one-element tensor that does not synchronize with the device."""
is_onednn_enabled = torch._C._get_mkldnn_enabled
parse_schema = torch._C.parse_schema


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD is active."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def record_scan(
    step: Callable[..., list[Tensor]], state: list[Tensor], tokens: list[Tensor], constants: tuple[Tensor, ...]
) -> list[Tensor]:
    """PyTorch's scan operator, without the `torch.compile` call of its wrapper. It returns [*state, *outputs]."""
    return list(torch.ops.higher_order.scan(step, state, tokens, constants))


def assume_constant_result(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`, without its slow import of the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def run_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on oneDNN, for dense float32 CPU tensors. It has no autograd formula."""
    bias = None if bias is None else bias.contiguous()  # The op ignores the strides of the bias.
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


disable_dynamo = torch._disable_dynamo
"""`torch.compiler.disable` as a decorator, without importing the compiler until the first call."""
