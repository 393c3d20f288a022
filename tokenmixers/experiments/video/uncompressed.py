"""Raw YUV and Y4M files, in which any frame can be read without those before it."""

import hashlib
import math
import re
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import ColorRange

from tokenmixers.errors import UsageError
from tokenmixers.experiments.video.containers import DecodedSource
from tokenmixers.experiments.video.conversion import MATRIX_TAGS, get_default_matrix
from tokenmixers.experiments.video.source import DAMAGED_REASON, clip_indices, create_read_error, translate_read_errors
from tokenmixers.experiments.video.streams import open_stream, to_fraction
from tokenmixers.experiments.video.yuv_names import NAMING_HINT, parse_yuv_name
from tokenmixers.utils.video import DEFAULT_FRAME_RATE, validate_frame_size

_Y4M_SIGNATURE = b"YUV4MPEG2"
_MAX_HEADER_BYTES = 1 << 16


def count_frame_bytes(pixel_format: str, width: int, height: int) -> int:
    components = av.VideoFormat(pixel_format, width, height).components
    return sum(component.width * component.height * math.ceil(component.bits / 8) for component in components)


class _UncompressedSource(DecodedSource):
    _offsets: Sequence[int]
    _frame_bytes: int
    _open_stream: Callable[[], AbstractContextManager[tuple[InputContainer, av.VideoStream]]]

    def _decode_frames(self, indices: Sequence[int] | None) -> Generator[av.VideoFrame, None, None]:
        with self._open_stream() as (_, stream), self.path.open("rb") as file:
            for index in clip_indices(indices, len(self._offsets)):
                file.seek(self._offsets[index])
                samples = file.read(self._frame_bytes)
                if len(samples) < self._frame_bytes:
                    raise create_read_error(self.path, DAMAGED_REASON)
                yield self._decode_samples(stream, samples)

    def _decode_samples(self, stream: av.VideoStream, samples: bytes) -> av.VideoFrame:
        (frame,) = stream.codec_context.decode(av.Packet(samples))
        return frame


