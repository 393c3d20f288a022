import numpy as np
import pytest
import torch

from tokenmixers.experiments.tasks.recall.data import FILLER, RecallSplit, iterate_held_out_batches, sample_batch
from tokenmixers.experiments.tasks.recall.settings import RecallShape


@pytest.mark.parametrize(
    ("shape", "vocabulary"),
    [(RecallShape(4, 1), 4), (RecallShape(16, 4), 10), (RecallShape(66, 5), 8192), (RecallShape(512, 64), 8192)],
)
def test_key_value_pairs_answer_every_query(shape, vocabulary):
    half, start = vocabulary // 2, 2 * shape.pairs
    batch = sample_batch(20, shape, vocabulary, RecallSplit.TRAINING, 0)
    assert batch.tokens.shape == (20, shape.length)
    for tokens, positions, answers in zip(*(part.tolist() for part in batch), strict=True):
        table = dict(zip(tokens[0:start:2], tokens[1:start:2], strict=True))
        assert len(table) == len(set(table.values())) == shape.pairs
        assert all(FILLER < key < half <= value < vocabulary for key, value in table.items())
        assert [table[tokens[position]] - half for position in positions] == answers
        # Each key recurs once, and no answer is shown after its query.
        assert sorted(token for token in tokens[start:] if token != FILLER) == sorted(table)
        assert min(positions) >= start


def test_query_positions_follow_power_law():
    weights = np.arange(1, 14) ** -0.99
    random = np.random.default_rng(0)
    expected = np.stack([random.choice(13, 3, replace=False, p=weights / weights.sum()) for _ in range(4000)])
    slots = (sample_batch(4000, RecallShape(32, 3), 64, RecallSplit.TRAINING, 0).positions.numpy() - 6) / 2
    for slot in range(13):
        assert (slots == slot).mean(0) == pytest.approx((expected == slot).mean(0), abs=0.03)


def test_splits_steps_and_seeds_have_disjoint_sequences():
    streams = [(split, index, seed) for split in RecallSplit for index in range(3) for seed in range(3)]
    first, again = (
        torch.cat([sample_batch(4, RecallShape(16, 4), 8192, *stream).tokens for stream in streams]) for _ in range(2)
    )
    assert torch.equal(first, again)
    assert len(first.unique(dim=0)) == len(first)


@pytest.mark.parametrize(("count", "length"), [(1, 16), (70, 128), (2, 8192)])
def test_held_out_batches_have_requested_distinct_sequences(count, length):
    tokens = torch.cat(
        [batch.tokens for batch in iterate_held_out_batches(count, RecallShape(length, 4), 8192, RecallSplit.TEST)]
    )
    assert len(tokens) == len(tokens[:, :8].unique(dim=0)) == count
