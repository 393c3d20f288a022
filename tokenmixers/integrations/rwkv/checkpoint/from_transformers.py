"""Converts transformers' RWKV-4 to the official format."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.integrations.rwkv.checkpoint.sources import RWKVCheckpoint
from tokenmixers.integrations.rwkv.checkpoint.validation import validate_dense_floats
from tokenmixers.integrations.rwkv.config import OFFICIAL_NORM_EPS

_OFFICIAL_NAMES = {
    "embeddings": "emb",
    "pre_ln": "ln0",
    "attention": "att",
    "feed_forward": "ffn",
    "time_mix_key": "time_mix_k",
    "time_mix_value": "time_mix_v",
    "time_mix_receptance": "time_mix_r",
}
_RESCALED_KEYS = ("att.output.weight", "ffn.value.weight")
_DEFAULT_RESCALE_EVERY = 6
_MAX_RESCALED_NORM_RATIO = 2**-0.5  # The geometric mean of 0.5 and 1.


def is_from_transformers(weights: Mapping[str, Tensor]) -> bool:
    return any(re.match(r"(rwkv\.)?blocks\.\d+\.attention\.time_", name) for name in weights)


def convert_to_official(checkpoint: RWKVCheckpoint, rescaled_every: int | None) -> tuple[dict[str, Tensor], float]:
    """The weights under their official names, and LayerNorm's eps."""
    validate_dense_floats(checkpoint.weights, checkpoint.label)
    settings, weights = checkpoint.read_transformers_config(), {}
    for name, x in checkpoint.weights.items():
        official_name = ".".join(_OFFICIAL_NAMES.get(part, part) for part in name.removeprefix("rwkv.").split("."))
        if official_name in weights:
            raise UsageError(f"{checkpoint.label} holds {official_name} twice, under two names.")
        weights[official_name] = x
    if settings.get("model_type", "rwkv") != "rwkv":
        raise UsageError(f"The config.json of {checkpoint.label} is for {settings['model_type']!r}, not for 'rwkv'.")
    _validate_depth(weights, settings, checkpoint.label)
    if settings.get("tie_word_embeddings") and "emb.weight" in weights:
        weights.setdefault("head.weight", weights["emb.weight"])
    if rescaled_every is None:
        rescaled_every = _detect_rescaling(checkpoint, weights, settings.get("rescale_every", _DEFAULT_RESCALE_EVERY))
    for name, x in weights.items():
        match = re.fullmatch(r"blocks\.(\d{1,3})\.(.*)", name)
        if rescaled_every and match and match[2] in _RESCALED_KEYS and int(match[1]) >= rescaled_every:
            weights[name] = x * 2.0 ** (int(match[1]) // rescaled_every)
    return weights, settings.get("layer_norm_epsilon", OFFICIAL_NORM_EPS)


def _validate_depth(weights: Mapping[str, Tensor], settings: Mapping[str, Any], label: str) -> None:
    """Otherwise a checkpoint that lacks its last layers would load as a shallower model."""
    depth = len({name.split(".")[1] for name in weights if name.startswith("blocks.")})
    if settings.get("num_hidden_layers", depth) != depth:
        raise UsageError(
            f"{label} has {depth} layers, but its config has num_hidden_layers={settings['num_hidden_layers']}."
        )


def _detect_rescaling(checkpoint: RWKVCheckpoint, weights: Mapping[str, Tensor], every: object) -> int:
    """The interval of the rescaling to undo, or 0.

    On its first call in evaluation mode, transformers halves two matrices of a layer in place, once for each `every`
    layers before it. A module records this. In a file or a state dict it shows only as a drop in the matrices' norms.
    """
    if not isinstance(every, int) or every <= 0:
        return 0
    if checkpoint.module is not None:
        modules = checkpoint.module.modules()
        return every if any(getattr(module, "layers_are_rescaled", False) for module in modules) else 0
    ratios = [
        weights[after].float().norm() / weights[before].float().norm()
        for layer in range(every, len(weights), every)
        for key in _RESCALED_KEYS
        if (after := f"blocks.{layer}.{key}") in weights and (before := f"blocks.{layer - 1}.{key}") in weights
    ]
    if ratios and all(ratio < _MAX_RESCALED_NORM_RATIO for ratio in ratios):
        raise UsageError(
            f"{checkpoint.label} seems to be from a model that had run in evaluation mode, where transformers halves "
            f"the output weights every {every} layers. Pass rescaled_every={every} to undo that, "
            "or rescaled_every=0 to load the weights unchanged."
        )
    return 0
