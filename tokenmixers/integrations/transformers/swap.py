"""Applies a plan: validates the model and creates all adapters first, and only then modifies the model."""

import copy
import gc
import json
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from tokenmixers.errors import UsageError
from tokenmixers.integrations.swapping.record import KEY, serialize_mixer
from tokenmixers.integrations.swapping.selection import Indices, MixerAssignment, Patterns, validate_swap_arguments
from tokenmixers.integrations.transformers.adapter import AttentionAdapter, find_adapters
from tokenmixers.integrations.transformers.install import create_adapters, find_backbone
from tokenmixers.integrations.transformers.models import get_swapped_class, get_swapped_config_class, install_adapters
from tokenmixers.integrations.transformers.plan import plan_swap
from tokenmixers.integrations.transformers.record import create_record

Model = TypeVar("Model", bound=PreTrainedModel)


def swap_mixers(
    model: Model,
    mixer: MixerAssignment,
    *,
    stages: Indices = None,
    depths: Indices = None,
    names: Patterns = None,
    dry_run: bool = False,
    **options: Any,
) -> Model:
    """Replace a transformers model's self-attention with untrained mixers, in place, and return the model.

    Args:
        model: A `PreTrainedModel`, with any task head. A decoder gets causal mixers, and an encoder bidirectional ones.
        mixer: A spec, such as "goose" or "attention:window=256"; a list, which repeats over the selected sites; a
            dict keyed by wildcard patterns of site paths; or a function of a `TransformersSite`. A spec may also be
            `(name, options)`, or None to keep a site.
        stages: As for timm models. Every site is in stage 0.
        depths: The indices of the attention modules to swap.
        names: Wildcard patterns. The sites at or inside the matching modules are swapped.
        dry_run: Validate the arguments and print the plan, but do not change the model.
        **options: Mixer options. Each goes to the mixers that accept it.

    Raises:
        UsageError: If an argument is invalid or the model cannot be swapped. The model is then unchanged.
    """
    validate_swap_arguments(mixer, dry_run)
    plan = plan_swap(model, mixer=mixer, stages=stages, depths=depths, names=names, **options)
    root = _find_root(model)
    if reason := _get_unsupported_reason(model, root, find_backbone(model, plan[0])):
        raise UsageError(f"Cannot swap this {type(model).__name__}: {reason}.")
    adapters = create_adapters(model, plan, on_meta=dry_run)
    _validate_options(adapters)
    if dry_run:
        print(plan)
        return model
    root_class, config_class = get_swapped_class(type(root)), get_swapped_config_class(root.config.__class__)
    install_adapters(model, adapters)
    root.__class__ = root_class
    _replace_config(root, config_class)
    return model


def _find_root(model: Any) -> Any:
    """The outermost `PreTrainedModel` that contains `model`, whose `save_pretrained` must write the swap record."""
    # Modules have no reference to their parent, so it can only be found on the heap.
    models = (candidate for candidate in gc.get_objects() if issubclass(type(candidate), PreTrainedModel))
    parents = [candidate for candidate in models if "_modules" in vars(candidate) and model in candidate.modules()]
    return max(parents, key=lambda parent: len(list(parent.modules())), default=model)


def _get_unsupported_reason(model: Any, root: Any, backbone: nn.Module) -> str | None:
    if root.config is not model.config:
        return f"it is part of a {type(root).__name__}, which could not load the mixers after saving them"
    if getattr(root, "hf_quantizer", None) is not None:
        return "it is quantized. Swap the unquantized model"
    if getattr(root, "peft_config", None):
        return "it has PEFT adapters, which would be saved without the mixers. Swap before adding them"
    if "forward" in vars(backbone) or len(set(getattr(root, "hf_device_map", {}).values())) > 1:
        return "its forward method is patched, as by device_map. Swap it on one device, save it, and load it again"
    return None


def _validate_options(adapters: list[AttentionAdapter]) -> None:
    """transformers converts a config to JSON to log or save it, so an invalid option would fail only later."""
    for adapter in adapters:
        try:
            json.dumps(serialize_mixer(adapter.site, adapter.mixer_site))
        except TypeError as error:
            raise UsageError(f"At {adapter.site.path}: mixer options are saved as JSON ({error}).") from error


def _replace_config(root: Any, config_class: type) -> None:
    """Give the model a copy of its config with the swap record. Other models may share the original object."""
    original, config = root.config, copy.deepcopy(root.config)
    config.__class__ = config_class
    setattr(config, KEY, create_record(config, find_adapters(root).values()))
    config.name_or_path = ""  # PEFT and TRL load base models from this path, which has no mixers.
    for module in root.modules():
        if vars(module).get("config") is original:
            module.config = config
        if isinstance(module, PreTrainedModel):
            module.name_or_path = ""
