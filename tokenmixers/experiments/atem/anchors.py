"""The anchor codecs: JPEG, and x264 and x265 with the same low-delay constraint as the video models."""

import io
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain

import av
import numpy as np
import torch
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image
from torch import Tensor

from tokenmixers.errors import create_unknown_name_error
from tokenmixers.experiments.atem.clips import Clip, record_frames
from tokenmixers.experiments.atem.metrics import Metrics, QualityMeter
from tokenmixers.experiments.video.planes import PLANAR_FORMATS, copy_plane, create_yuv420_frame, view_planes
from tokenmixers.utils.video import Color, merge_planes

# Incremented when an anchor's results change, so that a resumed study measures its anchors again.
ANCHOR_VERSION = 3
SUBSAMPLINGS = {"4:2:0": "yuv420p", "4:4:4": "yuv444p"}
# JPEG's quality and the video codecs' QP, in order of increasing quality, 2 to 3 dB apart.
ANCHOR_SETTINGS = {
    "JPEG": (1, 4, 7, 12, 22, 40, 65, 80, 89, 94, 97, 99, 100),
    "x264": tuple(range(51, 0, -4)),
    "x265": tuple(range(51, 0, -4)),
}
ANCHOR_NAMES = tuple(f"{codec} {subsampling}" for codec in ANCHOR_SETTINGS for subsampling in SUBSAMPLINGS)

PRESETS = {"x264": "veryslow", "x265": "veryslow"}
_DECODERS = {"x264": "h264", "x265": "hevc"}
# Each frame is output before the next one is read. One thread makes the stream independent of the machine.
_LOW_DELAY_PARAMETERS = {
    "x264": "bframes=0:rc-lookahead=0:scenecut=0:sync-lookahead=0:threads=1:force-cfr=1",
    "x265": "bframes=0:rc-lookahead=0:scenecut=0:open-gop=0:frame-threads=1:pools=none:wpp=0:info=0:log-level=none",
}
_NO_INTRA_PERIOD = {"x264": "infinite", "x265": "-1"}
_X265_CTU_SIZES = (64, 32, 16)
_NAL_UNIT = re.compile(rb"\x00?\x00\x00\x01(.).*?(?=\x00?\x00\x00\x01|\Z)", re.DOTALL)
_CONVERSION = (
    Interpolation.BICUBIC
    | Interpolation.FULL_CHR_H_INT
    | Interpolation.FULL_CHR_H_INP
    | Interpolation.ACCURATE_RND
    | Interpolation.BITEXACT
)


def list_anchor_names(color: Color) -> tuple[str, ...]:
    """The anchors for clips in `color`. Each name is a codec and a chroma subsampling."""
    return ANCHOR_NAMES if color == "rgb" else ("x264 4:2:0", "x265 4:2:0")


def measure_anchor(name: str, clip: Clip, setting: int, intra_period: int | None = None) -> Metrics:
    """Code `clip` with the anchor `name`, and return the stream's size and the quality of the frames decoded from it.

    Args:
        name: One of `list_anchor_names(clip.color)`, such as "x265 4:2:0".
        clip: x264 and x265 code a YUV clip's own planes at its bit depth, and convert an RGB clip to 8-bit YUV.
        setting: JPEG's quality, or the constant QP of x264 and x265.
        intra_period: The distance between IDR frames, or None if only the first frame is one.
    """
    if name not in list_anchor_names(clip.color):
        raise create_unknown_name_error(f"anchor for {clip.color}", name, list_anchor_names(clip.color))
    if name.startswith("JPEG"):
        return _measure_jpeg(clip, setting, name.split()[1])
    originals: deque[Tensor] = deque()
    decoder, to_rgb = av.CodecContext.create(_DECODERS[name.split()[0]], "r"), VideoReformatter()
    assert isinstance(decoder, av.VideoCodecContext)
    decoder.thread_count = 1
    meter, size = QualityMeter.from_clip(clip), 0
    # b"" flushes the decoder.
    for data in chain(encode_frames(name, record_frames(clip.frames(), originals), clip, setting, intra_period), [b""]):
        size += len(data)
        for frame in decoder.decode(av.Packet(data) if data else None):
            if clip.color == "yuv420":
                decoded = merge_planes(*map(copy_plane, view_planes(frame)))
            else:
                rgb = to_rgb.reformat(frame, format="rgb24", interpolation=_CONVERSION)
                decoded = torch.from_numpy(rgb.to_ndarray().copy())
            meter.add_frame(originals.popleft(), decoded[: clip.height, : clip.width])
    return meter.compute_metrics(size)


