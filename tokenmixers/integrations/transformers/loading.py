"""Restores a config's mixers when a model is constructed or loaded, and refuses a model that would lack them."""

from collections.abc import Callable
from contextvars import ContextVar
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from tokenmixers.errors import UsageError
from tokenmixers.integrations.swapping.record import KEY
from tokenmixers.integrations.transformers.adapter import AttentionAdapter, find_adapters
from tokenmixers.integrations.transformers.families import get_family
from tokenmixers.integrations.transformers.install import create_adapters
from tokenmixers.integrations.transformers.plan import find_sites
from tokenmixers.integrations.transformers.record import plan_recorded_swap

_is_in_swapped_constructor: ContextVar[bool] = ContextVar("is_in_swapped_constructor", default=False)


def construct_with_adapters(
    model: PreTrainedModel, call_base_constructor: Callable[[], None]
) -> list[AttentionAdapter]:
    """Construct `model`, and return the adapters that its config records and that it does not have yet."""
    token = _is_in_swapped_constructor.set(True)
    try:
        call_base_constructor()
    finally:
        _is_in_swapped_constructor.reset(token)
    record = getattr(model.config, KEY, None)
    if record is None or find_adapters(model):  # A task head may have created its backbone with `AutoModel`.
        return []
    plan = plan_recorded_swap(find_sites(model), record)
    try:
        return create_adapters(model, plan)
    except (TypeError, OverflowError, RuntimeError) as error:  # PyTorch raises these for a size that overflows.
        raise UsageError(f"Cannot create the mixers of the swap record: {error!s:.200}") from error


def validate_submodule(module: nn.Module, name: str, submodule: nn.Module | None) -> None:
    """A registration hook that refuses a submodule whose mixers would differ from those in `module.config`."""
    if not isinstance(module, PreTrainedModel) or submodule is None or _is_in_swapped_constructor.get():
        return
    config = getattr(module, "config", None)
    record = getattr(config, KEY, None)
    backbone_config: Any = getattr(submodule, "config", None) if name == module.base_model_prefix else None
    is_same_family = getattr(backbone_config, "model_type", None) == getattr(config, "model_type", "")
    if is_same_family and getattr(backbone_config, KEY, None) != record:
        raise UsageError(
            f"The new value of {type(module).__name__}.{name} has other mixers than the model's config, so a saved "
            "model would not load them. Create the model from the backbone's config, with an AutoModel class."
        )
    if record is None or find_adapters(module) or find_adapters(submodule):
        return
    pattern = get_family(module.config).sites
    if any(fnmatchcase(path, pattern) for path, _ in submodule.named_modules(prefix=name)):
        raise UsageError(
            f"The config has swapped mixers, but {type(module).__name__} would build attention layers. Use an "
            "AutoModel class, or tokenmixers.integrations.transformers.get_swapped_class(model_class). "
            f"For a model without mixers, run `del config.{KEY}` on a copy of the config."
        )


def validate_mixer_keys(loading_info: Any) -> None:
    """transformers only logs these keys, and would allocate the missing and mismatched weights at the record's size."""
    for category in ("missing", "unexpected", "mismatched"):
        keys = (key if isinstance(key, str) else key[0] for key in getattr(loading_info, f"{category}_keys"))
        if mixer_keys := sorted(key for key in keys if ".mixer." in key):
            raise UsageError(
                f"The checkpoint does not match the swap record: {len(mixer_keys)} mixer weights are {category}, "
                f"such as {mixer_keys[0]}."
            )


def initialize_mixer(adapter: AttentionAdapter) -> None:
    """Initialise the tensors of a mixer that was created on the meta device, except those that were loaded."""
    tensors = chain(adapter.mixer.named_parameters(), adapter.mixer.named_buffers())
    pending = {name: x for name, x in tensors if not x.is_meta and not getattr(x, "_is_hf_initialized", False)}
    if pending:
        mixer = adapter.create_mixer()
        for name, value in chain(mixer.named_parameters(), mixer.named_buffers()):
            if name in pending:
                pending[name].detach().copy_(value)
