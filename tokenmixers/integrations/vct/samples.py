"""Checking that frames fit a model, and rounding reconstructions to the source's sample format."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.integrations.coding import NonFiniteError
from tokenmixers.integrations.vct.transform import round_to_uint8
from tokenmixers.utils.video import (
    SAMPLE_DTYPES,
    Color,
    ColorTags,
    FrameIterator,
    Playback,
    from_levels,
    get_playback,
)

_MAX_10_BIT_SAMPLE = 1023
_TIE_BREAKER = 1e-9  # Exact ties are common, and the encoder and the decoder differ in their last digits.


def resolve_playback(frames: Iterable[Tensor], playback: Playback | None, color: Color) -> Playback:
    """`playback`, or else that of the source of `frames`, checked against the model's `color` and tagged with it."""
    source = get_playback(frames)
    if isinstance(frames, FrameIterator) and source.color != color:
        raise UsageError(f"The model codes {color} frames, but the source yields {source.color}. Pass {color=} to it.")
    playback = playback or source
    if color == "rgb" and playback.color != color:
        raise UsageError(f"The model codes rgb frames, but playback has the YUV tags {playback.color_tags}.")
    if color == playback.color:
        return playback
    return replace(playback, color_tags=source.color_tags or ColorTags())


def validate_frames(frames: Iterable[Tensor], color: Color, allow_batch: bool = False) -> Iterator[Tensor]:
    """Yield `frames`, checking that there is at least one, and that all fit `color` and match the first's format."""
    dtypes, shape = list(SAMPLE_DTYPES.values()) if color == "yuv420" else [torch.uint8], None
    for index, frame in enumerate(frames):
        shape = shape or (*frame.shape[: 3 if allow_batch and frame.dim() == 4 else 2], 3)
        if frame.dtype not in dtypes or frame.dim() < 3 or frame.shape != shape:
            raise UsageError(
                f"Frame {index} must be {' or '.join(map(str, dtypes))} {shape} for this {color} model, "
                f"got {frame.dtype} {tuple(frame.shape)}."
            )
        dtypes = [frame.dtype]
        if frame.dtype == torch.int16 and ((frame < 0) | (frame > _MAX_10_BIT_SAMPLE)).any():
            raise UsageError(
                f"Frame {index} has samples from {frame.min()} to {frame.max()}, "
                f"but torch.int16 frames have 10 bits, from 0 to {_MAX_10_BIT_SAMPLE}."
            )
        if color == "yuv420":
            validate_chroma(f"Frame {index}", frame)
        yield frame
    if shape is None:
        raise UsageError("frames is empty: there are no frames to encode.")


def validate_chroma(label: str, frame: Tensor) -> None:
    """Raise unless channels 1 and 2 of `frame` (..., H, W, 3) are constant over each 2x2 pixels."""
    height, width = frame.shape[-3:-1]
    for plane in (frame[..., 1], frame[..., 2]):
        if not (
            torch.equal(plane[..., : height - 1 : 2, :], plane[..., 1::2, :])
            and torch.equal(plane[..., ::2, : width - 1 : 2], plane[..., ::2, 1::2])
        ):
            raise UsageError(
                f"{label} is not yuv420, which the model codes: its chroma is not constant over each 2x2 pixels. "
                "It may be RGB, or cropped at an odd offset. Read it with color='yuv420', or use merge_planes."
            )


def validate_finite(levels: Tensor) -> Tensor:
    """Return the reconstruction `levels` if it is finite."""
    if not torch.stack(levels.aminmax()).isfinite().all():
        raise NonFiniteError("The reconstructed frame contains NaN or infinity.")
    return levels


def round_to_samples(levels: Tensor, color: Color, bit_depth: int) -> Tensor:
    """A reconstruction (..., H, W, 3) in 8-bit levels -> frames in the source's format."""
    validate_finite(levels)
    return round_to_uint8(levels) if color == "rgb" else from_levels(levels + _TIE_BREAKER, color, bit_depth)
