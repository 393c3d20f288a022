"""Replaces a codec's sites with mixers. Every adapter is constructed before the model is modified."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from compressai.models import CompressionModel
from torch import Tensor, nn

from tokenmixers.errors import UsageError, require_bool, require_int
from tokenmixers.integrations.compressai.adapters import MixerAttention, MixerCheckerboard
from tokenmixers.integrations.compressai.plan import CodecSite, find_sites, get_parent, plan_swap
from tokenmixers.integrations.compressai.stack_config import StackConfig, read_record
from tokenmixers.integrations.compressai.strings import install_checked_coding
from tokenmixers.state_dicts import strip_wrapper_segments
from tokenmixers.utils.records import EXTRA_STATE_KEY

Model = TypeVar("Model", bound=nn.Module)

_MIN_CONTEXT_DIM = 64


def swap_mixers(
    model: Model,
    mixer: str | Sequence[str],
    sites: str | Sequence[str] | None = None,
    *,
    depth: int | None = None,
    window: int | None = None,
    context_dim: int | None = None,
    dry_run: bool = False,
    **options: Any,
) -> Model:
    """Replace attention blocks and checkerboard context models with new mixer blocks, in place, and return `model`.

    All other weights are kept. If an error is raised, the model is unchanged.

    Args:
        model: A CompressAI model.
        mixer: A spec, such as "cnn:kernel_size=5", or a list of specs for a hybrid stack at each site.
        sites: "attention", "context", a module path, a wildcard, or a list of these. The default is every site
            that can be swapped.
        depth: The number of blocks at each site. The default is one for each spec.
        window: The size in tokens of the square windows that are mixed. The default is the whole feature map.
        context_dim: The width of a context model's mixer. The default is that of its output, and at least 64.
        dry_run: Print the plan and change nothing.
        **options: The mixer's options, and `channel_mix`, `mlp_ratio` and (except in a context model) `dropout`.
    """
    require_bool(dry_run=dry_run)
    if context_dim is not None:
        require_int(1, context_dim=context_dim)
    config, plan = StackConfig.from_arguments(mixer, depth, window, options), plan_swap(model, sites)
    with torch.device("meta" if dry_run else "cpu"):
        adapters = {site.path: _create_adapter(model, site, config, context_dim) for site in plan if not site.kept}
    if dry_run:
        print("\n".join(_describe_site(model, site, adapters) for site in plan))
        return model
    if sites is None and (kept := [_describe_site(model, site, adapters) for site in plan if site.kept]):
        warnings.warn("\n".join([f"{type(model).__name__} is only partially swapped.", *kept]), stacklevel=2)
    _install_adapters(model, adapters)
    return model


def replay_swaps(model: nn.Module, state_dict: Mapping[str, Tensor]) -> None:
    """Swap each site of `model` as `state_dict` records."""
    records, adapters = {strip_wrapper_segments(key): value for key, value in state_dict.items()}, {}
    for site in find_sites(model):
        if not site.kept and (key := strip_wrapper_segments(f"{site.path}.{EXTRA_STATE_KEY}")) in records:
            record = read_record(records[key])
            adapters[site.path] = _create_adapter(model, site, StackConfig(**record["recipe"]), record.get("dim"))
    _install_adapters(model, adapters)


def _create_adapter(model: nn.Module, site: CodecSite, config: StackConfig, context_dim: int | None) -> nn.Module:
    old: Any = model.get_submodule(site.path)
    if site.kind == "attention":
        return MixerAttention(old.channels if isinstance(old, MixerAttention) else old.conv_b[-1].out_channels, config)
    if config.options.get("dropout"):
        raise UsageError(
            f"Cannot swap {site.path} with dropout: CompressAI also codes in training mode, where the decoder's "
            "context would differ from the encoder's."
        )
    codec: Any = get_parent(model, site.path)
    dim = int(context_dim or max(old.out_channels, _MIN_CONTEXT_DIM))
    return MixerCheckerboard(old.in_channels, old.out_channels, codec.anchor_parity, dim, config)


def _install_adapters(model: nn.Module, adapters: dict[str, nn.Module]) -> None:
    originals = {path: model.get_submodule(path) for path in adapters}
    replacements = {}  # Keyed by module, so that a block that is shared between two sites stays shared.
    for path, old in originals.items():
        parameter = next(old.parameters())
        replacements[old] = adapters[path].to(parameter.device, parameter.dtype).train(old.training)
    for path, old in originals.items():
        model.set_submodule(path, replacements[old])
    for codec in model.modules():
        if isinstance(codec, CompressionModel) and not set(replacements.values()).isdisjoint(codec.modules()):
            install_checked_coding(codec)


def _describe_site(model: nn.Module, site: CodecSite, adapters: dict[str, nn.Module]) -> str:
    if site.kept:
        return f"keep {site.path} ({site.kind}): {site.kept}"
    modules = model.get_submodule(site.path), adapters[site.path]
    old_count, new_count = (sum(parameter.numel() for parameter in module.parameters()) for module in modules)
    return f"swap {site.path} ({site.kind}): {old_count:,} -> {new_count:,} parameters"
