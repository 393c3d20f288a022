"""Tracks the grid of flat (B, T, C) tokens, which is the output size of the convolution that embedded them."""

import threading
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from tokenmixers.errors import UsageError
from tokenmixers.mixers.base import Grid
from tokenmixers.utils.torch_private import NO_BACKWARD_PASS, get_backward_pass_id


@dataclass
class _ConvolutionCall:
    grid: Grid
    backward_pass_id: int
    is_bound: bool = False  # Whether a block's input has been bound to `grid`.


class GridTracker:
    """The output size of one convolution in the current thread's forward pass.

    Gradient checkpointing recomputes a block in the backward pass, possibly after forward passes at other sizes,
    so each block's input is bound to its grid. The hooks are methods, as closures would break deepcopy and pickle.
    """

    def __init__(self, model: nn.Module, convolution_path: str, initial_grid: Grid) -> None:
        self.__setstate__((model, convolution_path, initial_grid, False))

    def __getstate__(self) -> tuple[nn.Module, str, Grid, bool]:
        return self._model, self._path, self._initial_grid, self._has_blocks

    def __setstate__(self, state: tuple[nn.Module, str, Grid, bool]) -> None:
        self._model, self._path, self._initial_grid, self._has_blocks = state
        self._local = threading.local()
        self._grids_by_input = WeakTensorKeyDictionary()
        self._seen_grids: set[Grid] = set()

    @property
    def grid(self) -> Grid:
        return getattr(self._local, "grid", self._initial_grid)

    @property
    def convolution(self) -> nn.Module:
        module: Any = self._model
        for name in self._path.split("."):  # `get_submodule` would add 1% to a small ViT's forward pass.
            module = module._modules[name]
        return module

    def hook_convolution(self, *_: Any) -> None:
        """Hook the module that is now at the convolution's path, unless it is already hooked."""
        if not torch.compiler.is_compiling() and not self._is_hooked():
            self.convolution.register_forward_hook(self._record_grid)

    def hook_block(self, block: nn.Module) -> None:
        """Keep `grid` correct when `block` is recomputed. A block that contains the convolution needs no hook."""
        if self.convolution not in block.modules() and self._bind_input not in block._forward_pre_hooks.values():
            block.register_forward_pre_hook(self._bind_input)
            self._has_blocks = True

    def _is_hooked(self) -> bool:
        return self._record_grid in self.convolution._forward_hooks.values()

    def _record_grid(self, _: nn.Module, __: Any, output: Tensor) -> None:
        self._local.grid = (output.shape[2], output.shape[3])
        if self._has_blocks and not torch.compiler.is_compiling():
            self._local.call = _ConvolutionCall(self.grid, get_backward_pass_id())
            if output.requires_grad:
                output.register_hook(partial(self._validate_recomputation, self._local.call, self._local.__dict__))

    def _validate_recomputation(self, call: _ConvolutionCall, thread_state: dict[str, Any], _: Tensor) -> None:
        """Individually compiled blocks bind no input, so their recomputation has used the latest grid."""
        is_stale = not call.is_bound and call.grid != thread_state["grid"]
        if is_stale and any(getattr(module, "grad_checkpointing", False) for module in self._model.modules()):
            raise UsageError(
                "With gradient checkpointing, individually compiled blocks do not support two image sizes "
                "before one backward pass. Compile the whole model, or call backward after each size."
            )

    def _bind_input(self, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        if torch.compiler.is_compiling() or not args:
            return
        call = getattr(self._local, "call", None)
        if call is not None and call.is_bound and not torch.is_grad_enabled() and self._is_hooked():
            return  # Only reentrant checkpointing recomputes a no-grad pass, and it does so on copies of the inputs.
        if args[0] in self._grids_by_input:
            self._local.grid = self._grids_by_input[args[0]]
        elif get_backward_pass_id() in (NO_BACKWARD_PASS, call and call.backward_pass_id):  # `grid` is current.
            if not self._is_hooked():
                raise UsageError(f"The parent of {self._path} was replaced after the swap. Replace it before the swap.")
            self._grids_by_input[args[0]] = self.grid
            self._seen_grids.add(self.grid)
            if call is not None:
                call.is_bound = True
        elif len(self._seen_grids) == 1:
            (self._local.grid,) = self._seen_grids
        else:
            raise UsageError(
                "Gradient checkpointing is recomputing a block on a copy of its input, and the model has run at several"
                " image sizes, so the grid is unknown. Use non-reentrant checkpointing, without offloading of inputs."
            )
