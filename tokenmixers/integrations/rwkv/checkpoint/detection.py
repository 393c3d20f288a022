"""Detects a checkpoint's version and sizes from its keys and shapes, and identifies unsupported formats."""

import re
from collections import Counter
from collections.abc import Mapping

from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.integrations.rwkv.checkpoint.layout import UNUSED_IN_GOOSE
from tokenmixers.integrations.rwkv.config import RWKVConfig
from tokenmixers.utils.lists import format_truncated_list

# From a pattern for one of the keys to the error message. The first match is used.
_UNSUPPORTED_FORMATS = {
    r"lora_[AB]\b|\.(bone|gbmm|disha|miss)\b": "holds LoRA or other adapter weights. Merge them into the base model",
    r"time_state|time_offset": "is state-tuned. Tuned initial states are not supported",
    r"layers\.\d+\.attn\.(r_proj|x_r|x_x|x_proj|w_lora|bonus)\b": (
        "has flash-linear-attention's layout, which is not supported. Use the official .pth that it was made from"
    ),
    r"^stack\.blocks\.\d+\.(mixer|norm1)\.": (
        "is a model's own state_dict(), which lacks the head size. Use load_state_dict, and model.save to write files"
    ),
    r"\.ffn\.(s_emb|s_emb_x|s[012]|enn)\b|\.qkv\.": (
        "is an RWKV-7 variant with extra weights (DeepEmbed or its attention), which is not supported"
    ),
    r"\.attention\.(time_faaaa|ln_x|time_maa_x|x_r)\b": (
        "is RWKV-5 or later in a layout for transformers, where only RWKV-4's is supported. Use the official .pth"
    ),
    r"^_strategy$": "was converted by the rwkv package for one strategy. Use the original .pth",
}
# Newest first, as later versions keep names from earlier ones.
_VERSION_PATTERNS = {
    7: r"att\.(x_r|r_k|k_k|w0)$",
    6: r"att\.time_maa_",
    5: r"att\.(time_faaaa|ln_x\.|gate\.)",
    4: r"att\.(time_first|time_decay|time_mix_k)$",
}
_MIN_TENSORS_PER_LAYER = 12  # A complete layer of RWKV-4, the smallest, has 18.
# For each size, the key within a block and the axis to read it from.
_SIZE_LOCATIONS = {
    4: {},
    5: {"head_size": ("att.time_faaaa", 1)},
    6: {"head_size": ("att.time_faaaa", 1), "mix_rank": ("att.time_maa_w2", 1), "decay_rank": ("att.time_decay_w1", 1)},
    7: {
        "head_size": ("att.r_k", 1),
        "decay_rank": ("att.w1", 1),
        "rate_rank": ("att.a1", 1),
        "value_rank": ("att.v1", 1),
        "gate_rank": ("att.g1", 1),
    },
}


def reject_unsupported_formats(weights: Mapping[str, object], label: str) -> None:
    for pattern, description in _UNSUPPORTED_FORMATS.items():
        if key := next(filter(re.compile(pattern).search, weights), None):
            raise UsageError(f"{label} {description}. (It has the key {key}.)")


def detect_config(weights: Mapping[str, Tensor], label: str, version: int, norm_eps: float) -> RWKVConfig:
    """`weights` have the official names. The caller validates all their shapes against the result."""
    depth = _detect_depth(weights, label)
    if "emb.weight" not in weights:
        raise UsageError(f"{label} is missing emb.weight.")
    if weights["emb.weight"].dim() != 2:
        raise UsageError(f"{label} has inconsistent shapes: emb.weight is {tuple(weights['emb.weight'].shape)}.")
    vocab_size, dim = weights["emb.weight"].shape

    def detect_size(key: str, axis: int) -> int | None:
        """The most common size among the layers, so that an error names the layer that differs."""
        names = (f"blocks.{index}.{key}" for index in range(depth))
        tensors = (weights[name] for name in names if name in weights and name not in UNUSED_IN_GOOSE)
        return next((n for n, _ in Counter(x.shape[axis] for x in tensors if x.dim() > axis).most_common(1)), None)

    time_mix_dim = detect_size("att.key.weight", 0)
    input_dims = (detect_size("att.key.weight", 1), detect_size("att.output.weight", 1))
    if time_mix_dim != dim and input_dims == (dim, time_mix_dim):
        raise UsageError(
            f"{label} has a time mix of width {time_mix_dim} in a model of width {dim} "
            "(dim_att or attention_hidden_size). Only equal widths are supported."
        )
    sizes = {name: detect_size(*location) for name, location in _SIZE_LOCATIONS[version].items()}
    if (head_size := sizes.get("head_size")) and dim % head_size:
        raise UsageError(f"{label} has inconsistent shapes: head_size={head_size} does not divide dim={dim}.")
    hidden = detect_size("ffn.key.weight", 0)
    return RWKVConfig(version, vocab_size, dim, depth, hidden, norm_eps=norm_eps, **sizes)


def detect_version(weights: Mapping[str, Tensor], label: str) -> int:
    def has_block_key(pattern: str) -> bool:
        return any(re.match(rf"blocks\.\d+\.{pattern}", name) for name in weights)

    version = next((version for version, pattern in _VERSION_PATTERNS.items() if has_block_key(pattern)), None)
    if version is None:
        raise UsageError(f"{label} is not RWKV but another architecture, with keys {format_truncated_list(weights)}.")
    decay = weights.get("blocks.0.att.time_decay")
    if version == 5 and decay is not None and has_block_key(r"att\.ln_x\."):
        has_scalar_decays = decay.numel() < max(x.numel() for name, x in weights.items() if ".ln_x." in name)
        if has_scalar_decays and decay.squeeze().dim() <= 1:
            raise UsageError(
                f"{label} is RWKV-5.{int(has_block_key('att.gate.'))}, with one decay for each head. "
                "Of version 5, only the final form, 5.2 (Eagle), is supported."
            )
    return version


def _detect_depth(weights: Mapping[str, Tensor], label: str) -> int:
    layers = {int(match[1]) for name in weights if (match := re.match(r"blocks\.(\d{1,9})\.", name))}
    if missing := [f"blocks.{index}" for index in range(len(layers)) if index not in layers]:
        raise UsageError(
            f"{label} has layers up to blocks.{max(layers)}, but is missing all of {format_truncated_list(missing)}."
        )
    if len(weights) < _MIN_TENSORS_PER_LAYER * (len(layers) - 2):  # Building the layers takes time on any device.
        raise UsageError(f"{label} is missing most weights: it has {len(weights)} tensors for {len(layers)} layers.")
    return len(layers)
