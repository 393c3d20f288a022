"""Sequences of key-value pairs, followed by each key once more among filler."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenmixers.experiments.tasks.recall.settings import RecallShape

FILLER = 0
GAP_EXPONENT = -0.99  # The n-th slot after the pairs has the weight n ** GAP_EXPONENT.
EVALUATION_BATCH_TOKENS = 4096


class RecallSplit(IntEnum):
    TRAINING, VALIDATION, TEST = range(3)


class RecallBatch(NamedTuple):
    tokens: Tensor  # (B, length)
    positions: Tensor  # (B, pairs): where each key recurs
    answers: Tensor  # (B, pairs): its value, counted from the first value token


def sample_batch(
    count: int, shape: RecallShape, vocabulary: int, split: RecallSplit, index: int, seed: int = 0
) -> RecallBatch:
    """Deterministic in its arguments. Keys are in the lower half of the vocabulary, and values in the upper."""
    generator = np.random.default_rng([split, index, seed, *shape])
    (length, pairs), half = shape, vocabulary // 2
    keys = 1 + np.stack([generator.choice(half - 1, pairs, replace=False) for _ in range(count)])
    answers = np.stack([generator.choice(half, pairs, replace=False) for _ in range(count)])
    # Sorting exponential variates gives a weighted sample without replacement, for all rows at once.
    weights = np.arange(1, length // 2 - pairs + 1) ** GAP_EXPONENT
    slots = (generator.exponential(size=(count, len(weights))) / weights).argsort(axis=1)[:, :pairs]
    positions = 2 * (pairs + slots)
    tokens = np.full((count, length), FILLER)
    tokens[:, 0 : 2 * pairs : 2], tokens[:, 1 : 2 * pairs : 2] = keys, half + answers
    np.put_along_axis(tokens, positions, keys, axis=1)
    return RecallBatch(*(torch.as_tensor(array, dtype=torch.int64) for array in (tokens, positions, answers)))


def iterate_held_out_batches(
    count: int, shape: RecallShape, vocabulary: int, split: RecallSplit
) -> Iterator[RecallBatch]:
    """Yield `count` sequences, the same for every mixer and seed."""
    batch_size = max(1, EVALUATION_BATCH_TOKENS // shape.length)
    for start in range(0, count, batch_size):
        yield sample_batch(min(batch_size, count - start), shape, vocabulary, split, start)
