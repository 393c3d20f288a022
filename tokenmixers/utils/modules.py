"""Support for PyTorch's module tools: hooks on layers that fused ops replace, FX, and deferred initialisation."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.modules import module as global_hooks
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

Initializer = Callable[[Tensor], object]
"""Fills a parameter in place. It must be picklable."""

_WEIGHT_HOOK_TYPES = (BasePruningMethod, SpectralNorm, WeightNorm)
"""Forward pre-hooks that recompute a weight and ignore the input."""


def is_intercepted(module: nn.Module) -> bool:
    """Whether a hook or a replaced `forward` can read or change the module's inputs, outputs or their gradients."""
    return bool(
        module._forward_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or global_hooks._global_forward_hooks
        or global_hooks._global_forward_pre_hooks
        or global_hooks._global_backward_hooks
        or global_hooks._global_backward_pre_hooks
        or "forward" in module.__dict__
        or not all(isinstance(hook, _WEIGHT_HOOK_TYPES) for hook in module._forward_pre_hooks.values())
    )


def can_inline_call(module: nn.Module, expected_type: type[nn.Module]) -> bool:
    """Whether calling `module` would run `expected_type.forward` and nothing else, so that a parent may inline it."""
    return type(module).forward is expected_type.forward and not is_intercepted(module)


def get_fusable_parameters(module: Any, known_forwards: Container[Callable[..., Any]]) -> tuple[Tensor, Tensor] | None:
    """The current weight and bias, for a fused op that replaces a call of `module`; or None if it must be called.

    `known_forwards` are the `forward` functions that the fused op reproduces. An adapter or a quantised layer has
    another one. Parametrizations and pruning only change the weight, so they are applied here.
    """
    if type(module).forward not in known_forwards or is_intercepted(module):
        return None
    for hook in module._forward_pre_hooks.values():
        hook(module, ())
    weight, bias = module.weight, module.bias
    return None if weight is None or bias is None else (weight, bias)


def record_leaf_call(module: nn.Module, x: Proxy, *args: Any, **kwargs: Any) -> Any:
    """Called from `forward`, this makes `module` one node in any FX trace, so that it may branch on shapes."""
    tracer: Any = x.tracer
    if module._forward_hooks or module._forward_pre_hooks:  # The tracer has recorded these, and they must run once.
        return tracer.create_proxy("call_method", "forward", (module, x, *args), kwargs)
    return tracer.create_proxy("call_module", tracer.path_of_module(module), (x, *args), kwargs)


class InitializerMixin(nn.Module):
    """A module that stores its initialisers. To override a standard layer's, list it before the layer's class.

    After `to_empty`, FSDP calls `reset_parameters` on each module in an order of its own. So a layer has to store
    its initialisation, and no module's `reset_parameters` may write to a child.
    """

    initializers: Mapping[str, Initializer] = {}

    def set_initializer(self, name: str, initializer: Initializer) -> None:
        """Apply `initializer` to the parameter `name`, now and in every later `reset_parameters`."""
        self.initializers = {**self.initializers, name: initializer}
        initializer(getattr(self, name))

    def reset_parameters(self) -> None:
        if hasattr(super(), "reset_parameters"):
            super().reset_parameters()  # type: ignore[misc]
        for name, initializer in self.initializers.items():
            initializer(getattr(self, name))


class Embedding(InitializerMixin, nn.Embedding):
    """`nn.Embedding` with `set_initializer`."""


class GroupNorm(InitializerMixin, nn.GroupNorm):
    """`nn.GroupNorm` with `set_initializer`."""


@torch.no_grad()
def fill_parameter(parameter: Any, values: Tensor) -> None:
    """`parameter.copy_(values)`, also if FSDP2 has sharded the parameter. All ranks then take rank 0's `values`."""
    if hasattr(parameter, "device_mesh"):
        from torch.distributed.tensor import distribute_tensor  # Slow to import, and absent from some builds.

        values = values.to(parameter.dtype).expand(parameter.shape).contiguous()
        values = distribute_tensor(values, parameter.device_mesh, parameter.placements)
    parameter.copy_(values)


def init_scaled_normal(parameter: Tensor, std: float) -> None:
    """Fill with `std * randn`. `nn.init.normal_` may round differently, which would change seeded weights."""
    fill_parameter(parameter, std * torch.randn(parameter.shape, device=parameter.device))
