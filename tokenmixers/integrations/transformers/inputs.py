"""Derives the mixers' padding mask, sequence ids and grid from the arguments of a model's forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.masking_utils import find_packed_sequence_indices

from tokenmixers.errors import UsageError
from tokenmixers.integrations.transformers.families import TransformersFamily
from tokenmixers.mixers.context import Grid
from tokenmixers.ops.backends import is_eager
from tokenmixers.ops.sequence_ids import normalize_seq_idx
from tokenmixers.ops.validation import describe_value


@dataclass(frozen=True)
class MixerInputs:
    """What the mixers need in one forward pass. It is an argument of each layer, so that checkpointing replays it.

    Attributes:
        mask: Bool (B, T) for the new tokens only, False on padding.
        seq_idx: Integers (B, T) that identify packed sequences.
        grid: The (height, width) of an image's patches.
        past_length: The number of tokens in the cache before this pass.
    """

    mask: Tensor | None = None
    seq_idx: Tensor | None = None
    grid: Grid | None = None
    past_length: int = 0


def prepare_inputs(arguments: dict[str, Any], config: PreTrainedConfig, family: TransformersFamily) -> MixerInputs:
    """Validate the backbone's keyword `arguments`. For a packed batch, also update them in place."""
    if arguments.get("is_causal") not in (None, family.causal):
        raise UsageError(f"is_causal={arguments['is_causal']} does not match the mixers' causal={family.causal}.")
    cache = arguments.get("cache", arguments.get("past_key_values"))
    if cache is not None and (not isinstance(cache, DynamicCache) or cache.offloading):
        raise UsageError(
            f"A swapped model stores its mixers' states in a DynamicCache without offloading, got a "
            f"{type(cache).__name__}. Pass cache_implementation='dynamic' to generate."
        )
    mask = arguments.get("attention_mask")
    if mask is not None and (not isinstance(mask, Tensor) or mask.dim() != 2):
        raise UsageError(
            f"A swapped model takes an attention_mask of shape (B, T), got {describe_value(mask)}. "
            "For packed sequences, pass position_ids or seq_idx."
        )
    names = ("pixel_values",) if family.is_vision else ("input_ids", "inputs_embeds")
    tokens = next((arguments[name] for name in names if arguments.get(name) is not None), None)
    if tokens is None:  # The model raises its own error.
        return MixerInputs()
    if family.is_vision:
        grid = compute_patch_grid(tokens.shape[-2:], config.patch_size)
        return MixerInputs(None if mask is None else mask.bool(), grid=grid)

    past_length = 0 if cache is None else int(cache.get_seq_length())
    if mask is not None:
        if mask.shape[1] != past_length + tokens.shape[1]:
            raise UsageError(
                f"attention_mask has {mask.shape[1]} columns, but must cover the {past_length} cached tokens "
                f"and the {tokens.shape[1]} new ones."
            )
        mask = mask[:, past_length:].bool()
        if mask.is_cpu and is_eager(mask) and mask.all():  # Mixers are faster without a mask.
            mask = None
    supports_packing = family.packs and not getattr(config, "alibi", False)
    use_cache = getattr(config, "use_cache", False) if arguments.get("use_cache") is None else arguments["use_cache"]
    can_assume_packed = supports_packing and cache is None and not use_cache
    seq_idx = _find_sequence_ids(arguments, tokens, family.causal, can_assume_packed)
    if seq_idx is not None:
        if not supports_packing:
            raise UsageError(
                f"The batch has packed sequences, which the layers of a {config.model_type!r} model do not separate. "
                "Pad the sequences, and pass an attention_mask."
            )
        if cache is not None:
            raise UsageError("A batch of packed sequences cannot use a cache. Pass cache=None.")
        if mask is not None and not mask.all():
            raise UsageError("The attention_mask of packed sequences must have no zeros. Make padding a sequence.")
        _configure_packed_attention(arguments, seq_idx)
    return MixerInputs(mask, seq_idx, past_length=past_length)


def compute_patch_grid(image_size: int | Sequence[int], patch_size: int | Sequence[int]) -> Grid:
    image, patch = ((size, size) if isinstance(size, int) else size for size in (image_size, patch_size))
    return image[0] // patch[0], image[1] // patch[1]


def _find_sequence_ids(
    arguments: dict[str, Any], tokens: Tensor, causal: bool, can_assume_packed: bool
) -> Tensor | None:
    """(B, T) from any of the outputs of `DataCollatorWithFlattening`, or None if the batch is not packed.

    If `can_assume_packed`, traced code treats any `position_ids` as packed, which avoids a graph break.
    """
    seq_idx, offsets, positions = map(arguments.get, ("seq_idx", "cu_seq_lens_q", "position_ids"))
    if seq_idx is None and offsets is not None:
        indices = torch.arange(tokens.shape[0] * tokens.shape[1], device=offsets.device)
        seq_idx = torch.bucketize(indices, offsets, right=True).view(tokens.shape[:2])
    if seq_idx is not None:
        return normalize_seq_idx(seq_idx, None, tokens)
    if positions is None or tokens.shape[1] == 1:
        return None
    positions = positions[0] if positions.dim() == 3 else positions  # Multimodal RoPE: (axes, B, T).
    positions = positions.expand(tokens.shape[0], -1)
    if (mask := arguments.get("attention_mask")) is not None:
        # Positions are arbitrary on padding, so only a restart between two valid tokens indicates packing.
        is_valid = mask[:, -tokens.shape[1] :].bool()
        if not (causal and ((positions.diff() <= 0) & is_valid[:, 1:] & is_valid[:, :-1]).any()):
            return None
    seq_idx = find_packed_sequence_indices(positions)  # Never None in traced code.
    return seq_idx if seq_idx is not None and (can_assume_packed or seq_idx.any()) else None


def _configure_packed_attention(arguments: dict[str, Any], seq_idx: Tensor) -> None:
    """transformers' attention separates sequences only if it gets `position_ids`, no mask and no cache."""
    positions = arguments.get("position_ids")
    if positions is None:
        sequence_starts = torch.searchsorted(seq_idx, seq_idx)
        positions = torch.arange(seq_idx.shape[1], device=seq_idx.device) - sequence_starts
    elif is_eager(seq_idx) and ((positions.diff() != 1) != seq_idx.diff().bool()).any():
        raise UsageError("position_ids must restart exactly where seq_idx starts a new sequence.")
    arguments.update(position_ids=positions, attention_mask=None, use_cache=False)
