"""What the video codec, readers and writers share: the frame layout, limits, and how frames are displayed.

A frame is one tensor (H, W, 3). In "yuv420" its channels are Y, U and V, and each chroma sample is repeated over its
2x2 pixels, so that crops and padding at even offsets work as in RGB. uint8 frames have 8 bits, and int16 frames 10.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import astuple, dataclass, replace
from fractions import Fraction
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmixers.errors import UsageError

Color = Literal["rgb", "yuv420"]

SAMPLE_DTYPES = {8: torch.uint8, 10: torch.int16}  # by bit depth
MAX_FRAME_SIZE = 8192
DEFAULT_FRAME_RATE = Fraction(25)
# FFmpeg stores ratios and durations as int32.
MAX_INT32 = 2**31 - 1


def validate_frame_size(label: object, height: int, width: int, error: type[UsageError] = UsageError) -> None:
    """Raise `error` if a dimension is out of range. `label`, such as a file's path, starts the message."""
    if not (1 <= height <= MAX_FRAME_SIZE and 1 <= width <= MAX_FRAME_SIZE):
        raise error(f"{label} has frames of {width}x{height} pixels; each must be from 1 to {MAX_FRAME_SIZE}.")


def get_bit_depth(frame: Tensor) -> int:
    """8 for uint8 samples, and 10 for int16."""
    if frame.dtype not in SAMPLE_DTYPES.values():
        raise UsageError(f"Frames must be torch.uint8 (8 bits) or torch.int16 (10 bits), got {frame.dtype}.")
    return 8 if frame.dtype == torch.uint8 else 10


def merge_planes(y: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """(..., H, W) and two of (..., ceil(H / 2), ceil(W / 2)) -> a "yuv420" frame (..., H, W, 3)."""
    *batch_shape, height, width = y.shape
    if not u.shape == v.shape == (*batch_shape, (height + 1) // 2, (width + 1) // 2):
        shapes = ", ".join(str(tuple(plane.shape)) for plane in (y, u, v))
        raise UsageError(f"u and v must have half the height and width of y, rounded up, got {shapes}.")
    chroma = torch.stack([u, v])
    chroma = torch.stack([chroma, chroma], -1).flatten(-2).repeat_interleave(2, -2)
    return torch.stack([y, *chroma[..., :height, :width]], -1)


def split_planes(frame: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The Y, U and V planes of a "yuv420" frame (..., H, W, 3), as views. The inverse of `merge_planes`."""
    return frame[..., 0], frame[..., ::2, ::2, 1], frame[..., ::2, ::2, 2]


def to_levels(frame: Tensor) -> Tensor:
    """The samples as float32 in 8-bit levels: 10-bit samples are divided by 4, which is exact."""
    return frame.float() if get_bit_depth(frame) == 8 else frame.float() / 4


def from_levels(levels: Tensor, color: Color, bit_depth: int) -> Tensor:
    """Round and clamp 8-bit `levels` (..., H, W, 3) to a frame. "yuv420" takes the mean of each 2x2 chroma group."""

    def round_samples(values: Tensor) -> Tensor:
        return (values * 2 ** (bit_depth - 8)).round_().clamp_(0, 2**bit_depth - 1).to(SAMPLE_DTYPES[bit_depth])

    if color == "rgb":
        return round_samples(levels)
    planes = levels[..., 1:].movedim(-1, 0)
    chroma = F.avg_pool2d(planes.reshape(-1, *planes.shape[-2:]), 2, ceil_mode=True)
    return merge_planes(round_samples(levels[..., 0]), *round_samples(chroma).unflatten(0, planes.shape[:-2]))


@dataclass(frozen=True)
class ColorTags:
    """How YUV samples map to colors, as FFmpeg's codes, which are one byte each. The defaults mean unspecified."""

    matrix: int = 2
    """The matrix coefficients of ITU-T H.273, such as 1 for BT.709."""
    primaries: int = 2
    """The color primaries of ITU-T H.273."""
    transfer: int = 2
    """The transfer characteristics of ITU-T H.273."""
    sample_range: int = 0
    """1 for limited range, and 2 for full range."""
    chroma_location: int = 0
    """From 1 to 6: left, center, top left, top, bottom left, bottom."""

    def __post_init__(self) -> None:
        limits = (255, 255, 255, 2, 6)
        if not all(isinstance(code, int) and 0 <= code <= top for code, top in zip(astuple(self), limits, strict=True)):
            raise UsageError(f"Color tags must be ints from 0 to {limits}, got {self}.")


@dataclass(frozen=True)
class Playback:
    """How a video's frames are displayed. The default is RGB with square pixels at a constant frame rate."""

    sample_aspect_ratio: Fraction = Fraction(1)
    """A pixel's displayed width divided by its height."""
    frame_durations: tuple[int, ...] = ()
    """Each frame's relative duration, or empty at a constant frame rate. The mean duration is 1 / frame_rate."""
    color_tags: ColorTags | None = None
    """Set if the frames are "yuv420", and None if they are RGB."""

    def __post_init__(self) -> None:
        ratio = self.sample_aspect_ratio
        if not (isinstance(ratio, Fraction | int) and all(0 < term <= MAX_INT32 for term in ratio.as_integer_ratio())):
            raise UsageError(f"sample_aspect_ratio must be a Fraction with terms from 1 to {MAX_INT32}, got {ratio!r}.")
        for index, duration in enumerate(self.frame_durations):
            if not (isinstance(duration, int) and 0 < duration <= MAX_INT32):
                raise UsageError(f"frame_durations[{index}] must be an int from 1 to {MAX_INT32}, got {duration!r}.")

    @property
    def color(self) -> Color:
        return "rgb" if self.color_tags is None else "yuv420"

    def validate_frame_count(self, frame_count: int) -> None:
        if len(self.frame_durations) not in (0, frame_count):
            raise UsageError(f"frame_durations has {len(self.frame_durations)} entries for {frame_count} frames.")


class FrameIterator(Iterator[Tensor]):
    """A source's frames together with its `Playback`, which is loaded on demand because that can require decoding."""

    def __init__(
        self, frames: Generator[Tensor, None, None], load_playback: Callable[[], Playback], yields_all_frames: bool
    ) -> None:
        self._frames, self._load_playback, self._yields_all_frames = frames, load_playback, yields_all_frames

    def __next__(self) -> Tensor:
        self._yields_all_frames = False
        return next(self._frames)

    def close(self) -> None:
        self._frames.close()

    def get_playback(self) -> Playback:
        """The source's frame durations apply only if all of its frames are still to come."""
        playback = self._load_playback()
        return playback if self._yields_all_frames else replace(playback, frame_durations=())


def get_playback(frames: Iterable[Tensor]) -> Playback:
    """The source's `Playback` if `frames` comes directly from one, and otherwise the default."""
    return frames.get_playback() if isinstance(frames, FrameIterator) else Playback()
