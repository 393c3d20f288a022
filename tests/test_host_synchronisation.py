"""Forward passes, streaming and training steps never synchronise the host, and can be captured in a CUDA graph.

Each case runs on the meta device, where reading a value raises, and on CUDA where there is one.
"""

import copy
import warnings
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tokenmixers import create_mixer, create_stack, list_mixers, swap_mixers
from tokenmixers.experiments.atem.batches import STAGES, CropSampler
from tokenmixers.experiments.atem.clips import Clip
from tokenmixers.experiments.atem.stages import compute_entropy_loss, compute_joint_loss
from tokenmixers.experiments.recipe import Recipe
from tokenmixers.experiments.tasks.coinflip.methods import Thinking
from tokenmixers.experiments.tasks.coinflip.problems import EOS
from tokenmixers.experiments.tasks.groups.curriculum import Curriculum
from tokenmixers.experiments.tasks.model import TokenModel
from tokenmixers.experiments.training import create_accelerator, train
from tokenmixers.integrations.rwkv import create_rwkv
from tokenmixers.integrations.thinking import ThinkingStates
from tokenmixers.integrations.vct import VCTConfig, VideoModel
from tokenmixers.mixers import get_mixer_class
from tokenmixers.optim import Muon
from tokenmixers.utils.devices import CUDA_READ_INTERVAL
from tokenmixers.utils.torch_private import TorchDispatchMode, tree_leaves, tree_map

BATCH_SIZE, LENGTH, DIM, VOCAB_SIZE = 2, 12, 64, 32
pytestmark = pytest.mark.filterwarnings("error:.*during the capture of a CUDA graph")
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
on_cuda = pytest.mark.parametrize("device", [pytest.param("cuda", marks=requires_cuda)])
for_each_device = pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=requires_cuda)])


class RejectHostTensors(TorchDispatchMode):
    """Raises on an op that would copy a tensor from the host to the device."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        reads_host = any(isinstance(x, torch.Tensor) and x.is_cpu and x.dim() for x in tree_leaves((args, kwargs)))
        assert not (reads_host and any(getattr(x, "is_meta", False) for x in tree_leaves(result))), function
        return result


@contextmanager
def reject_cuda_synchronization():
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that the debug mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capture_graph(function):
    """Warms `function` up with one call, and returns its graph and its output tensors."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        outputs = function()
    return graph, outputs


def assert_capturable(function, create_inputs, device, is_eager_call_synchronous=False):
    """On CUDA, also replays `function(*create_inputs())` on new inputs, and compares that with an eager call."""
    inputs = tree_map(lambda x: x.to(device), create_inputs())
    function(*inputs)
    if device == "meta":
        with RejectHostTensors():
            assert all(x.is_meta for x in tree_leaves(function(*inputs)) if x is not None)
        return
    if not is_eager_call_synchronous:
        with reject_cuda_synchronization():
            function(*inputs)
    graph, actual = capture_graph(partial(function, *inputs))
    tree_map(torch.Tensor.copy_, inputs, create_inputs())
    graph.replay()
    assert_close(actual, function(*inputs), atol=1e-4, rtol=1e-4)  # Atomic sums have no fixed order.


@torch.no_grad()
def perturb_weights(model):
    """Several output projections start at zero, and would hide the layers before them."""
    for parameter in model.parameters():
        parameter.add_(0.05 * torch.randn_like(parameter))
    return model


def compute_gradients(model, output, *inputs):
    leaves = [x for x in (*inputs, *model.parameters()) if x.requires_grad]
    return output.detach(), torch.autograd.grad(output.square().mean(), leaves, materialize_grads=True)


def run_all_passes(model, can_stream, x, mask=None):
    """Forward and backward, a forward pass with no gradient, and streaming of a chunk and then of one token."""
    x = x.detach().requires_grad_(x.is_floating_point())
    results = [compute_gradients(model, model(x, mask), x)]
    with torch.no_grad():
        results.append(model(x, mask))
        state = None
        for positions in (slice(-1), slice(-1, None)) if can_stream else ():
            y, state = model.stream(x[:, positions], state, None if mask is None else mask[:, positions])
            results.append((y, state))
    return results


def create_activations(is_masked=False):
    return [torch.randn(BATCH_SIZE, LENGTH, DIM), *create_masks(is_masked)]


def create_token_ids(is_masked=False):
    return [torch.randint(VOCAB_SIZE, (BATCH_SIZE, LENGTH)), *create_masks(is_masked)]


def create_masks(is_masked):
    return [torch.rand(BATCH_SIZE, LENGTH) < 0.7] if is_masked else []


@for_each_device
@pytest.mark.parametrize("mode", ["causal", "causal-masked", "bidirectional-masked"])
@pytest.mark.parametrize("name", list_mixers())
def test_mixer_is_capturable(name, mode, device):
    capabilities, causal = get_mixer_class(name).capabilities, mode.startswith("causal")
    if not (capabilities.causal if causal else capabilities.bidirectional):
        pytest.skip(f"{name} has no {mode} mode")
    mixer = perturb_weights(create_mixer(name, dim=DIM, causal=causal)).to(device)
    run_mixer = partial(run_all_passes, mixer, causal and capabilities.streams)
    assert_capturable(run_mixer, partial(create_activations, mode.endswith("masked")), device)


@for_each_device
def test_stack_is_capturable(device):
    stack = perturb_weights(create_stack(["goose", "attention", "goose"], DIM, channel_mix="swiglu")).to(device)
    assert_capturable(partial(run_all_passes, stack, True), partial(create_activations, True), device)


