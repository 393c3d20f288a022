"""Reads token ids as an infinite sequence of equal batches."""

from collections.abc import Collection, Iterator, Mapping
from itertools import chain, count, islice
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.utils.devices import copy_to_device

TokenIds = Tensor | np.ndarray | Mapping[str, Any] | Collection[Any]

_EXPECTED = "integer token ids of shape (N,) or (rows, T), a tokenizer's output, or a list or dataset of these"


def split_sequences(token_ids: TokenIds, length: int | None, default_length: int, vocabulary_size: int) -> np.ndarray:
    """(sequences, length), which is a view if `token_ids` is one contiguous array. A final remainder is dropped.

    If `length` is None, rows of one length up to `default_length` stay as they are.
    """
    parts = [part for part in _read_arrays(token_ids) if part.size]
    if not parts:
        raise UsageError("token_ids is empty.")
    tokens = parts[0].reshape(-1) if len(parts) == 1 else np.concatenate(parts, axis=None, dtype=np.int64)
    minimum, maximum = int(tokens.min()), int(tokens.max())
    if minimum < 0 or maximum >= vocabulary_size:
        raise UsageError(
            f"token_ids has values from {minimum} to {maximum}, but the model's ids are 0 to {vocabulary_size - 1}."
        )
    if length is None:
        row_lengths = {part.shape[-1] for part in parts}
        length = max(2, min(default_length, len(tokens) // 2, *(row_lengths if len(row_lengths) == 1 else ())))
    if len(tokens) < 2 * length:
        raise UsageError(f"token_ids has {len(tokens)} tokens, but must fill 2 sequences of sequence_length={length}.")
    return tokens[: len(tokens) // length * length].reshape(-1, length)


def cycle_sequences(sequences: np.ndarray, batch_size: int, device: torch.device) -> Iterator[Tensor]:
    """Batches (batch_size, T). The rows are shuffled in each epoch by PyTorch's global generator."""
    indices = chain.from_iterable(torch.randperm(len(sequences)).numpy() for _ in count())
    while True:
        yield copy_to_device(torch.from_numpy(sequences[list(islice(indices, batch_size))].astype(np.int64)), device)


def _read_arrays(item: Any, is_mask: bool = False) -> list[np.ndarray]:
    """The integer arrays (T,) or (rows, T) in `item`, without the positions where an attention_mask is 0."""
    if isinstance(item, Mapping) and "input_ids" in item:
        arrays = _read_arrays(item["input_ids"])
        masks = [] if item.get("attention_mask") is None else _read_arrays(item["attention_mask"], is_mask=True)
        if masks and [mask.shape for mask in masks] != [array.shape for array in arrays]:
            raise UsageError("The attention_mask in token_ids must have the shape of its input_ids.")
        return arrays if all(mask.all() for mask in masks) else [a[m != 0] for a, m in zip(arrays, masks, strict=True)]
    if isinstance(item, str | bytes | Mapping) or not hasattr(item, "__len__"):
        raise UsageError(f"token_ids must be {_EXPECTED}, got a {type(item).__name__}.")
    if not isinstance(item, Tensor | np.ndarray) and not isinstance(next(iter(item), 0), Integral):
        return [array for element in item for array in _read_arrays(_drop_labels(element), is_mask)]
    try:
        array = np.asarray(item.cpu() if isinstance(item, Tensor) else item)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"token_ids must be {_EXPECTED}: {error}") from error
    if array.ndim not in (1, 2) or (array.size and array.dtype.kind not in ("iub" if is_mask else "iu")):
        raise UsageError(f"token_ids must be {_EXPECTED}, got {array.dtype} of shape {array.shape}.")
    return [array]


def _drop_labels(element: Any) -> Any:
    """A `TensorDataset` and its data loader yield sequences of tensors, of which only the first holds the ids."""
    return element[0] if isinstance(element, tuple | list) and element and isinstance(element[0], Tensor) else element
