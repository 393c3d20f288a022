"""A codec on disk: safetensors, with its architecture in the metadata (docs/formats.md)."""

import copy
import inspect
import json
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from compressai.entropy_models import EntropyBottleneck, EntropyModel
from compressai.latent_codecs import ChannelGroupsLatentCodec
from compressai.models import CompressionModel
from compressai.registry import MODELS
from safetensors import SafetensorError
from torch import Tensor, nn

from tokenmixers.errors import UsageError, require_version
from tokenmixers.integrations.compressai.float64_model import TABLE_NAMES
from tokenmixers.integrations.compressai.model import MixerHyperprior
from tokenmixers.integrations.compressai.strings import has_checked_coding
from tokenmixers.integrations.compressai.swap import Model, replay_swaps
from tokenmixers.integrations.dry_run import dry_run_load
from tokenmixers.state_dicts import match_keys, unwrap_keys, unwrap_model, validate_storage
from tokenmixers.utils.records import read_record_file, write_record_file

VERSION = 1
METADATA_KEY = "tokenmixers.compressai"
_TABLE_TOLERANCE = 4  # in units of 2^-16: the float32 rounding difference between machines


def save_model(model: CompressionModel, path: str | Path) -> None:
    """Write `model`, its swaps and its coding tables, whether or not `update()` has run. The model is not changed."""
    if not isinstance(model := unwrap_model(model), CompressionModel):
        raise UsageError(f"Expected a CompressionModel, got a {type(model).__name__}.")
    description = json.dumps({"version": VERSION} | describe_architecture(model))
    write_record_file(path, METADATA_KEY, description, unwrap_keys(_copy_with_tables(model).state_dict()))


def load_model(path: str | Path, build: Callable[[], CompressionModel] | None = None) -> CompressionModel:
    """The model that `save_model` wrote, on the CPU, in evaluation mode and ready to compress.

    Args:
        path: The safetensors file.
        build: Constructs the unswapped model. Only an architecture that CompressAI does not register needs it.
    """
    try:
        text, tensors = read_record_file(path, METADATA_KEY)
        description, tensors = json.loads(text), unwrap_keys(tensors)
        require_version("The model", description["version"], VERSION)
        if build is None and description["architecture"] == "mixer-hyperprior":
            return MixerHyperprior.from_state_dict(tensors).eval()
        if build is None:
            dry_run_load(lambda: _load_swapped(build_architecture(description), tensors), tensors)
        model = build_architecture(description) if build is None else build()
        dtype = next(tensors[name].dtype for name in unwrap_keys(dict(model.named_parameters())) if name in tensors)
        return (_load_swapped if build is None else restore)(model.to(dtype), tensors).eval()
    except KeyError as error:
        raise UsageError(f"{path} was not written by save_model: it lacks {error}.") from error
    except (OSError, SafetensorError, ValueError, TypeError, StopIteration, RecursionError) as error:
        raise UsageError(f"Cannot load the model {path}: {error}") from error


def restore(model: Model, state_dict: Mapping[str, Tensor]) -> Model:
    """Apply the swaps that `state_dict` records, load it, and return `model`. An error leaves `model` unchanged."""
    validate_storage(state_dict, "The state dict")
    codec = unwrap_model(model)
    dry_run_load(lambda: _load_swapped(copy.deepcopy(codec).to(torch.get_default_device()), state_dict), state_dict)
    _load_swapped(codec, state_dict)
    return model


def _load_swapped(model: Model, state_dict: Mapping[str, Tensor]) -> Model:
    replay_swaps(model, state_dict)
    tensors = match_keys(state_dict, model)
    for path, coder in model.named_modules():
        if isinstance(coder, EntropyModel):
            tables = {name: tensors[key] for name in TABLE_NAMES if (key := f"{path}.{name}") in tensors}
            _validate_tables(tables, path)
            for name, table in tables.items():
                coder.get_buffer(name).resize_(table.shape)  # CompressAI resizes a table only while it is empty.
    try:
        model.load_state_dict(tensors)
    except (KeyError, RuntimeError) as error:
        raise UsageError(f"The weights do not fit this {type(model).__name__}: {str(error)[:500]}") from error
    return model


def _validate_tables(tables: Mapping[str, Tensor], path: str) -> None:
    """CompressAI's C++ coder reads `_cdf_length[i]` entries of row i of `_quantized_cdf`, with no bounds check."""
    cdf, lengths, offsets, scales = (tables.get(name, torch.empty(0)) for name in TABLE_NAMES)
    if cdf.shape == (0,):
        return
    is_consistent = cdf.dim() == 2 and lengths.shape == offsets.shape == cdf.shape[:1] and scales.numel() <= len(cdf)
    if not is_consistent or not ((lengths >= 2) & (lengths <= cdf.shape[1])).all():
        raise UsageError(f"The coding tables of {path} declare entries that _quantized_cdf {tuple(cdf.shape)} lacks.")


def get_registered_name(model: nn.Module) -> str | None:
    """The name of the model's class in CompressAI's registry."""
    return next((name for name, registered in MODELS.items() if registered is type(model)), None)


def describe_architecture(model: nn.Module) -> dict[str, Any]:
    """The model's name in CompressAI's registry and its constructor's arguments, or None where they are unknown."""
    name = get_registered_name(model)
    if type(model) is MixerHyperprior:
        return {"architecture": name, "arguments": {}}
    # CompressAI's own from_state_dict does not recognize swapped keys, and ignores ELIC's M and groups.
    sizes: dict[str, object] = {
        "N": next((module.out_channels for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    }
    for module in model.modules():
        if isinstance(module, ChannelGroupsLatentCodec):
            sizes |= {"M": sum(module.groups), "groups": module.groups}
    sizes |= {size: getattr(model, size) for size in ("N", "M") if hasattr(model, size)}
    argument_names = inspect.signature(type(model)).parameters.keys() - {"kwargs"}
    if name is None or argument_names - sizes.keys():
        return {"architecture": None, "arguments": {}}
    return {"architecture": name, "arguments": {size: sizes[size] for size in sorted(argument_names)}}


def build_architecture(description: dict[str, Any]) -> CompressionModel:
    """The unswapped model that `describe_architecture` describes."""
    if description["architecture"] not in MODELS:
        raise UsageError(
            "Its architecture is not registered. Pass build=, a function that returns the unswapped model."
        )
    return MODELS[description["architecture"]](**description["arguments"])


def _copy_with_tables(model: CompressionModel) -> CompressionModel:
    """A copy that has coding tables. Existing tables are kept exactly, so that earlier strings still decode."""
    model = copy.deepcopy(model)
    model.update()
    if has_checked_coding(model):  # It computes its tables when it codes.
        return model
    for name, bottleneck in model.named_modules():
        if isinstance(bottleneck, EntropyBottleneck) and _is_stale(bottleneck):
            warnings.warn(
                f"The tables of {name} are older than its weights, so its strings are longer than necessary. "
                "Call model.update(force=True) before compressing and saving.",
                stacklevel=3,
            )
    return model


def _is_stale(bottleneck: EntropyBottleneck) -> bool:
    updated = copy.deepcopy(bottleneck)
    updated.update(force=True)
    return not (
        torch.equal(updated.offset, bottleneck.offset)
        and torch.equal(updated.cdf_length, bottleneck.cdf_length)
        and torch.allclose(updated.quantized_cdf, bottleneck.quantized_cdf, rtol=0, atol=_TABLE_TOLERANCE)
    )
