"""The weights that the encoder and the decoder share: a float64 copy, and a checksum that identifies them."""

import copy
import zlib
from typing import TypeVar

import torch
from torch import Tensor, nn

from tokenmixers.state_dicts import strip_wrapper_segments

Module = TypeVar("Module", bound=nn.Module)


def copy_as_float64(module: Module) -> Module:
    """A deep copy on the CPU, in float64 and in evaluation mode."""
    # Pruning and weight normalization keep a computed weight as an attribute, which deepcopy rejects unless detached.
    attributes = (value for submodule in module.modules() for value in vars(submodule).values())
    memo = {id(value): value.detach() for value in attributes if isinstance(value, Tensor) and not value.is_leaf}
    return copy.deepcopy(module, memo).to("cpu", torch.float64).eval()


def compute_weights_checksum(model: nn.Module, skip: tuple[str, ...] = ()) -> int:
    """The CRC-32 of the parameters as float32, sorted by name, without those whose names start with one of `skip`."""
    checksum = 0
    for name, weight in sorted(model.named_parameters(), key=lambda item: item[0]):
        if not strip_wrapper_segments(name).startswith(skip):
            checksum = zlib.crc32(weight.detach().to("cpu", torch.float32).contiguous().numpy().data, checksum)
    return checksum