@for_each_device
@pytest.mark.parametrize(("version", "is_masked"), [(6, True), (7, False)])
def test_language_model_is_capturable(version, is_masked, device):
    model = perturb_weights(create_rwkv(version, vocab_size=VOCAB_SIZE, dim=DIM, depth=2)).to(device)
    assert_capturable(partial(run_all_passes, model, True), partial(create_token_ids, is_masked), device)


@for_each_device
@pytest.mark.parametrize(("name", "mixer"), [("test_vit", "finch"), ("test_convnext", "attention")])
def test_swapped_timm_model_is_capturable(name, mixer, device):
    model = swap_mixers(timm.create_model(name), mixer).to(device)
    assert_capturable(lambda x: compute_gradients(model, model(x)), lambda: [torch.randn(2, 3, 160, 160)], device)


@for_each_device
def test_thinking_states_loss_is_capturable(device):
    backbone = TokenModel(create_stack("attention", DIM, 2), EOS + 1, EOS + 1)
    method = perturb_weights(Thinking(backbone, 3, 1, None, 1)).to(device)

    def create_batch():
        tokens, targets = torch.randint(EOS + 1, (2, BATCH_SIZE, LENGTH))
        thoughts = F.pad(torch.randint(EOS + 1, (BATCH_SIZE, LENGTH // 3, 1)), (0, 1), value=EOS)
        return [{"tokens": tokens, "targets": targets, "thoughts": thoughts}]

    assert_capturable(lambda batch: compute_gradients(method, method(batch)), create_batch, device)


@for_each_device
def test_thinking_states_stream_is_capturable(device):
    model = perturb_weights(ThinkingStates(create_stack("gla", DIM, 2), 5, 0, 3, max_thought=3)).to(device)

    @torch.no_grad()
    def run_model(x, mask):
        first = model.stream(x[:, :7], None, mask[:, :7])
        model.stream(x[:, 7:8], first.cache, mask[:, 7:8])  # During capture, `prefill` runs one token at a time.
        second = model.prefill(x[:, 7:], first.cache, mask[:, 7:])
        return first.y, first.thoughts, second.y, second.counts, second.cache

    assert_capturable(run_model, partial(create_activations, True), device, is_eager_call_synchronous=True)


@for_each_device
def test_video_model_is_capturable(device):
    model = perturb_weights(VideoModel(VCTConfig.preset("small", "attention"))).to(device)

    def run_model(frames):
        result = model(frames)
        return result["x_hat"].detach(), compute_gradients(model, result["likelihoods"]["y"])

    assert_capturable(run_model, lambda: [torch.rand(3, 3, 16, 20)], device)


@for_each_device
@pytest.mark.parametrize(("stage", "compute_loss"), [("entropy", compute_entropy_loss), ("joint", compute_joint_loss)])
def test_video_loss_is_capturable(stage, compute_loss, device):
    config = VCTConfig.preset("small", "attention")
    if stage == "joint":
        pytest.importorskip("compressai")
        config = replace(config, transform="learned")
    model = perturb_weights(VideoModel(config)).to(device)
    frames = torch.randint(96, 160, (3, 40, 40, 3), dtype=torch.uint8)
    sampler = CropSampler([Clip("noise", 3, 40, 40, lambda: iter(frames))], model.config, 2, steps=2, augment=False)
    batches = ([sampler.get_batch(0, STAGES.index(stage), step)] for step in range(2))
    assert_capturable(lambda batch: compute_gradients(model, compute_loss(model, batch)), batches.__next__, device)


def test_curriculum_state_stays_on_cpu_and_round_trips():
    curriculum, restored = Curriculum(2, 20).to("meta"), Curriculum(5, 20)
    assert curriculum.should_continue(0, 100, validate=None)
    assert list(curriculum.state_dict()) == ["length", "steps_taken", "best", "waited", "mastered"]
    restored.load_state_dict(curriculum.state_dict())
    assert (int(restored.length), int(restored.steps_taken)) == (2, 1)
    with pytest.raises(RuntimeError, match="Missing key"):
        restored.load_state_dict({})


def create_perceptron():
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 8))


def compute_mse_loss(model, x):
    return F.mse_loss(model(x), x)


@on_cuda
def test_muon_graph_replay_matches_eager_with_changing_learning_rate(device):
    eager_model, x = create_perceptron().to(device), torch.randn(32, 8, device=device)
    graph_model, learning_rate = copy.deepcopy(eager_model), torch.tensor(0.01, device=device)

    def run_step(model, optimizer):
        optimizer.zero_grad()
        compute_mse_loss(model, x).backward()
        optimizer.step()

    eager_optimizer = Muon(eager_model, 0.01, weight_decay=0.1)
    graph, _ = capture_graph(partial(run_step, graph_model, Muon(graph_model, learning_rate, weight_decay=0.1)))
    run_step(eager_model, eager_optimizer)
    for rate in (0.02, 0.005):
        learning_rate.fill_(rate)
        graph.replay()
        for group in eager_optimizer.param_groups:
            group["lr"] = rate
        run_step(eager_model, eager_optimizer)
    assert_close(graph_model.state_dict(), eager_model.state_dict())


@on_cuda
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_training_loop_synchronizes_only_to_read_losses(precision, optimizer, device):
    model, accelerator, steps = (
        create_perceptron(),
        create_accelerator(device, precision),
        2 * CUDA_READ_INTERVAL,
    )
    batch, synchronizing_steps = torch.randn(32, 8), []

    def record_synchronization(step_count):
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            synchronizing_steps.append(step_count)
        caught.clear()

    model.to(device)
    with reject_cuda_synchronization(), warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        recipe = Recipe(steps, 0.01, optimizer)
        result = train(model, lambda _: batch, compute_mse_loss, recipe, accelerator, on_step=record_synchronization)
    assert synchronizing_steps == [steps // 2, steps]
    assert result.loss_curve[-1] < result.loss_curve[0] / 2 and result.seconds > 0
