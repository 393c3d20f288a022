"""The traced one-token program against the layers that it is traced from."""

import copy
import math
import weakref
from unittest import mock

import pytest
import torch
from rwkv_cases import DIM, assert_near, create_model, parametrize_versions
from torch import nn
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_map

from tokenmixers import UsageError, create_mixer
from tokenmixers.integrations.rwkv import decode_step
from tokenmixers.integrations.rwkv.decode_step import stream_stack
from tokenmixers.ops.cpu import launch
from tokenmixers.ops.decode.program import Program
from tokenmixers.ops.decode.tracing import UnsupportedOpError, trace_program

UNREGISTERED_WEIGHT = torch.ones(4)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def create_step_inputs(stack, batch_size=2):
    return torch.randn(batch_size, 1, stack.dim), stack.stream(torch.randn(batch_size, 3, stack.dim))[1]


def stream_with_program(stack, x, state):
    with mock.patch.object(Program, "run", autospec=True, side_effect=Program.run) as run:
        result = stream_stack(stack, x, state, None)
    run.assert_called_once()
    return result


@parametrize_versions
@pytest.mark.parametrize(("dim", "head_size", "batch_size"), [(96, 32, 1), (75, 25, 5)])
def test_program_matches_stack_with_any_thread_count(version, dim, head_size, batch_size, two_threads, monkeypatch):
    stack = create_model(version, dim=dim, **{} if version == 4 else {"head_size": head_size}).stack
    x, state = create_step_inputs(stack, batch_size)
    before, expected, single = copy.deepcopy((x, state)), stack.stream(x, state), stream_with_program(stack, x, state)
    assert_near(single, expected)
    monkeypatch.setattr(launch, "_MIN_WORK_PER_THREAD", 1)
    assert_near(stream_with_program(copy.deepcopy(stack), x, state), single, 0)  # A copy has a new thread schedule.
    assert_near((x, state), before, 0)


