"""The eager decoding loop, and the one that replays a CUDA graph."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from rwkv_cases import DIM, VOCAB_SIZE, assert_near, create_model, create_tokens, parametrize_versions
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tokenmixers import UsageError, create_mixer, list_mixers
from tokenmixers.integrations.rwkv import generation, inputs, sampling
from tokenmixers.integrations.rwkv.cuda_graph import is_capturable
from tokenmixers.integrations.rwkv.generation import TokenDecoder
from tokenmixers.integrations.rwkv.sampling import TokenSampler
from tokenmixers.mixers.base import Capabilities, Mixer

PROMPTS = [[1, 2, 3, 4, 5, 6, 7], [8], [9, 10, 11]]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class TwoTokenDelay(Mixer):
    """Returns part of its old state, unchanged, as another part of its new one."""

    capabilities = Capabilities(streams=True)

    def mix(self, x, context, state):
        state, outputs = state or [torch.zeros_like(x[:, 0])] * 2, []
        for token in x.unbind(1):
            outputs.append(state[1])
            state = [token, state[0]]
        return torch.stack(outputs, dim=1), state


def create_hybrid(mixer):
    model = create_model(4)
    model.stack.blocks[1].mixer = mixer
    return model


def create_generators(sampling_mode, device="cpu"):
    generators = [torch.Generator(device).manual_seed(seed) for seed in range(len(PROMPTS))]
    return {"greedy": None, "shared": generators[0], "separate": generators}[sampling_mode]


def choose_stop_tokens(model, **options):
    """Tokens at which the first and last rows stop, at different steps."""
    tokens = model.generate(PROMPTS, 8, **options)
    return {tokens[0][1], tokens[2][4]}


@pytest.fixture
def enable_graph_loop_on_cpu(monkeypatch):
    """A function that makes `generate` use the graph's loop and buffers, with each replay run as a plain call."""

    def enable_graph_loop():
        monkeypatch.setattr(generation, "run_and_capture", lambda step, device: step() or step)
        monkeypatch.setattr(sampling, "can_read_values", lambda x: False)
        monkeypatch.setattr(
            TokenDecoder, "decode", lambda self, state, *_: self.decode_with_graph(self.create_state_buffers(state))
        )

    return enable_graph_loop


def test_seeded_sampling_matches_multinomial_on_active_rows():
    model, sampler, generator = create_model(4), TokenSampler(1.0, top_p=0.9), create_generators("shared")
    stop_tokens, expected = set(range(0, VOCAB_SIZE, 5)), [[] for _ in PROMPTS]
    for _ in range(8):
        for prompt, row in zip(PROMPTS, expected, strict=True):
            if stop_tokens.isdisjoint(row):
                probabilities = sampler.compute_probabilities(model(torch.tensor([prompt + row]), last_only=True))
                row.append(int(torch.multinomial(probabilities[0], 1, generator=generator)))
    assert len(set(map(len, expected))) > 1
    assert (
        model.generate(PROMPTS, 8, top_p=0.9, generator=create_generators("shared"), stop_tokens=stop_tokens)
        == expected
    )


@pytest.mark.parametrize("name", ["attention", "mlp"])
@torch.no_grad()
def test_stop_tokens_preserve_states_with_growing_cache(name):
    model = create_hybrid(create_mixer(name, dim=DIM))
    tokens, state = model.generate(PROMPTS, 7, stop_tokens=(stops := choose_stop_tokens(model)), return_state=True)
    assert len(set(map(len, tokens))) > 1
    assert tokens == model.generate(PROMPTS, 7, stop_tokens=stops)
    continuation = create_tokens(3, 2)
    for prompt, new, suffix, logits in zip(
        PROMPTS, tokens, continuation, model.stream(continuation, state)[0], strict=True
    ):
        assert_near(logits, model(torch.tensor([prompt + new + suffix.tolist()]))[0, -2:])


@pytest.mark.parametrize(
    ("sampling_mode", "has_stop_tokens"), [("greedy", True), ("shared", True), ("separate", True), ("shared", False)]
)
def test_graph_loop_matches_eager_loop(sampling_mode, has_stop_tokens, enable_graph_loop_on_cpu):
    model = create_model(7)
    options = {} if sampling_mode == "greedy" else {"top_p": 0.9, "top_k": 20 if sampling_mode == "shared" else None}
    stops = choose_stop_tokens(model, generator=create_generators(sampling_mode), **options) if has_stop_tokens else ()

    def generate_tokens():
        return model.generate(
            PROMPTS, 20, generator=create_generators(sampling_mode), stop_tokens=stops, return_state=True, **options
        )

    expected_tokens, expected_state = generate_tokens()
    enable_graph_loop_on_cpu()
    tokens, state = generate_tokens()
    assert tokens == expected_tokens
    assert_near(state, expected_state)


