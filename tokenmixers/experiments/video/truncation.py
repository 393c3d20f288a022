"""Detection of a truncated frame in streams that do not store the sizes of their frames.

A decoder reads zeros past the end of a packet, and leaves the area of a missing slice unwritten. HEVC's reports no
error for either. A complete frame decodes to the same samples whatever follows its packet and whatever its buffer
held before, and a truncated frame does not.
"""

import math
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

import av
import numpy as np

from tokenmixers.experiments.video.streams import PIXEL_LIMIT_OPTIONS

_UNSIZED_FORMATS = ("h264", "hevc", "vvc", "mpegvideo", "mjpeg", "jpeg_pipe", "mpeg", "mpegts", "nut")
# The decoders that miss some truncations. MPEG-4's detects all of them.
_CHECKED_CODECS = ("h264", "hevc", "mpeg1video", "mpeg2video", "mjpeg")
# Older reference frames change the samples of both decoding runs alike, so they can be left out.
_RECENT_PACKET_COUNT = 8
# The opposite extreme from zeros that is neither a start code nor a JPEG marker.
_PADDING = b"\xfe" * 64
# Output frames that lack references, and conceal nothing: concealment would react to the padding itself.
# Cropped rows count, because deblocking carries their errors into visible ones.
_DECODER_OPTIONS = {**PIXEL_LIMIT_OPTIONS, "flags": "+output_corrupt", "flags2": "+showall+ignorecrop", "ec": "0"}


class PacketHistory:
    """The most recent packets of a stream, and the keyframe before them."""

    def __init__(self, format_name: str, decoder: av.VideoCodecContext) -> None:
        self._codec_name, self._extradata = decoder.name, decoder.extradata
        has_length_prefixes = (self._extradata or b"").startswith(b"\x01")
        self._is_checked = (
            format_name in _UNSIZED_FORMATS and decoder.name in _CHECKED_CODECS and not has_length_prefixes
        )
        self._keyframe: list[av.Packet] = []
        self._packets: deque[av.Packet] = deque(maxlen=_RECENT_PACKET_COUNT)

    def append(self, packet: av.Packet) -> None:
        if not self._is_checked:
            return
        if len(self._packets) == _RECENT_PACKET_COUNT and (self._packets[0].is_keyframe or not self._keyframe):
            self._keyframe = [self._packets[0]]
        self._packets.append(packet)

    def is_last_packet_truncated(self) -> bool:
        packets = [bytes(packet) for packet in (*self._keyframe, *self._packets)]
        return bool(packets) and (self._has_read_past_end(packets) or self._is_last_slice_missing(packets))

    def _has_read_past_end(self, packets: list[bytes]) -> bool:
        planes = self._decode_last_planes(packets)
        padded_planes = self._decode_last_planes([*packets[:-1], packets[-1] + _PADDING])
        return len(planes) != len(padded_planes) or not all(map(np.array_equal, planes, padded_planes))

    def _is_last_slice_missing(self, packets: list[bytes]) -> bool:
        """Whether the last sample of a plane keeps the value that its buffer had."""
        # The H.264 decoder flags a missing slice itself, and it leaves missing references unwritten too.
        if self._codec_name == "h264":
            return False
        # With more packets, the decoder would reuse the buffers of the references that it generates.
        packets = [*packets[:-1][:1], packets[-1]]
        planes, filled_planes = self._decode_last_planes(packets), self._decode_last_planes(packets, fill_buffers=True)
        return any(
            plane[-1, -1] == 0 != filled_plane[-1, -1]
            for plane, filled_plane in zip(planes, filled_planes, strict=False)
        )

    def _decode_last_planes(self, packets: list[bytes], fill_buffers: bool = False) -> list[np.ndarray]:
        """The bytes (rows, row bytes) of each plane that a new decoder outputs from the last packet on."""
        decoder = av.CodecContext.create(self._codec_name, "r")
        decoder.extradata, decoder.thread_count, decoder.options = self._extradata, 1, dict(_DECODER_OPTIONS)
        if fill_buffers:
            _fill_buffer_pool(decoder, packets)
        # Keeping these frames stops the decoder from reusing their buffers.
        frames = _decode_packets(decoder, packets[:-1])
        earlier_frame_count = len(frames)
        frames += _decode_packets(decoder, [packets[-1], None])
        planes = []
        for frame in frames[earlier_frame_count:]:
            sample_bytes = math.ceil(frame.format.components[0].bits / 8)
            for plane in frame.planes:
                rows = np.frombuffer(bytes(plane), np.uint8).reshape(-1, plane.line_size)
                planes.append(rows[: plane.height, : plane.width * sample_bytes])
        return planes


def _fill_buffer_pool(decoder: av.CodecContext, packets: list[bytes]) -> None:
    """Leaves `decoder` with buffers of non-zero samples, where it would otherwise allocate zeroed ones."""
    for frame in _decode_packets(decoder, [*packets, None]):
        for plane in frame.planes:
            plane.update(b"\x01" * plane.buffer_size)
    decoder.flush_buffers()


def _decode_packets(decoder: av.CodecContext, packets: Iterable[bytes | None]) -> list[av.VideoFrame]:
    """None drains the decoder. Packets that fail to decode are skipped."""
    frames: list[object] = []
    for data in packets:
        with suppress(av.FFmpegError):
            frames += decoder.decode(None if data is None else av.Packet(data))
    return [frame for frame in frames if isinstance(frame, av.VideoFrame)]
