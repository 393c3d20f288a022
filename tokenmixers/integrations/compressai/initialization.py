"""Adds `reset_parameters` to the CompressAI layers in our models, since CompressAI initializes in constructors only."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from compressai import layers, ops
from compressai.entropy_models import EntropyBottleneck
from torch import nn

from tokenmixers.integrations.dry_run import create_on_cpu
from tokenmixers.utils.modules import InitializerMixin, fill_parameter


class GDN(InitializerMixin, layers.GDN):
    """CompressAI's `GDN` with `reset_parameters`."""


class NonNegativeParametrizer(InitializerMixin, ops.NonNegativeParametrizer):
    """CompressAI's `NonNegativeParametrizer` with `reset_parameters`."""


class LowerBound(InitializerMixin, ops.LowerBound):
    """CompressAI's `LowerBound` with `reset_parameters`."""


class ParameterList(InitializerMixin, nn.ParameterList):
    """`nn.ParameterList` with `reset_parameters`."""


_SUBCLASSES = {cls.__bases__[1]: cls for cls in (GDN, NonNegativeParametrizer, LowerBound, ParameterList)}


def create_resettable(constructor: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> Any:
    """`constructor(*args, **kwargs)` on the default device, with each layer in `_SUBCLASSES` given its subclass.

    It is constructed on the CPU, since CompressAI's GDN constructor fails on any other default device.
    """
    root = create_on_cpu(partial(constructor, *args, **kwargs))
    module: Any
    for module in root.modules():
        if type(module) in _SUBCLASSES:
            module.__class__ = _SUBCLASSES[type(module)]
            record_constants(module, [*module._parameters, *module._buffers])
    for module in root.modules():
        if isinstance(module, EntropyBottleneck):  # Only its biases are random.
            init_bias = partial(nn.init.uniform_, a=-0.5, b=0.5)
            module.biases.initializers = dict.fromkeys(module.biases.initializers, init_bias)
    return root.to(torch.get_default_device())


def record_constants(module: InitializerMixin, names: Iterable[str]) -> None:
    """Make `reset_parameters` restore the current values of the parameters and buffers `names`."""
    values = {name: getattr(module, name).detach().clone() for name in names}
    module.initializers = {name: partial(fill_parameter, values=value) for name, value in values.items()}
