"""The division of the channels into heads, and a norm for each head."""

import torch
from torch import Tensor, nn

from tokenmixers.errors import UsageError, create_unknown_name_error, require_int
from tokenmixers.ops.head_elementwise import apply_gated_rms_norm

_TARGET_HEAD_SIZE = 64
_GATE_ACTIVATIONS = ("silu", "sigmoid")


def count_heads(dim: int, num_heads: int | None, head_size: int | None, dim_name: str = "dim") -> int:
    """Return the head count. With neither option, the head size is the divisor of `dim` nearest in ratio to 64.

    Error messages refer to `dim` as `dim_name`.
    """
    for name, value in (("num_heads", num_heads), ("head_size", head_size)):
        if value is not None:
            require_int(1, **{name: value})
            if dim % value:
                raise UsageError(f"{name}={value} does not divide {dim_name}={dim}.")
    if num_heads and head_size and num_heads * head_size != dim:
        raise UsageError(f"num_heads * head_size must equal {dim_name}={dim}, got {num_heads} * {head_size}.")
    # A larger divisor is further from the target than 1 is. The bound matters for a huge `dim` from a file.
    divisors = (size for size in range(1, min(dim, _TARGET_HEAD_SIZE**2) + 1) if dim % size == 0)
    nearest = min(divisors, key=lambda size: max(size / _TARGET_HEAD_SIZE, _TARGET_HEAD_SIZE / size))
    return num_heads or dim // (head_size or nearest)


class GatedNorm(nn.Module):
    """RMSNorm(x) SiLU(gate), for x and gate (B, T, H N). Each head is normalised separately, with one weight (N,).

    With `activation="sigmoid"`, a sigmoid replaces the SiLU.
    """

    def __init__(self, head_size: int, activation: str = "silu") -> None:
        super().__init__()
        if activation not in _GATE_ACTIVATIONS:
            raise create_unknown_name_error("activation", activation, _GATE_ACTIVATIONS)
        self.activation = activation
        self.weight = nn.Parameter(torch.ones(head_size))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        x, gate = (tensor.unflatten(2, (-1, len(self.weight))) for tensor in (x, gate))
        return apply_gated_rms_norm(x, gate, self.weight, self.activation == "sigmoid").flatten(2)
