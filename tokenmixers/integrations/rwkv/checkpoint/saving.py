"""Writes weights as an official checkpoint."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from tokenmixers.errors import UsageError
from tokenmixers.files import write_atomically
from tokenmixers.integrations.rwkv.checkpoint.layout import UNUSED_IN_GOOSE
from tokenmixers.integrations.rwkv.checkpoint.validation import validate_finite
from tokenmixers.integrations.rwkv.config import LAYER_SETTINGS

_SUFFIXES = (".pth", ".pt", ".safetensors")


def validate_settings(model: nn.Module, reloaded_model: nn.Module) -> None:
    """Raise UsageError if a module has a setting that the official format does not store, such as another eps."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, reloaded_module in reloaded_model.named_modules():
        for setting in vars(reloaded_module).keys() & LAYER_SETTINGS:
            expected = getattr(reloaded_module, setting)
            if (actual := getattr(modules.get(name), setting, expected)) != expected:
                raise UsageError(
                    f"{name} has {setting}={actual}, but would load from the official format with {expected}. "
                    "Save the model's state_dict() and config instead."
                )


def is_representable(x: Tensor, dtype: torch.dtype) -> bool:
    return x.dtype == dtype or torch.equal(x.to(dtype).to(x.dtype), x)


def write_checkpoint(weights: Mapping[str, Tensor], path: Path) -> None:
    """Write `weights` atomically, in the format that the suffix of `path` selects."""
    if path.suffix not in _SUFFIXES:
        raise UsageError(f"The suffix of path selects the format, and must be one of {_SUFFIXES}; got {path}.")
    for name, x in weights.items():
        if name not in UNUSED_IN_GOOSE:
            validate_finite(x, f"Cannot save {path}: {name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            if path.suffix == ".safetensors":
                save_file(dict(weights), temporary_path, metadata={"format": "pt"})
            else:
                with temporary_path.open("wb") as file:
                    torch.save(weights, file)
    except (OSError, RuntimeError, SafetensorError) as error:
        raise UsageError(f"Cannot write {path}: {error}") from error
