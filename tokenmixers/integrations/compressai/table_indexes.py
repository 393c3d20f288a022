"""Records, and makes reproducible, the coding table that CompressAI selects for each symbol from its predicted scale.

In float64 two machines still differ in a scale's last digits, and one different table corrupts all later symbols. So
the encoder lists the rare scales near the boundary between two tables, and both sides give those the lower table.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from compressai.entropy_models import GaussianConditional
from torch import Tensor

IndexBuilder = Callable[[Tensor], Tensor]

BOUNDARY_MARGIN = 1e-9
"""The relative difference that is allowed between the encoder's and the decoder's scale."""
# A clamp can make most scales exactly equal to a table's float32 scale. This moves them out of the margin.
_SCALE_FACTOR = 1 - 2**-26


@dataclass
class IndexTrace:
    """The table indexes of one image. This base class leaves their selection to CompressAI, as version 1 did."""

    checksum: int = 0
    count: int = 0
    boundary_positions: list[int] = field(default_factory=list)
    """Of the scales within `BOUNDARY_MARGIN` of a boundary, counted over all calls of `build_indexes`."""

    def select_indexes(self, build_indexes: IndexBuilder, scales: Tensor) -> Tensor:
        return build_indexes(scales)


class EncoderTrace(IndexTrace):
    def select_indexes(self, build_indexes: IndexBuilder, scales: Tensor) -> Tensor:
        bounds = [scales * (_SCALE_FACTOR + margin) for margin in (-BOUNDARY_MARGIN, BOUNDARY_MARGIN)]
        lower, upper = build_indexes(torch.cat(bounds)).chunk(2)
        self.boundary_positions += (self.count + (lower != upper).flatten().nonzero()[:, 0]).tolist()
        return lower


class DecoderTrace(IndexTrace):
    def select_indexes(self, build_indexes: IndexBuilder, scales: Tensor) -> Tensor:
        shifted = scales.flatten() * _SCALE_FACTOR
        positions = [position - self.count for position in self.boundary_positions]
        shifted[[position for position in positions if 0 <= position < len(shifted)]] *= 1 - 2 * BOUNDARY_MARGIN
        return build_indexes(shifted.view(scales.shape))


_active_trace: ContextVar[IndexTrace | None] = ContextVar("active_trace", default=None)


def install_index_tracing(conditional: GaussianConditional) -> None:
    """A partial, unlike a closure, survives deepcopy and pickle."""
    vars(conditional)["build_indexes"] = partial(_build_indexes, conditional)


@contextmanager
def activate_trace(trace: IndexTrace) -> Iterator[IndexTrace]:
    token = _active_trace.set(trace)
    try:
        yield trace
    finally:
        _active_trace.reset(token)


def _build_indexes(conditional: GaussianConditional, scales: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    def build_indexes(scales: Tensor) -> Tensor:
        return type(conditional).build_indexes(conditional, scales, *args, **kwargs)

    if (trace := _active_trace.get()) is None:
        return build_indexes(scales)
    indexes = trace.select_indexes(build_indexes, scales)
    trace.checksum = zlib.crc32(indexes.to("cpu", torch.int32).numpy().tobytes(), trace.checksum)
    trace.count += indexes.numel()
    return indexes
