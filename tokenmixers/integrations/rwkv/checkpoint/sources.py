"""Reads a checkpoint from a file, a directory, a state dict or a module."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from tokenmixers.errors import UsageError
from tokenmixers.integrations.rwkv.checkpoint.detection import reject_unsupported_formats
from tokenmixers.integrations.weight_files import read_weight_file
from tokenmixers.ops.validation import describe_value
from tokenmixers.state_dicts import unwrap_keys, validate_storage
from tokenmixers.utils.lists import format_truncated_list

CheckpointSource = str | PathLike[str] | Mapping[str, Tensor] | nn.Module
# In transformers' order of preference.
_TRANSFORMERS_FILE_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_WEIGHT_SUFFIXES = (".pth", ".pt", ".bin", ".safetensors")
_TRAINER_PREFIXES = ("_forward_module.", "model.")  # Lightning and DeepSpeed put these before every key.


@dataclass
class RWKVCheckpoint:
    label: str
    """The name of the source in error messages."""
    weights: dict[str, Tensor]
    files: list[Path] = field(default_factory=list)
    module: nn.Module | None = None

    def read_transformers_config(self) -> dict[str, Any]:
        """transformers' configuration, of the module or from config.json. Empty if there is none."""
        if (config := getattr(self.module, "config", None)) is not None:
            return config.to_dict()
        config_path = self.files[0].with_name("config.json") if self.files else None
        return _read_json(config_path) if config_path and config_path.exists() else {}


def open_checkpoint(source: CheckpointSource) -> RWKVCheckpoint:
    if isinstance(source, nn.Module):
        label = f"The {type(source).__name__}"
        return RWKVCheckpoint(label, _remove_prefixes(_extract_tensors(source.state_dict(), label)), module=source)
    if isinstance(source, Mapping):
        label = "The state dict"
        validate_storage(weights := _extract_tensors(source, label), label)
        return RWKVCheckpoint(label, _remove_prefixes(weights))
    if not isinstance(source, str | PathLike):
        raise UsageError(f"load_rwkv takes a path, a state dict or a transformers model; got {describe_value(source)}.")
    path = Path(source).expanduser()
    if not path.exists():
        raise UsageError(f"{path} does not exist. load_rwkv opens local files and downloads nothing.")
    path = _find_weight_file(path) if path.is_dir() else path
    if path.name.endswith(".index.json"):
        return _open_shards(path)
    return RWKVCheckpoint(str(path), _remove_prefixes(_read_state_dict(path)), [path])


def _find_weight_file(directory: Path) -> Path:
    for name in _TRANSFORMERS_FILE_NAMES:
        if (directory / name).exists():
            return directory / name
    names = sorted(x.name for x in directory.iterdir() if x.suffix in _WEIGHT_SUFFIXES and not x.name.startswith("."))
    if len(names) != 1:
        raise UsageError(
            f"{directory} has several weight files and no index. Pass one of {format_truncated_list(names)}."
            if names
            else f"{directory} has no weights: no .pth, .bin or .safetensors file."
        )
    return directory / names[0]


def _open_shards(index_path: Path) -> RWKVCheckpoint:
    file_names = _read_json(index_path).get("weight_map")
    if not isinstance(file_names, dict) or not all(
        isinstance(x, str) and Path(x).name == x for x in file_names.values()
    ):
        raise UsageError(f"{index_path} has no weight_map from keys to the names of files in its directory.")
    files, weights = [index_path.parent / name for name in sorted(set(file_names.values()))], dict[str, Tensor]()
    for file in files:
        shard = _read_state_dict(file)
        if duplicates := sorted(shard.keys() & weights.keys()):
            raise UsageError(f"{file} repeats weights of another shard: {format_truncated_list(duplicates)}.")
        weights |= shard
    return RWKVCheckpoint(str(index_path.parent), _remove_prefixes(weights), files)


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    weights = _extract_tensors(read_weight_file(path), str(path))
    validate_storage(weights, path, path.stat().st_size)
    return weights


def _read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path} as JSON: {error}") from error
    if not isinstance(contents, dict):
        raise UsageError(f"{path} must hold a JSON object.")
    return contents


def _extract_tensors(contents: object, label: str) -> dict[str, Tensor]:
    if not isinstance(contents, Mapping) or not all(isinstance(name, str) for name in contents):
        raise UsageError(f"{label} is not a state dict of named tensors: it holds {describe_value(contents)}.")
    if not contents:
        raise UsageError(f"{label} is empty: it holds no tensors.")
    reject_unsupported_formats(unwrap_keys(contents), label)
    if non_tensors := [name for name, x in contents.items() if not isinstance(x, Tensor)]:
        nested = [name for name in non_tensors if name in ("state_dict", "model", "module", "model_state_dict")]
        advice = f" Pass torch.load(path, weights_only=True)[{nested[0]!r}]." if nested else ""
        raise UsageError(
            f"{label} is not a state dict: these entries are not tensors: {format_truncated_list(non_tensors)}.{advice}"
        )
    return {name: x.detach() for name, x in contents.items()}


def _remove_prefixes(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    weights = unwrap_keys(weights)
    for prefix in _TRAINER_PREFIXES:
        if all(name.startswith(prefix) for name in weights):
            return _remove_prefixes({name.removeprefix(prefix): x for name, x in weights.items()})
    return weights
