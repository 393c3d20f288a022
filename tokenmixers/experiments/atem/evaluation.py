"""Measures one model on one clip: by its estimated rate, or by encoding and decoding a bitstream."""

import tempfile
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.experiments.atem.clips import Clip, record_frames
from tokenmixers.experiments.atem.metrics import Metrics, QualityMeter, compute_psnr
from tokenmixers.experiments.training import Diverged
from tokenmixers.integrations.coding import DecodeError, NonFiniteError
from tokenmixers.integrations.vct import Codec, VideoModel, estimate_frames, save_model
from tokenmixers.utils.video import Playback, to_levels

MODEL_FILE = "model.safetensors"
BIT_MAP_FRAME_INDEX = 2  # the first frame that has two context frames
# A larger difference between a bitstream and its estimate is an error. The report warns of much smaller ones.
MAX_SIZE_ERROR, MAX_BYTE_ERROR_PER_FRAME, MAX_PSNR_ERROR_DB = 0.05, 16, 0.25
NEAR_LOSSLESS_DB = 60.0  # Above this, the rounding of single samples dominates the PSNR.

Item = TypeVar("Item")


def estimate_clip(
    model: VideoModel,
    clip: Clip,
    step: float,
    intra_period: int | None = None,
    on_frame: Callable[[], None] = lambda: None,
) -> Metrics:
    """Return the estimated size of the clip's bitstream, headers included, and the quality of its reconstruction."""
    originals: deque[Tensor] = deque()
    meter, file_bits, token_bits = QualityMeter.from_clip(clip), 0.0, 0.0
    for estimate in estimate_frames(model, record_frames(clip.frames(), originals), step, intra_period):
        meter.add_frame(originals.popleft(), estimate.pixels)
        file_bits += float(estimate.file_bits)
        token_bits += float(estimate.token_bits.sum())
        on_frame()
    return {**meter.compute_metrics(file_bits / 8), "estimated_bpp": token_bits / clip.pixels}


def code_clip(
    encoder: Codec,
    decoder: Codec,
    clip: Clip,
    step: float,
    intra_period: int | None = None,
    on_frame: Callable[[], None] = lambda: None,
) -> tuple[Metrics, bytes]:
    """Encode, decode and verify the clip. Returns its metrics with the coding times, and the bitstream."""
    seconds, checksums = {"read": 0.0, "decode": 0.0}, []

    def time_iterator(items: Iterable[Item], key: str) -> Iterator[Item]:
        """Add the time spent in producing the items to `seconds[key]`."""
        start = time.perf_counter()
        for item in items:
            seconds[key] += time.perf_counter() - start
            yield item
            start = time.perf_counter()

    start = time.perf_counter()
    bitstream, estimated_bits = encoder.encode(
        time_iterator(clip.frames(), "read"),
        clip.frame_rate,
        step,
        playback=Playback(color_tags=clip.color_tags),
        intra_period=intra_period,
        on_frame=lambda _, coded: checksums.append(_compute_checksum(coded.symbols)),
    )
    encode_seconds, meter = time.perf_counter() - start - seconds["read"], QualityMeter.from_clip(clip)
    decoded_frames = time_iterator(decoder.decode(bitstream), "decode")
    for frame, checksum, decoded in zip_longest(clip.frames(), checksums, decoded_frames):
        if frame is None or decoded is None or _compute_checksum(decoded.symbols) != checksum:
            raise DecodeError(f"The decoded symbols of {clip.name} differ from the encoded ones.")
        meter.add_frame(frame, decoded.pixels)
        on_frame()
    metrics = {**meter.compute_metrics(len(bitstream)), "estimated_bpp": estimated_bits / clip.pixels}
    return metrics | {"encode_seconds": encode_seconds, "decode_seconds": seconds["decode"]}, bitstream


