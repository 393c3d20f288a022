"""NaFlex ViTs, in whose padded batches each image has its own grid.

The model passes `attn_mask` to every block, so a `PatchLayout` takes the mask's place. As an argument, it stays
correct when gradient checkpointing recomputes a block after other forward passes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenmixers.errors import UsageError
from tokenmixers.integrations.timm.families import get_qualified_name
from tokenmixers.integrations.timm.padding import convert_to_padding_mask
from tokenmixers.mixers.base import Grid
from tokenmixers.utils.lists import group_by


@dataclass(frozen=True)
class ImageGroup:
    """The N images of a batch that have one grid, each with S = num_prefix + height * width tokens."""

    grid: Grid
    index: Tensor  # (N, S), into the flattened (B, T) tokens
    mask: Tensor | None  # (N, S), False on grid cells without a patch; None if there are none


@dataclass(frozen=True)
class PatchLayout:
    """The positions of the tokens (B, T, C) of one forward pass."""

    attn_mask: Any  # timm's own, for the attention layers that are not swapped
    mask: Tensor | None  # (B, T)
    grid: Grid = ()  # The grid of every image, if the input is a tensor of images and `groups` is empty.
    groups: tuple[ImageGroup, ...] = ()
    output_index: Tensor | None = None  # (B * T,), into the groups' concatenated tokens, followed by a row of zeros
    is_raster_order: bool = True

    def mix_groups(self, mix: Callable[[Tensor, Tensor | None, Grid], Tensor], x: Tensor) -> Tensor:
        """Call `mix(tokens, mask, grid)` on each group, and return the outputs in the layout of x (B, T, C)."""
        if self.output_index is None:
            return mix(x, self.mask, self.grid)
        # One gather for all groups, since the backward pass of each gather allocates a gradient of the size of x.
        tokens = x.flatten(0, 1).index_select(0, torch.cat([group.index.flatten() for group in self.groups]))
        parts = tokens.split([group.index.numel() for group in self.groups])
        outputs = [
            mix(part.unflatten(0, group.index.shape), group.mask, group.grid).flatten(0, 1)
            for part, group in zip(parts, self.groups, strict=True)
        ]
        y = torch.cat([*outputs, torch.zeros_like(outputs[0][:1])])
        return y.index_select(0, self.output_index).unflatten(0, x.shape[:2])


def is_naflex_embedding(module: nn.Module) -> bool:
    """Whether `module` is NaFlex's patch embedding, which returns the tokens and their grid."""
    return "timm.models.naflexvit.NaFlexEmbeds" in map(get_qualified_name, type(module).__mro__)


def install_patch_layout(model: nn.Module, attention_layers: list[nn.Module]) -> None:
    """Make a NaFlexVit pass a `PatchLayout` to its blocks, and give `attention_layers` the original mask."""
    vars(model)["_forward_embeds"] = partial(_embed_with_layout, model)
    for layer in attention_layers:
        if restore_attn_mask not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(restore_attn_mask, with_kwargs=True)


def restore_attn_mask(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A forward pre-hook that replaces a `PatchLayout` with timm's own mask."""
    layout = kwargs.get("attn_mask")
    return args, kwargs | {"attn_mask": layout.attn_mask} if isinstance(layout, PatchLayout) else kwargs


def _embed_with_layout(
    model: Any, x: Tensor, patch_coord: Tensor | None, patch_valid: Tensor | None, attn_mask: Any
) -> dict[str, Any]:
    embeds = type(model)._forward_embeds(model, x, patch_coord, patch_valid, attn_mask)
    if embeds.get("varlen_meta") is not None or embeds["keep_indices"] is not None:
        raise UsageError("A swapped NaFlex model supports neither attn_backend='varlen' nor patch dropout.")
    mask = None
    if attn_mask is not None:  # As in timm, it takes precedence over `patch_valid`.
        mask = convert_to_padding_mask(attn_mask, embeds["patches"])
    elif patch_valid is not None:
        mask = F.pad(patch_valid.bool(), (model.num_prefix_tokens, 0), value=True)
    if patch_coord is None:
        layout = PatchLayout(embeds["attn_mask"], mask, tuple(model.embeds.dynamic_feat_size(x.shape[-2:])))
    else:
        layout = _group_images(embeds["attn_mask"], mask, patch_coord, model.num_prefix_tokens)
    return embeds | {"attn_mask": layout}


def _group_images(attn_mask: Any, mask: Tensor | None, patch_coord: Tensor, num_prefix: int) -> PatchLayout:
    """`patch_coord` (B, T - num_prefix, 2) has each patch's row and column. It is read on the host, as timm does."""
    device, coordinates = patch_coord.device, patch_coord.cpu().long()
    batch, length = coordinates.shape[0], num_prefix + coordinates.shape[1]
    is_valid = torch.ones(batch, length, dtype=torch.bool, device="cpu") if mask is None else mask.cpu()
    coordinates = coordinates.where(is_valid[:, num_prefix:, None], 0)
    if coordinates.min() < 0:
        raise UsageError(f"patch_coord must not be negative on a valid patch, got {coordinates.min().item()}.")
    grids = coordinates.amax(1) + 1
    # Each token's position among its image's prefix and grid cells.
    patch_positions = num_prefix + coordinates[..., 0] * grids[:, 1:] + coordinates[..., 1]
    positions = torch.cat([torch.arange(num_prefix, device="cpu").expand(batch, -1), patch_positions], dim=1)
    groups, offset, output_index = [], 0, torch.full_like(positions, -1)
    for grid, sample_list in group_by(range(batch), lambda sample: tuple(grids[sample].tolist())).items():
        samples = positions.new_tensor(sample_list)
        index = positions.new_full((len(samples), num_prefix + grid[0] * grid[1]), -1)
        rows, tokens = is_valid[samples].nonzero(as_tuple=True)
        cells = positions[samples[rows], tokens]
        index[rows, cells] = samples[rows] * length + tokens
        is_filled = index >= 0
        if is_filled.sum() != len(tokens):
            raise UsageError("patch_coord gives two valid patches one position. Mark the padding in patch_valid.")
        output_index[samples[rows], tokens] = offset + rows * index.shape[1] + cells
        offset += index.numel()
        cell_mask = None if is_filled.all() else is_filled.to(device)
        groups.append(ImageGroup(grid, index.clamp(min=0).to(device), cell_mask))
    is_raster_order = torch.equal(positions[is_valid], (is_valid.cumsum(1) - 1)[is_valid])
    output_index = output_index.where(is_valid, offset).flatten().to(device)
    return PatchLayout(attn_mask, mask, (), tuple(groups), output_index, is_raster_order)
