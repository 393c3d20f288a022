"""Estimating a clip's rate and reconstruction in one parallel pass, without range coding."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.integrations.coding import Distribution, NonFiniteError
from tokenmixers.integrations.coding.symbols import estimate_symbol_bits
from tokenmixers.integrations.vct.bitstream import FRAME_OVERHEAD_BYTES, Header, count_file_overhead
from tokenmixers.integrations.vct.blocks import ContextCache, get_group_size
from tokenmixers.integrations.vct.frames import predict_frame
from tokenmixers.integrations.vct.samples import resolve_playback, round_to_samples, validate_frames
from tokenmixers.integrations.vct.video_model import VideoModel
from tokenmixers.utils.video import DEFAULT_FRAME_RATE, get_bit_depth, to_levels


class FrameEstimate(NamedTuple):
    """The estimate for one frame, on the model's device. For a batch of N clips, each field has a leading N."""

    token_bits: Tensor
    """float32 (h, w), the code length of each token."""
    file_bits: Tensor
    """float64 (), the frame's share of the bitstream, with headers. The first frame includes the file's header."""
    pixels: Tensor
    """(H, W, 3), the reconstruction, in the dtype of the source frame."""
    symbols: Tensor
    """int32 (h, w, C)."""


@torch.no_grad()
def estimate_frames(
    model: VideoModel, frames: Iterable[Tensor], quant_step: float | None = None, intra_period: int | None = None
) -> Iterator[FrameEstimate]:
    """Yield each frame's estimated bits and its reconstruction, computed on the model's device and in its dtype.

    Args:
        model: A model in evaluation mode.
        frames: Frames (H, W, 3) as `Codec` takes them, or (N, H, W, 3) for N clips, on any device.
        quant_step: Any step in the model's range. The default is the lower median of its steps.
        intra_period: The distance between frames that are coded without context. If None, only the first frame is.
    """
    if model.training:
        raise UsageError("estimate_frames requires a model in evaluation mode. Call model.eval() first.")
    config, device = model.config, model.entropy.cur_position.device
    step, group_size = config.resolve_quant_step(quant_step), get_group_size(config.dim)
    playback, chunk_bits = resolve_playback(frames, None, config.color), []

    def append_bits(predicted: Distribution, symbols: Tensor, _: Tensor) -> None:
        chunk_bits.append(estimate_symbol_bits(symbols, predicted).sum(2, keepdim=True))

    for index, frame in enumerate(validate_frames(frames, config.color, allow_batch=True)):
        batch, overhead_bytes = to_levels(frame.to(device)).reshape(-1, *frame.shape[-3:]), FRAME_OVERHEAD_BYTES
        if index == 0:
            cache = ContextCache(model.entropy, batch.shape[:3], step, group_size, intra_period)
            header = Header(
                b"", *cache.size, DEFAULT_FRAME_RATE, step, group_size, playback=playback, intra_period=intra_period
            )
            overhead_bytes += count_file_overhead(header)
        chunk_bits.clear()
        symbols, levels = predict_frame(cache, model.transform, batch, append_bits)
        token_bits = cache.merge_blocks(chunk_bits)[..., 0]
        file_bits = token_bits.sum((1, 2), dtype=torch.float64) + 8 * overhead_bytes
        if not file_bits.isfinite().all():
            raise NonFiniteError(f"The estimated rate of frame {index} is NaN or infinite.")
        pixels = round_to_samples(cast(Tensor, levels), config.color, get_bit_depth(frame))
        fields = token_bits, file_bits, pixels, symbols
        yield FrameEstimate(*(field if frame.dim() == 4 else field[0] for field in fields))
