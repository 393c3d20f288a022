"""Streaming, masks, gradients and generation."""

import math

import pytest
import torch
from rwkv_cases import (
    VOCAB_SIZE,
    assert_near,
    create_model,
    create_tokens,
    create_weights,
    parametrize_versions,
    stream_token_by_token,
)

from tokenmixers import UsageError
from tokenmixers.integrations.rwkv import load_rwkv, prompts
from tokenmixers.integrations.rwkv.sampling import TokenSampler

PROMPTS = [[1, 2, 3, 4, 5, 6, 7], [8], [9, 10, 11]]


@parametrize_versions
def test_stream_matches_forward_logits_and_gradients(version):
    model, tokens = create_model(version), create_tokens(2, 12)
    full, state, chunks = model(tokens), None, []
    for chunk in tokens.split([5, 1, 6], dim=1):
        logits, state = model.stream(chunk, state)
        chunks.append(logits)
    expected, actual = (
        torch.autograd.grad(x.square().mean(), list(model.parameters())) for x in (full, torch.cat(chunks, 1))
    )
    assert_near(torch.cat(chunks, 1), full)
    assert_near(actual, expected, 1e-6)
    assert all(gradient.abs().max() > 1e-5 for gradient in expected)


@parametrize_versions
@torch.no_grad()
def test_left_and_right_padding_do_not_affect_logits(version):
    model, text = create_model(version), create_tokens(1, 6)
    single, padding = model(text)[0], torch.full((3,), -100)
    tokens = torch.stack([torch.cat([padding, text[0, :5]]), torch.cat([text[0, :5], padding])])
    mask = tokens >= 0
    logits, state = model.stream(tokens, mask=mask)
    assert_near(logits[mask], single[:5].repeat(2, 1))
    assert not logits[~mask].any()
    assert_near(model(tokens, mask, last_only=True), single[4].expand(2, -1))
    next_logits, _ = model.stream(text[:, 5:].expand(2, 1), state, torch.tensor([[True], [False]]), last_only=True)
    assert_near(next_logits, single[[5, 4]])


@parametrize_versions
@torch.no_grad()
def test_bfloat16_logits_approximate_float32(version):
    weights, tokens = {name: x.bfloat16() for name, x in create_weights(version).items()}, create_tokens(1, 6)
    logits, _ = stream_token_by_token(load_rwkv(weights, dtype=torch.bfloat16), tokens)
    assert logits.dtype == torch.bfloat16
    assert_near(logits.float(), load_rwkv(weights)(tokens), 0.1)


@pytest.mark.parametrize("version", [4, 7])
@torch.no_grad()
def test_state_remains_valid_after_dtype_change(version):
    model, tokens = create_model(version), create_tokens(2, 6)
    expected, state = model(tokens), model.read(tokens[:, :3])
    model.half()
    assert_near(model.stream(tokens[:, 3:], state)[0].float(), expected[:, 3:], 0.01)
    assert model.generate([[], []], 1, state=state) == model.head(state["hidden"].half()).argmax(1, True).tolist()


def test_generate_broadcasts_single_row_state():
    model, prefix = create_model(7), [20, 21, 22]
    expected = model.generate([prefix + prompt for prompt in [*PROMPTS, []]], 5)
    assert model.generate([*PROMPTS, []], 5, state=model.read(torch.tensor([prefix]))) == expected


def test_batched_generation_matches_single_prompts(monkeypatch):
    model = create_model(6)
    expected = [model.generate([prompt], 8)[0] for prompt in PROMPTS]
    monkeypatch.setattr(prompts, "PROMPT_CHUNK_LENGTH", 3)
    assert model.generate(PROMPTS, 8) == expected
    padded = torch.tensor([[-1] * (7 - len(prompt)) + prompt for prompt in PROMPTS])
    assert model.generate(padded, 8, mask=padded >= 0) == expected
    for prompt, new in zip(PROMPTS, expected, strict=True):
        assert model(torch.tensor([prompt + new]))[0, len(prompt) - 1 : -1].argmax(1).tolist() == new


