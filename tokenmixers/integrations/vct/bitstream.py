"""The bitstream container, written and read one frame at a time. docs/formats.md specifies the layout."""

import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, field, replace
from fractions import Fraction
from typing import BinaryIO

from tokenmixers.errors import UsageError
from tokenmixers.integrations.coding import DecodeError
from tokenmixers.integrations.coding.symbols import PAYLOAD_OVERHEAD_BYTES
from tokenmixers.integrations.vct.blocks import MAX_GROUP_SIZE
from tokenmixers.utils.video import SAMPLE_DTYPES, ColorTags, Playback, validate_frame_size

MAGIC = b"ATEM"
VERSION = 4
MODEL_HASH_BYTES = 8

_PREFIX = struct.Struct(f"<4sB{MODEL_HASH_BYTES}sHHIII")
_CODING = struct.Struct("<dH")  # the quantizer step and the group size; from version 2
_PLAYBACK = struct.Struct("<III")  # the sample aspect ratio and the count of frame durations; from version 3
_FORMAT = struct.Struct("<IB?5B")  # the intra period, the bit depth, the color and its tags; from version 4
_UINT32 = struct.Struct("<I")
_VERSION_1_CODING = (None, 64)
_CHUNK_BYTES = 1 << 20

FRAME_OVERHEAD_BYTES = _UINT32.size + PAYLOAD_OVERHEAD_BYTES


@dataclass(frozen=True)
class Header:
    model_hash: bytes
    height: int
    width: int
    frame_rate: Fraction
    quant_step: float | None  # None in version 1, whose models have one step
    group_size: int
    version: int = VERSION  # of the file that was read; `write_bitstream` ignores it
    playback: Playback = field(default_factory=Playback)
    intra_period: int | None = None
    bit_depth: int = 8


def write_bitstream(file: BinaryIO, header: Header, payloads: Iterable[bytes]) -> int:
    """Write to an empty, readable and seekable file. Returns the number of frames."""
    file.write(_pack_header(header, frame_count=0))
    count = 0
    for payload in payloads:
        file.write(_UINT32.pack(len(payload)) + payload)
        count += 1
    header.playback.validate_frame_count(count)
    end = file.tell()
    file.seek(0)
    file.write(_pack_header(header, count))
    file.write(_UINT32.pack(_compute_crc(file, end)))
    return count


def count_file_overhead(header: Header) -> int:
    """The number of bytes in a file's header and checksum."""
    return len(_pack_header(header, frame_count=0)) + _UINT32.size


def _pack_header(header: Header, frame_count: int) -> bytes:
    """Each version appends fields. The oldest one that holds `header` is written, since it is the shortest."""
    rate, playback, durations = header.frame_rate.as_integer_ratio(), header.playback, header.playback.frame_durations
    if not all(0 < part < 2**32 for part in rate):
        raise UsageError(f"frame_rate must be a positive ratio of 32-bit integers, got {header.frame_rate}.")
    version = 4 if header.intra_period or playback.color != "rgb" else 2 if playback == Playback() else 3
    data = _PREFIX.pack(MAGIC, version, header.model_hash, header.width, header.height, frame_count, *rate)
    data += _CODING.pack(header.quant_step, header.group_size)
    if version >= 3:
        data += _PLAYBACK.pack(*playback.sample_aspect_ratio.as_integer_ratio(), len(durations))
        data += struct.pack(f"<{len(durations)}I", *durations)
    if version >= 4:
        tags = astuple(playback.color_tags or ColorTags())
        data += _FORMAT.pack(header.intra_period or 0, header.bit_depth, playback.color == "yuv420", *tags)
    return data


