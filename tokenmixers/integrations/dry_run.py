"""Runs a loader on the meta device first, so that sizes that a file declares but does not store cost no memory."""

import math
import re
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from tokenmixers.errors import UsageError
from tokenmixers.state_dicts import MAX_EXPANSION
from tokenmixers.utils.torch_private import TorchDispatchMode, tree_leaves, tree_map_only

Result = TypeVar("Result")

# An allowance for tensors that are not stored: modules that a swap replaces, and non-persistent buffers.
_SLACK_TENSORS, _SLACK_ELEMENTS = 512, 1 << 24
_META = torch.device("meta")
_MAX_CPU_ELEMENTS = 1 << 18
_OPS_RUN_IF_SMALL = {
    torch.ops.aten.linalg_vector_norm.default,
    torch.ops.aten.repeat.default,
    torch.ops.aten.empty_like.default,
}

_is_dry_run: ContextVar[bool] = ContextVar("is_dry_run", default=False)


class WeightMismatchError(UsageError, RuntimeError):
    """The weights do not fit the declared model. It is a RuntimeError too, as `load_state_dict`'s errors are."""

    def __str__(self) -> str:
        return f"The weights do not fit the declared model: {self.args[0]}"


def dry_run_load(load: Callable[[], Result], weights: Mapping[str, Any]) -> Result:
    """Call `load`, which builds a model and loads `weights` into it strictly, without allocating the model.

    Raises UsageError if `load` fails, or as soon as it has created far more tensors or elements than `weights` has.
    """
    if _is_dry_run.get():
        return load()
    try:
        try:
            return _run_within_budget(load, weights, "meta")
        except (RuntimeError, TypeError) as error:
            if not re.search("meta (tensor|device)", str(error), re.IGNORECASE):
                raise
        # A third-party constructor reads its tensors' values, so it runs on the CPU, limited only by the budget.
        return _run_within_budget(load, weights, "cpu")
    except UsageError:
        raise
    except Exception as error:  # A constructor can raise anything for arguments from a file.
        raise WeightMismatchError(f"{type(error).__name__}: {error!s:.500}") from error


def create_on_cpu(create: Callable[[], Result]) -> Result:
    """Call `create` with the CPU as the default device, for values that a model on the meta device needs later.

    A dry run needs no values, so it keeps its device.
    """
    with nullcontext() if _is_dry_run.get() else torch.device("cpu"):
        return create()


def _run_within_budget(load: Callable[[], Result], weights: Mapping[str, Any], device: str) -> Result:
    budget, token = _AllocationBudget(weights), _is_dry_run.set(True)
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # The actual load repeats the relevant ones.
            torch.random.fork_rng([]),
            register_module_parameter_registration_hook(budget.count_tensor),
            register_module_buffer_registration_hook(budget.count_tensor),
            torch.device(device),
            _ShapeOnlyMode(budget),
        ):
            return load()
    finally:
        _is_dry_run.reset(token)


class _AllocationBudget:
    """Limits the time and memory of a dry run. Registration hooks are global, so other threads are ignored."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        sizes = [value.numel() for value in weights.values() if isinstance(value, Tensor)]
        self.stored_tensors, self.stored_elements = len(sizes), sum(sizes)
        self.tensor_count = self.element_count = 0
        self.thread_id = threading.get_ident()

    def count_tensor(self, module: nn.Module, name: str, tensor: Tensor | None) -> None:
        if tensor is not None and threading.get_ident() == self.thread_id:
            self.tensor_count += 1
            self.element_count += tensor.numel()
            self.validate_usage()

    def validate_usage(self, temporary_elements: int = 0) -> None:
        element_count = self.element_count + temporary_elements
        if (
            self.tensor_count > MAX_EXPANSION * self.stored_tensors + _SLACK_TENSORS
            or element_count > MAX_EXPANSION * self.stored_elements + _SLACK_ELEMENTS
        ):
            raise WeightMismatchError(
                f"it has at least {element_count:,} elements in "
                f"{self.tensor_count:,} tensors, but {self.stored_elements:,} in {self.stored_tensors:,} are stored."
            )


class _ShapeOnlyMode(TorchDispatchMode):
    """Completes `torch.device("meta")`, which `torch.Tensor(...)` and an explicit `device="cpu"` bypass."""

    def __init__(self, budget: _AllocationBudget) -> None:
        super().__init__()
        self.budget = budget

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Importing Dynamo takes longer than loading most models.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        tensors = [value for value in leaves if isinstance(value, Tensor)]
        is_small = _bound_output_elements(leaves) <= _MAX_CPU_ELEMENTS
        if not (tensors or is_small) and kwargs.get("device") not in (None, _META):
            self.budget.validate_usage(op(*args, **kwargs | {"device": _META}).numel())
        if kwargs.get("device") != _META and not any(tensor.is_meta for tensor in tensors):
            return op(*args, **kwargs)
        # Most meta kernels import Dynamo or SymPy, so the usual ops of constructors are inferred without them.
        if op.overloadpacket.__name__.endswith("_") and torch.Tag.inplace_view not in op.tags:
            return args[0]
        if torch.Tag.pointwise in op.tags and not op._schema.is_mutable and len(op._schema.returns) == 1:
            dtype = _run_on_cpu(op, args, kwargs, lambda tensor: (1,) * tensor.dim()).dtype
            return torch.empty(np.broadcast_shapes(*(tensor.shape for tensor in tensors)), dtype=dtype, device=_META)
        if (not tensors or op in _OPS_RUN_IF_SMALL) and is_small:
            output = _run_on_cpu(op, args, kwargs, Tensor.size)
            return torch.empty_strided(output.shape, output.stride(), dtype=output.dtype, device=_META)
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(_META), (args, kwargs))
        return op(*args, **kwargs)


def _run_on_cpu(op: Any, args: Any, kwargs: dict[str, Any], get_shape: Callable[[Tensor], Sequence[int]]) -> Tensor:
    """`op` on tensors of ones, each with its argument's dtype and the shape `get_shape(argument)`."""
    args, kwargs = tree_map_only(
        Tensor, lambda x: torch.ones(get_shape(x), dtype=x.dtype, device="cpu"), (args, kwargs)
    )
    return op(*args, **(kwargs | {"device": "cpu"} if "device" in kwargs else kwargs))


def _bound_output_elements(arguments: list[Any]) -> float:
    sizes = [value.numel() if isinstance(value, Tensor) else value for value in arguments]
    return math.prod(max(abs(size), 1) for size in sizes if isinstance(size, int | float))
