"""Videos that FFmpeg decodes sequentially from their first frame."""

import hashlib
import math
import re
from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from fractions import Fraction
from functools import cached_property, partial
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import ColorRange
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.experiments.video import timing
from tokenmixers.experiments.video.conversion import (
    MATRIX_TAGS,
    FrameConverter,
    get_color_tags,
    get_orientation,
    get_untagged_matrix,
)
from tokenmixers.experiments.video.segments import find_segments
from tokenmixers.experiments.video.source import DAMAGED_REASON, VideoSource, create_read_error, translate_read_errors
from tokenmixers.experiments.video.streams import explain_failure, open_stream, to_fraction
from tokenmixers.experiments.video.transport_stream import TransportStreamIndex
from tokenmixers.experiments.video.truncation import PacketHistory
from tokenmixers.utils.video import DEFAULT_FRAME_RATE, Color, ColorTags

# These declare a duration, but not the size of the whole file.
_FORMATS_WITH_DURATION = ("asf", "flv", "ivf", "mxf")
# Timestamps in these may jump or restart.
_FORMATS_WITH_DISCONTINUITIES = ("mpeg", "mpegts", "mpegvideo", "m4v")


class _FrameFormat(NamedTuple):
    stored_size: tuple[int, int]  # the height and width before rotation
    is_transposed: bool
    untagged_matrix: str | None
    pixel_format: str
    color_tags: ColorTags

    def describe_samples(self) -> str:
        """The properties that determine what a sample's value means."""
        sample_range = "full" if self.color_tags.sample_range == ColorRange.JPEG else "limited"
        matrix = self.color_tags.matrix if self.untagged_matrix is None else MATRIX_TAGS[self.untagged_matrix]
        # Codes 5 and 6 are both BT.601.
        return f"{self.pixel_format} ({sample_range} range, matrix coefficients {6 if matrix == 5 else matrix})"


class DecodedSource(VideoSource):
    """A source whose frames come from FFmpeg."""

    _stored_aspect_ratio = Fraction(1)  # before rotation

    @abstractmethod
    def _decode_frames(self, indices: Sequence[int] | None) -> Generator[av.VideoFrame, None, None]: ...

    def _read_frames(self, indices: Sequence[int] | None, color: Color) -> Generator[Tensor, None, None]:
        converter = FrameConverter(self.path)
        with translate_read_errors(self.path), closing(self._decode_frames(indices)) as frames:
            if color == "rgb":
                yield from map(converter.convert_to_rgb, frames)
                return
            expected = self._frame_format.describe_samples()
            for frame in frames:
                if (actual := self._get_format(frame).describe_samples()) != expected:
                    raise UsageError(f"{self.path} changes from {expected} to {actual}. yuv420 requires one format.")
                yield converter.extract_yuv420(frame)

    def read_thumbnails(self, indices: Sequence[int] | None = None) -> Iterator[np.ndarray]:
        with translate_read_errors(self.path), closing(self._decode_frames(indices)) as frames:
            yield from map(FrameConverter(self.path).create_thumbnail, frames)

    def compute_digest(self) -> bytes:
        # The same bytes give other RGB frames under another matrix. Stored fingerprints imply BT.601.
        digest, matrix = super().compute_digest(), self._frame_format.untagged_matrix
        return digest if matrix in (None, "ITU601") else hashlib.sha256(digest + f"{matrix}".encode()).digest()

    @cached_property
    def frame_size(self) -> tuple[int, int]:  # type: ignore[override]
        height, width = self._frame_format.stored_size
        return (width, height) if self._frame_format.is_transposed else (height, width)

    @cached_property
    def pixel_format(self) -> str:  # type: ignore[override]
        return self._frame_format.pixel_format

    @cached_property
    def color_tags(self) -> ColorTags:  # type: ignore[override]
        return self._frame_format.color_tags

    @cached_property
    def _sample_aspect_ratio(self) -> Fraction:  # type: ignore[override]
        return 1 / self._stored_aspect_ratio if self._frame_format.is_transposed else self._stored_aspect_ratio

    @cached_property
    def _frame_format(self) -> _FrameFormat:
        with translate_read_errors(self.path):
            (frame,) = self._decode_frames([0])  # Only a decoded frame has the display matrix.
        return self._get_format(frame)

    def _get_format(self, frame: av.VideoFrame) -> _FrameFormat:
        matrix, tags = get_untagged_matrix(self.path, frame), get_color_tags(self.path, frame)
        return _FrameFormat((frame.height, frame.width), get_orientation(frame)[0], matrix, frame.format.name, tags)