class Bitstream:
    """A bitstream whose checksum and layout have been validated. Iterating yields each frame's payload."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._end = file, file.seek(0, os.SEEK_END) - _UINT32.size
        file.seek(0)
        prefix = file.read(_PREFIX.size + _CODING.size)
        if not prefix.startswith(MAGIC):
            raise DecodeError("The file is not an ATEM bitstream: its magic bytes are missing.")
        if len(prefix) < _PREFIX.size + _CODING.size:
            raise DecodeError("The bitstream is truncated within its header.")
        _, version, model_hash, width, height, self.frame_count, *rate = _PREFIX.unpack_from(prefix)
        if not 1 <= version <= VERSION:
            raise DecodeError(
                f"The bitstream has format version {version} and this release reads up to {VERSION}: "
                "it is corrupt, or you need to upgrade tokenmixers."
            )
        if _UINT32.pack(_compute_crc(file, self._end)) != file.read():
            raise DecodeError("The bitstream is corrupt or truncated: its CRC-32 does not match.")
        validate_frame_size("The bitstream", height, width, DecodeError)
        step, group_size = _VERSION_1_CODING if version == 1 else _CODING.unpack_from(prefix, _PREFIX.size)
        if 0 in rate or self.frame_count == 0 or not 1 <= group_size <= MAX_GROUP_SIZE:
            raise DecodeError(f"The bitstream is malformed: {rate=}, frame_count={self.frame_count}, {group_size=}.")
        file.seek(_PREFIX.size if version == 1 else len(prefix))
        playback = self._read_playback() if version >= 3 else Playback()
        header = Header(model_hash, height, width, Fraction(*rate), step, group_size, version, playback)
        self.header = self._read_format(header) if version >= 4 else header
        self._first_frame_offset = file.tell()
        self.min_payload_size = min(size for _, size in self._iterate_spans())

    def __iter__(self) -> Iterator[bytes]:
        for start, size in self._iterate_spans():
            self._file.seek(start)
            yield self._file.read(size)

    def _read_playback(self) -> Playback:
        try:
            numerator, denominator, duration_count = _PLAYBACK.unpack(self._file.read(_PLAYBACK.size))
            if duration_count not in (0, self.frame_count) or self._file.tell() + 4 * duration_count > self._end:
                raise UsageError(f"{duration_count=} does not match {self.frame_count} frames and the file size.")
            durations = struct.unpack(f"<{duration_count}I", self._file.read(4 * duration_count))
            return Playback(Fraction(numerator, denominator), durations)
        except (struct.error, ZeroDivisionError, UsageError) as error:
            raise DecodeError(f"The bitstream is malformed: its playback fields are invalid: {error}") from error

    def _read_format(self, header: Header) -> Header:
        try:
            intra_period, bit_depth, is_yuv, *tags = _FORMAT.unpack(self._file.read(_FORMAT.size))
            if bit_depth not in (SAMPLE_DTYPES if is_yuv else [8]):
                raise UsageError(f"{bit_depth=} is not supported with {is_yuv=}.")
            playback = replace(header.playback, color_tags=ColorTags(*tags) if is_yuv else None)
        except (struct.error, UsageError) as error:
            raise DecodeError(f"The bitstream is malformed: its format fields are invalid: {error}") from error
        return replace(header, playback=playback, intra_period=intra_period or None, bit_depth=bit_depth)

    def _iterate_spans(self) -> Iterator[tuple[int, int]]:
        """Yield the offset and the size of each payload."""
        offset, count = self._first_frame_offset, 0
        while offset + _UINT32.size <= self._end:
            self._file.seek(offset)
            (size,) = _UINT32.unpack(self._file.read(_UINT32.size))
            size = 4 * (size + 1) if self.header.version == 1 else size  # Version 1 counts words after the checksum.
            yield offset + _UINT32.size, size
            offset, count = offset + _UINT32.size + size, count + 1
        if (offset, count) != (self._end, self.frame_count):
            raise DecodeError("The bitstream is malformed: its payloads do not match its frame count and size.")


def _compute_crc(file: BinaryIO, end: int) -> int:
    """The CRC-32 of the bytes before `end`, which is the file position afterwards."""
    file.seek(0)
    checksum = 0
    for start in range(0, end, _CHUNK_BYTES):
        checksum = zlib.crc32(file.read(min(_CHUNK_BYTES, end - start)), checksum)
    return checksum
