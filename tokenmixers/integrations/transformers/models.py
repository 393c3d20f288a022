"""The subclasses of transformers' model and config classes that run, save and load swapped models.

Each has the name and the module of its base class, because transformers and PEFT select losses, checkpoint key
mappings and attention implementations by them.
"""

import functools
import inspect
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import CONFIG_MAPPING, PreTrainedModel
from transformers.generation import GenerationMode
from transformers.models.auto import modeling_auto

from tokenmixers.errors import UsageError
from tokenmixers.integrations.transformers.adapter import AttentionAdapter, find_adapters
from tokenmixers.integrations.transformers.install import call_backbone, find_backbone, insert_adapters
from tokenmixers.integrations.transformers.loading import (
    construct_with_adapters,
    initialize_mixer,
    validate_mixer_keys,
    validate_submodule,
)
from tokenmixers.integrations.transformers.record import decode_config, encode_config
from tokenmixers.utils.torch_private import tree_map

_base_classes: dict[Any, Any] = {}
"""The base class of each subclass that this module has created."""

register_module_module_registration_hook(validate_submodule)


def get_swapped_class(model_class: type[PreTrainedModel]) -> Any:
    """Return the subclass of `model_class` whose constructor and `from_pretrained` restore a config's mixers.

    The Auto classes call this themselves. Call it to load a swapped model as a class of your own.
    """
    if not (isinstance(model_class, type) and issubclass(model_class, PreTrainedModel) and model_class.config_class):
        raise UsageError(f"model_class must be a PreTrainedModel subclass with a config_class, got {model_class!r}.")
    return _create_model_class(_base_classes.get(model_class, model_class))


@functools.cache
def get_swapped_config_class(config_class: Any) -> Any:
    """The subclass of `config_class` that saves a swap record, registered with each Auto class that has the base."""
    base = _base_classes.get(config_class, config_class)
    subclass = _create_config_class(base)
    for name, mapping in vars(modeling_auto).items():
        if name.startswith("MODEL_") and name.endswith("_MAPPING") and base in mapping:
            mapping.register(subclass, tree_map(get_swapped_class, mapping[base]), exist_ok=True)  # DeiT has a tuple.
    return subclass


def load_config(values: dict[str, Any], **kwargs: Any) -> Any:
    """`PreTrainedConfig.from_dict` for the contents of a swapped model's `config.json`."""
    values = decode_config(values)
    base: Any = CONFIG_MAPPING[values["model_type"]]
    return get_swapped_config_class(base).from_dict(values, **kwargs)


def install_adapters(model: PreTrainedModel, adapters: list[AttentionAdapter]) -> None:
    """Insert `adapters`, and make the backbone compute their inputs."""
    insert_adapters(model, adapters)
    site = adapters[0].site
    # A task head that drops keyword arguments would hide a packed batch from its backbone, so it prepares them too.
    module: Any
    for module in [find_backbone(model, site)] + ([] if site.family.passes_kwargs else [model]):
        module.__class__ = get_swapped_class(type(module))
        module.mixer_family = site.family


@functools.cache
def _create_model_class(base: Any) -> Any:
    parameter_names = list(inspect.signature(base.forward).parameters)[1:]

    @functools.wraps(base.__init__)
    def initialize_model(self: Any, *args: Any, **kwargs: Any) -> None:
        if adapters := construct_with_adapters(self, lambda: base.__init__(self, *args, **kwargs)):
            install_adapters(self, adapters)

    @functools.wraps(base.forward)  # `generate` and the Trainer inspect the signature.
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.mixer_family is None:
            return base.forward(self, *args, **kwargs)
        return call_backbone(base.forward, self, dict(zip(parameter_names, args, strict=False), **kwargs))

    def initialize_module(self: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        if isinstance(module, AttentionAdapter) and not getattr(module, "_is_hf_initialized", False):
            initialize_mixer(module)
        base._initialize_weights(self, module, *args, **kwargs)

    def finalize_loading(model: Any, load_config: Any, loading_info: Any) -> Any:
        validate_mixer_keys(loading_info)
        return base._finalize_model_loading(model, load_config, loading_info)

    def validate_generation_mode(self: Any, mode: GenerationMode, settings: Any, *args: Any, **kwargs: Any) -> None:
        if (mode == GenerationMode.ASSISTED_GENERATION or settings.is_assistant) and find_adapters(self):
            raise UsageError(
                "A swapped model cannot take part in assisted decoding (assistant_model, prompt_lookup_num_tokens), "
                "because a mixer's state cannot be rolled back after a rejected token."
            )
        base._validate_generation_mode(self, mode, settings, *args, **kwargs)

    return _create_subclass(
        base,
        config_class=_create_config_class(_base_classes.get(base.config_class, base.config_class)),
        mixer_family=None,  # Set on a backbone that has adapters.
        __init__=initialize_model,
        forward=forward,
        _initialize_weights=initialize_module,
        _finalize_model_loading=staticmethod(finalize_loading),
        _validate_generation_mode=validate_generation_mode,
    )


@functools.cache
def _create_config_class(base: Any) -> Any:
    def initialize_config(self: Any, **values: Any) -> None:
        base.__init__(self, **decode_config(values))

    def get_config_dict(cls: Any, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        values, unused_kwargs = base.get_config_dict(*args, **kwargs)
        return decode_config(values), unused_kwargs

    def to_diff_dict(self: Any) -> dict[str, Any]:
        return encode_config(base.to_diff_dict(self), base)

    return _create_subclass(
        base, __init__=initialize_config, get_config_dict=classmethod(get_config_dict), to_diff_dict=to_diff_dict
    )


def _create_subclass(base: Any, **attributes: Any) -> type:
    def reduce_instance(self: Any, protocol: int) -> tuple[Any, ...]:
        """pickle looks up a class by name, which would find `base`."""
        _, _, *state = base.__reduce_ex__(self, 2)
        return _create_instance, (base,), *state

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    subclass = type(base.__name__, (base,), names | attributes | {"__reduce_ex__": reduce_instance})
    _base_classes[subclass] = base
    return subclass


def _create_instance(base: Any) -> Any:
    get_subclass = get_swapped_class if issubclass(base, PreTrainedModel) else get_swapped_config_class
    return object.__new__(get_subclass(base))
