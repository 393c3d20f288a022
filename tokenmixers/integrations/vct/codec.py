"""Encoding clips to bitstreams and decoding them. The decoder uses only the bitstream and the model file."""

import hashlib
import io
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.files import read_consistently
from tokenmixers.integrations.coding import DecodeError, SymbolReader
from tokenmixers.integrations.coding.symbols import MIN_BITS_PER_SYMBOL
from tokenmixers.integrations.vct.bitstream import MODEL_HASH_BYTES, Bitstream, Header, write_bitstream
from tokenmixers.integrations.vct.blocks import get_group_size
from tokenmixers.integrations.vct.checkpoint import load_model
from tokenmixers.integrations.vct.frames import FrameCoder, analyze_frames
from tokenmixers.integrations.vct.samples import resolve_playback, round_to_samples, validate_frames
from tokenmixers.integrations.vct.transform import BlockDCT
from tokenmixers.integrations.vct.version_1 import Version1Reader
from tokenmixers.integrations.vct.video_model import VideoModel
from tokenmixers.utils.devices import resolve_device
from tokenmixers.utils.video import DEFAULT_FRAME_RATE, Playback, get_bit_depth, to_levels


class EncodeResult(NamedTuple):
    data: bytes
    estimated_bits: float  # the entropy model's estimate, without headers


class EncodeStatistics(NamedTuple):
    frame_count: int
    pixel_count: int
    estimated_bits: float


class DecodedFrame(NamedTuple):
    symbols: Tensor  # int32 (h, w, C)
    pixels: Tensor  # (H, W, 3), uint8, or int16 for 10 bits


def _load_and_hash_model(path: Path) -> tuple[VideoModel, bytes]:
    model = load_model(path)
    with path.open("rb") as file:
        return model, hashlib.file_digest(file, "sha256").digest()[:MODEL_HASH_BYTES]