class ContainerSource(DecodedSource):
    """A container or an elementary stream. `length` is None, since headers also count frames that are edited out."""

    def __init__(self, path: Path) -> None:
        self.path, self.length = path, None
        self._join_offsets, self._damage_offset = set[int](), math.inf
        with translate_read_errors(path):
            self._segments = find_segments(path)
        with self._open_segment(self._segments[0]) as (container, stream):
            if container.format.name == "mpegts":
                index = TransportStreamIndex(path)
                self._segments = index.segments
                self._join_offsets, self._damage_offset = index.join_offsets, index.damage_offset
            self._has_discontinuities = container.format.name in _FORMATS_WITH_DISCONTINUITIES
            gif_tags = _read_gif_tags(container)
            self._tagged_frame_rate = gif_tags.get(timing.FRAME_RATE_TAG)
            self.nominal_frame_rate = self._tagged_frame_rate or _read_nominal_frame_rate(container, stream)
            # Browsers ignore the aspect ratio in a GIF's header, and real files have arbitrary values there.
            header_ratio = None if container.format.name == "gif" else to_fraction(stream.sample_aspect_ratio)
            self._stored_aspect_ratio = gif_tags.get(timing.SAMPLE_ASPECT_RATIO_TAG) or header_ratio or Fraction(1)

    def _open_segment(self, segment: range) -> AbstractContextManager[tuple[InputContainer, av.VideoStream]]:
        return open_stream(self.path, content=segment if len(self._segments) > 1 else None)

    def _decode_frames(self, indices: Sequence[int] | None) -> Generator[av.VideoFrame, None, None]:
        if indices is not None and not len(indices):
            return
        output_count, first_size = 0, None
        with closing(self._decode_segments()) as frames:
            for index, frame in enumerate(frames):
                first_size = first_size or (frame.height, frame.width)
                if first_size != (frame.height, frame.width):
                    raise UsageError(f"{self.path} changes its frame size at frame {index + 1}.")
                if indices is None or index == indices[output_count]:
                    yield frame
                    output_count += 1
                    if indices is not None and output_count == len(indices):
                        return

    def _decode_segments(self) -> Generator[av.VideoFrame, None, None]:
        for segment in self._segments:
            with self._open_segment(segment) as (container, stream):
                yield from self._decode_stream(container, stream, segment)

    def _decode_stream(
        self, container: InputContainer, stream: av.VideoStream, segment: range
    ) -> Iterator[av.VideoFrame]:
        history, frame_count = PacketHistory(container.format.name, stream.codec_context), 0
        # Reading one packet ahead finds the last one before it is decoded.
        for packet, next_packet in pairwise(chain(self._demux_packets(container, stream), [None])):
            assert packet is not None
            if packet.size:
                history.append(packet)
                if self._is_damaged(packet, next_packet, history, segment):
                    raise create_read_error(self.path, DAMAGED_REASON)
            try:
                frames = stream.decode(packet)
            except av.FFmpegError as error:
                reason = f"{DAMAGED_REASON}, or its decoder lacks a feature: {error.strerror}"
                raise create_read_error(self.path, explain_failure(reason, partial(stream.decode, packet))) from error
            if any(frame.is_corrupt for frame in frames):
                raise create_read_error(self.path, DAMAGED_REASON)
            frame_count += len(frames)
            yield from frames
        if not frame_count:
            raise UsageError(f"{self.path} has no frames.")

    def _is_damaged(
        self, packet: av.Packet, next_packet: av.Packet | None, history: PacketHistory, segment: range
    ) -> bool:
        # FFmpeg flags a packet before each join of transport streams, so there the index decides.
        if packet.is_corrupt and not self._join_offsets:
            return True
        if next_packet is None or not next_packet.size:
            return self._damage_offset < segment.stop or history.is_last_packet_truncated()
        if next_packet.pos is None:
            return False
        next_offset = segment.start + next_packet.pos
        if next_offset > self._damage_offset:
            return True
        # After a loss of whole frames, the next one lacks its references.
        return next_offset in self._join_offsets and (not next_packet.is_keyframe or history.is_last_packet_truncated())

    def _demux_packets(self, container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
        """The packets of `stream`, ending with the empty one that drains its decoder."""
        end = 0.0
        for packet in container.demux():
            if packet.pts is not None and packet.time_base:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream is not None and packet.stream.index == stream.index:
                yield packet
        duration, tolerance = (container.duration or 0) / av.time_base, max(0.2, 2 / float(self.nominal_frame_rate))
        if container.format.name in _FORMATS_WITH_DURATION and end < duration - tolerance:
            raise create_read_error(self.path, f"it is truncated at {end:.2f} of {duration:.2f} seconds")

    @cached_property
    def _timing(self) -> timing.Timing:
        # Packets show a constant rate cheaply. Their count may differ from the frames', so other rates need decoding.
        durations = [] if self._tagged_frame_rate else self._read_durations(from_frames=False)
        if not durations or timing.is_constant_rate(durations, self.nominal_frame_rate):
            return timing.Timing(self.nominal_frame_rate)
        return timing.create_timing(self._read_durations(from_frames=True), self.nominal_frame_rate)

    def _read_durations(self, from_frames: bool) -> list[Fraction]:
        durations = []
        for segment in self._segments:
            with self._open_segment(segment) as (container, stream):
                tick = to_fraction(stream.time_base) or Fraction(0)
                items: Iterator[av.VideoFrame | av.Packet] = (
                    self._decode_stream(container, stream, segment)
                    if from_frames
                    else (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)
                )
                starts, default_durations = [], []
                for item in items:
                    starts.append(None if item.pts is None else item.pts * tick)
                    default_durations.append(max(item.duration or 0, 0) * tick or 1 / self.nominal_frame_rate)
            durations += timing.compute_durations(starts, default_durations, self._has_discontinuities and from_frames)
        return durations


def _read_gif_tags(container: InputContainer) -> dict[str, Fraction]:
    """The exact ratios that `write_video` stores in a GIF's comment. A variable frame rate has no tag."""
    comment = container.metadata.get("comment", "") if container.format.name == "gif" else ""
    return {tag: ratio for tag, text in re.findall(r"(\w+)=(\S+)", comment) if (ratio := timing.parse_ratio(text))}


def _read_nominal_frame_rate(container: InputContainer, stream: av.VideoStream) -> Fraction:
    tick = to_fraction(stream.time_base)
    if container.format.name == "gif" and stream.frames and stream.duration and tick:
        return stream.frames / (stream.duration * tick)
    rate = to_fraction(stream.guessed_rate) or DEFAULT_FRAME_RATE
    coded_rate, average_rate = to_fraction(stream.codec_context.framerate), to_fraction(stream.average_rate)
    if container.format.name == "mpegts" and coded_rate and min(abs(rate / coded_rate - n) for n in (1, 2)) < 0.01:
        # This container states no rate. FFmpeg's guess is rounded, and in a short file it counts fields.
        return coded_rate
    if container.format.name.startswith("matroska"):
        # Matroska rounds a frame's duration, so that 60000/1001 is read as 19001/317.
        tagged_rate = timing.parse_ratio(stream.metadata.get(timing.FRAME_RATE_TAG.upper(), ""))
        ntsc_rate = Fraction(round(rate * 1.001) * 1000, 1001)
        for exact_rate, tolerance in ((tagged_rate, 1e-3), (ntsc_rate, 1e-5)):
            if exact_rate and any(abs(exact_rate / other - 1) < tolerance for other in (rate, average_rate or rate)):
                return exact_rate
    return rate
