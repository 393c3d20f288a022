"""One encoder for each file extension, preserving the frames as exactly as its format allows."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import accumulate, chain, count, pairwise
from pathlib import Path

import av
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from PIL import GifImagePlugin, Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.experiments.video.conversion import EXACT_CONVERSION, RGB_MATRIX_TAG, get_default_matrix, render_rgb
from tokenmixers.experiments.video.planes import PLANAR_FORMATS, YUV420_BIT_DEPTHS, create_yuv420_frame, set_color_tags
from tokenmixers.experiments.video.timing import FRAME_RATE_TAG, SAMPLE_ASPECT_RATIO_TAG
from tokenmixers.experiments.video.yuv_names import parse_yuv_name
from tokenmixers.utils.video import Playback, get_bit_depth

# Takes at least one frame (H, W, 3) in the playback's color, all of one size and dtype, and the mean frame rate.
Encoder = Callable[[Path, Iterator[Tensor], Fraction, Playback], None]

# In hundredths of a second. Players replace a shorter delay with 10.
_GIF_DELAY_RANGE = (2, 0xFFFF)
# Later levels split the frame into slices, which fails if it is one pixel wide.
_FFV1 = {"level": "1"}
_LOSSLESS_H264 = {"qp": "0", "preset": "veryfast"}
_LOSSLESS_VP9 = {"lossless": "1", "deadline": "realtime", "cpu-used": "5", "lag-in-frames": "0"}
_RGB_ONLY_CODECS = ("libx264rgb", "png")
_NULL_PACKET = b"\x47\x1f\xff\x10".ljust(188, b"\xff")
_MPEG_TIME_BASE, _MATROSKA_TIME_BASE = Fraction(1, 90000), Fraction(1, 1000)


def _generate_timestamps(frame_rate: Fraction, playback: Playback, time_base: Fraction) -> Iterator[tuple[int, int]]:
    """Each frame's start and duration in ticks of `time_base`. Rounding errors do not accumulate."""
    durations = playback.frame_durations
    ends = accumulate(durations) if durations else count(1)
    scale = (Fraction(len(durations), sum(durations)) if durations else 1) / (frame_rate * time_base)
    ticks = accumulate((round(end * scale) for end in ends), lambda start, end: max(start + 1, end), initial=0)
    return ((start, end - start) for start, end in pairwise(ticks))


