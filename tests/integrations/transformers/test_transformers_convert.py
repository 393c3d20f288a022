import copy
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers_cases import VOCABULARY_SIZE, assert_close, create_model, create_token_ids

from tokenmixers import Mixer, UsageError, convert_mixers, list_mixers, register_mixer
from tokenmixers.integrations.transformers import plan_swap
from tokenmixers.integrations.transformers.adapter import find_adapters
from tokenmixers.integrations.transformers.convert.activations import record_activations, replay_activations
from tokenmixers.integrations.transformers.convert.objective import LogitObjective
from tokenmixers.integrations.transformers.convert.tokens import cycle_sequences, split_sequences
from tokenmixers.integrations.transformers.families import FAMILIES

FEW_STEPS = {"site_steps": 2, "model_steps": 2}
UNTRAINED = {"site_steps": 0, "model_steps": 0}


def create_data(model_type, count=8):
    if FAMILIES[model_type].is_vision:
        return torch.randn(count, 3, 1, 1) + torch.randn(count, 3, 16, 16)
    return create_token_ids(count, 16)


@torch.no_grad()
def compute_divergence(model, original, token_ids):
    actual, expected = (torch.distributions.Categorical(logits=m(token_ids).logits) for m in (model, original))
    return torch.distributions.kl_divergence(expected, actual).mean().item()


@torch.no_grad()
def compute_hidden_error(model, original, batch):
    actual, expected = (m.base_model(batch).last_hidden_state for m in (model, original))
    return (actual - expected).square().mean().item()


def get_swapped_depths(model):
    return [adapter.site.depth for adapter in find_adapters(model).values()]


def has_equal_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def test_each_stage_reduces_held_out_divergence():
    model, (train_ids, test_ids) = create_model(), create_token_ids(144, 16).split(128)
    divergences = []
    for site_steps, model_steps in ((0, 0), (0, 12), (24, 0), (24, 12)):
        torch.manual_seed(0)
        steps = {"site_steps": site_steps, "model_steps": model_steps}
        converted = convert_mixers(model, "goose", train_ids, depths=[1], batch_size=8, **steps)
        divergences.append(compute_divergence(converted, model, test_ids))
    assert divergences[3] < divergences[2] < divergences[1] < divergences[0]


def test_conversion_changes_only_mixers_and_reloads(tmp_path):
    model, token_ids = create_model("gpt2").train(), create_token_ids(8, 16)
    model.transformer.wpe.requires_grad_(False)
    model.gradient_checkpointing_enable()
    before, config = copy.deepcopy(model.state_dict()), model.config.to_dict()
    converted = convert_mixers(model, "goose", token_ids, depths=[0, 2], **FEW_STEPS)

    assert has_equal_weights(model.state_dict(), before)
    assert model.config.to_dict() == config
    assert get_swapped_depths(converted) == [0, 2]
    kept = {name: tensor for name, tensor in converted.state_dict().items() if ".mixer." not in name}
    assert has_equal_weights(kept, {name: before[name] for name in kept})
    assert not {p.data_ptr() for p in model.parameters()} & {p.data_ptr() for p in converted.parameters()}
    assert all(module.training for module in (*model.modules(), *converted.modules()))
    assert all(p.requires_grad != ("wpe" in name) for name, p in converted.named_parameters())
    assert all(p.grad is None for p in (*model.parameters(), *converted.parameters()))
    converted.save_pretrained(tmp_path)
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(reloaded(token_ids).logits, converted.eval()(token_ids).logits)


@pytest.mark.parametrize(
    ("model_type", "mixer", "overrides"),
    [
        ("llama", "attention", {}),
        ("llama", "attention:num_kv_heads=2", {"attention_bias": True}),
        ("phi3", "attention", {"sliding_window": None}),
        ("gpt2", "attention", {}),
        ("gpt_bigcode", "attention:num_kv_heads=1", {}),
        ("gpt_neox", "attention", {"rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 1.0}}),
        ("llama", "attention", {"num_attention_heads": 2}),  # The heads have half of the model's channels.
        ("bert", "attention", {}),
        ("vit", "attention", {}),
    ],
)
def test_copied_projections_reproduce_attention(model_type, mixer, overrides):
    model, batch = create_model(model_type, **overrides), create_data(model_type)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.2)
    converted = convert_mixers(model, mixer, batch, site_steps=1, model_steps=1)
    assert len(find_adapters(converted)) == 3
    assert_close(converted(batch).logits, model(batch).logits)


def test_projections_are_copied_across_two_conversions():
    model, token_ids = create_model(), create_token_ids(8, 16)
    finch = convert_mixers(model, "finch", token_ids, depths=1, **UNTRAINED)
    pooling = convert_mixers(finch, "pooling", token_ids, layer_count=3, **UNTRAINED)
    first_head, second_head = model.model.layers[1].self_attn.v_proj.weight.chunk(2)
    expected = torch.cat([first_head, first_head, second_head, second_head])
    assert torch.equal(pooling.model.layers[1].self_attn.mixer.input.weight, expected)


@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param(name, marks=() if name in ("bloom", "bert", "vit", "qwen3") else pytest.mark.slow)
        for name in FAMILIES
    ],
)
def test_hidden_error_decreases_for_each_family(model_type):
    model, batch = create_model(model_type), create_data(model_type)
    errors = []
    for steps in (UNTRAINED, {"site_steps": 8, "model_steps": 1}):
        torch.manual_seed(0)
        converted = convert_mixers(model, "pooling", batch, layer_count=2, batch_size=4, **steps)
        errors.append(compute_hidden_error(converted, model, batch))
    assert errors[1] < errors[0]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "vit"])
