"""The interface of all video readers, and their shared error handling and hashing."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import get_args

import av
import numpy as np
from torch import Tensor

from tokenmixers.errors import UsageError, create_unknown_name_error
from tokenmixers.experiments.video.planes import get_yuv420_bit_depth
from tokenmixers.experiments.video.timing import Timing
from tokenmixers.utils.video import Color, ColorTags, FrameIterator, Playback

DAMAGED_REASON = "it is damaged or truncated"
_HASHED_CHUNK_COUNT = 16


class VideoSource(ABC):
    """One video, as `open_video` returns it. Opening it decodes no frames."""

    path: Path
    length: int | None
    """The number of frames, or None if only decoding the video can determine it."""
    frame_size: tuple[int, int]
    """The height and width of the frames, after rotation."""
    nominal_frame_rate: Fraction
    """The rate that the header states. Unlike `frame_rate`, it requires no pass over the timestamps."""
    pixel_format = "rgb24"
    """FFmpeg's name for the format of the first decoded frame, such as yuv420p10le."""
    color_tags = ColorTags()
    """How the YUV samples of the first decoded frame map to colors."""
    _sample_aspect_ratio = Fraction(1)

    def frames(self, indices: Sequence[int] | None = None, color: Color = "rgb") -> FrameIterator:
        """A new iterator of frames (H, W, 3): all of them, or those at the increasing `indices`.

        "rgb" converts any source to uint8 RGB. "yuv420" yields the source's own samples, as uint8 for 8 bits and int16
        for 10, and raises `UsageError` if the source has another format.
        """
        if color not in get_args(Color):
            raise create_unknown_name_error("color", color, get_args(Color))
        if color == "yuv420":
            get_yuv420_bit_depth(self.path, self.pixel_format)
        frames = self._read_frames(indices, color)
        return FrameIterator(frames, lambda: self.get_playback(color), yields_all_frames=indices is None)

    @property
    def frame_rate(self) -> Fraction:
        """Frames per second. For a variable frame rate it is the mean, which preserves the duration."""
        return self._timing.frame_rate

    @property
    def playback(self) -> Playback:
        """The sample aspect ratio, and the frame durations if the frame rate is variable."""
        return self.get_playback("rgb")

    def get_playback(self, color: Color) -> Playback:
        """`playback` for frames in `color`. For "yuv420" it has the source's color tags."""
        color_tags = self.color_tags if color == "yuv420" else None
        return Playback(self._sample_aspect_ratio, self._timing.frame_durations, color_tags)

    @abstractmethod
    def read_thumbnails(self, indices: Sequence[int] | None = None) -> Iterator[np.ndarray]:
        """Like `frames`, but yields uint8 luma (16, 16), which is faster to convert."""

    def list_files(self) -> Iterator[Path]:
        yield self.path

    def compute_digest(self) -> bytes:
        """A hash of the stored bytes that reads a bounded number of them."""
        return hash_file(self.path, 1 << 24)

    @abstractmethod
    def _read_frames(self, indices: Sequence[int] | None, color: Color) -> Generator[Tensor, None, None]: ...

    @cached_property
    def _timing(self) -> Timing:
        return Timing(self.nominal_frame_rate)


def clip_indices(indices: Sequence[int] | None, length: int) -> Iterator[int]:
    """The increasing `indices` that are below `length`. None selects all."""
    return takewhile(lambda index: index < length, range(length) if indices is None else indices)


def create_read_error(path: Path, reason: object) -> UsageError:
    return UsageError(f"Cannot read the video {path}: {str(reason).rstrip('.')}.")


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Converts the errors of FFmpeg and of the file system into a UsageError that names `path`."""
    try:
        yield
    except (av.FFmpegError, OSError) as error:
        raise create_read_error(path, error.strerror or error) from error


def hash_file(path: Path, max_bytes: int) -> bytes:
    """Hashes the size, and the whole file or `max_bytes` bytes spread from its first to its last."""
    with translate_read_errors(path), path.open("rb", buffering=0) as file:
        size = file.seek(0, 2)
        digest = hashlib.sha256(str(size).encode())
        chunk_count = 1 if size <= max_bytes else _HASHED_CHUNK_COUNT
        chunk_size = min(size, max_bytes) // chunk_count
        for offset in np.linspace(0, size - chunk_size, chunk_count, dtype=np.int64):
            file.seek(offset)
            digest.update(file.read(chunk_size))
    return digest.digest()