@dataclass(frozen=True)
class _FFmpegEncoder:
    """Converts RGB frames to `pixel_format`. "yuv420" frames keep their samples and their color tags."""

    muxer: str
    codec: str
    pixel_format: str
    codec_options: Mapping[str, str] = field(default_factory=dict)
    variable_time_base: Fraction | None = None
    """The time base for a variable frame rate. A format without one gets the mean rate."""
    muxer_options: Mapping[str, str] = field(default_factory=dict)
    is_yuv: bool = False
    matrix: str | None = None
    """For YUV. By default it is the one that readers assume for this file name and frame size."""
    full_range: bool = True
    yuv420_format: str | None = None
    """The pixel format for "yuv420" frames. The default is planar, at their bit depth."""

    def __call__(self, path: Path, frames: Iterator[Tensor], frame_rate: Fraction, playback: Playback) -> None:
        first_frame = next(frames)
        height, width = first_frame.shape[:2]
        codec, codec_options, pixel_format = self.codec, self.codec_options, self.pixel_format
        if playback.color == "yuv420":
            pixel_format = self.yuv420_format or PLANAR_FORMATS[get_bit_depth(first_frame)]
            if codec in _RGB_ONLY_CODECS:
                codec, codec_options = "libx264", _LOSSLESS_H264
                if height % 2 or width % 2:
                    raise UsageError(f"H.264 cannot store 4:2:0 frames of {width}x{height}. Write .mkv or .y4m.")
            if codec == "libvpx-vp9" and get_bit_depth(first_frame) > 8:
                raise UsageError("PyAV's VP9 encoder cannot store 10-bit frames. Write .mkv or .y4m.")
        matrix_name = self.matrix or get_default_matrix(path, height, width, self.pixel_format)
        matrix = Colorspace[matrix_name] if self.is_yuv else None
        color_range = ColorRange.JPEG if self.full_range else ColorRange.MPEG
        if playback.frame_durations and self.variable_time_base:
            time_base = self.variable_time_base
        else:
            time_base, playback = 1 / frame_rate, replace(playback, frame_durations=())
        reformatter, timestamps = VideoReformatter(), _generate_timestamps(frame_rate, playback, time_base)
        with av.open(str(path), "w", self.muxer, container_options=dict(self.muxer_options)) as container:
            stream = container.add_stream(codec, frame_rate, dict(codec_options))
            assert isinstance(stream, av.VideoStream)
            encoder = stream.codec_context
            encoder.height, encoder.width, encoder.pix_fmt = height, width, pixel_format
            stream.time_base = encoder.time_base = time_base
            encoder.color_range = color_range
            if playback.color_tags is not None:
                set_color_tags(encoder, playback.color_tags)
            elif not self.is_yuv:
                encoder.colorspace = RGB_MATRIX_TAG
            if playback.sample_aspect_ratio != 1:
                encoder.sample_aspect_ratio = playback.sample_aspect_ratio
            stream.metadata[FRAME_RATE_TAG] = str(frame_rate)
            pending_durations: dict[int | None, int] = {}

            def encode_frame(frame: av.VideoFrame | None) -> None:
                for packet in stream.encode(frame):
                    # Encoders drop the duration, and the muxer needs the last frame's.
                    packet.duration = pending_durations.pop(packet.pts)
                    container.mux(packet)

            for pixels, (start, duration) in zip(chain([first_frame], frames), timestamps, strict=False):
                if playback.color_tags is not None:
                    frame = create_yuv420_frame(pixels, pixel_format)
                    set_color_tags(frame, playback.color_tags)
                else:
                    frame = reformatter.reformat(
                        av.VideoFrame.from_ndarray(pixels.numpy(), format="rgb24"),
                        format=pixel_format,
                        dst_colorspace=matrix,
                        dst_color_range=color_range,
                        interpolation=EXACT_CONVERSION,
                        threads=1,
                    )
                frame.pts, frame.duration, frame.time_base = start, duration, time_base
                pending_durations[start] = duration
                encode_frame(frame)
            encode_frame(None)


def _write_raw_yuv(path: Path, frames: Iterator[Tensor], frame_rate: Fraction, playback: Playback) -> None:
    """The file has no header, so its name specifies the sample format."""
    yuv_format, first_frame = parse_yuv_name(path), next(frames)
    height, width = first_frame.shape[:2]
    if yuv_format.size is not None and yuv_format.size != (width, height):
        named_size = "{}x{}".format(*yuv_format.size)
        raise UsageError(f"The file name {path.name} specifies {named_size}, but the frames are {width}x{height}.")
    yuv420_format = None
    # A name with only the defaults, such as out.yuv, specifies no depth, and takes that of the frames.
    if playback.color == "yuv420" and (yuv_format.pixel_format != PLANAR_FORMATS[8] or yuv_format.depth):
        yuv420_format, bit_depth = yuv_format.pixel_format, get_bit_depth(first_frame)
        if YUV420_BIT_DEPTHS.get(yuv420_format) != bit_depth:
            raise UsageError(
                f"The file name {path.name} specifies {yuv420_format}, but the frames are {bit_depth}-bit YUV 4:2:0. "
                f"Name it with _420_{bit_depth}bit."
            )
    encoder = _FFmpegEncoder(
        "rawvideo",
        "rawvideo",
        yuv_format.pixel_format,
        is_yuv=True,
        matrix=yuv_format.matrix,
        full_range=yuv_format.full_range,
        yuv420_format=yuv420_format,
    )
    encoder(path, chain([first_frame], frames), frame_rate, playback)


