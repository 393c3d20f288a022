"""Reading models and bitstreams of format version 1."""

import zlib

import constriction
import numpy as np
import torch
from torch import Tensor

from tokenmixers.integrations.coding import DecodeError, Distribution
from tokenmixers.integrations.coding.symbols import (
    MISMATCH_HINT,
    compute_grid_positions,
    create_coder_model,
    decode_words,
    snap_to_grid,
)
from tokenmixers.integrations.vct.config import VCTConfig

_ENDS_NAMES = ("magnitude", "embed_window", "embed_trend", "embed_previous", "norm", "hidden", "head", "scale_gains")


def migrate_weights(weights: dict[str, Tensor], config: VCTConfig) -> dict[str, Tensor]:
    """Rename the weights as in version 2, and add its new tensors as zeros, which leaves predictions unchanged."""
    renamed = {
        f"entropy.{'ends.' if name.partition('.')[0] in _ENDS_NAMES else ''}{name}": value
        for name, value in weights.items()
    }
    zero = torch.zeros(())  # Expanded, since the sizes in `config` have not been checked against the weights yet.
    return renamed | {
        "entropy.rate_direction": zero.expand(config.dim),
        "entropy.ends.direct.weight": zero.expand(config.latent_channels, config.dim),
        "entropy.ends.direct.bias": zero.expand(config.latent_channels),
    }


class Version1Reader:
    """Reads a checksum and range coder words. Symbols are not centered, and lie from -`limit` to `limit`."""

    def __init__(self, payload: bytes, limit: int) -> None:
        words = np.frombuffer(payload, "<u4").astype(np.uint32)
        self._checksum, self._limit = words[0], limit
        self._decoder = constriction.stream.queue.RangeDecoder(words[1:])

    def read(self, distribution: Distribution) -> Tensor:
        mean, scale = snap_to_grid(compute_grid_positions(distribution), edges=np.empty(0, int))
        symbols = decode_words(self._decoder, create_coder_model(distribution, self._limit), mean, scale)
        return torch.from_numpy(symbols).view(distribution.mean.shape)

    def verify_checksum(self, symbols: Tensor) -> None:
        """`symbols` is the whole frame, int32 (h, w, C)."""
        if zlib.crc32(symbols.numpy().astype("<i4").tobytes()) != self._checksum:
            raise DecodeError(f"The symbols fail their checksum: {MISMATCH_HINT}")