def test_stop_tokens_end_rows_independently_and_preserve_states():
    model = create_model(7)
    unstopped = model.generate(PROMPTS, 8)
    stops = {unstopped[0][1], unstopped[2][4]}
    tokens, state = model.generate(PROMPTS, 6, stop_tokens=stops, return_state=True)
    assert tokens == [row[: next((i + 1 for i in range(6) if row[i] in stops), 6)] for row in unstopped]
    assert len(set(map(len, tokens))) > 1
    continuation = model.generate([[], [], []], 2, state=state)
    assert continuation == [
        row[len(generated) : len(generated) + 2] for row, generated in zip(unstopped, tokens, strict=True)
    ]
    model.stream(create_tokens(3, 2), state)[0].sum().backward()
    assert model.emb.weight.grad.any()


def test_per_prompt_generators_match_single_prompt_sampling():
    def create_generator(seed):
        return torch.Generator().manual_seed(seed)

    model = create_model(4)
    batched = model.generate(PROMPTS, 8, top_p=0.9, generator=[create_generator(seed) for seed in range(3)])
    assert batched == [
        model.generate([p], 8, top_p=0.9, generator=create_generator(n))[0] for n, p in enumerate(PROMPTS)
    ]
    assert batched != model.generate(PROMPTS, 8) == model.generate(PROMPTS, 8, top_k=1)
    assert model.generate(PROMPTS, 0) == [[], [], []]


@pytest.mark.parametrize(
    ("sampler", "weights"),
    [
        (TokenSampler(1), [1, 4, 2, 3]),
        (TokenSampler(0.5), [1, 16, 4, 9]),
        (TokenSampler(1e-50), [0, 1, 0, 0]),
        (TokenSampler(1, top_k=3), [0, 4, 2, 3]),
        (TokenSampler(1, top_k=99, top_p=1), [1, 4, 2, 3]),
        (TokenSampler(1, top_p=0.01), [0, 1, 0, 0]),
        (TokenSampler(1, top_p=0.69), [0, 4, 0, 3]),
        (TokenSampler(1, top_p=0.71), [0, 4, 2, 3]),
        (TokenSampler(1, top_k=3, top_p=0.71), [0, 4, 0, 3]),
    ],
)
def test_sampler_applies_temperature_top_k_and_top_p(sampler, weights):
    expected = torch.tensor([weights]) / sum(weights)
    assert_near(sampler.compute_probabilities(torch.tensor([[1.0, 4, 2, 3]]).log()), expected)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m: m(torch.ones(1, 3)), "integer tensor"),
        (lambda m: m(torch.tensor([1, 2])), r"shape \(B, T\)"),
        (lambda m: m(torch.tensor([[VOCAB_SIZE]])), "50 is out of range"),
        (lambda m: m(torch.tensor([[-1]])), "-1 is out of range"),
        (lambda m: m(create_tokens(1, 3), torch.ones(1, 3)), "mask must be a bool"),
        (lambda m: m.stream(create_tokens(1, 1), m.stream(create_tokens(1, 1))), "second result of stream"),
        (lambda m: m.stream(create_tokens(2, 1), m.read(create_tokens(1, 1))), "batch of 1"),
        (lambda m: m.stream(create_tokens(1, 1), create_model(4, depth=2).read(create_tokens(1, 1))), "3 blocks"),
        (lambda m: m.stream(create_tokens(1, 1), create_model(7).read(create_tokens(1, 1))), "state must be"),
        (lambda m: m.generate("Hello", 1), "batch of token ids"),
        (lambda m: m.generate([1, 2], 1), r"prompts\[0\] must be a sequence"),
        (lambda m: m.generate([[1], []], 1), r"prompts\[1\] is empty"),
        (lambda m: m.generate([[1.5]], 1), "integer token ids"),
        (lambda m: m.generate([[1]], -1), "max_new_tokens"),
        (lambda m: m.generate([[1]], 1, stop_tokens=VOCAB_SIZE), "stop_tokens.*out of range"),
        (lambda m: m.generate([[1]], 1, temperature=math.nan), "temperature"),
        (lambda m: m.generate([[1]], 1, top_p=0), "top_p"),
        (lambda m: m.generate([[1]], 1, generator=5), "torch.Generator"),
        (lambda m: (m.head.weight.fill_(math.nan), m.generate([[1]], 1)), "not finite"),
    ],
)
@torch.no_grad()
def test_model_rejects_invalid_input(call, cause):
    with pytest.raises(UsageError, match=cause):
        call(create_model(4))
