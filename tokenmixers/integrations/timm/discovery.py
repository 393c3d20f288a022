"""Finds a model's sites from the table of families, and fills in their shapes from the probe."""

import re
from dataclasses import replace
from fnmatch import fnmatchcase
from operator import attrgetter

from torch import nn

from tokenmixers.errors import UsageError
from tokenmixers.integrations.timm.adapter import MixerAdapter, bind_arguments
from tokenmixers.integrations.timm.families import Family, get_families, get_unsupported_reason
from tokenmixers.integrations.timm.naflex import PatchLayout
from tokenmixers.integrations.timm.probe import InputSize, ProbeResult, SiteCall, run_probe
from tokenmixers.integrations.timm.sites import PlannedSite, get_map_size, to_tokens
from tokenmixers.mixers.base import Grid

_MAX_PREFIX_TOKENS = 16


def trace_sites(model: nn.Module, input_size: InputSize) -> tuple[list[PlannedSite], ProbeResult]:
    """All sites, in execution order. A site that cannot be swapped has the reason in `kept`."""
    sites_by_path = find_sites(model)
    entry_points = {
        path: (model.get_submodule(site.block_path if site.family.method else path), site.family.method or "forward")
        for path, site in sites_by_path.items()
    }
    probe = run_probe(model, entry_points, input_size)
    stages = _get_stage_indices(model, {site.block_path for site in sites_by_path.values()})
    block_prefixes, sites = tuple(f"{block_path}." for block_path in stages), []
    for depth, path in enumerate(probe.calls | sites_by_path):
        site, calls, module = sites_by_path[path], probe.calls.get(path, []), model.get_submodule(path)
        holds = module.mixer.get_label() if isinstance(module, MixerAdapter) else type(module).__name__
        site = replace(site, depth=depth, stage=stages[site.block_path], holds=holds)
        if len(calls) == 1:
            sites.append(_infer_shapes(model, site, calls[0], block_prefixes))
        else:
            sites.append(replace(site, kept=f"it runs {len(calls)} times in a forward pass"))
    return sites, probe