def _write_transport_stream(path: Path, frames: Iterator[Tensor], frame_rate: Fraction, playback: Playback) -> None:
    _FFmpegEncoder("mpegts", "libx264rgb", "rgb24", _LOSSLESS_H264, _MPEG_TIME_BASE)(path, frames, frame_rate, playback)
    # FFmpeg misidentifies the format of a stream of ten packets or fewer.
    with path.open("ab") as file:
        file.write(_NULL_PACKET * (16 - file.tell() // len(_NULL_PACKET)))


def _create_tags(frame_rate: Fraction, playback: Playback) -> dict[str, str]:
    return {FRAME_RATE_TAG: str(frame_rate), SAMPLE_ASPECT_RATIO_TAG: str(playback.sample_aspect_ratio)}


def _create_image(path: Path, frame: Tensor, playback: Playback) -> Image.Image:
    rgb = frame if playback.color == "rgb" else render_rgb(frame, playback.color_tags, path)
    return Image.fromarray(rgb.numpy())


def _write_gif(path: Path, frames: Iterator[Tensor], frame_rate: Fraction, playback: Playback) -> None:
    """Each frame has its own palette."""
    min_delay, max_delay = _GIF_DELAY_RANGE
    tags = _create_tags(frame_rate, playback)
    if playback.frame_durations:
        del tags[FRAME_RATE_TAG]
    timestamps, elapsed = _generate_timestamps(frame_rate, playback, Fraction(1, 100)), 0
    with path.open("wb") as file:
        for pixels, (start, duration) in zip(frames, timestamps, strict=False):
            # This is exact for up to 256 colors.
            image = _create_image(path, pixels, playback).quantize(256, Image.Quantize.MEDIANCUT)
            if start == 0:
                comment = " ".join(f"{tag}={value}" for tag, value in tags.items())
                file.writelines(GifImagePlugin.getheader(image.copy(), info={"loop": 0, "comment": comment})[0])
            delay = min(max(start + duration - elapsed, min_delay), max_delay)
            elapsed += delay
            file.writelines(GifImagePlugin.getdata(image, duration=10 * delay, include_color_table=True))
        file.write(b";")


def write_pngs(directory: Path, frames: Iterator[Tensor], frame_rate: Fraction, playback: Playback) -> None:
    info = PngInfo()
    for tag, value in _create_tags(frame_rate, playback).items():
        info.add_text(tag, value)
    for number, pixels in enumerate(frames, 1):
        _create_image(directory, pixels, playback).save(directory / f"{number:06d}.png", pnginfo=info, compress_level=3)


_MP4_ENCODER = _FFmpegEncoder("mp4", "libx264rgb", "rgb24", _LOSSLESS_H264, _MPEG_TIME_BASE)
ENCODERS: dict[str, Encoder] = {
    ".avi": _FFmpegEncoder("avi", "ffv1", "bgr0", _FFV1),
    ".gif": _write_gif,
    ".m4v": _MP4_ENCODER,
    ".mkv": _FFmpegEncoder("matroska", "ffv1", "bgr0", _FFV1, _MATROSKA_TIME_BASE),
    ".mov": _FFmpegEncoder("mov", "png", "rgb24", {}, _MPEG_TIME_BASE),
    ".mp4": _MP4_ENCODER,
    ".ts": _write_transport_stream,
    ".webm": _FFmpegEncoder("webm", "libvpx-vp9", "gbrp", _LOSSLESS_VP9, _MATROSKA_TIME_BASE),
    # Y4M has no RGB, and it takes 12 bits of YUV to represent every 8-bit color exactly.
    ".y4m": _FFmpegEncoder(
        "yuv4mpegpipe", "rawvideo", "yuv444p12le", muxer_options={"strict": "-1"}, is_yuv=True, full_range=False
    ),
    ".yuv": _write_raw_yuv,
}
