"""A payload of range-coded symbols. docs/formats.md gives its layout.

The encoder's and the decoder's float64 distributions differ in their last digits with the instruction set, the thread
count, and between a parallel pass and streaming. One different probability corrupts all later symbols. Means and scales
are therefore rounded to grids, and the payload lists the few values too close to a cell's edge to round safely.
"""

import math
import struct
import zlib
from typing import Any

import constriction
import numpy as np
import torch
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.integrations.coding.distributions import Distribution

MEAN_STEPS_PER_SYMBOL = 64
SCALE_STEPS_PER_OCTAVE = 16
EDGE_WIDTH = 1e-7  # in cells: the allowed difference between the encoder and the decoder
ESCAPE_OFFSET = 255  # A symbol at least this far from its mean is an escaped symbol, stored as a plain int32.
MAX_MAGNITUDE = 2**30
_MAX_SCALE_CELL = 64 * SCALE_STEPS_PER_OCTAVE
# exp2 may differ between machines in the last digit; rounding to float32 removes that difference.
_SCALES = np.exp2(np.arange(-_MAX_SCALE_CELL, _MAX_SCALE_CELL + 1) / SCALE_STEPS_PER_OCTAVE, dtype=np.float64)
_SCALES = _SCALES.astype(np.float32).astype(np.float64)
_MIN_PROBABILITY = 2.0**-24  # in constriction's coder
_MODELED_MASS = 1 - (2 * ESCAPE_OFFSET + 1) * _MIN_PROBABILITY
MIN_BITS_PER_SYMBOL = -math.log2(_MODELED_MASS + _MIN_PROBABILITY)

_HEADER = struct.Struct("<I?")  # the symbols' CRC-32, and whether the two lists follow
_COUNTS = struct.Struct("<II")
PAYLOAD_OVERHEAD_BYTES = _HEADER.size + 2  # On average, half of the last word is padding.

MISMATCH_HINT = (
    "the decoder's probabilities differ from the encoder's. Check that the data and the model belong together, and "
    "that the causal mixers read no later tokens, and stream as they run in parallel (`tokenmixers check NAME`)."
)


class DecodeError(UsageError):
    """The data does not decode to the symbols that were encoded."""


class NonFiniteError(UsageError):
    """The model's output contains NaN or infinity, for example because training diverged."""


class SymbolWriter:
    """Call `write` any number of times and then `finish`. The reader may take the symbols in other chunk sizes."""

    def __init__(self) -> None:
        self.estimated_bits = 0.0
        """The code length that the model predicts, allowing for the coder's minimum probability."""
        self._encoder = constriction.stream.queue.RangeEncoder()
        self._edges: list[int] = []
        self._escaped_symbols: list[int] = []
        self._cells_written = self._checksum = 0

    def write(self, symbols: Tensor, predicted: Distribution) -> None:
        """Encode integer-valued `symbols` in row-major order. `predicted` is float64 and has their shape."""
        if symbols.shape != predicted.mean.shape:
            raise UsageError(f"symbols has the shape {symbols.shape}, but predicted has {predicted.mean.shape}.")
        if not (magnitude := symbols.abs().max()) <= MAX_MAGNITUDE:
            raise NonFiniteError(f"Each symbol must be a number within ±{MAX_MAGNITUDE}, got magnitude {magnitude}.")
        values = symbols.flatten().to("cpu", torch.int32).contiguous().numpy()
        positions = compute_grid_positions(predicted)
        distances = np.rint(positions)
        np.abs(np.subtract(distances, positions, out=distances), out=distances)
        rows, indices = np.divmod(np.flatnonzero(distances > 0.5 - EDGE_WIDTH), len(values))
        edges = np.sort(2 * indices + rows)
        self._edges += (self._cells_written + edges).tolist()
        self._cells_written += positions.size

        center, mean, scale = _split_means(*snap_to_grid(positions, edges))
        offsets = np.clip(values - center, -ESCAPE_OFFSET, ESCAPE_OFFSET).astype(np.int32)
        self._escaped_symbols += values[np.abs(offsets) == ESCAPE_OFFSET].tolist()
        self._encoder.encode(offsets, create_coder_model(predicted, ESCAPE_OFFSET), mean, scale)
        self._checksum = zlib.crc32(values.astype("<i4", copy=False).data, self._checksum)
        self.estimated_bits += estimate_symbol_bits(symbols, predicted).sum().item()

    def finish(self) -> bytes:
        lists = b""
        if self._edges or self._escaped_symbols:
            lists = _COUNTS.pack(len(self._edges), len(self._escaped_symbols))
            lists += np.array(self._edges, "<u4").tobytes() + np.array(self._escaped_symbols, "<i4").tobytes()
        return (
            _HEADER.pack(self._checksum, bool(lists)) + lists + self._encoder.get_compressed().astype("<u4").tobytes()
        )


