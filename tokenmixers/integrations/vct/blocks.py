"""Splitting latent frames into blocks and windows, and caching the previous frames."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmixers.errors import UsageError, require_int
from tokenmixers.integrations.vct.model import EntropyModel, TemporalContext
from tokenmixers.utils.torch_private import tree_map
from tokenmixers.utils.video import MAX_INT32, validate_frame_size

# The size of one frame's T_sep features for a chunk of blocks, with which a parallel pass fits in the CPU cache.
_CHUNK_BYTES = 1 << 20
# The limit on block_count * dim for a group. The decoder runs T_cur on one token per block of a group at a time, and
# needs many blocks to amortize the call overhead.
_GROUP_BUDGET = 16384
MAX_GROUP_SIZE = 256


def get_group_size(dim: int) -> int:
    """The number of blocks that are coded as one batch."""
    return min(max(_GROUP_BUDGET // dim, 1), MAX_GROUP_SIZE)


def cut_windows(latent: Tensor, block: int, margin: int) -> Tensor:
    """(N, h, w, C) -> a view (N, h / block, w / block, size, size, C), with zeros outside the frame."""
    size = block + 2 * margin
    padded = F.pad(latent, (0, 0, margin, margin, margin, margin)) if margin else latent
    return padded.unfold(1, size, block).unfold(2, size, block).movedim(3, -1)


def to_blocks(latent: Tensor, block: int) -> Tensor:
    """(N, h, w, C) -> (blocks, block * block, C), blocks and their tokens in raster order."""
    return cut_windows(latent, block, margin=0).flatten(0, 2).flatten(1, 2)


def from_blocks(blocks: Tensor, block: int, rows: int, columns: int) -> Tensor:
    """The inverse of `to_blocks`, for frames of `rows` x `columns` blocks."""
    tiles = blocks.reshape(-1, rows, columns, block, block, blocks.shape[-1])
    return tiles.transpose(2, 3).flatten(1, 2).flatten(2, 3)


def split_range(indices: slice, size: int) -> list[slice]:
    """Split `indices` into consecutive slices of at most `size` items."""
    return [slice(start, min(start + size, indices.stop)) for start in range(indices.start, indices.stop, size)]


class ContextCache:
    """The previous frames of N clips and their T_sep features, in constant memory.

    `shape` is (N, H, W) in pixels. `groups` lists the chunks of each group, as slices of all clips' blocks. For each
    frame, call `compute_context` once for each chunk, and then `append_frame`.
    """

    def __init__(
        self, model: EntropyModel, shape: Sequence[int], step: float, group_size: int, intra_period: int | None = None
    ) -> None:
        clip_count, height, width = shape
        validate_frame_size("The clip", height, width)
        if intra_period is not None:
            require_int(1, intra_period=intra_period)
            if intra_period > MAX_INT32:
                raise UsageError(f"intra_period must be at most {MAX_INT32}, got {intra_period}.")
        self.model, self.size, self.step, config = model, (height, width), step, model.config
        self._rows, self._columns = (math.ceil(length / config.block_pixels) for length in self.size)
        self._block_count = clip_count * self._rows * self._columns
        parameter = model.cur_position  # supplies the device and dtype
        exponent = round(math.log2(_CHUNK_BYTES / (config.window**2 * config.dim * parameter.element_size())))
        self._chunk_size = 2 ** max(exponent, 2) if parameter.is_cpu else group_size
        groups = split_range(slice(0, self._block_count), group_size)
        self.groups = [split_range(group, self._chunk_size) for group in groups]

        # The index of each window's tokens in block order, counted from 1. Index 0 is any token outside the frame.
        indices = torch.arange(1, 1 + self._block_count * config.block**2, device=parameter.device)
        indices = self.merge_blocks([indices.view(self._block_count, -1, 1)])
        self._window_indices = cut_windows(indices, config.block, config.margin).reshape(self._block_count, -1)

        self._intra_period, self._frame_count = intra_period, 0
        self._frames: list[Tensor] = []  # (blocks, b * b, C), oldest first
        self._embedding: Tensor | None = None
        self._older_features: dict[int, Tensor] = {}
        self._feature_buffer: Tensor | None = None
        self._log_step = model.compute_log_step(parameter.new_full((1,), step))
        zeros = [parameter.new_zeros(1, config.window**2, channels) for channels in (config.latent_channels, 1)]
        self._empty_windows = [
            model.encode_window(zeros[0], zeros[1], self._log_step) for _ in range(config.context_frames)
        ]
        self._empty_context = model.compute_context(self._empty_windows, self._log_step)

    def compute_context(self, chunk: slice) -> TemporalContext:
        model, block_count = self.model, chunk.stop - chunk.start
        if not self._frames:  # Without previous frames, all blocks have the same context.
            return tree_map(lambda field: field.expand(block_count, *field.shape[1:]), self._empty_context)
        if self._embedding is None:
            self._embedding = self._embed_last_frame()
        indices = self._window_indices[chunk]
        embedding = self._embedding.index_select(0, indices.flatten()).unflatten(0, indices.shape)
        features = model.run_sep(embedding[:, :, 0])
        inputs = [features]
        if model.config.context_frames == 2:
            is_second_frame = len(self._frames) == 1
            older = self._empty_windows[0].features if is_second_frame else self._older_features[chunk.start]
            inputs = [older.expand_as(features), features + embedding[:, :, 1]]
        context = model.join_frames(inputs, *self._get_references(chunk), self._log_step.expand(block_count, -1, -1))
        if model.config.context_frames == 2:
            self._older_features[chunk.start] = self._store_features(features, chunk)
        return context

    def append_frame(self, symbols: Tensor) -> None:
        """Record the symbols (blocks, b * b, C) of the frame that has just been coded, in the model's dtype."""
        self._frame_count += 1
        is_next_intra = self._intra_period is not None and self._frame_count % self._intra_period == 0
        kept_count = 0 if is_next_intra else self.model.config.context_frames
        self._frames, self._embedding = [*self._frames, symbols][-kept_count:] if kept_count else [], None

    def merge_blocks(self, parts: Sequence[Tensor]) -> Tensor:
        """Consecutive parts (B, side * side, channels) of all blocks -> (N, rows * side, columns * side, channels)."""
        blocks = parts[0] if len(parts) == 1 else torch.cat(list(parts))
        return from_blocks(blocks, math.isqrt(blocks.shape[1]), self._rows, self._columns)

    def _get_references(self, chunk: slice) -> tuple[Tensor, Tensor]:
        """The blocks of frame t - 1, and their difference from frame t - 2, which is zero without that frame."""
        reference = self._frames[-1][chunk]
        return reference, reference - self._frames[0][chunk]

    def _embed_last_frame(self) -> Tensor:
        """(1 + tokens, context_frames, D): each token's input of T_sep, and then the embedding of its difference.

        Windows overlap, so embedding their tokens would repeat this work several times.
        """
        model, log_step = self.model, self._log_step

        def embed_tokens(symbols: Tensor, delta: Tensor, is_inside: bool = True) -> Tensor:
            mask = torch.full_like(symbols[..., :1], is_inside)
            embeddings = [model.ends.embed_window_symbols(symbols, mask, log_step)]
            if model.config.context_frames == 2:
                embeddings.append(model.add_frame_delta(torch.zeros_like(embeddings[0]), symbols, delta, log_step))
            return torch.stack(embeddings, dim=2).flatten(0, 1)

        zeros = self._empty_context.reference[:, :1]
        chunks = split_range(slice(0, self._block_count), self._chunk_size)
        inside = (embed_tokens(*self._get_references(chunk)) for chunk in chunks)
        return torch.cat([embed_tokens(zeros, zeros, is_inside=False), *inside])

    def _store_features(self, features: Tensor, chunk: slice) -> Tensor:
        """Copy `features` into one buffer. Separate long-lived tensors fragment the heap, which doubles its size."""
        if features.requires_grad or not features.is_cpu:
            return features
        if self._feature_buffer is None or self._feature_buffer.dtype != features.dtype:
            with torch.inference_mode(False):
                self._feature_buffer = features.new_empty(self._block_count, *features.shape[1:])
        return self._feature_buffer[chunk].copy_(features)
