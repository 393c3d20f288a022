"""Finds a model's sites from the table of families, and plans a swap without changing the model."""

import re
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from tokenmixers.errors import UsageError
from tokenmixers.integrations.swapping import selection
from tokenmixers.integrations.swapping.plan import SwapPlan
from tokenmixers.integrations.transformers.adapter import AttentionAdapter, TransformersSite
from tokenmixers.integrations.transformers.families import get_family
from tokenmixers.integrations.transformers.inputs import compute_patch_grid
from tokenmixers.mixers.registry import get_mixer_class

_MAX_DEFAULT_LENGTH = 512  # The parameter count of a mixer with `max_len` can be quadratic in it.


def plan_swap(
    model: PreTrainedModel,
    *,
    mixer: selection.MixerAssignment = None,
    stages: selection.Indices = None,
    depths: selection.Indices = None,
    names: selection.Patterns = None,
    **options: Any,
) -> SwapPlan[TransformersSite]:
    """Return what `swap_mixers` would do with the same arguments or, without `mixer`, which sites it could swap."""
    sites = find_sites(model)
    selected = selection.resolve_selection(sites, mixer, stages, depths, names, options)
    return SwapPlan.from_selection(sites, [_add_rotary_options(site, model.config) for site in selected])


def find_sites(model: nn.Module) -> list[TransformersSite]:
    """All the self-attention modules of `model`, in execution order."""
    if not isinstance(model, PreTrainedModel):
        modules = model.named_modules() if isinstance(model, nn.Module) else ()
        path = next((path for path, module in modules if isinstance(module, PreTrainedModel)), None)
        hint = f" Swap its submodule {path!r} before wrapping it." if path else ""
        raise UsageError(f"model must be a transformers PreTrainedModel, got a {type(model).__name__}.{hint}")
    config, family = model.config, get_family(model.config)
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    pattern = re.compile(re.escape(prefix + family.sites).replace(r"\*", r"(\d+)"))
    matches = [match for path, _ in model.named_modules() if (match := pattern.fullmatch(path))]
    if not matches:
        raise UsageError(f"Cannot swap {type(model).__name__}: it has no module at {prefix + family.sites!r}.")
    sites = []
    for depth, match in enumerate(matches):
        module = model.get_submodule(match[0])
        site = TransformersSite(
            match[0],
            dim=config.hidden_size,
            depth=depth,
            holds=module.mixer.get_label() if isinstance(module, AttentionAdapter) else type(module).__name__,
            layer_index=int(match[1]),
            block_path=match[0][: match.end(1)],
            max_len=_count_image_tokens(model) if family.is_vision else _get_default_length(config),
            family=family,
        )
        sites.append(site)
    return sites


def _get_default_length(config: PreTrainedConfig) -> int:
    return min(getattr(config, "max_position_embeddings", None) or _MAX_DEFAULT_LENGTH, _MAX_DEFAULT_LENGTH)


def _count_image_tokens(model: PreTrainedModel) -> int:
    """The patches at `config.image_size`, and the class, distillation and register tokens."""
    rows, columns = compute_patch_grid(model.config.image_size, model.config.patch_size)
    prefix_pattern = re.compile(r"(cls|distillation|register)_tokens?$")
    prefix_tokens = [tensor for name, tensor in model.named_parameters() if prefix_pattern.search(name)]
    return rows * columns + sum(tensor.shape[1] for tensor in prefix_tokens)


def _add_rotary_options(site: TransformersSite, config: PreTrainedConfig) -> TransformersSite:
    """A rotary model has no position embedding outside its attention, so a mixer that has `rotary` defaults to it."""
    parameters = getattr(config, "rope_parameters", None)
    if not parameters and hasattr(config, "rotary_dim"):  # GPT-J and CodeGen have a fixed base frequency.
        parameters = {"rope_theta": 10_000.0}
    if not parameters or site.mixer is None or not site.options.get("rotary", True):
        return site
    if "rope_theta" not in parameters:  # Keyed by layer type.
        parameters = parameters.get(config.layer_types[site.layer_index]) or {}
    defaults = {"rotary": True, "rotary_base": parameters.get("rope_theta")}
    names = get_mixer_class(site.mixer).get_option_names()
    return replace(site, options={name: value for name, value in defaults.items() if name in names} | site.options)
