"""The recurrent baselines on packed sequences: padding, the GPU's code path, compilation and hooks."""

import importlib

import pytest
import torch
from mixer_cases import SCAN_NAMES

from tokenmixers import create_mixer
from tokenmixers.mixers.context import Context
from tokenmixers.mixers.layers import DirectionalScans, Scan
from tokenmixers.ops import define

SEQ_IDX = torch.tensor([[7, 7, 7, 7, 7, 2, 7, 7, 7, 7, 7, 7], [0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 4, 4]])
MASK = torch.tensor([[0, 1, 1, 0, 1, 1, 0, 1, 1, 1, 1, 0], [1, 1, 0, 0, 1, 1, 0, 1, 1, 1, 1, 1]]).bool()
SEQUENCES = [(0, 0, 5), (0, 5, 6), (0, 6, 12), (1, 0, 3), (1, 3, 10), (1, 10, 12)]
"""(row, start, stop)."""


def mix_sequences_alone(mixer, x, mask):
    y = torch.zeros_like(x)
    for row, start, stop in SEQUENCES:
        index = torch.arange(start, stop) if mask is None else start + mask[row, start:stop].nonzero()[:, 0]
        y[row, index] = mixer(x[None, row, index])[0]
    return y


def compute_results(function, mixer, x):
    x = x.detach().requires_grad_()
    y = function(x)
    return [y, *torch.autograd.grad(y.sin().sum(), [x, *mixer.parameters()])]


def assert_matches_sequences_alone(mixer, packed_mixer, mask):
    x = torch.randn(2, 12, 8, dtype=torch.float64)
    actual = compute_results(lambda x: packed_mixer(x, mask, seq_idx=SEQ_IDX), mixer, x)
    expected = compute_results(lambda x: mix_sequences_alone(mixer, x, mask), mixer, x)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("name", SCAN_NAMES)
def test_gpu_code_path_matches_sequences_alone(name, causal, monkeypatch):
    monkeypatch.setattr(define, "get_device_backend", lambda _: "torch")
    importlib.import_module("torch._dynamo")  # Checkpointing imports it, and it would cache the patched attribute.
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # `DirectionalScans` handles padding differently on a CPU.
    mixer = create_mixer(name, 8, causal).double()
    assert mixer.capabilities.packs
    for mask in (None, MASK):
        assert_matches_sequences_alone(mixer, mixer, mask)


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n == "mamba" else pytest.mark.slow) for n in SCAN_NAMES])
def test_packed_mixer_compiles_as_one_graph(name):
    mixer = create_mixer(name, 8, causal=False).double()
    assert_matches_sequences_alone(mixer, torch.compile(mixer, fullgraph=True, backend="aot_eager"), MASK)


def test_hooked_hidden_layer_is_reset():
    mixer = create_mixer("gru", 8).double()
    mixer.scans.rightward.hidden.register_forward_hook(lambda _module, _inputs, y: y + 1)
    assert_matches_sequences_alone(mixer, mixer, MASK)


@pytest.mark.parametrize("name", SCAN_NAMES)
def test_packed_mixer_does_not_synchronize(name):
    with torch.device("meta"):  # Reading a value raises.
        mixer, x = create_mixer(name, 8, causal=False), torch.empty(2, 12, 8)
    mask, seq_idx = MASK.to("meta"), SEQ_IDX.to("meta")
    assert compute_results(lambda x: mixer(x, mask, seq_idx=seq_idx), mixer, x)[1].shape == x.shape


class RecordingScan(Scan):
    state_shapes = {}  # noqa: RUF012

    def forward(self, x, mask, state, **keywords):
        self.keywords = {name: value.tolist() for name, value in keywords.items()}
        return x, state


def test_scan_gets_seq_idx_in_its_own_order_and_only_when_packed():
    scans, x = DirectionalScans(RecordingScan, causal=False), torch.zeros(1, 6, 1)
    mask, seq_idx = torch.tensor([[0, 1, 0, 1, 1, 1]]).bool(), torch.tensor([[0, 0, 0, 1, 2, 2]]).int()
    scans(x, context=Context(mask, seq_idx=seq_idx), state=None)
    assert scans.rightward.keywords == {"seq_idx": [[0, 1, 2, 2, 2, 2]]}
    assert scans.leftward.keywords == {"seq_idx": [[0, 0, 1, 2, 2, 2]]}
    scans(x, context=Context(seq_idx=seq_idx), state=None)
    assert scans.leftward.keywords == {"seq_idx": [[0, 0, 1, 2, 2, 2]]}
    scans(x, context=Context(mask), state=None)
    assert scans.rightward.keywords == scans.leftward.keywords == {}
