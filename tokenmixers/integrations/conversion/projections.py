"""Initializes a new mixer from the projections of the module that it replaces. Layers are paired by name."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

# A layer's roles: query, key, value or output. A fused layer has one letter for each block of rows.
_ROLES = {
    **dict.fromkeys(("q", "q_proj", "query", "receptance"), "q"),
    **dict.fromkeys(("k", "k_proj", "key"), "k"),
    **dict.fromkeys(("v", "v_proj", "value", "input"), "v"),
    **dict.fromkeys(("proj", "o_proj", "out_proj", "output"), "o"),
    "kv": "kv",
    "qkv": "qkv",
}


class Projection(NamedTuple):
    weight: Tensor  # (out_features, in_features)
    bias: Tensor | None


def find_projections(module: nn.Module) -> dict[str, Projection]:
    """Views of the weight and bias of each role: "q", "k", "v" and "o"."""
    projections = {}
    for name, layer in module.named_children():
        if not isinstance(layer, nn.Linear) or not (roles := _ROLES.get(name)):
            continue
        head_counts = [_get_head_count(module, role) for role in roles]
        sizes = [layer.out_features * count // sum(head_counts) for count in head_counts]
        for index, role in enumerate(roles):
            rows = slice(sum(sizes[:index]), sum(sizes[: index + 1]))
            # BEiT and EVA store the biases of their fused layer in the parent module.
            bias = getattr(module, f"{role}_bias", None) if layer.bias is None else layer.bias[rows]
            projections[role] = Projection(layer.weight[rows], bias)
    return projections


@torch.no_grad()
def copy_projections(sources: dict[str, Projection], mixer: nn.Module) -> None:
    """Copy each of `sources` that has the shape of the projection with the same role in `mixer`."""
    for role, (weight, bias) in find_projections(mixer).items():
        source = sources.get(role)
        if source is not None and source.weight.shape == weight.shape:
            weight.copy_(source.weight)
            if bias is not None:
                bias.copy_(torch.zeros_like(bias) if source.bias is None else source.bias)


def _get_head_count(module: nn.Module, role: str) -> int:
    """The relative row count of `role` in a fused layer. It differs between roles only with grouped heads."""
    head_count = getattr(module, "num_heads", 1)
    return head_count if role == "q" else getattr(module, "num_kv_heads", None) or head_count