class SymbolReader:
    """Call `read` for all symbols and then `finish`, which verifies their checksum."""

    def __init__(self, payload: bytes) -> None:
        try:
            self._expected_checksum, has_lists = _HEADER.unpack_from(payload)
            edge_count, escaped_count = _COUNTS.unpack_from(payload, _HEADER.size) if has_lists else (0, 0)
            words = np.frombuffer(payload[_HEADER.size + has_lists * _COUNTS.size :], "<u4")
        except (struct.error, ValueError) as error:
            raise DecodeError("The coded symbols are damaged or truncated.") from error
        self._edges = np.sort(words[:edge_count]).astype(np.int64)
        self._escaped_symbols = words[edge_count : edge_count + escaped_count].view("<i4")
        self._decoder = constriction.stream.queue.RangeDecoder(words[edge_count + escaped_count :].astype(np.uint32))
        self._cells_read = self._checksum = 0

    def read(self, predicted: Distribution) -> Tensor:
        """The next symbols, as int32 on the CPU in the shape of `predicted`, which is float64."""
        positions = compute_grid_positions(predicted)
        first, last = np.searchsorted(self._edges, [self._cells_read, self._cells_read + positions.size])
        center, mean, scale = _split_means(*snap_to_grid(positions, self._edges[first:last] - self._cells_read))
        self._cells_read += positions.size

        offsets = decode_words(self._decoder, create_coder_model(predicted, ESCAPE_OFFSET), mean, scale)
        values = (center + offsets).astype(np.int32)
        escaped = np.flatnonzero(np.abs(offsets) == ESCAPE_OFFSET)
        if len(escaped) > len(self._escaped_symbols):
            raise DecodeError(f"The symbols do not decode: {MISMATCH_HINT}")
        values[escaped], self._escaped_symbols = np.split(self._escaped_symbols, [len(escaped)])
        self._checksum = zlib.crc32(values.astype("<i4", copy=False).data, self._checksum)
        return torch.from_numpy(values).view(predicted.mean.shape)

    def finish(self) -> None:
        if self._checksum != self._expected_checksum:
            raise DecodeError(f"The symbols fail their checksum: {MISMATCH_HINT}")


def compute_grid_positions(predicted: Distribution) -> np.ndarray:
    """(2, symbols): the grid positions of the means and of the scales, in cells."""
    if predicted.mean.dtype != torch.float64 or predicted.scale.dtype != torch.float64:
        raise UsageError(
            f"Coding needs a float64 mean and scale, got {predicted.mean.dtype} and {predicted.scale.dtype}."
        )
    positions = torch.stack([predicted.mean.detach(), predicted.scale.detach()]).view(2, -1)
    positions[0] *= MEAN_STEPS_PER_SYMBOL
    positions[1].log2_().mul_(SCALE_STEPS_PER_OCTAVE)
    positions = positions.cpu()
    # constriction panics on a scale of zero or NaN, and accepts a NaN mean.
    if not positions.sum().isfinite():
        raise NonFiniteError("The model predicts NaN, infinity or a scale of zero, so it cannot code.")
    return positions.numpy()


def snap_to_grid(positions: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nearest cells' means and scales. Those in `edges` (2i for mean i, 2i + 1 for its scale) round down."""
    cells, edge_indices = np.rint(positions), (edges % 2, edges // 2)
    cells[edge_indices] = np.floor(positions[edge_indices])
    cells[0] *= 1 / MEAN_STEPS_PER_SYMBOL
    np.clip(cells[1], -_MAX_SCALE_CELL, _MAX_SCALE_CELL, out=cells[1])
    return cells[0], _SCALES.take(cells[1].astype(np.intp) + _MAX_SCALE_CELL)


def create_coder_model(predicted: Distribution, limit: int) -> Any:
    """constriction's model for symbols from -limit to limit. The two ends take the tails' mass."""
    return getattr(constriction.stream.model, predicted.constriction_name)(-limit, limit)


def decode_words(decoder: Any, coder_model: Any, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
    try:
        return decoder.decode(coder_model, mean, scale)
    except AssertionError as error:  # constriction's error for invalid data
        raise DecodeError(f"The symbols do not decode: {MISMATCH_HINT}") from error


def _split_means(mean: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The integer nearest to each mean, the remainder of the mean, which overwrites `mean`, and the scale."""
    center = np.rint(np.clip(mean, -MAX_MAGNITUDE, MAX_MAGNITUDE, out=mean))
    return center, np.subtract(mean, center, out=mean), scale


@torch.no_grad()
def estimate_symbol_bits(symbols: Tensor, predicted: Distribution) -> Tensor:
    """The float32 code length of each symbol, allowing for the range coder's minimum probability and for escapes."""
    distance = (symbols - predicted.mean).abs_().float()
    centered = type(predicted)(distance.new_zeros(()), predicted.scale.float())
    mass, escape_bits = centered.compute_bits(distance).neg_().exp2_(), None
    if not distance.is_cpu or distance.max() >= ESCAPE_OFFSET - 0.5:  # On a GPU, the test would synchronize the host.
        is_escaped = distance >= ESCAPE_OFFSET - 0.5
        tail_mass = centered.compute_log_tail(torch.full_like(distance, ESCAPE_OFFSET - 0.5)).exp()
        mass, escape_bits = torch.where(is_escaped, tail_mass.float(), mass), 32 * is_escaped
    bits = mass.mul_(_MODELED_MASS).add_(_MIN_PROBABILITY).log2_().neg_()
    return bits if escape_bits is None else bits + escape_bits
