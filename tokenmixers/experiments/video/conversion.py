"""Conversion of FFmpeg's frames to upright frames and thumbnails."""

import re
from pathlib import Path

import av
import numpy as np
import torch
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter
from torch import Tensor

from tokenmixers.experiments.video.planes import (
    copy_plane,
    create_yuv420_frame,
    is_yuv_format,
    set_color_tags,
    view_planes,
)
from tokenmixers.experiments.video.source import create_read_error
from tokenmixers.utils.video import ColorTags, merge_planes

THUMBNAIL_SIZE = 16
# FFmpeg's default conversion repeats chroma samples and rounds differently on each CPU.
EXACT_CONVERSION = (
    Interpolation.BILINEAR | Interpolation.FULL_CHR_H_INT | Interpolation.ACCURATE_RND | Interpolation.BITEXACT
)
# The matrix coefficients of ITU-T H.273, which FFmpeg's AVColorSpace follows.
MATRIX_TAGS = {"ITU601": 6, "ITU709": 1, "BT2020": 9}
RGB_MATRIX_TAG, UNSPECIFIED_MATRIX_TAG = 0, 2
_SUPPORTED_MATRIX_TAGS = (0, 1, 2, 4, 5, 6, 7, 9)
_UNSUPPORTED_MATRIX_NAMES = {8: "YCgCo", 10: "BT.2020 constant luminance", 13: "constant luminance", 14: "ICtCp"}
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
# FFmpeg's chroma locations, as the (y, x) offset from the center of the 2x2 pixels in half pixels.
_CHROMA_OFFSETS = {1: (0, -1), 2: (0, 0), 3: (-1, -1), 4: (-1, 0), 5: (1, -1), 6: (1, 0)}


def get_default_matrix(path: Path, height: int, width: int, pixel_format: str) -> str:
    """The matrix of untagged YUV: the one in the file name, or else BT.709 for HD and BT.601 for SD, as in players."""
    if named_matrix := _find_named_matrix(path):
        return named_matrix
    if pixel_format == "yuv444p12le" and path.suffix.lower() in (".y4m", ".yuv"):
        return "ITU601"  # The lossless output of `write_video`, which has this matrix in stored files of any size.
    return "ITU709" if width >= 1280 or height > 576 else "ITU601"


def get_untagged_matrix(path: Path, frame: av.VideoFrame) -> str | None:
    """The default matrix if `frame` is untagged YUV, and otherwise None."""
    if frame.colorspace == UNSPECIFIED_MATRIX_TAG and is_yuv_format(frame.format.name):
        return get_default_matrix(path, frame.height, frame.width, frame.format.name)
    return None


def get_color_tags(path: Path, frame: av.VideoFrame) -> ColorTags:
    """The tags of `frame` after rotation. If it has no matrix, one in the file name applies."""
    matrix = frame.colorspace
    if matrix == UNSPECIFIED_MATRIX_TAG and (named_matrix := _find_named_matrix(path)):
        matrix = MATRIX_TAGS[named_matrix]
    location = 0
    if offsets := _CHROMA_OFFSETS.get(frame.chroma_location):
        is_transposed, row_step, column_step = get_orientation(frame)
        y, x = offsets[::-1] if is_transposed else offsets
        # A location at the right edge has no code, and stays unspecified.
        location = next((code for code, at in _CHROMA_OFFSETS.items() if at == (y * row_step, x * column_step)), 0)
    sample_range = ColorRange.JPEG if frame.format.name.startswith("yuvj") else frame.color_range
    return ColorTags(int(matrix), int(frame.color_primaries), int(frame.color_trc), int(sample_range), location)


def _find_named_matrix(path: Path) -> str | None:
    match = re.search(r"(?<![a-z0-9])bt\.?(601|709)(?![a-z0-9])", path.stem.lower())
    return f"ITU{match[1]}" if match else None


class FrameConverter:
    """Converts the frames of the video at `path`. It is reused, since initialization is slower than one conversion."""

    def __init__(self, path: Path) -> None:
        self._path, self._reformatter = path, VideoReformatter()

    def convert_to_rgb(self, frame: av.VideoFrame) -> Tensor:
        """uint8 (H, W, 3), by the frame's matrix and range. Untagged YUV has limited range."""
        return torch.from_numpy(self._reformat_frame(frame, None, EXACT_CONVERSION).copy())

    def extract_yuv420(self, frame: av.VideoFrame) -> Tensor:
        """uint8 or int16 (H, W, 3), with the samples of a 4:2:0 frame unchanged."""
        planes = view_planes(frame)
        if planes[0].itemsize > 1 and (max_sample := max(plane.max() for plane in planes)) > 1023:
            raise create_read_error(self._path, f"it has a sample of {max_sample}, which does not fit 10 bits")
        return merge_planes(*(copy_plane(_orient_samples(plane, frame)) for plane in planes))

    def create_thumbnail(self, frame: av.VideoFrame) -> np.ndarray:
        """uint8 (16, 16): the luma of the whole frame, resized to a square."""
        rgb = self._reformat_frame(frame, THUMBNAIL_SIZE, Interpolation.BILINEAR | Interpolation.FULL_CHR_H_INT)
        return (rgb @ _LUMA_WEIGHTS).round().astype(np.uint8)

    def _reformat_frame(self, frame: av.VideoFrame, size: int | None, interpolation: int) -> np.ndarray:
        matrix = get_untagged_matrix(self._path, frame)
        try:
            rgb = self._reformatter.reformat(frame, size, size, "rgb24", matrix, interpolation=interpolation, threads=1)
        except av.FFmpegError as error:
            raise create_read_error(self._path, _describe_unsupported_frame(frame)) from error
        return _orient_samples(rgb.to_ndarray(), frame)


def render_rgb(frame: Tensor, tags: ColorTags | None = None, path: Path = Path()) -> Tensor:
    """A "yuv420" frame as uint8 RGB (H, W, 3), converted like a frame with `tags` that is read from `path`."""
    video_frame = create_yuv420_frame(frame)
    set_color_tags(video_frame, tags or ColorTags())
    return FrameConverter(path).convert_to_rgb(video_frame)


def _orient_samples(samples: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """Apply the display matrix of `frame` to `samples` (H, W, ...)."""
    is_transposed, row_step, column_step = get_orientation(frame)
    return (samples.swapaxes(0, 1) if is_transposed else samples)[::row_step, ::column_step]


def get_orientation(frame: av.VideoFrame) -> tuple[bool, int, int]:
    """Whether the display matrix transposes the frame, and then the steps (1 or -1) along its rows and columns."""
    # `frame.side_data` would make a reference cycle, and frames would accumulate until the next garbage collection.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if matrix is None:
        return False, 1, 1
    # The stored point (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if is_transposed := abs(b) > abs(a):
        a, d = c, b
    return is_transposed, -1 if d < 0 else 1, -1 if a < 0 else 1


def _describe_unsupported_frame(frame: av.VideoFrame) -> str:
    if frame.colorspace in _SUPPORTED_MATRIX_TAGS:
        return f"its pixel format {frame.format.name} cannot be converted to RGB"
    name = _UNSUPPORTED_MATRIX_NAMES.get(frame.colorspace, "a rare or reserved one")
    return (
        f"its color space, {name} (matrix coefficients {frame.colorspace}), is not supported. "
        "Convert it to RGB, BT.601, BT.709 or BT.2020 non-constant luminance"
    )
