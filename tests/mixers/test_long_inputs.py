"""The code paths that bound time and memory on long inputs, with their thresholds lowered."""

import pytest
import torch
from mixer_cases import for_each_mixer

from tokenmixers import Site, create_mixer, mixer_factory
from tokenmixers.mixers import attention, mlp
from tokenmixers.mixers.layers import cache
from tokenmixers.utils.torch_private import TorchDispatchMode, tree_leaves


@pytest.fixture(autouse=True)
def small_thresholds(monkeypatch):
    monkeypatch.setattr(cache, "MIN_SHARED_ELEMENTS", 1)
    monkeypatch.setattr(attention, "QUERY_BLOCK_SIZE", 4)
    monkeypatch.setattr(attention, "MIN_PACKED_TOKENS", 1)
    monkeypatch.setattr(mlp, "ROW_BLOCK_SIZE", 4)
    monkeypatch.setattr(mlp, "MIN_BMM_ELEMENTS", 1)


class OutputSizeRecorder(TorchDispatchMode):
    """Records the largest element count of any op's output."""

    max_numel = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.max_numel = max(
                [self.max_numel, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))]
            )
        return result


def create_random_mixer(name, **options):
    mixer = create_mixer(name, 8, **options).double()
    for weight in mixer.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return mixer


CACHING_MIXERS = [("attention", {"rotary": True}), ("mlp", {"max_len": 40})]


@pytest.mark.parametrize(("name", "options"), CACHING_MIXERS)
@pytest.mark.parametrize("is_masked", [False, True])
def test_mixed_chunk_sizes_match_unpadded_samples(name, options, is_masked, monkeypatch):
    mixer, x = create_random_mixer(name, **options), torch.randn(3, 37, 8, dtype=torch.float64, requires_grad=True)
    mask = torch.rand(3, 37) < (0.7 if is_masked else 1)
    mask[0, :20] = not is_masked

    def stream_in_chunks():
        state, outputs, sizes = None, [], [6, 11, 1, 1, 2, 1, 13, 1, 1]
        for chunk, is_valid in zip(x.split(sizes, dim=1), mask.split(sizes, dim=1), strict=True):
            y, state = mixer.stream(chunk, state, mask=is_valid if is_masked else None)
            outputs.append(y)
        return torch.cat(outputs, dim=1)[mask]

    def compute_gradients(y):
        return y, torch.autograd.grad(y.sin().sum(), [x, *mixer.parameters()])

    with torch.no_grad():
        no_grad_output = stream_in_chunks()
    results = compute_gradients(stream_in_chunks()), compute_gradients(mixer(x, mask=mask)[mask])
    monkeypatch.undo()
    expected = compute_gradients(torch.cat([mixer(x[i, is_valid][None])[0] for i, is_valid in enumerate(mask)]))
    torch.testing.assert_close((no_grad_output, *results), (expected[0], expected, expected))


@for_each_mixer
@torch.no_grad()
def test_no_intermediate_is_quadratic_in_length(name):
    length, mixer = 800, mixer_factory(name)(Site(8, max_len=800))
    x, mask = torch.randn(2, length, 8), torch.rand(2, length) < 0.8
    state = mixer.stream(x[:, :-1], mask=mask[:, :-1])[1]
    with OutputSizeRecorder() as recorder:
        mixer.stream(x[:, -1:], state)
        if mixer.max_len is None:  # Otherwise the weights themselves are quadratic.
            mixer(x, mask=mask)
    assert 0 < recorder.max_numel < length**2 / 2
