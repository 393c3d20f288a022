"""Registers the `model_type` of saved swapped models with `AutoConfig`, without importing transformers.

This module is outside `integrations.transformers`, whose import loads transformers' modeling code.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_AUTO_CONFIG_MODULE = "transformers.models.auto.configuration_auto"


def install_import_hook() -> None:
    """Register now if transformers has defined `AutoConfig`, and otherwise as soon as it does."""
    if _AUTO_CONFIG_MODULE in sys.modules:
        _register_config(sys.modules[_AUTO_CONFIG_MODULE])
    else:
        sys.meta_path.insert(0, _AutoConfigFinder())


class _AutoConfigFinder:
    """Finds `_AUTO_CONFIG_MODULE` as Python does, and calls `_register_config` after the module has executed."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _AUTO_CONFIG_MODULE else None
        if spec is not None:
            execute_module = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute_module(module)
                _register_config(module)

            spec.loader.exec_module = execute_and_register
        return spec


def _register_config(module: Any) -> None:
    if not hasattr(module, "PreTrainedConfig"):  # transformers 4 is unsupported, but its import must not fail.
        return

    class SavedSwapConfig(module.PreTrainedConfig):
        model_type = "tokenmixers"

        @classmethod
        def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
            from tokenmixers.integrations.transformers.models import load_config

            return load_config(config_dict, **kwargs)

    module.AutoConfig.register(SavedSwapConfig.model_type, SavedSwapConfig, exist_ok=True)
