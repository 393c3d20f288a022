"""Finds a codec's attention blocks and context models, and which of them a mixer can replace. It changes nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from compressai.latent_codecs import CheckerboardLatentCodec
from compressai.layers import AttentionBlock, MaskedConv2d
from torch import nn

from tokenmixers.errors import UsageError, create_unknown_name_error
from tokenmixers.integrations.compressai.adapters import MixerAttention, MixerCheckerboard

_MASKED_CONVOLUTION_REASON = (
    "the coder of a masked convolution reads its weights, so a mixer there would train and then fail to compress; "
    "MixerLatentCodec is the raster context model with a mixer"
)
_ONEPASS_REASON = (
    "forward_method='onepass' passes the context model the symbols that it must predict, and relies on the "
    "convolution's mask to prevent a leak; set forward_method='twopass'"
)


@dataclass(frozen=True)
class CodecSite:
    """An attention block or a context model, which a mixer may replace."""

    path: str
    kind: str
    """Either "attention" or "context"."""
    kept: str | None = None
    """The reason why the site is not swapped, or None if it is swapped."""

    def matches_pattern(self, pattern: str) -> bool:
        """Whether `pattern` is this site's kind, or a wildcard for its path or for a parent module's."""
        return pattern == self.kind or fnmatchcase(self.path, pattern) or fnmatchcase(self.path, f"{pattern}.*")


def plan_swap(model: nn.Module, sites: str | Sequence[str] | None = None) -> list[CodecSite]:
    """List the sites of `model`, and which of them `swap_mixers(model, mixer, sites)` would replace.

    Raises:
        UsageError: If `model` has no sites, or a selected site cannot be swapped.
    """
    all_sites = list(find_sites(model))
    if not all_sites:
        raise UsageError(f"Cannot swap {type(model).__name__}: it has no AttentionBlock and no checkerboard context.")
    if sites is None:
        selected = [site for site in all_sites if not site.kept] or all_sites
    else:
        selected = _select_sites(all_sites, sites if isinstance(sites, list | tuple) and sites else [sites])
    for site in selected:
        parent = get_parent(model, site.path)
        leaks_symbols = isinstance(parent, CheckerboardLatentCodec) and parent.forward_method == "onepass"
        if site.kept or leaks_symbols:
            raise UsageError(f"Cannot swap {site.path}: {site.kept or _ONEPASS_REASON}.")
    return [site if site in selected or site.kept else replace(site, kept="not selected") for site in all_sites]


def find_sites(model: nn.Module) -> Iterator[CodecSite]:
    if not isinstance(model, nn.Module):
        raise UsageError(f"Expected a model, such as compressai.models.Elic2022Official(); got {model!r}.")
    for path, module in list(model.named_modules(remove_duplicate=False))[1:]:
        if isinstance(get_parent(model, path), CheckerboardLatentCodec) and path.endswith("context_prediction"):
            is_supported = isinstance(module, nn.Conv2d | MixerCheckerboard)
            yield CodecSite(
                path, "context", None if is_supported else f"a {type(module).__name__} has no channel counts"
            )
        elif isinstance(module, MaskedConv2d):
            yield CodecSite(path, "context", _MASKED_CONVOLUTION_REASON)
        elif isinstance(module, AttentionBlock | MixerAttention):
            is_supported = type(module).forward in (AttentionBlock.forward, MixerAttention.forward)
            yield CodecSite(path, "attention", None if is_supported else f"{type(module).__name__} overrides forward")


def get_parent(model: nn.Module, path: str) -> nn.Module:
    return model.get_submodule(path.rpartition(".")[0])


def _select_sites(sites: list[CodecSite], patterns: Sequence[Any]) -> list[CodecSite]:
    names = {name for site in sites for name in (site.kind, site.path)}
    for pattern in patterns:
        if not isinstance(pattern, str) or not any(site.matches_pattern(pattern) for site in sites):
            raise create_unknown_name_error("site", pattern, names)
    return [site for site in sites if any(map(site.matches_pattern, patterns))]
