"""Lossless conversion between FFmpeg's 4:2:0 frames and "yuv420" tensors."""

from pathlib import Path

import av
import numpy as np
import torch
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.utils.video import ColorTags, get_bit_depth, split_planes

PLANAR_FORMATS = {8: "yuv420p", 10: "yuv420p10le"}  # by bit depth
# The pixel formats that hold 4:2:0 samples of 8 or 10 bits. An alpha plane is dropped.
YUV420_BIT_DEPTHS = {
    **dict.fromkeys(["yuv420p", "yuvj420p", "yuva420p", "nv12", "nv21"], 8),
    **dict.fromkeys(["yuv420p10le", "yuv420p10be", "yuva420p10le"], 10),
}


def is_yuv_format(pixel_format: str) -> bool:
    video_format = av.VideoFormat(pixel_format)
    return not video_format.is_rgb and len(video_format.components) >= 3


def get_yuv420_bit_depth(path: Path, pixel_format: str, remedy: str = "read it with color='rgb'") -> int:
    """8 or 10. Any other `pixel_format` raises a UsageError, which offers `remedy` as an alternative to conversion."""
    if pixel_format in YUV420_BIT_DEPTHS:
        return YUV420_BIT_DEPTHS[pixel_format]
    video_format = av.VideoFormat(pixel_format)
    bit_depth = video_format.components[0].bits
    if is_yuv_format(pixel_format):
        chroma_width = video_format.chroma_width(4)
        layout = f"YUV 4:{chroma_width}:{chroma_width if video_format.chroma_height(2) == 2 else 0}"
    else:
        layout = "RGB" if video_format.is_rgb or video_format.has_palette else "grayscale"
    raise UsageError(
        f"{path} is {bit_depth}-bit {layout} ({pixel_format}), but it must be YUV 4:2:0 of 8 or 10 bits. Convert it, "
        f"for example with ffmpeg -pix_fmt {PLANAR_FORMATS[10 if bit_depth > 8 else 8]}, or {remedy}."
    )


def view_planes(frame: av.VideoFrame) -> list[np.ndarray]:
    """The Y, U and V planes of a frame in one of `YUV420_BIT_DEPTHS`, as views of its buffers."""
    name = frame.format.name
    dtype = np.dtype("u1" if YUV420_BIT_DEPTHS[name] == 8 else ">u2" if name.endswith("be") else "<u2")
    planes = [np.frombuffer(memoryview(plane), dtype).reshape(plane.height, -1) for plane in frame.planes[:3]]
    if name.startswith("nv"):
        u_offset = int(name == "nv21")
        planes[1:] = planes[1][:, u_offset::2], planes[1][:, 1 - u_offset :: 2]
    chroma_width = (frame.width + 1) // 2
    return [plane[:, :width] for plane, width in zip(planes, (frame.width, chroma_width, chroma_width), strict=True)]


def copy_plane(plane: np.ndarray) -> Tensor:
    """A plane from `view_planes` as a uint8 or int16 tensor."""
    return torch.from_numpy(plane.astype(np.uint8 if plane.itemsize == 1 else np.int16, order="C"))


def create_yuv420_frame(frame: Tensor, pixel_format: str | None = None) -> av.VideoFrame:
    """An untagged FFmpeg frame with the samples of `frame` (H, W, 3). `pixel_format` defaults to the planar one."""
    height, width, _ = frame.shape
    video_frame = av.VideoFrame(width, height, pixel_format or PLANAR_FORMATS[get_bit_depth(frame)])
    for destination, plane in zip(view_planes(video_frame), split_planes(frame.cpu()), strict=True):
        destination[:] = plane.numpy()
    return video_frame


def set_color_tags(target: av.VideoFrame | av.VideoCodecContext, tags: ColorTags) -> None:
    target.colorspace, target.color_range = tags.matrix, tags.sample_range
    target.color_primaries, target.color_trc = tags.primaries, tags.transfer
    if isinstance(target, av.VideoFrame):
        target.chroma_location = tags.chroma_location
    else:
        target.chroma_sample_location = tags.chroma_location
