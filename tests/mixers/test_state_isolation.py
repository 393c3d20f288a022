"""Modifying one streaming state affects no other, although long caches share memory."""

import copy
import itertools

import pytest
import torch
from mixer_cases import DEVICE

from tokenmixers import create_mixer
from tokenmixers.mixers.layers import cache
from tokenmixers.utils.torch_private import tree_leaves

CACHING_MIXERS = {"attention": {"rotary": True}, "mlp": {"max_len": 40}}
EDITS = {
    "assignment": lambda x: x.__setitem__(0, x[1]),
    "data": lambda x: x.data.mul_(2),
    "out": lambda x: torch.neg(x, out=x),
    "dlpack": lambda x: torch.from_dlpack(x).zero_(),
    "numpy": lambda x: x.cpu().numpy().fill(1),
}


@pytest.fixture(autouse=True)
def small_sharing_threshold(monkeypatch):
    monkeypatch.setattr(cache, "MIN_SHARED_ELEMENTS", 1)


def sample_tokens(length):
    return torch.randn(2, length, 8, device=DEVICE)


@pytest.mark.parametrize("name", CACHING_MIXERS)
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_in_place_edit_affects_only_edited_state(name, edit, mode):
    mixer, token = create_mixer(name, 8, **CACHING_MIXERS[name]).to(DEVICE), sample_tokens(1)
    for edited_index in range(1, 4):
        with mode():
            states = [mixer.stream(sample_tokens(24))[1]]
            for _ in range(3):
                states.append(mixer.stream(sample_tokens(1), states[-1])[1])
            expected = [{key: x + 0 for key, x in state.items()} for state in states]
            for leaf in tree_leaves([states[edited_index], expected[edited_index]]):
                EDITS[edit](leaf)
            for state, expected_state in zip(states[::-1], expected[::-1], strict=True):
                torch.testing.assert_close(mixer.stream(token, state), mixer.stream(token, expected_state))
            torch.testing.assert_close(states, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", CACHING_MIXERS)
@torch.no_grad()
def test_branching_stream_preserves_every_state(name):
    mixer, start = create_mixer(name, 8, **CACHING_MIXERS[name]).to(DEVICE), sample_tokens(16)
    nodes = [(start, state := mixer.stream(start)[1], copy.deepcopy(state))]
    for distance in [1, 1, 2, 1, 3, 1, 1, 5, 2, 2, 1, 1, 1, 1, 1, 1]:
        x, state, _ = nodes[-distance]
        x = torch.cat([x, sample_tokens(1)], dim=1)
        y, state = mixer.stream(x[:, -1:], state)
        torch.testing.assert_close(y, mixer(x)[:, -1:])
        nodes.append((x, state, {key: leaf + 0 for key, leaf in state.items()}))
    for _, state, expected in nodes:
        torch.testing.assert_close(state, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", CACHING_MIXERS)
@torch.no_grad()
def test_cache_capacity_grows_geometrically(name):
    mixer = create_mixer(name, 8, **({"max_len": 200} if name == "mlp" else {})).to(DEVICE)
    state, addresses = mixer.stream(sample_tokens(100))[1], []
    for _ in range(100):
        state = mixer.stream(sample_tokens(1), state)[1]
        addresses.append([torch._C._data_address(leaf) for leaf in state.values()])
    assert len(list(itertools.groupby(addresses))) == 4  # Its capacity grows by a quarter each time.
    del state
    assert not cache._buffers


def test_append_to_truncated_cache_preserves_earlier_cache():
    _, earlier = cache.append_to_cache(torch.ones(1, 20, 2), torch.ones(1, 1, 2))
    _, later = cache.append_to_cache(earlier, torch.ones(1, 1, 2))
    later.data = later[:, :5]
    assert cache.append_to_cache(later, torch.zeros(1, 1, 2))[1].sum() == 10 and earlier.all()


def test_cache_from_inference_mode_supports_backward():
    token, weight = torch.ones(1, 1, 2), torch.ones(2, requires_grad=True)
    with torch.inference_mode():
        _, extended = cache.append_to_cache(torch.ones(1, 20, 2), token)
    values, extended = cache.append_to_cache(extended, token)
    loss = (values * weight).sum() + (extended * weight).sum()
    assert cache.append_to_cache(extended, token)[0].data_ptr() == values.data_ptr()
    loss.backward()
    assert weight.grad.tolist() == [44, 44]


def test_append_rejects_shape_mismatch_and_promotes_dtype():
    _, extended = cache.append_to_cache(torch.ones(2, 20, 2), torch.ones(2, 1, 2))
    with pytest.raises(RuntimeError, match="must match"):
        cache.append_to_cache(extended, torch.ones(2, 1, 1))
    assert cache.append_to_cache(extended, torch.ones(2, 1, 2, dtype=torch.float64))[1].dtype == torch.float64
