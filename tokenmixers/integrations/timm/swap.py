"""Applies a plan: creates and validates all adapters first, and only then modifies the model."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import nn

from tokenmixers.errors import UsageError, warn_at_caller
from tokenmixers.integrations.swapping.selection import Indices, MixerAssignment, Patterns, validate_swap_arguments
from tokenmixers.integrations.timm.adapter import MixerAdapter, find_adapters
from tokenmixers.integrations.timm.discovery import find_sites
from tokenmixers.integrations.timm.grid import GridTracker
from tokenmixers.integrations.timm.naflex import install_patch_layout, is_naflex_embedding
from tokenmixers.integrations.timm.plan import Plan, format_kept_sites, plan_swap
from tokenmixers.integrations.timm.record import transfer_record_entries, write_record
from tokenmixers.integrations.timm.sites import PlannedSite
from tokenmixers.mixers.base import Grid, Mixer

Model = TypeVar("Model", bound=nn.Module)


class PartialSwapWarning(UserWarning):
    """Some of the selected sites cannot be swapped, and keep their modules."""


def swap_mixers(
    model: Model,
    mixer: MixerAssignment,
    input_size: tuple[int, int, int] | None = None,
    *,
    stages: Indices = None,
    depths: Indices = None,
    names: Patterns = None,
    dry_run: bool = False,
    **options: Any,
) -> Model:
    """Replace a timm model's token mixers with untrained bidirectional ones, in place, and return the model.

    Args:
        model: A timm model, or any module that contains supported blocks.
        mixer: A spec, such as "finch" or "cnn:kernel_size=5"; a list, which repeats over the selected sites; a dict
            keyed by wildcard patterns of site paths; or a function of a `PlannedSite`. A spec may also be
            `(name, options)`, or None to keep a site.
        input_size: (channels, height, width) for one probing forward pass. The default is the model's own.
        stages: The stage indices to swap. A site must pass all three filters.
        depths: The indices of the sites to swap, in execution order.
        names: Wildcard patterns. The sites at or inside the matching modules are swapped.
        dry_run: Validate the arguments and print the plan, but do not change the model.
        **options: Mixer options. Each goes to the mixers that accept it.

    Raises:
        UsageError: If an argument is invalid or no selected site can be swapped. The model is then unchanged.
    """
    validate_swap_arguments(mixer, dry_run)
    plan = plan_swap(model, input_size, mixer=mixer, stages=stages, depths=depths, names=names, **options)
    adapters = create_adapters(model, plan, on_meta=dry_run)
    if dry_run:
        print(plan)
        return model
    if plan.unswappable:
        message = f"Swapping {len(adapters)} of {len(plan)} sites, and keeping {format_kept_sites(plan.unswappable)}."
        warn_at_caller(message, PartialSwapWarning)
    install_adapters(model, adapters, plan.orphans)
    return model


def create_adapters(model: nn.Module, plan: Plan, on_meta: bool = False) -> list[MixerAdapter]:
    """One adapter for each swapped site, on the device and in the dtype of its block."""
    adapters, checked_configs = [], []
    for site in plan.swapped:
        parameter = next(chain(model.get_submodule(site.block_path).parameters(), model.parameters()), torch.empty(0))
        is_meta = on_meta or parameter.is_meta
        dropout = dict(model.get_submodule(site.path).named_children()).get("proj_drop", nn.Identity())
        with torch.device("meta" if is_meta else "cpu"):
            try:
                adapter = MixerAdapter(site, len(plan), dropout)
            except UsageError as error:
                raise UsageError(f"At {site.path}: {error}") from error
            config = site.mixer, site.options | {"layer_index": None}  # In a record, each site has its own index.
            if site.num_prefix and not is_meta and config not in checked_configs:
                _check_prefix_receptive_field(adapter.mixer, site)
                checked_configs.append(config)
        adapters.append(adapter if on_meta else adapter.to(parameter.device, parameter.dtype))
    return adapters


def install_adapters(model: nn.Module, adapters: list[MixerAdapter], orphans: list[str]) -> None:
    """The only step that modifies the model. It validates nothing, so that a swap is atomic.

    Methods are overridden on the instance with `partial` objects, since closures would break deepcopy and pickle.
    """
    for name in orphans:
        model.get_parameter(name).requires_grad_(False)  # DDP rejects a trainable parameter that gets no gradient.
    trackers = [adapter.tracker for adapter in find_adapters(model).values() if adapter.tracker]
    for adapter in adapters:
        site = adapter.site
        block, old = model.get_submodule(site.block_path), model.get_submodule(site.path)
        if isinstance(old, MixerAdapter):
            adapter.tracker = old.tracker
            transfer_record_entries(old, adapter)
        elif site.grid_source is not None and is_naflex_embedding(model.get_submodule(site.grid_source)):
            naflex_model = model.get_submodule(site.grid_source.rpartition(".")[0])
            layers = map(naflex_model.get_submodule, find_sites(naflex_model))
            install_patch_layout(naflex_model, [layer for layer in layers if not isinstance(layer, MixerAdapter)])
        elif site.grid_source is not None:
            adapter.tracker = _get_or_create_tracker(model, site.grid_source, site.grid, trackers)
            adapter.tracker.hook_block(block)
        model.set_submodule(site.path, adapter.train(old.training))
        if site.family.method:
            attribute = site.path.removeprefix(site.block_path).lstrip(".")
            setattr(block, site.family.method, partial(_call_submodule, block, attribute))
        for method in site.family.disables:
            setattr(block, method, _do_nothing)

    for module in model.modules():
        is_timm_model = "architecture" in getattr(module, "pretrained_cfg", {})
        if (module is model or is_timm_model or hasattr(module, "init_weights")) and find_adapters(module):
            _add_post_call_hook(module, "init_weights", partial(_reset_adapters, module))
            if module is model or is_timm_model:
                vars(module)["no_weight_decay"] = partial(_get_no_weight_decay_names, module)
            if is_timm_model:
                write_record(module)


@torch.no_grad()
def _check_prefix_receptive_field(mixer: Mixer, site: PlannedSite) -> None:
    """Raise UsageError unless the class token's output depends on the first, middle and last patch."""
    if not mixer.capabilities.mixes_tokens:
        return
    x = torch.randn(1, site.length, site.dim, generator=torch.Generator().manual_seed(0))
    baseline = mixer.eval()(x, grid=site.grid, num_prefix=site.num_prefix)[:, 0]
    for index in (site.num_prefix, (site.num_prefix + site.length) // 2, site.length - 1):
        perturbed = x.index_fill(1, torch.tensor(index), 3.0)
        if torch.equal(mixer(perturbed, grid=site.grid, num_prefix=site.num_prefix)[:, 0], baseline):
            raise UsageError(
                f"With {mixer.get_label()}, the class token does not depend on token {index}. With causal=False, "
                f"prefix tokens must depend on the whole grid. Run: tokenmixers check {mixer.get_label()}"
            )


def _get_or_create_tracker(model: nn.Module, path: str, grid: Grid, trackers: list[GridTracker]) -> GridTracker:
    """The tracker of the convolution at `path`. A new one is appended to `trackers`."""
    tracker = next((tracker for tracker in trackers if tracker.convolution is model.get_submodule(path)), None)
    if tracker is None:
        trackers.append(tracker := GridTracker(model, path, grid))
        tracker.hook_convolution()
        # A new patch size or channel count replaces the convolution.
        embedding = model.get_submodule(path.rpartition(".")[0])
        embedding.register_forward_pre_hook(tracker.hook_convolution)
        _add_post_call_hook(embedding, "set_input_size", tracker.hook_convolution)
    return tracker


def _add_post_call_hook(module: nn.Module, method: str, hook: Callable[[], None]) -> None:
    if hasattr(type(module), method) and vars(module).get(method) is not _do_nothing:
        setattr(module, method, partial(_call_with_hook, module, method, hook))


def _call_with_hook(module: nn.Module, method: str, hook: Callable[[], None], /, *args: Any, **kwargs: Any) -> Any:
    result = getattr(type(module), method)(module, *args, **kwargs)
    hook()
    return result


def _call_submodule(block: nn.Module, path: str, /, *args: Any, **kwargs: Any) -> Any:
    return block.get_submodule(path)(*args, **kwargs)


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


def _reset_adapters(module: nn.Module) -> None:
    """Restore the mixers' own initialisation, which timm's `init_weights` overwrites."""
    for adapter in find_adapters(module).values():
        adapter.reset_parameters()


def _get_no_weight_decay_names(model: nn.Module) -> set[str]:
    """The parameter names that timm's optimiser factory excludes from weight decay: the model's and its mixers'."""
    modules = {"": model} | {f"{path}.mixer.": adapter.mixer for path, adapter in find_adapters(model).items()}
    names = set()
    for prefix, module in modules.items():
        names |= {prefix + name for name in getattr(type(module), "no_weight_decay", lambda _: ())(module)}
    return names
