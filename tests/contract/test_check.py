"""Every registered mixer satisfies the contract, and the check detects mixers that do not."""

import re
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tokenmixers import Capabilities, ContractError, UsageError, check_mixer, create_mixer, list_mixers
from tokenmixers.contract import check, rules, tracing
from tokenmixers.mixers import CNN, Attention, Eagle, Identity

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
# These get the default length. Each of the others shares its scan or window with one of them, except for mlp, whose
# parameter count grows with the square of the length.
LONG_INPUT_MIXERS = ("attention", "cnn", "rwkv4", "finch", "goose", "gru", "s4d", "mamba", "mamba2")
TRACED_CALL_OFFSETS = {
    "eagle": 1, "finch": 3, "goose": 2, "gru": 1, "s4d": 2, "mamba": 3, "gla": 1, "gated_deltanet": 2, "pooling": 3,
}  # fmt: skip


def select_traced_call(monkeypatch, offset):
    """Compile and export one of the calls in each direction, since tracing takes most of the time of a check.

    Mixers that share their padding and grid code have different offsets, so that together they trace every call.
    """
    list_calls = tracing._list_traced_calls

    def list_one_call(case):
        calls = list_calls(case)
        return [calls[(offset + case.causal) % len(calls)]]

    monkeypatch.setattr(tracing, "_list_traced_calls", list_one_call)


@pytest.fixture(autouse=True)
def rules_without_onnx(monkeypatch):
    """An export takes seconds, so tests/test_onnx.py exports the mixers together in stacks."""
    monkeypatch.setattr(check, "RULES", [rule for rule in rules.RULES if rule.name != "ONNX"])


def select_rules(monkeypatch, *names):
    monkeypatch.setattr(check, "RULES", [rule for rule in rules.RULES if rule.name in names])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", list_mixers())
