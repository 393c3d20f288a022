"""Predicting and coding the frames of a clip in order. The encoder and the decoder each hold a `FrameCoder`."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmixers.integrations.coding import Distribution, SymbolReader, SymbolWriter
from tokenmixers.integrations.vct.blocks import ContextCache, to_blocks
from tokenmixers.integrations.vct.model import EntropyModel
from tokenmixers.integrations.vct.quantization import quantize_blocks
from tokenmixers.integrations.vct.transform import BlockDCT, Transform, pad_to_multiple
from tokenmixers.integrations.vct.version_1 import Version1Reader
from tokenmixers.utils.torch_private import tree_map


class PredictedFrame(NamedTuple):
    symbols: Tensor  # int32 (N, h, w, C)
    levels: Tensor | None  # (N, H, W, 3), the reconstruction in 8-bit levels, neither rounded nor clipped


class CodedFrame(NamedTuple):
    payload: bytes
    estimated_bits: float
    symbols: Tensor  # int32 (h, w, C)
    levels: Tensor | None  # (H, W, 3), the decoder's reconstruction, if `reconstruct` was True


def predict_frame(
    cache: ContextCache,
    transform: Transform,
    frames: Tensor,
    on_chunk: Callable[[Distribution, Tensor, Tensor], None],
    reconstruct: bool = True,
) -> PredictedFrame:
    """Quantize the next frame (N, H, W, 3) of N clips, predict its symbols in parallel, and append it to `cache`.

    `frames` is in 8-bit levels. `on_chunk(distribution, symbols, latent / step)` is called for each chunk of blocks in
    order, with shapes (B, b * b, C).
    """
    entropy, blocks, refined = cache.model, [], []
    chunks = list(chain.from_iterable(cache.groups))
    for chunk, latent in zip(chunks, _analyze_chunks(cache, transform, frames, chunks), strict=True):
        context, latent = cache.compute_context(chunk), latent.to(entropy.cur_position.device)
        block = quantize_blocks(entropy, transform, context, latent)
        prediction = entropy.predict_block(context, block)
        on_chunk(prediction.distribution, block, latent)
        blocks.append(block)
        if reconstruct:
            refined.append(entropy.refine_symbols(prediction, block))
    cache.append_frame(symbols := torch.cat(blocks))
    symbols = cache.merge_blocks([symbols.detach().int()])
    return PredictedFrame(symbols, _synthesize_frames(cache, transform, refined) if reconstruct else None)


class FrameCoder:
    """`entropy` must be in float64, on any device, and `size` is (height, width) in pixels.

    The encoder runs T_cur in one pass and the decoder runs it token by token, so decoding fails with a mixer that is
    not causal. Within a group, symbols are ordered by token index, channel slice, block index and channel.
    """

    @torch.no_grad()
    def __init__(
        self,
        entropy: EntropyModel,
        transform: Transform,
        size: tuple[int, int],
        step: float,
        group_size: int,
        intra_period: int | None = None,
    ) -> None:
        self.entropy, self.transform, self.size, self.step = entropy, transform, size, step
        self.cache = ContextCache(entropy, (1, *size), step, group_size, intra_period)

    @torch.no_grad()
    def encode_frame(self, frame: Tensor, reconstruct: bool = False) -> CodedFrame:
        """Encode `frame` (H, W, 3), in 8-bit levels."""
        writer, chunk_counts, chunks = SymbolWriter(), deque(map(len, self.cache.groups)), []

        def to_coding_order(parts: Sequence[Tensor]) -> Tensor:
            slices = self.entropy.channel_slices
            return torch.cat(
                [part[..., channels].transpose(0, 1).flatten(1) for channels in slices for part in parts], 1
            )

        def write_chunk(predicted: Distribution, symbols: Tensor, _: Tensor) -> None:
            chunks.append((symbols, predicted.mean, predicted.scale))
            if len(chunks) == chunk_counts[0]:
                symbols, mean, scale = map(to_coding_order, zip(*chunks, strict=True))
                writer.write(symbols, type(predicted)(mean, scale))
                chunk_counts.popleft()
                chunks.clear()

        symbols, levels = predict_frame(self.cache, self.transform, frame[None], write_chunk, reconstruct)
        return CodedFrame(writer.finish(), writer.estimated_bits, symbols[0], None if levels is None else levels[0])

    @torch.no_grad()
    def decode_frame(self, reader: SymbolReader | Version1Reader) -> tuple[Tensor, Tensor]:
        """Return the int32 symbols (h, w, C), verified against their checksum, and the reconstruction (H, W, 3)."""
        blocks, refined = [], []
        for chunks in self.cache.groups:
            context = tree_map(lambda *fields: torch.cat(fields), *map(self.cache.compute_context, chunks))
            block, state, tokens = torch.zeros_like(context.reference), None, []
            for index in range(block.shape[1]):
                token, state = self.entropy.decode_token(context, block, index, state, reader.read)
                tokens.append(token)
            blocks.append(block)
            refined.append(torch.cat(tokens, dim=1))
        all_blocks = torch.cat(blocks)
        symbols = self.cache.merge_blocks([all_blocks.int()])
        if isinstance(reader, Version1Reader):
            reader.verify_checksum(symbols[0].cpu())
        else:
            reader.finish()
        self.cache.append_frame(all_blocks)
        return symbols[0], _synthesize_frames(self.cache, self.transform, refined)[0]


def analyze_frames(frames: Tensor, transform: Transform, block_pixels: int, step: float) -> Tensor:
    """Pad `frames` (N, H, W, 3) to whole blocks, and return their latent divided by `step`, (N, h, w, C)."""
    return transform.analyze_frames(pad_to_multiple(frames, block_pixels)) / step


# The DCT of a block does not depend on other blocks, so the next two functions apply it to one chunk at a time. That
# keeps its float64 temporaries in the CPU cache.


def _analyze_chunks(cache: ContextCache, transform: Transform, frames: Tensor, chunks: list[slice]) -> Iterator[Tensor]:
    """The latent of each chunk of `frames`, divided by the step, (B, b * b, C)."""
    block, side = cache.model.config.block, cache.model.config.block_pixels
    if isinstance(transform, BlockDCT):
        pixels = to_blocks(pad_to_multiple(frames, side), side).unflatten(1, (side, side))
        return (analyze_frames(pixels[chunk], transform, side, cache.step).flatten(1, 2) for chunk in chunks)
    latent = to_blocks(analyze_frames(frames, transform, side, cache.step), block)
    return (latent[chunk] for chunk in chunks)


def _synthesize_frames(cache: ContextCache, transform: Transform, refined: list[Tensor]) -> Tensor:
    """The refined symbols (B, b * b, C) of consecutive parts of all blocks -> (N, H, W, 3) in 8-bit levels."""
    if isinstance(transform, BlockDCT):
        latents = (part.unflatten(1, (cache.model.config.block, -1)) * cache.step for part in refined)
        frames = cache.merge_blocks([transform.synthesize_frames(latent).flatten(1, 2) for latent in latents])
    else:
        frames = transform.synthesize_frames(cache.merge_blocks(refined) * cache.step)
    return frames[:, : cache.size[0], : cache.size[1]]
