"""Scores a model on the test text: bits per byte, and the loss by position in longer windows."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmixers.experiments.progress import open_progress_bar
from tokenmixers.experiments.results import JsonObject, Run
from tokenmixers.experiments.runner import RunContext
from tokenmixers.experiments.tasks.lm.corpus import SEPARATOR, Corpus
from tokenmixers.experiments.tasks.lm.model import compute_token_losses, get_max_length
from tokenmixers.experiments.tasks.lm.settings import LMSettings
from tokenmixers.experiments.tasks.model import TokenModel
from tokenmixers.experiments.throughput import ThroughputMeter

MIN_BATCH_TOKENS = 4096
FIRST_RANGE_EXPONENT = -4  # The first range of positions ends at 1/16 of the training length.


class _PositionSums(NamedTuple):
    bits: Tensor  # (T,)
    byte_counts: Tensor  # (T,)


def evaluate_model(model: TokenModel, corpus: Corpus, settings: LMSettings, context: RunContext) -> Run:
    """Return the test metrics. The windows depend only on `corpus` and `settings`, so all arms share them."""
    meter, max_length = ThroughputMeter("tokens"), get_max_length(model)
    batch_tokens = max(MIN_BATCH_TOKENS, settings.batch_size * settings.length)
    starts = range(0, corpus.target_count, settings.length)
    sums = _sum_bits(model, corpus, starts, settings.length, batch_tokens, context, meter)

    # Up to the training length, those windows give the loss by position with far less sampling noise.
    edges = _list_position_edges(settings)
    ranges = _average_ranges(sums, [edge for edge in edges if edge <= settings.length])
    long_edges = [edge for edge in edges if settings.length <= edge <= (max_length or edge)]
    if len(long_edges) > 1:
        long_starts = corpus.list_spaced_starts(settings.long_windows, settings.long_length)
        long_sums = _sum_bits(model, corpus, long_starts, long_edges[-1], batch_tokens, context)
        ranges += _average_ranges(long_sums, long_edges)
    return {
        "bits_per_byte": sums.bits.sum().item() / corpus.byte_count,
        "scored_bytes": int(sums.byte_counts.sum()),
        "max_length": max_length,
        "loss_by_position": ranges,
        **meter.compute_metrics("test", context.accelerator),
    }


def _list_position_edges(settings: LMSettings) -> list[int]:
    """Return the boundaries of the position ranges, which double and include the training length."""
    exponents = range(FIRST_RANGE_EXPONENT, settings.length_factor.bit_length())
    return sorted({0, *(math.ceil(settings.length * 2**exponent) for exponent in exponents), settings.long_length})


@torch.no_grad()
def _sum_bits(
    model: TokenModel,
    corpus: Corpus,
    starts: Sequence[int],
    length: int,
    batch_tokens: int,
    context: RunContext,
    meter: ThroughputMeter | None = None,
) -> _PositionSums:
    """Sum the losses at each position over the windows at `starts`, each of which begins with an empty state."""
    model.eval()
    bits, byte_counts = torch.zeros(length, dtype=torch.float64), torch.zeros(length, dtype=torch.int64)
    batch_size = max(1, batch_tokens // length)
    with open_progress_bar(context.progress, f"{context.label}: scoring", len(starts)) as update_bar:
        for index in range(0, len(starts), batch_size):
            windows = corpus.read_windows(starts[index : index + batch_size], length)
            with context.accelerator.autocast():
                losses = compute_token_losses(model, windows.to(context.accelerator.device))
            bits += losses.cpu().double().sum(0) / math.log(2)
            byte_counts += (windows[:, 1:] != SEPARATOR).sum(0)
            if meter is not None:
                meter.record_step(losses.numel())
            update_bar(index + len(windows))
    return _PositionSums(bits, byte_counts)


def _average_ranges(sums: _PositionSums, edges: Sequence[int]) -> list[JsonObject]:
    """A mean that is not finite becomes None, so that an overflow past the training length does not fail the run."""
    ranges = []
    for start, stop in pairwise(edges):
        if byte_count := int(sums.byte_counts[start:stop].sum()):
            mean = sums.bits[start:stop].sum().item() / byte_count
            bits_per_byte = mean if math.isfinite(mean) else None
            ranges.append({"first": start + 1, "last": stop, "bytes": byte_count, "bits_per_byte": bits_per_byte})
    return ranges
