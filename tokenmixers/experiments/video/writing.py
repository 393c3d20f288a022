"""Writes frames atomically to a video file or a directory of PNG files."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import av
import torch
from av.video.reformatter import ColorRange
from torch import Tensor

from tokenmixers.errors import UsageError, create_unknown_name_error
from tokenmixers.experiments.video.conversion import MATRIX_TAGS, UNSPECIFIED_MATRIX_TAG, get_default_matrix
from tokenmixers.experiments.video.encoders import ENCODERS, Encoder, write_pngs
from tokenmixers.experiments.video.timing import round_to_int32_ratio
from tokenmixers.experiments.video.yuv_names import parse_yuv_name
from tokenmixers.files import write_atomically, write_directory_atomically
from tokenmixers.utils.video import (
    MAX_INT32,
    SAMPLE_DTYPES,
    ColorTags,
    FrameIterator,
    Playback,
    get_playback,
    validate_frame_size,
)


def write_video(
    path: Path,
    frames: Iterable[Tensor],
    frame_rate: Fraction,
    *,
    playback: Playback | None = None,
    overwrite: bool = True,
) -> None:
    """Stream `frames` (H, W, 3) to the format that the extension names, or to a directory of PNG files.

    If anything fails, `path` is unchanged. An exception raised by `frames` propagates unchanged.

    Args:
        path: The output file, or a name without an extension for a directory of frames.
        frames: At least one frame, all of one size: uint8 RGB, or "yuv420" if `playback` has color tags.
        frame_rate: Frames per second, or their mean for a variable frame rate.
        playback: The sample aspect ratio, frame durations and color tags. The default is the source's if `frames`
            comes directly from `VideoSource.frames`.
        overwrite: If False, an existing file that is not empty is an error.
    """
    path = Path(path)
    if not 0 < frame_rate <= MAX_INT32 or Fraction(frame_rate) * MAX_INT32 < 1:
        raise UsageError(f"frame_rate must be a positive number, got {frame_rate}.")
    playback = playback or get_playback(frames)
    if isinstance(frames, FrameIterator) and (color := frames.get_playback().color) != playback.color:
        raise UsageError(f"frames are {color}, but playback is for {playback.color}. Pass get_playback({color!r}).")
    producer_errors: list[Exception] = []
    validated_frames = _validate_frames(path, frames, playback, producer_errors)
    try:
        encoder = _select_encoder(path)
        writer = write_directory_atomically(path) if encoder is write_pngs else write_atomically(path, overwrite)
        with writer as temporary_path:
            encoder(temporary_path, validated_frames, round_to_int32_ratio(Fraction(frame_rate)), playback)
    except (av.FFmpegError, OSError) as error:
        if error in producer_errors:
            raise
        raise UsageError(f"Cannot write the video {path}: {error.strerror or error}.") from error


def list_lost_tags(path: Path, height: int, width: int, tags: ColorTags) -> list[str]:
    """The tags that the format of `path` cannot store, and for which the readers would assume another value."""
    suffix, lost_tags = path.suffix.lower(), []
    if suffix not in (".avi", ".y4m", ".yuv"):
        return []
    raw_format = parse_yuv_name(path) if suffix == ".yuv" else None
    matrix = MATRIX_TAGS[(raw_format and raw_format.matrix) or get_default_matrix(path, height, width, "yuv420p")]
    equivalent_matrices = (5, 6) if matrix == MATRIX_TAGS["ITU601"] else (matrix,)  # BT.601 has two codes.
    if tags.matrix not in (UNSPECIFIED_MATRIX_TAG, *equivalent_matrices):
        lost_tags.append("matrix")
    if suffix != ".y4m" and (tags.sample_range == ColorRange.JPEG) != bool(raw_format and raw_format.full_range):
        lost_tags.append("range")
    return lost_tags


def _select_encoder(path: Path) -> Encoder:
    if path.is_dir():
        if any(path.iterdir()):
            raise UsageError(f"The directory {path} is not empty. Name a new or an empty directory for the frames.")
        return write_pngs
    if not path.parent.is_dir():
        raise UsageError(f"Cannot write the video {path}: there is no directory {path.parent}.")
    if path.exists() and not (path.suffix and path.is_file()):
        raise UsageError(f"{path} exists, and is neither a directory nor a file with a video's extension.")
    if not path.suffix:
        return write_pngs
    if path.suffix.lower() not in ENCODERS:
        error = create_unknown_name_error("video extension", path.suffix, ENCODERS)
        raise UsageError(f"{error} A name with no extension gives a directory of PNG frames.")
    return ENCODERS[path.suffix.lower()]


def _validate_frames(
    path: Path, frames: Iterable[Tensor], playback: Playback, producer_errors: list[Exception]
) -> Iterator[Tensor]:
    """Validates `frames` as they are consumed. An exception that they raise is appended to `producer_errors`."""
    shape, frame_count = None, 0
    dtypes = [torch.uint8] if playback.color == "rgb" else list(SAMPLE_DTYPES.values())
    try:
        for frame in frames:
            if frame.dtype not in dtypes or frame.ndim != 3 or frame.shape[2] != 3:
                names = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
                raise UsageError(f"Frames must be {names} (H, W, 3), got {frame.dtype} {tuple(frame.shape)}.")
            dtypes = [frame.dtype]
            if frame.dtype == torch.int16 and not 0 <= frame.min() <= frame.max() <= 1023:
                raise UsageError(f"10-bit samples must be from 0 to 1023, got {frame.min()} to {frame.max()}.")
            shape, frame_count = shape or frame.shape, frame_count + 1
            if frame.shape != shape:
                raise UsageError(f"The frame size changes from {tuple(shape)} to {tuple(frame.shape)}.")
            validate_frame_size(path, shape[0], shape[1])
            # An encoder stops at the last duration, so an extra frame must raise here.
            if frame_count > len(playback.frame_durations):
                playback.validate_frame_count(frame_count)
            yield frame.cpu().contiguous()
    except Exception as error:
        producer_errors.append(error)
        raise
    if shape is None:
        raise UsageError(f"There are no frames to write to {path}.")
    playback.validate_frame_count(frame_count)