def _measure_jpeg(clip: Clip, jpeg_quality: int, subsampling: str) -> Metrics:
    """Code each frame as a separate JPEG file, with optimized Huffman tables."""
    meter, size = QualityMeter(), 0
    for frame in clip.frames():
        file = io.BytesIO()
        Image.fromarray(frame.numpy()).save(file, "JPEG", quality=jpeg_quality, subsampling=subsampling, optimize=True)
        size += file.tell()
        meter.add_frame(frame, torch.from_numpy(np.array(Image.open(file))))
    return meter.compute_metrics(size)


def encode_frames(
    name: str, frames: Iterable[Tensor], clip: Clip, qp: int, intra_period: int | None = None
) -> Iterator[bytes]:
    """Yield the Annex B bytes of each of the `frames` of `clip`, from the x264 or x265 anchor `name`."""
    codec, subsampling = name.split()
    encoder, to_yuv = av.CodecContext.create(f"lib{codec}", "w"), VideoReformatter()
    assert isinstance(encoder, av.VideoCodecContext)
    # 4:2:0 requires an even height and width.
    height, width = (size + size % 2 * (subsampling == "4:2:0") for size in (clip.height, clip.width))
    parameters = f"{_LOW_DELAY_PARAMETERS[codec]}:keyint={intra_period or _NO_INTRA_PERIOD[codec]}"
    if codec == "x264":
        parameters += f":qp={qp + 6 * (clip.bit_depth - 8)}"  # x264's scale is offset by 6 for each bit above 8.
    else:
        # With one row or column of coding tree units, x265's weighted prediction can differ from run to run.
        height, width = (max(size, _X265_CTU_SIZES[-1] + 2) for size in (height, width))
        parameters += f":qp={qp}:ctu={next(size for size in _X265_CTU_SIZES if size < min(height, width))}"
    encoder.height, encoder.width, encoder.time_base = height, width, 1 / clip.frame_rate
    encoder.pix_fmt = SUBSAMPLINGS[subsampling] if clip.color == "rgb" else PLANAR_FORMATS[clip.bit_depth]
    encoder.options = {"preset": PRESETS[codec], "tune": "psnr", f"{codec}-params": parameters}
    if clip.color == "rgb":
        # libswscale downsamples to center-sited chroma. A stream without this tag is decoded as left-sited.
        encoder.options["chroma_sample_location"] = "center"

    def convert_frame(frame: Tensor) -> av.VideoFrame:
        padded = np.pad(frame.numpy(), ((0, height - clip.height), (0, width - clip.width), (0, 0)), mode="edge")
        if clip.color == "yuv420":
            return create_yuv420_frame(torch.from_numpy(padded))
        rgb = av.VideoFrame.from_ndarray(padded, format="rgb24")
        return to_yuv.reformat(rgb, format=encoder.pix_fmt, interpolation=_CONVERSION)

    parameter_sets: set[bytes] = set()
    for source in chain(map(convert_frame, frames), [None]):
        for packet in encoder.encode(source):
            yield b"".join(_select_required_units(codec, bytes(packet), parameter_sets))


def _select_required_units(codec: str, packet: bytes, parameter_sets: set[bytes]) -> Iterator[bytes]:
    """The NAL units of `packet` without SEI messages, and without `parameter_sets`, to which new ones are added.

    x264's first SEI message has 600 bytes of its version and options. Both encoders repeat their parameter sets at
    each IDR frame, whereas the models' bitstreams have one header.
    """
    for unit in _NAL_UNIT.finditer(packet):
        unit_type = unit[1][0] & 31 if codec == "x264" else unit[1][0] >> 1
        sei_types, parameter_set_types = ((6,), (7, 8)) if codec == "x264" else ((39, 40), (32, 33, 34))
        if unit_type not in sei_types and unit[0] not in parameter_sets:
            if unit_type in parameter_set_types:
                parameter_sets.add(unit[0])
            yield unit[0]
