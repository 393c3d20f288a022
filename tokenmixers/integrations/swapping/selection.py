"""Resolves the `stages`, `depths`, `names` and `mixer` arguments of a swap."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import cycle, islice
from numbers import Integral
from typing import Any

from tokenmixers.errors import UsageError, require_bool
from tokenmixers.integrations.swapping.plan import NOT_SELECTED, SiteType
from tokenmixers.mixers.spec import MixerSpec, split_specs, validate_option_names

MixerChoice = str | tuple[str, Mapping[str, Any]] | None
MixerAssignment = MixerChoice | Sequence[MixerChoice] | Mapping[str, MixerChoice] | Callable[[Any], MixerChoice]
Indices = int | slice | Iterable[int] | None
Patterns = str | Iterable[str] | None


def resolve_selection(
    sites: list[SiteType],
    mixer: MixerAssignment,
    stages: Indices,
    depths: Indices,
    names: Patterns,
    options: dict[str, Any],
) -> list[SiteType]:
    """The sites that pass all three filters, with `mixer` and `options` assigned if either is given."""
    selected = _select_sites(sites, stages, depths, names)
    return _assign_mixers(selected, mixer, options) if mixer is not None or options else selected


def validate_swap_arguments(mixer: MixerAssignment, dry_run: bool) -> None:
    require_bool(dry_run=dry_run)
    if mixer is None:
        raise UsageError("mixer must not be None. Pass a mixer's name, such as 'finch'.")


def _select_sites(sites: list[SiteType], stages: Indices, depths: Indices, names: Patterns) -> list[SiteType]:
    """The sites that pass all three filters."""
    stage_set = _resolve_indices("stages", stages, sorted({site.stage for site in sites}))
    depth_set = _resolve_indices("depths", depths, range(len(sites)))
    patterns = ["*"] if names is None else list(names) if isinstance(names, list | tuple | set) else [names]
    paths = {path for pattern in patterns for path in _match_paths(pattern, sites)}
    selected = [site for site in sites if site.stage in stage_set and site.depth in depth_set and site.path in paths]
    if not selected:
        raise UsageError(f"No site has stages={stages!r}, depths={depths!r} and names={names!r}. See plan_swap(model).")
    return selected


def _assign_mixers(sites: list[SiteType], mixers: MixerAssignment, options: dict[str, Any]) -> list[SiteType]:
    """The sites with `mixer` and `options` set. Each of the shared `options` goes to the mixers that accept it."""
    choices: list[Any] = [choice if _has_options(choice) else (choice, {}) for choice in _list_choices(sites, mixers)]
    specs = [None if text is None else MixerSpec.from_text(text) for text, _ in choices]
    classes = [spec.mixer_class for spec in specs if spec is not None]
    if not classes:
        raise UsageError("No site was given a mixer. Pass a name, such as 'finch'.")
    validate_option_names(options, classes)
    assigned = []
    for site, spec, (_, site_options) in zip(sites, specs, choices, strict=True):
        if spec is None or site.kept:
            assigned.append(replace(site, kept=NOT_SELECTED if spec is None else site.kept))
            continue
        merged = spec.merge_options({**spec.select_options(options), **site_options})
        assigned.append(replace(site, mixer=merged.name, options=merged.options))
    return assigned


def _resolve_indices(parameter: str, requested: Indices, available: Sequence[int]) -> set[int]:
    """Negative indices count from the end of `available`."""
    if requested is None:
        return set(available)
    if isinstance(requested, slice):
        return set(range(available[-1] + 1)[requested])
    indices: set[int] = set()
    for index in requested if isinstance(requested, Iterable) and not isinstance(requested, str) else [requested]:
        if isinstance(index, bool) or not isinstance(index, Integral):
            raise UsageError(f"{parameter} must be an integer, a slice or a list of integers, got {requested!r}.")
        if int(index) not in available and not -len(available) <= int(index) < 0:
            choices = f"0 to {available[-1]}" if isinstance(available, range) else ", ".join(map(str, available))
            raise UsageError(f"{parameter} contains {index}, but the model's sites have the {parameter} {choices}.")
        indices.add(available[int(index)] if int(index) < 0 else int(index))
    return indices


def _match_paths(pattern: object, sites: list[SiteType]) -> list[str]:
    """The paths of the sites at or inside the modules that match a wildcard pattern."""
    if not isinstance(pattern, str):
        raise UsageError(f"A site pattern must be a string such as {sites[0].path!r}, got {pattern!r}.")
    paths = [site.path for site in sites if fnmatchcase(site.path, pattern) or fnmatchcase(site.path, f"{pattern}.*")]
    if not paths:
        raise UsageError(f"{pattern!r} matches no site. The sites range from {sites[0].path} to {sites[-1].path}.")
    return paths


def _list_choices(sites: list[SiteType], mixers: Any) -> list[Any]:
    """One `MixerChoice` for each site, not yet validated."""
    if isinstance(mixers, Mapping):
        choices_by_path: dict[str, MixerChoice] = {}
        for pattern, choice in mixers.items():
            new_paths = [path for path in _match_paths(pattern, sites) if path not in choices_by_path]
            if not new_paths:
                raise UsageError(f"Earlier patterns match every site that {pattern!r} matches. Put it before them.")
            choices_by_path |= dict.fromkeys(new_paths, choice)
        return [choices_by_path.get(site.path) for site in sites]
    if callable(mixers) and not isinstance(mixers, type) and not hasattr(mixers, "forward"):
        return [mixers(site) for site in sites]
    if isinstance(mixers, str):
        mixers = split_specs(mixers)
    elif not isinstance(mixers, list | tuple) or _has_options(mixers):
        mixers = [mixers]
    if not 0 < len(mixers) <= len(sites):
        raise UsageError(f"Got {len(mixers)} mixers for {len(sites)} sites.")
    return list(islice(cycle(mixers), len(sites)))


def _has_options(choice: object) -> bool:
    return isinstance(choice, list | tuple) and len(choice) == 2 and isinstance(choice[1], Mapping)