def test_graph_loop_preserves_initial_state_and_handles_aliased_states(enable_graph_loop_on_cpu):
    model = create_hybrid(TwoTokenDelay(DIM))
    state = model.read(create_tokens(2, 3))
    expected = model.generate([[], []], 10, state=state, return_state=True)
    enable_graph_loop_on_cpu()
    for _ in range(2):
        assert_near(model.generate([[], []], 10, state=state, return_state=True), expected)


@torch.no_grad()
def test_graph_loop_rejects_non_finite_logits_only_before_stop_token(enable_graph_loop_on_cpu):
    model = create_model(4)
    (expected,) = model.generate([[1]], 2)
    model.emb.weight[expected[1]] = math.nan
    enable_graph_loop_on_cpu()
    assert model.generate([[1]], 20, stop_tokens=expected[1]) == [expected]
    with pytest.raises(UsageError, match="not finite"):
        model.generate([[1]], 20, top_k=1)


def test_hooks_and_third_party_modules_disable_graph_capture():
    assert is_capturable(nn.ModuleList([create_model(7), *(create_mixer(name, dim=16) for name in list_mixers())]))
    assert not is_capturable(create_hybrid(TwoTokenDelay(DIM)))
    model = create_model(4)
    with model.head.register_forward_hook(lambda *_: None):
        assert not is_capturable(model)
    model.head.forward = model.head.forward
    assert not is_capturable(model)
    with pytest.raises(UsageError, match="needs a model on a CUDA device"):
        model.generate(PROMPTS, 1, cuda_graph=True)


def test_worker_thread_and_dispatch_mode_disable_graph_capture():
    model = create_model(4)
    assert is_capturable(model)
    with ThreadPoolExecutor(1) as executor:
        assert not executor.submit(is_capturable, model).result()
    with FlopCounterMode(display=False):
        assert not is_capturable(nn.Identity())


@pytest.mark.parametrize("token", [-1, VOCAB_SIZE])
def test_device_side_check_rejects_out_of_range_id(token, monkeypatch):
    monkeypatch.setattr(inputs, "can_read_values", lambda x: False)
    model, tokens = create_model(4), torch.tensor([[0, VOCAB_SIZE - 1, token]])
    assert model(tokens, tokens != token).isfinite().all()
    with pytest.raises(RuntimeError, match="outside the model's vocabulary"):
        model(tokens)


@needs_cuda
def test_out_of_range_id_raises_device_side_assertion_on_cuda():
    """In a subprocess, because the assertion makes the CUDA context unusable."""
    program = (
        "import torch; from tokenmixers.integrations.rwkv import create_rwkv;"
        "model = create_rwkv(4, vocab_size=8, dim=64, depth=1, device='cuda');"
        "print(model(torch.tensor([[-1]], device='cuda')).tolist())"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode and "outside the model's vocabulary" in result.stdout + result.stderr


@needs_cuda
@parametrize_versions
def test_cuda_graph_matches_cpu_tokens_and_state(version):
    model, sampling_modes, results = create_model(version), ("greedy", "shared", "separate"), []
    stop_tokens = choose_stop_tokens(model)
    for device in ("cpu", "cuda"):
        options = {"stop_tokens": stop_tokens, "return_state": True, "cuda_graph": device == "cuda"}
        model.to(device)
        results.append(
            [
                model.generate(PROMPTS, 20, generator=create_generators(sampling_mode), **options)
                for sampling_mode in sampling_modes
            ]
        )
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4, check_device=False)


@needs_cuda
@pytest.mark.parametrize("sampling_mode", ["shared", "separate"])
@pytest.mark.parametrize("uses_autocast", [False, True])
def test_cuda_generator_matches_with_and_without_graph(sampling_mode, uses_autocast):
    model = create_model(4).cuda()

    def generate_tokens(**options):
        with torch.autocast("cuda", torch.bfloat16, enabled=uses_autocast):
            return model.generate(PROMPTS, 40, top_p=0.9, generator=create_generators(sampling_mode, "cuda"), **options)

    expected = generate_tokens(cuda_graph=False)
    assert generate_tokens(cuda_graph=True) == expected
    stop_token = expected[0][20]
    stopped = [row[: row.index(stop_token) + 1] if stop_token in row else row for row in expected]
    assert (
        generate_tokens(stop_tokens=stop_token, cuda_graph=True)
        == stopped
        == generate_tokens(stop_tokens=stop_token, cuda_graph=False)
    )


@needs_cuda
def test_attention_generates_on_cuda_without_graph():
    model = create_hybrid(create_mixer("attention", dim=DIM))
    options = {"stop_tokens": choose_stop_tokens(model), "return_state": True}
    expected = model.generate(PROMPTS, 12, **options)
    actual = model.cuda().generate(PROMPTS, 12, **options)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, check_device=False)
    with pytest.raises(UsageError, match="fixed size"):
        model.generate(PROMPTS, 12, cuda_graph=True)
