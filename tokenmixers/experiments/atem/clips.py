"""Clips: videos of known length and size, whose frames are read lazily."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial
from itertools import pairwise

import torch
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.experiments.atem.conditions import RgbConversion
from tokenmixers.experiments.video.color import CONVERTED_TAGS, convert_rgb_to_yuv420, convert_yuv420_to_rgb
from tokenmixers.experiments.video.finding import open_video, read_frames
from tokenmixers.experiments.video.planes import YUV420_BIT_DEPTHS
from tokenmixers.experiments.video.source import VideoSource
from tokenmixers.utils.video import DEFAULT_FRAME_RATE, Color, ColorTags, merge_planes

# Users' programs import `open_video` and `read_frames` from here.
__all__ = ["Clip", "SourceFrames", "convert_clip", "open_video", "read_frames", "record_frames"]


@dataclass(frozen=True)
class Clip:
    """`frames()` returns a new iterator over `length` frames (height, width, 3), in `color` and `bit_depth`."""

    name: str
    length: int
    height: int
    width: int
    frames: Callable[[], Iterator[Tensor]]
    frame_rate: Fraction = DEFAULT_FRAME_RATE
    color: Color = "rgb"
    bit_depth: int = 8
    rgb_conversion: RgbConversion = "tags"
    """For an RGB clip, how a YUV source was converted. For a YUV clip, how `QualityMeter` converts it."""
    color_tags: ColorTags | None = None
    """For a YUV clip, how its samples map to colors."""

    @property
    def pixels(self) -> int:
        return self.length * self.height * self.width

    @property
    def source_size(self) -> tuple[int, int]:
        """The height and width before downscaling."""
        return self.frames.source.frame_size if isinstance(self.frames, SourceFrames) else (self.height, self.width)

    @property
    def is_downscaled(self) -> bool:
        return self.source_size != (self.height, self.width)

    def to_record(self) -> dict[str, str | int]:
        size = {"frames": self.length, "width": self.width, "height": self.height}
        return {"name": self.name, **size, **({} if self.color == "rgb" else {"bit_depth": self.bit_depth})}

    def read_frames(self, indices: Iterable[int]) -> Iterator[Tensor]:
        """Iterate over the frames at the ascending `indices`, seeking where the source supports it."""
        requested = [int(index) for index in indices]
        if any(before >= after for before, after in pairwise([-1, *requested, self.length])):
            raise UsageError(f"Frame indices of {self.name} must be ascending, from 0 to {self.length - 1}.")
        if isinstance(self.frames, SourceFrames):
            return self.frames.read_frames(requested)
        selected = set(requested)
        up_to_last = zip(range(max(requested, default=-1) + 1), self.frames(), strict=False)
        return (frame for index, frame in up_to_last if index in selected)

    @cached_property
    def fingerprint(self) -> str:
        """16 hex digits that depend on the content, and not on the name or the path."""
        digest = hashlib.sha256(f"{self.length} {self.height} {self.width} {self.frame_rate}".encode())
        if (self.color, self.rgb_conversion) != ("rgb", "tags"):  # Stored fingerprints imply these defaults.
            digest.update(f" {self.color} {self.bit_depth} {self.rgb_conversion}".encode())
        if isinstance(self.frames, SourceFrames):
            digest.update(self.frames.source_digest)
        else:
            for frame in self.frames():
                digest.update(frame.contiguous().numpy().data)
        return digest.hexdigest()[:16]


def convert_clip(clip: Clip, color: Color) -> Clip:
    """`clip` in `color`. An RGB clip is converted with `convert_rgb_to_yuv420` as its frames are read."""
    if clip.color == color:
        return clip
    if color == "rgb":
        raise UsageError(f"The clip {clip.name} is {clip.color}. Load it with color='rgb' to get RGB frames.")
    return replace(clip, frames=partial(_read_converted_frames, clip.frames), color=color, color_tags=CONVERTED_TAGS)


def record_frames(frames: Iterable[Tensor], queue: deque[Tensor]) -> Iterator[Tensor]:
    """Yield `frames`, and append each to `queue`. `itertools.tee` would hold up to 57 frames in memory."""
    for frame in frames:
        queue.append(frame)
        yield frame


def _read_converted_frames(read_rgb_frames: Callable[[], Iterator[Tensor]]) -> Iterator[Tensor]:
    return map(convert_rgb_to_yuv420, read_rgb_frames())


class SourceFrames:
    """A clip's `frames`: the first `length` frames of `source` in `color`, downscaled by `factor`, optionally cached.

    A 4:2:0 source gives its own planes for "yuv420", and is converted by `rgb_conversion` for "rgb". Any other source
    is read as RGB, and converted with `convert_rgb_to_yuv420` for "yuv420".
    """

    def __init__(
        self,
        source: VideoSource,
        length: int,
        factor: int,
        use_cache: bool,
        color: Color = "rgb",
        rgb_conversion: RgbConversion = "tags",
    ) -> None:
        self.source, self._length, self._factor, self._use_cache = source, length, factor, use_cache
        self._color, self._rgb_conversion = color, rgb_conversion
        reads_planes = (color, rgb_conversion) != ("rgb", "tags") and source.pixel_format in YUV420_BIT_DEPTHS
        self._source_color: Color = "yuv420" if reads_planes else "rgb"
        self._size = source.frame_size
        self._cache: dict[int, Tensor] = {}

    def __call__(self) -> Iterator[Tensor]:
        return self.read_frames(range(self._length))

    @cached_property
    def source_digest(self) -> bytes:
        """Independent of truncation, downscaling and color conversion."""
        return self.source.compute_digest()

    def read_frames(self, indices: Sequence[int]) -> Iterator[Tensor]:
        # Determined in advance, since another iterator may fill the cache while this one runs.
        missing = [index for index in indices if index not in self._cache]
        missing_set, source_frames = set(missing), self.source.frames(missing, self._source_color)
        for index in indices:
            frame = self._prepare_frame(next(source_frames, None)) if index in missing_set else self._cache[index]
            yield self._cache.setdefault(index, frame).clone() if self._use_cache else frame

    def _prepare_frame(self, frame: Tensor | None) -> Tensor:
        if frame is None or frame.shape[:2] != self._size:
            raise UsageError(f"{self.source.path} has changed since it was checked.")
        if (self._source_color, self._color) == ("rgb", "yuv420"):
            frame = convert_rgb_to_yuv420(frame)
        elif self._source_color != self._color and self._rgb_conversion != "tags":
            (planes,) = convert_yuv420_to_rgb(frame[None], self._rgb_conversion)
            frame = planes.to(torch.uint8).movedim(0, -1).contiguous()
        return frame if self._factor == 1 else _downscale_frame(frame, self._factor, self._color)


def _downscale_frame(frame: Tensor, factor: int, color: Color) -> Tensor:
    """Box filter of each plane, (H, W, 3) -> (H // factor, W // factor, 3), rounding half up."""

    def sum_boxes(samples: Tensor, size: int) -> Tensor:
        height, width = samples.shape[0] // size, samples.shape[1] // size
        rows = samples[: height * size, : width * size].unflatten(0, (height, size)).sum(1, dtype=torch.int32)
        return rows.unflatten(1, (width, size)).sum(2)

    def divide_sums(sums: Tensor, sample_count: int) -> Tensor:
        return ((sums + sample_count // 2) // sample_count).to(frame.dtype)

    sums = sum_boxes(frame, factor)
    if color == "rgb":
        return divide_sums(sums, factor**2)
    # At an odd height or width, the last chroma group has one row or column, which is counted twice.
    rows, columns = (torch.arange(size + size % 2).clamp(max=size - 1) for size in sums.shape[:2])
    chroma = divide_sums(sum_boxes(sums[rows][:, columns, 1:], 2), 4 * factor**2)
    return merge_planes(divide_sums(sums[..., 0], factor**2), *chroma.unbind(-1))