def find_sites(model: nn.Module) -> dict[str, PlannedSite]:
    """By path. Where sites are nested, only the innermost counts."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"model must be an nn.Module, such as timm.create_model('test_vit'), got {model!r}.")
    sites = {}
    for block_path, block in model.named_modules():
        if reason := get_unsupported_reason(block):
            raise UsageError(f"Cannot swap {type(model).__name__}: {reason}.")
        for family in get_families(type(block)):
            for attribute in _match_attributes(block, family):
                path = f"{block_path}.{attribute}".lstrip(".")
                sites[path] = PlannedSite(path, block_path=block_path, family=family)
    if not sites:
        raise UsageError(
            f"Cannot swap {type(model).__name__}: it has none of the supported blocks. "
            "If one of its blocks has a token mixer, see tokenmixers.integrations.timm.register_block."
        )
    ancestors = {ancestor for path in sites for ancestor in _list_ancestors(path)}
    return {path: site for path, site in sites.items() if path not in ancestors}


def _match_attributes(block: nn.Module, family: Family) -> list[str]:
    """The paths in `block` that match `family.attribute`. The attribute may be None, but it must exist."""
    attribute_names = [*vars(block), *block._modules, *dir(type(block))]
    for pattern in filter(None, (family.attribute.split(".")[0], family.method)):
        if not any(fnmatchcase(name, pattern) for name in attribute_names):
            raise UsageError(f"{type(block).__name__} is registered with {pattern!r}, but has no such attribute.")
    depth = family.attribute.count(".")
    paths = (path for path, _ in block.named_modules(remove_duplicate=False))
    return [path for path in paths if path and path.count(".") == depth and fnmatchcase(path, family.attribute)]


def _list_ancestors(path: str) -> list[str]:
    """For "a.b.c", the paths "", "a" and "a.b"."""
    parts = path.split(".")
    return [".".join(parts[:count]) for count in range(len(parts))]


def _get_stage_indices(model: nn.Module, block_paths: set[str]) -> dict[str, int]:
    """The first number in each path: 2 in "stages.2.blocks.0". If no path has two numbers, every stage is 0."""
    numbers_by_path = {}
    for path in block_paths:
        # Numbers in the path of a wrapper around the timm model are ignored.
        root = next((p for p in _list_ancestors(path) if hasattr(model.get_submodule(p), "pretrained_cfg")), "")
        numbers_by_path[path] = re.findall(r"\d+", path.removeprefix(root))
    has_stages = any(len(numbers) > 1 for numbers in numbers_by_path.values())
    return {path: int(numbers[0]) if has_stages and numbers else 0 for path, numbers in numbers_by_path.items()}


def _infer_shapes(model: nn.Module, site: PlannedSite, call: SiteCall, block_prefixes: tuple[str, ...]) -> PlannedSite:
    family, module = site.family, model.get_submodule(site.path)
    if call.x is None or call.y is None:
        return replace(site, kept="it does not take one tensor and return another")
    layout = next((axes for axes in family.layout.split("|") if len(axes) == call.x.dim() == call.y.dim()), None)
    if layout is None:
        return replace(site, kept=f"it maps {tuple(call.x.shape)} to {tuple(call.y.shape)}, not {family.layout}")
    (batch, length, dim), (_, out_length, out_dim) = to_tokens(call.x, layout).shape, to_tokens(call.y, layout).shape
    site = replace(site, dim=dim, out_dim=out_dim, layout=layout, is_windowed=batch > 1)
    if out_length != length:
        return replace(site, kept=f"it changes the token count from {length} to {out_length}")
    arguments = bind_arguments(family.arguments, call.args, call.kwargs)
    if isinstance(arguments.get("attn_mask"), PatchLayout):  # An earlier swap has installed it.
        del arguments["attn_mask"]
    if unknown_names := [name for name in arguments if name not in family.arguments]:
        return replace(site, kept=f"it is passed {' and '.join(unknown_names)}, which mixers do not support")

    grid = get_map_size(call.x, layout) or arguments.get("size")
    if grid is None and family.grid:
        block = model.get_submodule(site.block_path)
        grid = module.site.grid if isinstance(module, MixerAdapter) else attrgetter(family.grid)(block)
    if grid is None and batch == 1:
        source, grid = _find_grid_source(call.map_sizes, length, site.block_path, block_prefixes)
        site = replace(site, grid_source=source)
    grid = (grid, grid) if isinstance(grid, int) else grid
    if grid is None or not _is_valid_grid(grid, length):
        return replace(site, kept=f"its {length} tokens are not a known grid and up to {_MAX_PREFIX_TOKENS} more")

    is_positional = family.positional or "rope" in arguments
    needs_position = is_positional and not _has_position_embedding(model, site)
    rows, columns = grid
    return replace(site, grid=(rows, columns), num_prefix=length - rows * columns, needs_position=needs_position)


def _is_valid_grid(grid: Grid, length: int) -> bool:
    return 0 <= length - grid[0] * grid[1] <= _MAX_PREFIX_TOKENS


def _find_grid_source(
    map_sizes: list[tuple[str, Grid]], length: int, block_path: str, block_prefixes: tuple[str, ...]
) -> tuple[str | None, Grid | None]:
    """The path and output size of the last convolution whose output size matches `length` tokens.

    timm's attributes are not used: `grid_size` can be stale, and `num_prefix_tokens` does not hold at every site.
    """
    grid = next((grid for _, grid in reversed(map_sizes) if _is_valid_grid(grid, length)), None)
    paths = [path for path, size in reversed(map_sizes) if size == grid]
    # A convolution in another block is the last choice, since each block would then need its own tracker.
    preferred = [path for path in paths if path.startswith(f"{block_path}.") or not path.startswith(block_prefixes)]
    return next(iter(preferred + paths), None), grid


def _has_position_embedding(model: nn.Module, site: PlannedSite) -> bool:
    modules = map(model.get_submodule, [*_list_ancestors(site.path), site.grid_source or ""])
    names = (name for module in modules for name, _ in module.named_parameters(recurse=False))
    return any(name.endswith(("pos_embed", "pos_embed_x")) for name in names)
