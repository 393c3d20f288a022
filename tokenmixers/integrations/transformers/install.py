"""Creates the adapters of a plan, inserts them in a model, and passes them their inputs in each forward pass."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from tokenmixers.errors import UsageError
from tokenmixers.integrations.swapping.plan import SwapPlan
from tokenmixers.integrations.transformers.adapter import AttentionAdapter, TransformersSite
from tokenmixers.integrations.transformers.inputs import MixerInputs, prepare_inputs

_current_inputs: ContextVar[MixerInputs | None] = ContextVar("current_inputs", default=None)


def create_adapters(
    model: nn.Module, plan: SwapPlan[TransformersSite], on_meta: bool = False
) -> list[AttentionAdapter]:
    """One adapter for each swapped site, on the device and in the dtype of its block. `model` is not modified."""
    adapters = []
    for site in plan.swapped:
        # Some models keep their norms in float32, so the reference is a matrix.
        parameter = next(p for p in model.get_submodule(site.block_path).parameters() if p.dim() > 1)
        replaced = model.get_submodule(site.path)
        with torch.device("meta" if on_meta or parameter.is_meta else "cpu"):
            try:
                adapter = AttentionAdapter(site, len(plan), replaced)
            except (UsageError, AttributeError) as error:
                raise UsageError(f"At {site.path}: {error}") from error
        adapter.training = replaced.training
        adapter.mixer.train(replaced.training).to("meta" if on_meta else parameter.device, parameter.dtype)
        # transformers' `init_weights` must skip the mixer. On the meta device, it initialises the adapter instead.
        for module in (*adapter.mixer.modules(), *([] if parameter.is_meta else [adapter])):
            module._is_hf_initialized = True  # type: ignore[assignment]
        adapters.append(adapter)
    return adapters


def insert_adapters(model: nn.Module, adapters: list[AttentionAdapter]) -> None:
    for adapter in adapters:
        site = adapter.site
        if not site.family.passes_kwargs and not isinstance(model.get_submodule(site.path), AttentionAdapter):
            model.get_submodule(site.block_path).register_forward_pre_hook(_replace_attention_mask, with_kwargs=True)
        model.set_submodule(site.path, adapter)


def find_backbone(model: PreTrainedModel, site: TransformersSite) -> PreTrainedModel:
    """The innermost `PreTrainedModel` that contains `site`. It is the last module that receives the 2-D mask."""
    parts = site.block_path.split(".")
    ancestors = (model.get_submodule(".".join(parts[:count])) for count in reversed(range(len(parts))))
    return next(module for module in ancestors if isinstance(module, PreTrainedModel))


def call_backbone(forward: Callable[..., Any], backbone: Any, arguments: dict[str, Any]) -> Any:
    """Call the backbone's original `forward`, so that its adapters receive the `MixerInputs` for `arguments`."""
    inputs = prepare_inputs(arguments, backbone.config, backbone.mixer_family)
    if backbone.mixer_family.passes_kwargs:
        return forward(backbone, **arguments, mixer_inputs=inputs)
    token = _current_inputs.set(inputs)
    try:
        return forward(backbone, **arguments)
    finally:
        _current_inputs.reset(token)


def _replace_attention_mask(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A block that drops unknown keyword arguments still passes `attention_mask` to its adapter."""
    return args, kwargs | {"attention_mask": _current_inputs.get()}