def check_estimate(
    model: VideoModel, encoder: Codec, decoder: Codec, clip: Clip, step: float, intra_period: int | None = None
) -> tuple[Metrics, bytes]:
    """`code_clip`, with the estimate's `estimated_bytes` and `estimated_psnr`. Raises UsageError if they disagree."""
    estimate = estimate_clip(model, clip, step, intra_period)
    coded, bitstream = code_clip(encoder, decoder, clip, step, intra_period)
    max_byte_error = MAX_SIZE_ERROR * coded["bytes"] + MAX_BYTE_ERROR_PER_FRAME * clip.length
    psnr, estimated_psnr = (min(metrics["psnr_pooled"], NEAR_LOSSLESS_DB) for metrics in (coded, estimate))
    if abs(estimate["bytes"] - coded["bytes"]) > max_byte_error or abs(estimated_psnr - psnr) > MAX_PSNR_ERROR_DB:
        raise UsageError(
            f"The estimate for {clip.length} frames of {clip.name} at step {step:g} is {estimate['bytes']:,.0f} bytes "
            f"at {estimated_psnr:.2f} dB, but the bitstream has {coded['bytes']:,} bytes at {psnr:.2f} dB. Check that "
            "the causal mixers read no later tokens (`tokenmixers check NAME`), or pass --rate files."
        )
    return coded | {"estimated_bytes": estimate["bytes"], "estimated_psnr": estimate["psnr"]}, bitstream


def check_model(model: VideoModel, clip: Clip, label: str) -> None:
    """Raise an error that names `label` unless the saved model decodes `clip` and matches its own estimate."""
    with tempfile.TemporaryDirectory() as directory, translate_coding_errors(label):
        save_model(model, path := Path(directory, MODEL_FILE))
        check_estimate(model.eval(), Codec(path), Codec(path), clip, model.config.resolve_quant_step(None))


@contextmanager
def translate_coding_errors(label: str) -> Iterator[None]:
    """Convert non-finite model outputs to `Diverged`, and prefix any other UsageError with `label`."""
    try:
        yield
    except NonFiniteError as error:
        raise Diverged(f"Training diverged. {error}") from error
    except UsageError as error:
        raise UsageError(f"{label}: {error}") from error


def truncate_clip(clip: Clip, max_length: int) -> Clip:
    length = min(clip.length, max_length)
    return replace(clip, length=length, frames=lambda: clip.read_frames(range(length)))


def run_sweeps(model: VideoModel, sweep_clips: dict[str, dict[float, list[Clip]]]) -> dict[str, list[Metrics]]:
    """Return the estimated bpp and the PSNR at the model's default step, for each kind and strength `x`."""
    # In YUV 4:2:0 each chroma sample is repeated over four pixels, and counts once.
    sample_weights = torch.tensor([1.0, 1.0, 1.0] if model.config.color == "rgb" else [1.0, 0.25, 0.25])
    points = {}
    for kind, clips_by_strength in sweep_clips.items():
        batch = [clip for clips in clips_by_strength.values() for clip in clips]
        frames = [torch.stack(frames) for frames in zip(*(clip.frames() for clip in batch), strict=True)]
        totals, pixels = torch.zeros(2, len(batch), dtype=torch.float64), batch[0].pixels
        for frame, estimate in zip(frames, estimate_frames(model, frames), strict=True):
            errors = (to_levels(estimate.pixels.cpu()) - to_levels(frame)).square().sum((1, 2)) @ sample_weights
            totals += torch.stack([estimate.token_bits.sum((1, 2)).cpu(), 3 * errors / sample_weights.sum()])
        means = zip(clips_by_strength, *totals.view(2, len(clips_by_strength), -1).mean(2).tolist(), strict=True)
        points[kind] = [{"x": x, "bpp": bits / pixels, "psnr": compute_psnr(error, pixels)} for x, bits, error in means]
    return points


def compute_bit_map(model: VideoModel, clip: Clip, step: float, intra_period: int | None = None) -> np.ndarray:
    """Return float32 (h, w), the estimated bpp of each token of one frame."""
    *_, estimate = estimate_frames(model, truncate_clip(clip, BIT_MAP_FRAME_INDEX + 1).frames(), step, intra_period)
    return (estimate.token_bits / model.config.patch**2).cpu().numpy()


def _compute_checksum(symbols: Tensor) -> int:
    return zlib.crc32(symbols.contiguous().numpy().data)
