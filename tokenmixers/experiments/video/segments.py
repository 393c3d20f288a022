"""The byte ranges of files that were concatenated into one, and whether the last is truncated.

Most of FFmpeg's demuxers stop without an error at either point, so this module walks the container's records.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from tokenmixers.experiments.video.source import DAMAGED_REASON, create_read_error

_EBML_HEADER, _MATROSKA_SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_MXF_KEY = b"\x06\x0e\x2b\x34"
_MXF_HEADER_PARTITION = _MXF_KEY + bytes.fromhex("020501010d0102010102")
_ASF_HEADER, _ASF_DATA = (bytes.fromhex(f"{first}26b2758e66cf11a6d900aa0062ce6c") for first in ("30", "36"))
_ASF_INDEXES = (bytes.fromhex("90080033b1e5cf1189f400a0c90349cb"), bytes.fromhex("d329e2d6da35d111903400a0c90349be"))
_NUT_SIGNATURE = b"nut/multimedia container\0"
_SIGNATURE_BYTES = 32
_CHUNK_BYTES = 1 << 20


def find_segments(path: Path) -> list[range]:
    """The byte range of each concatenated file, the last with any trailing data. Raises UsageError if truncated."""
    with path.open("rb") as file:
        size, starts = path.stat().st_size, [0]
        skip_segment = _identify_format(file)
        while skip_segment is not None:
            try:
                skip_segment(file, size)
            except EOFError:
                raise create_read_error(path, DAMAGED_REASON) from None
            if skip_segment := _identify_format(file):
                starts.append(file.tell())
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], size], strict=True)]


def _identify_format(file: BinaryIO) -> Callable[[BinaryIO, int], None] | None:
    signature = _peek_bytes(file, _SIGNATURE_BYTES)
    return next((skip for pattern, skip in _FORMATS if re.match(pattern, signature, re.DOTALL)), None)


def _peek_bytes(file: BinaryIO, byte_count: int) -> bytes:
    data = file.read(byte_count)
    file.seek(-len(data), os.SEEK_CUR)
    return data


def _read_bytes(file: BinaryIO, byte_count: int) -> bytes:
    if len(data := file.read(byte_count)) < byte_count:
        raise EOFError
    return data


def _skip_bytes(file: BinaryIO, byte_count: int, size: int) -> None:
    if file.tell() + byte_count > size:
        raise EOFError
    file.seek(byte_count, os.SEEK_CUR)


# Each function below starts at a signature, and advances `file` past that segment or raises EOFError.


def _skip_matroska(file: BinaryIO, size: int) -> None:
    start, end = file.tell(), size
    while file.tell() < end and (file.tell() == start or _peek_bytes(file, 4) != _EBML_HEADER):
        element_id, size_field = _read_ebml_number(file), _read_ebml_number(file)
        unknown_size = (1 << 7 * len(size_field)) - 1
        element_size = int.from_bytes(size_field) & unknown_size
        if element_size == unknown_size:  # A live recording: the children follow, and they have sizes.
            continue
        if element_id == _MATROSKA_SEGMENT and file.tell() + element_size <= size:
            end = file.tell() + element_size
        else:
            _skip_bytes(file, element_size, size)


def _read_ebml_number(file: BinaryIO) -> bytes:
    first_byte = _read_bytes(file, 1)
    if first_byte == b"\0":  # the preallocated remainder of an unfinished download
        raise EOFError
    return first_byte + _read_bytes(file, 8 - first_byte[0].bit_length())


def _skip_mp4(file: BinaryIO, size: int) -> None:
    box_type = b""
    while len(header := _peek_bytes(file, 16)) >= 8 and not (box_type and header[4:8] == b"ftyp"):
        box_size, box_type = int.from_bytes(header[:4]), header[4:8]
        if box_size == 1:
            box_size = int.from_bytes(header[8:])
        # Size 0 extends to the end of the file. Some cameras append data that is not a box.
        if box_size < 8 or (file.tell() + box_size > size and box_type not in (b"mdat", b"moov", b"moof")):
            file.seek(size)
            return
        _skip_bytes(file, box_size, size)
    if box_type == b"moof":
        raise EOFError


def _skip_avi(file: BinaryIO, size: int) -> None:
    start = file.tell()
    while (header := _peek_bytes(file, 12))[:4] == b"RIFF" and (file.tell() == start or header[8:] != b"AVI "):
        chunk_size = int.from_bytes(header[4:8], "little")
        is_streamed = chunk_size == 0xFFFFFFFF
        _skip_bytes(file, size - file.tell() if is_streamed else 8 + chunk_size, size)


def _skip_flv(file: BinaryIO, size: int) -> None:
    _skip_bytes(file, 13, size)
    while _peek_bytes(file, 3) not in (b"", b"FLV"):
        _skip_bytes(file, int.from_bytes(_read_bytes(file, 11)[1:4]), size)
        file.read(4)


def _skip_ivf(file: BinaryIO, size: int) -> None:
    _skip_bytes(file, 32, size)
    while _peek_bytes(file, 4) not in (b"", b"DKIF"):
        _skip_bytes(file, int.from_bytes(_read_bytes(file, 12)[:4], "little"), size)


def _skip_mxf(file: BinaryIO, size: int) -> None:
    start = file.tell()
    while (key := _peek_bytes(file, 16)) and _MXF_KEY.startswith(key[:4]):
        if file.tell() > start and key.startswith(_MXF_HEADER_PARTITION):
            return
        length = _read_bytes(file, 17)[-1]
        _skip_bytes(file, int.from_bytes(_read_bytes(file, length & 0x7F)) if length & 0x80 else length, size)


def _skip_asf(file: BinaryIO, size: int) -> None:
    object_ids: tuple[bytes, ...] = (_ASF_HEADER,)
    while (header := _peek_bytes(file, 24)).startswith(object_ids):
        object_size, object_ids = int.from_bytes(header[16:], "little"), (_ASF_DATA, *_ASF_INDEXES)
        # A live stream leaves the size of its data object unset.
        _skip_bytes(file, object_size if object_size >= 24 else size - file.tell(), size)


def _skip_ogg(file: BinaryIO, size: int) -> None:
    has_data_page = False
    while (header := _peek_bytes(file, 27)) and b"OggS".startswith(header[:4]):
        is_first_page = len(header) == 27 and header[5] & 2
        if is_first_page and has_data_page:
            return
        has_data_page = has_data_page or not is_first_page
        _skip_bytes(file, sum(_read_bytes(file, _read_bytes(file, 27)[-1])), size)


def _skip_nut(file: BinaryIO, size: int) -> None:
    """NUT's frame sizes depend on its main header's tables, so this searches for the next signature."""
    for offset in range(file.tell() + 1, size, _CHUNK_BYTES):
        file.seek(offset)
        if (index := file.read(_CHUNK_BYTES + len(_NUT_SIGNATURE)).find(_NUT_SIGNATURE)) >= 0:
            file.seek(offset + index)
            return


def _skip_gif(file: BinaryIO, size: int) -> None:
    def skip_palette(flags: int) -> None:
        _skip_bytes(file, 6 << (flags & 7) if flags & 0x80 else 0, size)

    skip_palette(_read_bytes(file, 13)[10])
    while (block_type := _read_bytes(file, 1)) in (b"!", b","):
        if block_type == b",":
            skip_palette(_read_bytes(file, 9)[8])
        _skip_bytes(file, 1, size)
        while block_size := _read_bytes(file, 1)[0]:
            _skip_bytes(file, block_size, size)


def _skip_png(file: BinaryIO, size: int) -> None:
    _skip_bytes(file, 8, size)
    while True:
        header = _read_bytes(file, 8)
        _skip_bytes(file, int.from_bytes(header[:4]) + 4, size)
        if header[4:] == b"IEND":
            return


def _skip_av1_obus(file: BinaryIO, size: int) -> None:
    while header := file.read(1):
        _skip_bytes(file, header[0] >> 2 & 1, size)  # the extension header
        obu_size = 0
        for shift in range(0, 56, 7):  # LEB128
            byte = _read_bytes(file, 1)[0]
            obu_size |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        _skip_bytes(file, obu_size, size)


_FORMATS: list[tuple[bytes, Callable[[BinaryIO, int], None]]] = [
    (re.escape(_EBML_HEADER), _skip_matroska),
    (rb"....(ftyp|moov|mdat|free|skip|wide)", _skip_mp4),
    (rb"RIFF....AVI ", _skip_avi),
    (rb"FLV\x01", _skip_flv),
    (rb"DKIF", _skip_ivf),
    (re.escape(_MXF_HEADER_PARTITION), _skip_mxf),
    (re.escape(_ASF_HEADER), _skip_asf),
    (rb"OggS", _skip_ogg),
    (re.escape(_NUT_SIGNATURE), _skip_nut),
    (rb"GIF8[79]a", _skip_gif),
    (rb"\x89PNG\r\n\x1a\n", _skip_png),
    (rb"\x12\x00\x0a", _skip_av1_obus),  # a temporal delimiter and a sequence header
]