class Y4MSource(_UncompressedSource):
    """One YUV4MPEG2 stream, or several with the same header that were concatenated."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with translate_read_errors(path), path.open("rb") as file:
            first_header = self._normalize_header(file.readline(_MAX_HEADER_BYTES))
            self._read_header(first_header)
            size, offsets = path.stat().st_size, list[int]()
            while line := file.readline(_MAX_HEADER_BYTES):
                if line.startswith(_Y4M_SIGNATURE):
                    if (header := self._normalize_header(line)) != first_header:
                        reason = f"its header changes from {first_header!r} to {header!r} at frame {len(offsets) + 1}"
                        raise create_read_error(path, reason)
                    continue
                offsets.append(file.tell())
                if not line.startswith(b"FRAME") or file.seek(self._frame_bytes, 1) > size:
                    raise create_read_error(path, f"{DAMAGED_REASON} at frame {len(offsets)}")
        if not offsets:
            raise UsageError(f"{path} has no frames.")
        self._offsets, self.length = offsets, len(offsets)

    def _normalize_header(self, line: bytes) -> str:
        """Without comments and the tag for mixed interlacing: FFmpeg rejects those, and they affect no sample."""
        if not line.startswith(_Y4M_SIGNATURE) or not line.endswith(b"\n"):
            reason = f"it has no {_Y4M_SIGNATURE.decode()} header line of at most {_MAX_HEADER_BYTES} bytes"
            raise create_read_error(self.path, reason)
        tags = line.decode("ascii", "replace").split()
        return " ".join(tag for tag in tags if not re.match("Im$|X(?!YSCSS=|COLORRANGE=)", tag))

    def _read_header(self, header: str) -> None:
        self._open_stream = partial(open_stream, self.path, "yuv4mpegpipe", f"{header}\n".encode())
        try:
            with self._open_stream() as (_, stream):
                self.nominal_frame_rate = to_fraction(stream.average_rate) or DEFAULT_FRAME_RATE
                self._stored_aspect_ratio = to_fraction(stream.sample_aspect_ratio) or Fraction(1)
                decoder = stream.codec_context
                self._frame_bytes = count_frame_bytes(str(decoder.pix_fmt), decoder.width, decoder.height)
        except UsageError as error:
            raise UsageError(f"{error} Its header is {header[:200]!r}.") from error


class RawYuvSource(_UncompressedSource):
    """Samples with no header, in the format that the file name specifies."""

    def __init__(self, path: Path) -> None:
        self.path, self._format = path, parse_yuv_name(path)
        if self._format.size is None:
            raise UsageError(f"The name of {path} does not specify its frame size. {NAMING_HINT}")
        (width, height), pixel_format = self._format.size, self._format.pixel_format
        validate_frame_size(path, height, width)
        self.frame_size, self.nominal_frame_rate = (height, width), self._format.frame_rate
        self._matrix = self._format.matrix or get_default_matrix(path, height, width, pixel_format)
        self._frame_bytes = count_frame_bytes(pixel_format, width, height)
        options = {"video_size": f"{width}x{height}", "pixel_format": pixel_format}
        self._open_stream = partial(open_stream, path, "rawvideo", None, **options)
        with translate_read_errors(path), path.open("rb") as file:
            size = path.stat().st_size
            if not size or size % self._frame_bytes:
                raise self._create_name_error(
                    f"it contains {size / self._frame_bytes:.3f} such frames, so it is truncated or misnamed"
                )
            self._offsets = range(0, size, self._frame_bytes)
            self.length = len(self._offsets)
            # The first frames may be black, which is plausible at every bit depth.
            for offset in (self._offsets[0], self._offsets[self.length // 2], self._offsets[-1]):
                file.seek(offset)
                self._validate_depth(file.read(self._frame_bytes))
            if self._format.chroma is None and pixel_format.startswith("yuv420"):
                # Three 4:2:2 frames have the size of four 4:2:0 frames, and only some of those four fail the check.
                for offset in (*self._offsets[:4], *self._offsets[self.length // 2 :][:4]):
                    file.seek(offset)
                    self._validate_chroma(file.read(self._frame_bytes))

    def compute_digest(self) -> bytes:
        interpretation = f"{self._format.pixel_format} {self._matrix} {self._format.full_range}"
        return hashlib.sha256(super().compute_digest() + interpretation.encode()).digest()

    def _decode_samples(self, stream: av.VideoStream, samples: bytes) -> av.VideoFrame:
        frame = super()._decode_samples(stream, samples)
        frame.colorspace = MATRIX_TAGS[self._matrix]
        frame.color_range = ColorRange.JPEG if self._format.full_range else ColorRange.MPEG
        return frame

    def _validate_depth(self, samples: bytes) -> None:
        depth, pixel_format = self._format.depth or 8, self._format.pixel_format
        if depth > 8:
            max_sample = int(self._parse_samples(samples).max())
            # Chroma lies around the middle of the range, even in a black frame.
            if max_sample >> depth or (pixel_format.startswith("yuv") and not max_sample >> (depth - 2)):
                raise self._create_name_error(f"a frame's maximum is {max_sample}, so its depth is not {depth} bits")
        elif len(samples) >= 64 and pixel_format.startswith(("yuv", "gray")):
            # Read as bytes, deeper samples alternate between a noisy low byte and a smooth high byte.
            low, high = np.frombuffer(samples, np.uint8, len(samples) // 2 * 2).reshape(-1, 2).T.astype(np.int16)
            has_small_high_bytes = high.max() < 16 <= low.max() and high.any()
            has_smooth_high_bytes = np.abs(np.diff(low)).mean() > max(32, 4 * np.abs(np.diff(high)).mean())
            if has_small_high_bytes or (has_smooth_high_bytes and self._format.depth is None):
                raise self._create_name_error("its samples have more than 8 bits")

    def _validate_chroma(self, samples: bytes) -> None:
        """4:4:4 always divides into frames of 4:2:0. Their chroma rows then alternate between two half rows."""
        height, width = self.frame_size
        chroma = self._parse_samples(samples)[width * height :].reshape(-1, math.ceil(width / 2)).astype(np.int32)
        if len(chroma) >= 16:
            next_row_difference, second_row_difference = (
                np.median(np.abs(chroma[gap:] - chroma[:-gap]).mean(axis=1)) for gap in (1, 2)
            )
            if next_row_difference > 4 * second_row_difference + 0.5:  # Interlacing in fast motion stays below this.
                raise self._create_name_error("its chroma does not look like 4:2:0")

    def _parse_samples(self, samples: bytes) -> np.ndarray:
        order = ">" if self._format.pixel_format.endswith("be") else "<"
        return np.frombuffer(samples, f"{order}u{math.ceil((self._format.depth or 8) / 8)}")

    def _create_name_error(self, evidence: str) -> UsageError:
        height, width = self.frame_size
        named_format = f"{width}x{height} {self._format.pixel_format}"
        return UsageError(f"The name of {self.path} specifies {named_format}, but {evidence}. {NAMING_HINT}")