class Codec:
    """Encodes and decodes clips with a saved model, whose entropy model runs in float64 on `device`.

    Frames are tensors (H, W, 3) of any size in the model's color: uint8 RGB, or "yuv420" as uint8 or, for 10 bits,
    int16. They may be on any device, and results are on the CPU. A bitstream decodes on any device.
    """

    def __init__(self, model_path: str | Path, device: str | torch.device = "cpu") -> None:
        self.device = resolve_device(device)
        if self.device.type == "mps":
            raise UsageError(f"Exact coding needs float64, which the device {device!r} lacks. Use 'cpu'.")
        self.model, self.model_hash = read_consistently(Path(model_path), _load_and_hash_model)
        self.model.to(self.device).entropy.double()

    @torch.no_grad()
    def symbols(self, frame: Tensor, quant_step: float | None = None) -> Tensor:
        """Return the int32 symbols (h, w, C) of `frame`, which is padded to whole blocks."""
        config, transform = self.model.config, self.model.transform
        if config.rdoq:
            raise UsageError("With rdoq=True, symbols depend on the previous frames. Get them from encode's on_frame.")
        (frame,) = validate_frames([frame], config.color)
        levels, step = to_levels(frame.to(self.device))[None], config.resolve_quant_step(quant_step)
        return transform.quantize_latent(analyze_frames(levels, transform, config.block_pixels, step))[0].int().cpu()

    def encode(
        self,
        frames: Iterable[Tensor],
        frame_rate: Fraction = DEFAULT_FRAME_RATE,
        quant_step: float | None = None,
        *,
        playback: Playback | None = None,
        intra_period: int | None = None,
        on_frame: Callable[[Tensor, DecodedFrame], object] | None = None,
    ) -> EncodeResult:
        """Encode a clip, as `encode_to` does. The result has the bitstream as `data`, and `estimated_bits`."""
        file = io.BytesIO()
        statistics = self.encode_to(
            file, frames, frame_rate, quant_step, playback=playback, intra_period=intra_period, on_frame=on_frame
        )
        return EncodeResult(file.getvalue(), statistics.estimated_bits)

    def encode_to(
        self,
        file: BinaryIO,
        frames: Iterable[Tensor],
        frame_rate: Fraction = DEFAULT_FRAME_RATE,
        quant_step: float | None = None,
        *,
        playback: Playback | None = None,
        intra_period: int | None = None,
        on_frame: Callable[[Tensor, DecodedFrame], object] | None = None,
    ) -> EncodeStatistics:
        """Encode a clip, with one frame in memory at a time.

        Args:
            file: An empty file, opened with mode "w+b".
            frames: At least one frame. All have the same shape and dtype.
            frame_rate: The mean number of frames per second.
            quant_step: Any step in the model's range. The default is the lower median of its steps.
            playback: By default that of the video source, if `frames` comes from one.
            intra_period: The distance between frames that are coded without context. If None, only the first frame is.
            on_frame: Called with each source frame and the `DecodedFrame` that `decode` will yield for it.
        """
        config = self.model.config
        playback, step = resolve_playback(frames, playback, config.color), config.resolve_quant_step(quant_step)
        frames = validate_frames(frames, config.color)
        first = next(frames)
        (height, width, _), bit_depth = first.shape, get_bit_depth(first)
        header = Header(
            self.model_hash, height, width, frame_rate, step, get_group_size(config.dim),
            playback=playback, intra_period=intra_period, bit_depth=bit_depth,
        )  # fmt: skip
        coder, estimated_bits = self._create_frame_coder(header), 0.0

        def generate_payloads() -> Iterator[bytes]:
            nonlocal estimated_bits
            for frame in chain([first], frames):
                coded = coder.encode_frame(to_levels(frame.to(self.device)), reconstruct=on_frame is not None)
                estimated_bits += coded.estimated_bits
                if on_frame is not None and coded.levels is not None:
                    on_frame(frame, _create_decoded_frame(coded.symbols, coded.levels, header))
                yield coded.payload

        frame_count = write_bitstream(file, header, generate_payloads())
        return EncodeStatistics(frame_count, frame_count * height * width, estimated_bits)

    def open(self, source: bytes | BinaryIO) -> Bitstream:
        """Parse a bitstream without decoding it. Raises `DecodeError` if it is corrupt or from another model."""
        stream = Bitstream(io.BytesIO(source) if isinstance(source, bytes | bytearray) else source)
        header, config = stream.header, self.model.config
        if header.model_hash != self.model_hash:
            raise DecodeError(
                f"The bitstream was encoded with the model {header.model_hash.hex()}, "
                f"not with this one ({self.model_hash.hex()})."
            )
        if header.playback.color != config.color:
            raise DecodeError(
                f"The bitstream is malformed: it is {header.playback.color}, and its model {config.color}."
            )
        if header.version == 1 and not isinstance(self.model.transform, BlockDCT):
            raise DecodeError("The bitstream is malformed: version 1 has no learned transforms.")
        symbol_count = header.height * header.width / config.patch**2 * config.latent_channels
        if header.version > 1 and 8 * stream.min_payload_size < MIN_BITS_PER_SYMBOL * symbol_count:
            raise DecodeError(f"The bitstream is too short for the frame size {header.width}x{header.height}.")
        return stream

    def decode(self, source: bytes | BinaryIO | Bitstream) -> Iterator[DecodedFrame]:
        """Yield each frame's `symbols` and `pixels`. Raises `DecodeError` if the symbols fail their checksum."""
        stream = source if isinstance(source, Bitstream) else self.open(source)
        coder = self._create_frame_coder(stream.header)
        for payload in stream:
            if stream.header.version == 1 and isinstance(coder.transform, BlockDCT):
                max_symbol = coder.transform.get_max_symbol(coder.step)
                symbols, levels = coder.decode_frame(Version1Reader(payload, max_symbol))
            else:
                symbols, levels = coder.decode_frame(SymbolReader(payload))
            yield _create_decoded_frame(symbols, levels, stream.header)

    def _create_frame_coder(self, header: Header) -> FrameCoder:
        model, size = self.model, (header.height, header.width)
        step = model.config.resolve_quant_step(header.quant_step)
        return FrameCoder(model.entropy, model.transform, size, step, header.group_size, header.intra_period)


def _create_decoded_frame(symbols: Tensor, levels: Tensor, header: Header) -> DecodedFrame:
    return DecodedFrame(symbols.cpu(), round_to_samples(levels, header.playback.color, header.bit_depth).cpu())
