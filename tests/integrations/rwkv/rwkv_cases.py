"""Small models in which every weight matters."""

import copy
from functools import cache

import pytest
import torch

from tokenmixers.bench.rwkv_peer import create_random_weights
from tokenmixers.integrations.rwkv import RWKVConfig, load_rwkv

VOCAB_SIZE, DIM, DEPTH = 50, 96, 3
# No size is the default, so each must be read from the weights.
SIZES = {
    4: {},
    5: {"head_size": 32},
    6: {"head_size": 32, "mix_rank": 7, "decay_rank": 9},
    7: {"head_size": 32, "decay_rank": 9, "rate_rank": 10, "value_rank": 11, "gate_rank": 40},
}
parametrize_versions = pytest.mark.parametrize("version", SIZES)


def create_config(version, **changes):
    sizes = {"vocab_size": VOCAB_SIZE, "dim": DIM, "depth": DEPTH, "hidden": 131} | SIZES[version]
    return RWKVConfig(version, **sizes | changes)


@cache
def _load_cached_checkpoint(config):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        weights = create_random_weights(config)
    return weights, load_rwkv(weights)


def create_weights(version, **changes):
    return {name: x.clone() for name, x in _load_cached_checkpoint(create_config(version, **changes))[0].items()}


def create_model(version, **changes):
    return copy.deepcopy(_load_cached_checkpoint(create_config(version, **changes))[1])


def create_tokens(*shape):
    return torch.randint(VOCAB_SIZE, shape)


def assert_near(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def stream_token_by_token(model, tokens, state=None):
    logits = []
    for column in tokens.split(1, dim=1):
        step, state = model.stream(column, state)
        logits.append(step)
    return torch.cat(logits, dim=1), state
