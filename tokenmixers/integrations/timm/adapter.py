"""The module that replaces a timm block's token mixer."""

from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from tokenmixers.errors import UsageError
from tokenmixers.integrations.timm.grid import GridTracker
from tokenmixers.integrations.timm.naflex import PatchLayout
from tokenmixers.integrations.timm.padding import convert_to_padding_mask
from tokenmixers.integrations.timm.sites import PlannedSite, from_tokens, get_map_size, to_tokens
from tokenmixers.mixers import mixer_factory
from tokenmixers.mixers.base import Grid, Mixer, Site
from tokenmixers.ops.linear import Linear
from tokenmixers.utils.modules import fill_parameter, record_leaf_call


class MixerAdapter(nn.Module):
    """Converts a site's input to (B, T, C) tokens and a grid, runs `self.mixer`, and restores the site's layout.

    It also supplies what the replaced module did besides mixing: a norm, a position encoding, a projection to a new
    width, a residual connection or a gate's offset.
    """

    rel_pos = None  # timm's `set_input_size` resizes this attribute unless it is None.

    def __init__(self, site: PlannedSite, num_sites: int, proj_drop: nn.Module) -> None:
        super().__init__()
        self.site, self.num_sites = site, num_sites
        self.layout, self.num_prefix, self.adds_position = site.layout, site.num_prefix, site.needs_position
        self.arguments, self.residual, self.gate = site.family.arguments, site.family.residual, site.family.gate
        self.fixed_grid = site.grid if site.family.grid else None
        self.tracker: GridTracker | None = None
        self.record_entries: list[dict[str, Any]] = []  # This site's entry in the record of each enclosing model.

        assert site.mixer is not None
        self.mixer_site = Site(site.dim, False, layer_index=site.depth, num_layers=num_sites, max_len=site.length)
        self.norm = nn.LayerNorm(site.dim) if site.family.norm else None
        self.mixer: Mixer = mixer_factory(site.mixer, **site.options)(self.mixer_site)
        self.mixer.check_length(site.length)
        self.resize = Linear(site.dim, site.out_dim) if site.out_dim != site.dim else None
        self.proj_drop = proj_drop

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(x, Proxy):
            return record_leaf_call(self, x, *args, **kwargs)
        if args:
            kwargs = bind_arguments(self.arguments, args, kwargs)
        attn_mask, is_flat = kwargs.pop("attn_mask", None), self.layout == "BTC"
        for name, value in kwargs.items():
            if value is not None and value is not False and name not in self.arguments:
                raise UsageError(f"A swapped model does not support {name}: its mixers are bidirectional.")
        y = tokens = x if is_flat else to_tokens(x, self.layout).contiguous()
        if self.norm is not None:
            y = self.norm(y)
        if isinstance(attn_mask, PatchLayout):
            y = self._mix_images(y, attn_mask)
        else:
            grid = self.tracker.grid if self.tracker else self._get_untracked_grid(x, kwargs)
            y = self._mix_tokens(y, None if attn_mask is None else convert_to_padding_mask(attn_mask, y), grid)
        if self.resize is not None:
            y = self.resize(y)
        if self.proj_drop.training:
            y = self.proj_drop(y)
        if self.residual:
            y = tokens + y
        if self.gate:
            y = 1 + y
        return y if is_flat else from_tokens(y, self.layout, grid)

    def _mix_tokens(self, x: Tensor, mask: Tensor | None, grid: Grid) -> Tensor:
        if self.adds_position:
            x = x + F.pad(_compute_position_encoding(grid, x), (0, 0, self.num_prefix, 0))
        return self.mixer(x, mask=mask, grid=grid, num_prefix=self.num_prefix)

    def _mix_images(self, x: Tensor, layout: PatchLayout) -> Tensor:
        """Mix each image on its own grid, in one call for the whole batch if the grid has no effect."""
        capabilities = self.mixer.capabilities
        needs_grid = capabilities.uses_grid or capabilities.has_max_len or self.adds_position
        if needs_grid or not layout.groups or not layout.is_raster_order:
            return layout.mix_groups(self._mix_tokens, x)
        return self.mixer(x, mask=layout.mask, num_prefix=self.num_prefix)

    def _get_untracked_grid(self, x: Tensor, arguments: dict[str, Any]) -> Grid:
        if self.site.grid_source is not None:
            raise UsageError("A swapped NaFlex block gets its grid from the model. Call the model, not its blocks.")
        return get_map_size(x, self.layout) or self.fixed_grid or (arguments["size"][0], arguments["size"][1])

    def reset_parameters(self) -> None:
        """Copy the weights of a new adapter, since a mixer may initialise its weights only in its constructor."""
        with torch.device("cpu"):
            new_adapter = MixerAdapter(self.site, self.num_sites, self.proj_drop)
        values = dict(chain(new_adapter.named_parameters(), new_adapter.named_buffers()))
        for name, tensor in chain(self.named_parameters(), self.named_buffers()):
            fill_parameter(tensor, values[name])

    @property
    def proj(self) -> nn.Module:
        """The output projection, which timm's `fix_init_weight` rescales, or an empty layer if the mixer has none."""
        layers = (getattr(self.mixer, name, None) for name in ("output", "out_proj", "proj"))
        return next((layer for layer in layers if isinstance(layer, nn.Linear)), None) or nn.LayerNorm(0)

    def set_input_size(self, *_: Any, **__: Any) -> None:
        """A no-op for timm to call. The mixer receives the grid in each forward pass."""

    set_window_size = set_input_size

    def extra_repr(self) -> str:
        return f"layout={self.layout}, num_prefix={self.num_prefix}, adds_position={self.adds_position}"


def find_adapters(module: nn.Module) -> dict[str, MixerAdapter]:
    """The adapters in `module`, by path."""
    return {path: child for path, child in module.named_modules() if isinstance(child, MixerAdapter)}


def bind_arguments(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments after the input, by name, without those that are None or False."""
    named = {names[i] if i < len(names) else f"argument {i + 2}": value for i, value in enumerate(args)}
    return {name: value for name, value in {**named, **kwargs}.items() if value is not None and value is not False}


def _compute_position_encoding(grid: Grid, tokens: Tensor) -> Tensor:
    """Sines and cosines of each patch's row and column: (H * W, C), in the dtype of `tokens` (B, T, C)."""
    band_count = -(-tokens.shape[2] // 4)
    frequencies = 100.0 ** -(torch.arange(band_count, device=tokens.device) / band_count)
    indices = torch.arange(grid[0] * grid[1], device=tokens.device)[:, None]
    angles = torch.cat([indices // grid[1] * frequencies, indices % grid[1] * frequencies], dim=1)
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, : tokens.shape[2]].to(tokens.dtype)