@pytest.mark.parametrize("mixer", [name for name in list_mixers() if name != "attention"])
def test_hidden_error_decreases_for_each_mixer(mixer, model_type):
    model, batch = create_model(model_type), create_data(model_type)
    before, after = (convert_mixers(model, mixer, batch, depths=1, site_steps=n, model_steps=n // 4) for n in (0, 12))
    assert compute_hidden_error(after, model, batch) < compute_hidden_error(before, model, batch)


def test_plugin_receives_sample_and_is_trained_without_language_model_head(isolated_registry):
    sample_shapes = []

    @register_mixer("cumulative")
    class CumulativeMean(Mixer):
        def __init__(self, dim, causal):
            super().__init__(dim, causal)
            self.layer = nn.Linear(dim, dim)

        def mix(self, x, context, state):
            return self.layer(x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None]), {}

        def init_from_attention(self, x):
            sample_shapes.append(x.shape)

    model, batch = create_model(auto_class=transformers.AutoModel), create_token_ids(8, 16)
    before, after = (convert_mixers(model, "cumulative", batch, depths=0, site_steps=0, model_steps=n) for n in (0, 5))
    assert compute_hidden_error(after, model, batch) < compute_hidden_error(before, model, batch)
    assert sample_shapes == [(8, 16, 32)] * 2


def test_layer_count_selects_local_attention():
    """The local layer has the largest output, so that removing it would change the logits most."""
    layer_types = ["full_attention", "sliding_attention", "full_attention"]
    model = create_model("qwen2", layer_types=layer_types, sliding_window=2)
    model.model.layers[1].self_attn.o_proj.weight.data.mul_(3)
    token_ids = create_token_ids(8, 64)
    assert get_swapped_depths(convert_mixers(model, "pooling", token_ids, layer_count=1, **UNTRAINED)) == [1]
    model.model.layers[0].self_attn.o_proj.weight.data.mul_(0.01)
    converted = convert_mixers(model, "pooling", token_ids, layer_count=1, depths=[0, 2], **UNTRAINED)
    assert get_swapped_depths(converted) == [0]


def test_first_layer_matches_first_tokens_better_than_later_tokens():
    model, (train_ids, test_ids) = create_model(num_hidden_layers=1), create_token_ids(96, 64).split(64)
    converted = convert_mixers(model, "goose", train_ids, site_steps=30, model_steps=0)
    first_error, mean_error = (compute_hidden_error(converted, model, ids) for ids in (test_ids[:, :1], test_ids))
    assert first_error < mean_error / 3


def test_sampled_loss_has_fisher_covariance():
    logits = torch.tensor([0.0, 1.0, -1.0]).repeat(20_000, 1).requires_grad_()
    LogitObjective(FAMILIES["llama"]).sample_loss(logits.log_softmax(1)).backward()
    probabilities = logits[0].detach().softmax(0)
    expected = probabilities.diag() - probabilities.outer(probabilities)
    torch.testing.assert_close(logits.grad.T @ logits.grad / len(logits), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize(("cached_batch_count", "first_repeat_index"), [(0, 1), (2.5, 2), (100, 4)])
def test_cache_is_bounded_and_teacher_runs_once_per_batch(cached_batch_count, first_repeat_index):
    model, batches = create_model(), iter(create_token_ids(4, 1, 8))
    cache_bytes = cached_batch_count * 3 * 2 * 8 * 32 * 4
    record_next_batch = partial(record_activations, model, plan_swap(model), lambda: model(next(batches)))
    replayed = list(replay_activations(record_next_batch, 12, 3, cache_bytes))
    ids = [id(batch) for batch in replayed]
    assert [ids.count(value) for value in set(ids)] == [3] * 4
    assert next(index for index, value in enumerate(ids) if value in ids[:index]) == first_repeat_index


def test_conversion_ignores_outer_grad_and_autocast_modes():
    model, token_ids, states = create_model(), create_token_ids(8, 16), []
    for mode in (torch.enable_grad(), torch.inference_mode(), torch.autocast("cpu")):
        torch.manual_seed(0)
        with mode:
            states.append(convert_mixers(model, "goose", token_ids, depths=1, **FEW_STEPS).state_dict())
    assert all(has_equal_weights(states[0], state) for state in states[1:])


@pytest.mark.parametrize(("dtype", "bfloat16"), [(torch.bfloat16, False), (torch.float64, False), (torch.float, True)])
def test_conversion_preserves_dtype(dtype, bfloat16):
    model, token_ids = create_model().to(dtype), create_token_ids(8, 16)
    before, after = (
        convert_mixers(model, "pooling", token_ids, depths=1, bfloat16=bfloat16, site_steps=n, model_steps=n // 4)
        for n in (0, 8)
    )
    assert {parameter.dtype for parameter in after.parameters()} == {dtype}
    assert compute_hidden_error(after, model, token_ids) < compute_hidden_error(before, model, token_ids)


@pytest.mark.parametrize(
    "token_ids",
    [
        torch.arange(13),
        np.arange(12, dtype=np.uint16).reshape(2, 6),
        list(range(12)),
        DataLoader(TensorDataset(torch.arange(12).view(3, 4), torch.ones(3, 4, dtype=torch.long)), batch_size=2),
        [[0, 1, 2, 3, 4], [], list(range(5, 12))],
        [{"input_ids": torch.arange(7)}, {"input_ids": list(range(7, 12))}],
        transformers.BatchEncoding(
            {"input_ids": [[9, 9, 0, 1, 2, 3, 4], list(range(5, 12))], "attention_mask": [[0, 0] + [1] * 5, [1] * 7]}
        ),
    ],
)
def test_each_epoch_yields_every_token_once(token_ids):
    batches = cycle_sequences(split_sequences(token_ids, 4, 512, 13), 2, torch.device("cpu"))
    rows = torch.cat([next(batches) for _ in range(3)]).tolist()
    assert sorted(rows[:3]) == sorted(rows[3:]) == torch.arange(12).view(3, 4).tolist()


@pytest.mark.parametrize(("shape", "expected"), [((5, 6), (5, 6)), ((1, 30), (3, 8)), ((30,), (3, 8)), ((9,), (2, 4))])
def test_default_sequence_length(shape, expected):
    token_ids = np.zeros(shape, np.int32)
    sequences = split_sequences(token_ids, None, 8, 1)
    assert sequences.shape == expected
    assert np.shares_memory(sequences, token_ids)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"token_ids": "some text"}, "got a str"),
        ({"token_ids": ["some text"]}, "got a str"),
        ({"token_ids": iter([1, 2])}, "got a list_iterator"),
        ({"token_ids": [1.5, 2.5]}, "got a float"),
        ({"token_ids": torch.ones(8, 16)}, "float32"),
        ({"token_ids": create_token_ids(2, 2, 8)}, r"shape \(2, 2, 8\)"),
        ({"token_ids": []}, "empty"),
        ({"token_ids": [1, 2, 3]}, "3 tokens"),
        ({"token_ids": [1, 2, 3, VOCABULARY_SIZE]}, "ids are 0 to 39"),
        ({"token_ids": [1, 2, 3, -100]}, "from -100"),
        ({"token_ids": {"input_ids": [1, 2, 3, 4], "attention_mask": [1]}}, "attention_mask"),
        ({"sequence_length": 65}, "max_position_embeddings=64"),
        ({"sequence_length": 1}, "sequence_length"),
        ({"layer_count": 4}, "layer_count=4"),
        ({"layer_count": 0}, "layer_count"),
        ({"depths": [3]}, "depths"),
        ({"mixer": "gose"}, "goose"),
        ({"mixer": None}, "None"),
        ({"mixer": "goose:head_size=5"}, "head_size=5"),
        ({"mixer": "mlp:max_len=8"}, "at most 8 tokens"),
        ({"site_step": 3}, "site_step"),
        ({"site_epochs": 0}, "site_epochs"),
        ({"learning_rate_scale": 1e30}, "diverged"),
        ({"dry_run": True}, "dry run"),
    ],
)
def test_failed_conversion_leaves_model_unchanged(change, message, capsys):
    model = create_model()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(UsageError, match=message):
        convert_mixers(
            **{"model": model, "mixer": "pooling", "token_ids": create_token_ids(8, 16)} | FEW_STEPS | change
        )
    assert type(model) is transformers.LlamaForCausalLM
    assert has_equal_weights(model.state_dict(), before)
    assert not any(module._forward_hooks for module in model.modules())
    assert not capsys.readouterr().out