@parametrize_versions
def test_program_matches_stack_with_extreme_decays_and_keys(version):
    stack = create_model(version).stack
    first, second = (block.mixer for block in stack.blocks[:2])
    (first.w0 if version == 7 else first.time_decay).copy_(torch.linspace(-80, 80, DIM))
    first.key.weight.mul_(300 if version == 4 else 1)
    second.key.weight.zero_()
    x, state = create_step_inputs(stack)
    torch.testing.assert_close(stream_with_program(stack, x, state), stack.stream(x, state), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("version", [4, 7])
def test_nan_propagates_only_within_its_sample(version):
    stack = create_model(version).stack
    x, state = create_step_inputs(stack)
    expected = stream_with_program(stack, x, state)[0]
    state[-1][1]["last"][0, 0, 0] = math.nan
    y = stream_with_program(stack, x, state)[0]
    assert y[0].isnan().all()
    assert torch.equal(y[1], expected[1])


class Doubler(nn.Module):
    def forward(self, x):
        return 2 * x


def transpose_weight(layer):
    layer.weight.data = layer.weight.data.T


def replace_weight_with_attribute(layer):
    del layer.weight
    layer.weight = torch.randn(DIM, DIM) / 10


CHANGES = {
    "values": lambda block: block.mixer.w0.data.add_(1),
    "memory": lambda block: setattr(block.mixer.k_a, "data", torch.rand(DIM)),
    "parameter": lambda block: setattr(block.norm1, "bias", nn.Parameter(torch.rand(DIM))),
    "no bias": lambda block: setattr(block.norm1, "bias", None),
    "bias": lambda block: setattr(block.mixer.key, "bias", nn.Parameter(torch.rand(DIM))),
    "strided bias": lambda block: setattr(block.mixer.key, "bias", nn.Parameter(torch.rand(DIM, 2)[:, 0])),
    "strides": lambda block: transpose_weight(block.mixer.key),
    "attribute": lambda block: replace_weight_with_attribute(block.mixer.key),
    "eps": lambda block: setattr(block.norm2, "eps", 1.0),
    "norm groups": lambda block: setattr(block.mixer.ln_x, "num_groups", 1),
    "double removal": lambda block: setattr(block.mixer, "double_removal", True),
    "dropout": lambda block: setattr(block.dropout.train(), "p", 1.0),
    "hook": lambda block: block.mixer.key.register_forward_hook(lambda module, args, y: 2 * y),
    "pre-hook": lambda block: block.norm2.register_forward_pre_hook(lambda module, args: -args[0]),
    "wrapper": lambda block: setattr(block.mixer, "key", nn.Sequential(block.mixer.key, Doubler())),
    "parametrisation": lambda block: parametrize.register_parametrization(block.mixer.key, "weight", Doubler()),
    "forward": lambda block: setattr(block.mixer.key, "forward", torch.neg),
    "mixer": lambda block: setattr(block, "mixer", create_mixer("finch", dim=DIM, head_size=32)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_step_reflects_model_change(change):
    stack = create_model(7, depth=2).stack
    x, state = create_step_inputs(stack)
    before = stream_with_program(stack, x, state)[0]
    CHANGES[change](stack.blocks[1])
    after = stream_stack(stack, x, state, None)
    assert_near(after, stack.stream(x, state))
    assert (after[0] - before).abs().max() > 1e-3


def test_one_trace_serves_all_batch_sizes_and_weight_values():
    stack = create_model(6).stack
    with mock.patch.object(decode_step, "trace_program", wraps=trace_program) as trace:
        for batch_size in (3, 1, 16):
            stack.blocks[0].mixer.time_decay.add_(0.5)
            x, state = create_step_inputs(stack, batch_size)
            assert_near(stream_with_program(stack, x, state), stack.stream(x, state))
    trace.assert_called_once()


def test_cached_program_does_not_keep_weights_alive():
    stack = create_model(7).stack
    stream_with_program(stack, *create_step_inputs(stack))
    storage = weakref.ref(stack.blocks[0].mixer.w1.untyped_storage())
    stack.half()
    assert storage() is None


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda x: x.sin(), "sin.* has no instruction"),
        (lambda x: x.add(x, alpha=2), "add.* has no instruction"),
        (lambda x: x.clamp(0, 1), "clamp.* has no instruction"),
        (lambda x: x.clamp(max=1), "clamp.* has no instruction"),
        (lambda x: x * x.sum(-1, keepdim=True).item(), "has no instruction"),
        (lambda x: x.exp().mul_(2), "modifies an argument"),
        (lambda x: x * UNREGISTERED_WEIGHT, "not an input"),
        (lambda x: x[:, ::2].exp(), "strides"),
        (lambda x: x, "new storage"),
        (lambda x: x.exp()[:, :2], "new storage"),
    ],
)
def test_tracer_rejects_unsupported_step(step, cause):
    with pytest.raises(UnsupportedOpError, match=cause):
        trace_program(lambda x: [step(x)], [torch.randn(2, 4)], [])


def test_step_rejects_bidirectional_layer():
    stack = create_model(4).stack
    x, state = create_step_inputs(stack)
    stack.blocks[1].mixer = create_mixer("rwkv4", dim=DIM, causal=False)
    with pytest.raises(UsageError, match="Only a causal mixer"):
        stream_stack(stack, x, state, None)


def test_strided_state_autograd_autocast_and_global_hooks_bypass_program():
    stack = create_model(6).stack
    x, state = create_step_inputs(stack)
    expected = stream_with_program(stack, x, state)
    assert_near(stream_stack(stack, x, tree_map(lambda leaf: leaf.mT.contiguous().mT, state), None), expected)
    with torch.enable_grad():
        assert stream_stack(stack, x, state, None)[0].requires_grad
    with torch.autocast("cpu"):
        assert_near(stream_stack(stack, x, state, None), stack.stream(x, state), 0)
    called_modules = []
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: called_modules.append(module)):
        stream_stack(stack, x, state, None)
    assert stack.blocks[0].norm1 in called_modules


def test_channel_mix_does_not_overwrite_hooked_keys():
    layer, hook_outputs = create_model(4).stack.blocks[0].channel_mix, []
    expected = layer(x := torch.randn(1, 3, DIM))
    layer.key.register_forward_hook(lambda module, args, y: hook_outputs.append(y))
    assert torch.equal(layer(x), expected)
    assert hook_outputs[0].min() < 0
