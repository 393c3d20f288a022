"""Where MPEG transport streams were concatenated, from their program tables and continuity counters."""

import math
from pathlib import Path

import numpy as np

from tokenmixers.experiments.video.source import DAMAGED_REASON, create_read_error

_SYNC_BYTE, _PACKET_BYTES = 0x47, 188
# The stored size of a packet and the index of its sync byte: plain, with a timecode (M2TS), and with parity bytes.
_LAYOUTS = ((188, 0), (192, 4), (204, 0))
_CHUNK_PACKETS = 1 << 14
_VIDEO_STREAM_TYPES = (0x01, 0x02, 0x10, 0x1B, 0x24, 0x33, 0xEA)  # MPEG-1, -2, -4, H.264, HEVC, VVC and VC-1


class TransportStreamIndex:
    """Scans all packet headers of the file at `path`. Raises UsageError if the file ends inside a packet.

    Attributes:
        segments: Byte ranges that differ in the video's codec or packet identifier (PID). FFmpeg follows neither.
        join_offsets: The offsets at which the continuity counter restarts between two frames.
        damage_offset: The first video packet that is flagged as damaged or follows a loss inside a frame, or infinity.
    """

    def __init__(self, path: Path) -> None:
        size = path.stat().st_size
        self.segments, self.join_offsets, self.damage_offset = [range(size)], set[int](), math.inf
        self._association_offset = 0  # of the latest program association table
        self._program_numbers: dict[int, int] = {}  # by the PID of the program's map
        self._video_streams: dict[int, set[tuple[int, int]]] = {}  # stream types and PIDs, by program number
        self._last_counters: dict[int, int] = {}  # by video PID; -1 before its first packet
        with path.open("rb") as file:
            file.seek(max(0, size - 3 * 204))
            tail = file.read()
            layouts = [(step, sync) for step, sync in _LAYOUTS if set(tail[sync - step :: -step]) == {_SYNC_BYTE}]
            if not layouts:
                raise create_read_error(path, DAMAGED_REASON)
            stride, sync_index = layouts[0]
            for offset in range(file.seek(size % stride), size, stride * _CHUNK_PACKETS):
                chunk = np.frombuffer(file.read(stride * _CHUNK_PACKETS), np.uint8).reshape(-1, stride)
                packets = chunk[:, sync_index : sync_index + _PACKET_BYTES]
                self._scan_packets(packets, offset + stride * np.arange(len(chunk)))

    def _scan_packets(self, packets: np.ndarray, offsets: np.ndarray) -> None:
        """`packets` is uint8 (N, 188), and `offsets` (N,) contains their positions in the file."""
        pids = (packets[:, 1] & 0x1F).astype(np.int32) << 8 | packets[:, 2]
        has_payload = (packets[:, 0] == _SYNC_BYTE) & (packets[:, 3] & 0x10 > 0)
        is_unit_start = has_payload & (packets[:, 1] & 0x40 > 0)
        for index in np.flatnonzero(is_unit_start).tolist():
            if pids[index] == 0:
                self._read_association_table(_get_table(packets[index].tobytes()), int(offsets[index]))
            elif pids[index] in self._program_numbers:
                self._read_program_map(_get_table(packets[index].tobytes()))
        for pid, last_counter in self._last_counters.items():
            indices = np.flatnonzero(has_payload & (pids == pid))
            if not len(indices):
                continue
            headers = packets[indices, :6].astype(np.int32)
            counters = headers[:, 3] & 0xF
            steps = np.diff(counters, prepend=counters[0] - 1 if last_counter < 0 else last_counter) % 16
            has_discontinuity_flag = (headers[:, 3] & 0x20 > 0) & (headers[:, 4] > 0) & (headers[:, 5] & 0x80 > 0)
            jumps, self._last_counters[pid] = indices[(steps != 1) & ~has_discontinuity_flag], counters[-1]
            damaged = np.concatenate([indices[headers[:, 1] & 0x80 > 0], jumps[~is_unit_start[jumps]]])
            self.damage_offset = min([self.damage_offset, *offsets[damaged].tolist()])
            self.join_offsets.update(offsets[jumps].tolist())

    def _read_association_table(self, table: bytes, offset: int) -> None:
        entries = (table[index : index + 4] for index in range(8, len(table) - 3, 4))
        self._program_numbers = {
            _read_bits(entry[2:], 13): _read_bits(entry, 16) for entry in entries if any(entry[:2])
        }
        self._association_offset = offset
        if self._video_streams and self._video_streams.keys().isdisjoint(self._program_numbers.values()):
            self._start_segment()

    def _read_program_map(self, table: bytes) -> None:
        streams, index = set(), 12 + _read_bits(table[10:], 12)
        while table.startswith(b"\x02") and index + 5 <= len(table):
            if table[index] in _VIDEO_STREAM_TYPES:
                streams.add((table[index], _read_bits(table[index + 1 :], 13)))
            index += 5 + _read_bits(table[index + 3 :], 12)
        if not streams:
            return
        program_number = _read_bits(table[3:], 16)
        if self._video_streams.get(program_number, streams).isdisjoint(streams):
            self._start_segment()
        self._video_streams[program_number] = streams
        self._last_counters = {pid: -1 for _, pid in streams} | self._last_counters

    def _start_segment(self) -> None:
        self._video_streams = {}
        last, offset = self.segments[-1], self._association_offset
        if offset > last.start:
            self.segments[-1:] = range(last.start, offset), range(offset, last.stop)


def _get_table(packet: bytes) -> bytes:
    """The part of a table's section that lies in its first packet, without the CRC."""
    payload = packet[5 + packet[4] :] if packet[3] & 0x20 else packet[4:]
    section = payload[1 + payload[0] :] if payload else b""
    return section[: max(0, _read_bits(section[1:], 12) - 1)]


def _read_bits(data: bytes, bit_count: int) -> int:
    """The low `bit_count` bits of the big-endian uint16 at the start of `data`."""
    return int.from_bytes(data[:2]) & (1 << bit_count) - 1