def test_registered_mixer_satisfies_contract(name, device, monkeypatch):
    select_traced_call(monkeypatch, TRACED_CALL_OFFSETS.get(name, 0))
    results = check_mixer(name, device, **({} if name in LONG_INPUT_MIXERS else {"length": 150}))
    assert {result.causal for result in results} == {True, False}
    assert {"causality", "padding", "streaming", "packed sequences", "video grids"} <= {
        result.rule for result in results
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", list_mixers())
def test_every_call_compiles_and_exports(name, monkeypatch):
    select_rules(monkeypatch, "torch.compile", "torch.export", "ONNX")
    assert len(check_mixer(name)) == 6


def test_onnx_rule_is_skipped_without_onnxruntime(monkeypatch):
    select_rules(monkeypatch, "ONNX")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    (result,) = check_mixer("cnn:kernel_size=5", causal=True)
    assert result.failure is None and "onnxruntime" in result.skip_reason


@pytest.mark.parametrize(
    ("spec", "offset"),
    [
        ("attention:num_heads=2:num_kv_heads=1:window=5:qk_norm=True:rotary=True", 1),
        ("cnn:kernel_size=5", 2),
        ("mlp:groups=8", 1),
    ],
)
def test_mixer_with_options_satisfies_contract(spec, offset, monkeypatch):
    select_traced_call(monkeypatch, offset)
    assert check_mixer(spec, length=71)


class LeaksNextToken(CNN):
    def mix(self, x, context, state):
        return super().mix(x + 1e-3 * F.pad(x[:, 1:], (0, 0, 0, 1)), context, state)


class LeaksOnGrids(CNN):
    def mix(self, x, context, state):
        return super().mix(x + x.mean(1, keepdim=True) if context.grid else x, context, state)


class DependsOnLength(CNN):
    def mix(self, x, context, state):
        return super().mix(x / x.shape[1], context, state)


class IgnoresMaskOnGrids(Attention):
    def mix(self, x, context, state):
        return super().mix(x, replace(context, mask=None) if context.grid else context, state)


class HasZeroGradientWeights(CNN):
    def __init__(self, **options):
        super().__init__(**options)
        self.first, self.second = (torch.nn.Parameter(torch.zeros(1)) for _ in range(2))

    def mix(self, x, context, state):
        return super().mix(x + x * self.first * self.second, context, state)


class IgnoresMask(Attention):
    def mix(self, x, context, state):
        return super().mix(x, replace(context, mask=None), state)


class ZeroesLastTokenInState(Eagle):
    def mix(self, x, context, state):
        return super().mix(x, context, state and state | {"last": 0 * state["last"]})


class DetachesState(CNN):
    def mix(self, x, context, state):
        return super().mix(x, context, state and {name: leaf.detach() for name, leaf in state.items()})


class ModifiesStateInPlace(CNN):
    def mix(self, x, context, state):
        result = super().mix(x, context, state)
        if state is not None and not torch.is_grad_enabled():
            state["history"].zero_()
        return result


class MixesSamples(CNN):
    def mix(self, x, context, state):
        return super().mix(x - x.mean(0), context, state)


class HasUnusedWeight(CNN):
    def __init__(self, **options):
        super().__init__(**options)
        self.unused = torch.nn.Parameter(torch.ones(1))


class HasDropout(CNN):
    def mix(self, x, context, state):
        return super().mix(F.dropout(x, 0.1, self.training), context, state)


class BranchesOnData(Identity):
    def mix(self, x, context, state):
        return super().mix(x if x.is_meta or x.abs().max() < 1e9 else -x, context, state)


class IgnoresPrefix(CNN):
    def mix(self, x, context, state):
        return super().mix(x, replace(context, grid=None, num_prefix=0), state)


class IgnoresSeqIdx(Attention):
    capabilities = replace(Attention.capabilities, packs=True)

    def mix(self, x, context, state):
        return super().mix(x, replace(context, seq_idx=None), state)


class IgnoresMaskOnVideos(Attention):
    capabilities = replace(Attention.capabilities, video_grids=True)

    def mix(self, x, context, state):
        return super().mix(x, replace(context, mask=None) if len(context.grid or ()) == 3 else context, state)


class DeclaresWrongCapabilities(Identity):
    capabilities = Capabilities(streams=True)


class LeaksWithinChunks(Identity):
    """From the second chunk on, a token receives the mean of its whole chunk."""

    def __init__(self, dim=512, causal=True, chunk_size=128):
        super().__init__(dim, causal)
        self.chunk_size = chunk_size

    def mix(self, x, context, state):
        first, *others = x.split(self.chunk_size, dim=1)
        return super().mix(torch.cat([first, *(chunk + chunk.mean(1, True) for chunk in others)], 1), context, state)


class LeaksAcrossOneBoundary(Identity):
    def mix(self, x, context, state):
        is_last_of_chunk = (torch.arange(x.shape[1]) == 511)[:, None]
        return super().mix(x + is_last_of_chunk * F.pad(x[:, 1:], (0, 0, 0, 1)), context, state)


class TruncatesCache(Attention):
    def mix(self, x, context, state):
        return super().mix(x, context, state and state | {key: state[key][:, :, -1024:] for key in ("keys", "values")})


class IgnoresLongMasks(Attention):
    def mix(self, x, context, state):
        return super().mix(x, replace(context, mask=None) if x.shape[1] > 256 else context, state)


class AliasesState(CNN):
    def mix(self, x, context, state):
        gain = torch.ones_like(x[:, :1]) if state is None else state["gain"]
        y, state = super().mix(x * gain, context, state)
        return y, state | {"gain": gain}


def test_length_option_detects_leak_beyond_default_length(monkeypatch):
    select_rules(monkeypatch, "causality")
    assert check_mixer(LeaksWithinChunks, causal=True, chunk_size=2048)
    with pytest.raises(ContractError, match="T=2100"):
        check_mixer(LeaksWithinChunks, causal=True, chunk_size=2048, length=2100)


@pytest.mark.parametrize(
    ("cls", "causal", "rule"),
    [
        (LeaksNextToken, True, "causality"),
        (LeaksOnGrids, True, "causality"),
        (DependsOnLength, True, "causality"),
        (LeaksWithinChunks, True, "causality"),
        (LeaksAcrossOneBoundary, True, "causality"),
        (TruncatesCache, True, "streaming"),
        (IgnoresLongMasks, False, "padding"),
        (AliasesState, True, "state isolation"),
        (IgnoresMaskOnGrids, False, "padding"),
        (HasZeroGradientWeights, True, "initial gradients"),
        (IgnoresMask, True, "padding"),
        (IgnoresMask, False, "padding"),
        (ZeroesLastTokenInState, True, "streaming"),
        (DetachesState, True, "streaming"),
        (ModifiesStateInPlace, True, "state isolation"),
        (MixesSamples, True, "batch independence"),
        (HasUnusedWeight, True, "initial gradients"),
        (HasDropout, True, "determinism"),
        (BranchesOnData, True, "torch.compile"),
        (IgnoresPrefix, False, "prefix receptive field"),
        (IgnoresSeqIdx, True, "packed sequences"),
        (IgnoresSeqIdx, False, "packed sequences"),
        (IgnoresMaskOnVideos, False, "video grids"),
        (DeclaresWrongCapabilities, True, "capabilities"),
    ],
)
def test_rule_detects_invalid_mixer(cls, causal, rule, monkeypatch):
    select_rules(monkeypatch, rule)
    (result,) = check.run_checks(cls, causal=causal)
    expected_pattern = "Unsupported|UserError" if cls is BranchesOnData else r"(?!\w+Error:)"
    assert result.failure and re.match(expected_pattern, result.failure)


def test_contract_error_lists_violated_rules_and_preserves_rng_state(monkeypatch):
    select_rules(monkeypatch, "causality", "streaming")
    before = torch.get_rng_state()
    with pytest.raises(ContractError, match=r"(?s)LeaksNextToken violates.*causality.*streaming"):
        check_mixer(LeaksNextToken, causal=True)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mixer": create_mixer("cnn", 8)}, "name or a Mixer subclass"),
        ({"mixer": "cnn", "device": "gpu"}, "device 'gpu'"),
        ({"mixer": "cnn", "kernel": 3}, "kernel_size"),
    ],
)
def test_check_rejects_invalid_arguments(arguments, message):
    with pytest.raises(UsageError, match=message):
        check_mixer(**arguments)
