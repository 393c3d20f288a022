"""Selectors, refusals, registration, and oracles for the adapter."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers_cases import assert_close, create_config, create_model, create_padded_batch, create_token_ids

from tokenmixers import UsageError, swap_mixers
from tokenmixers.integrations.transformers import plan_swap, register_family
from tokenmixers.integrations.transformers.adapter import find_adapters
from tokenmixers.integrations.transformers.families import FAMILIES


def list_mixer_names(model):
    return [site.holds for site in plan_swap(model)]


def get_snapshot(model):
    modules = [(path, id(module), type(module), sorted(vars(module))) for path, module in model.named_modules()]
    return modules, repr(getattr(model, "config", None))


def assert_refused(model, message, mixer="goose", **options):
    snapshot = get_snapshot(model)
    with pytest.raises(UsageError, match=message):
        swap_mixers(model, mixer, **options)
    assert get_snapshot(model) == snapshot


@pytest.mark.parametrize(
    ("mixer", "options", "expected"),
    [
        ("rwkv7", {"depths": [0, -1]}, ["goose", "LlamaAttention", "goose"]),
        ("goose,gla", {"stages": 0}, ["goose", "gla", "goose"]),
        ([None, "cnn:kernel_size=5"], {}, ["LlamaAttention", "cnn", "LlamaAttention"]),
        ("gla", {"names": "*.layers.[12]", "depths": slice(2)}, ["LlamaAttention", "gla", "LlamaAttention"]),
        ({"model.layers.0": ("gla", {"num_heads": 2}), "*": "cnn"}, {}, ["gla", "cnn", "cnn"]),
        (lambda site: "gla" if site.depth else None, {}, ["LlamaAttention", "gla", "gla"]),
    ],
)
def test_selectors_and_hybrids(mixer, options, expected):
    model = create_model()
    assert swap_mixers(model, mixer, **options) is model
    assert list_mixer_names(model) == expected
    assert isinstance(model, transformers.LlamaForCausalLM)


@pytest.mark.parametrize("model_type", ["opt", "bert", "vit"])
@torch.no_grad()
def test_attention_mixer_with_copied_weights_reproduces_the_model(model_type):
    original = create_model(model_type)
    model = swap_mixers(copy.deepcopy(original), "attention", num_heads=4)
    for path, adapter in find_adapters(model).items():
        *qkv, output = (original.get_submodule(f"{path}.{name}") for name in adapter.site.family.projections)
        adapter.mixer.qkv.load_state_dict({k: torch.cat([getattr(p, k) for p in qkv]) for k in ("weight", "bias")})
        adapter.mixer.proj.load_state_dict(output.state_dict())
    if model_type == "vit":
        inputs, is_valid = {"pixel_values": torch.randn(2, 3, 16, 16)}, slice(None)
    else:
        inputs = create_padded_batch()
        is_valid = inputs["attention_mask"].bool()
    assert_close(model(**inputs).logits[is_valid], original(**inputs).logits[is_valid])


def test_vision_mixer_gets_the_grid_of_each_input():
    model, calls = swap_mixers(create_model("deit"), "cnn", depths=0), []
    model.deit.layers[0].attention.mixer.register_forward_pre_hook(lambda _, args: calls.append(args[2:]))
    model(torch.randn(1, 3, 8, 24), interpolate_pos_encoding=True)
    assert calls == [((2, 6), 2)]


def test_rotary_model_gives_rotary_defaults():
    model = create_model(rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    plan = plan_swap(model, mixer=["attention", "attention:rotary=False", "goose"])
    assert [site.options for site in plan] == [{"rotary": True, "rotary_base": 500.0}, {"rotary": False}, {}]
    assert plan_swap(create_model("gpt2"), mixer="attention")[0].options == {}
    assert plan_swap(create_model("gptj"), mixer="attention")[0].options == {"rotary": True, "rotary_base": 10_000}
    assert len({site.options["rotary_base"] for site in plan_swap(create_model("gemma3_text"), mixer="attention")}) == 2


def test_dry_run_prints_the_plan_and_changes_nothing(capsys):
    model = create_model()
    snapshot = get_snapshot(model)
    swap_mixers(model, "goose:head_size=8", depths=1, dry_run=True)
    lines = capsys.readouterr().out.splitlines()
    assert lines[2].split() == ["1", "model.layers.1.self_attn", "LlamaAttention", "32", "goose:head_size=8"]
    assert lines[-1] == "1 of 3 sites to swap."
    assert get_snapshot(model) == snapshot


def test_models_that_share_a_config_stay_independent():
    config = create_config()
    model, sibling = transformers.LlamaForCausalLM(config), transformers.LlamaForCausalLM(config)
    snapshot = get_snapshot(sibling)
    swap_mixers(model, "goose", depths=1)
    assert get_snapshot(sibling) == snapshot
    assert model.model.config is model.config is model.model.layers[0].self_attn.config


def test_mixers_follow_the_models_dtype_and_mode():
    model = swap_mixers(create_model().bfloat16(), "goose", depths=1)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert not any(module.training for module in model.modules())
    assert model.generate(create_token_ids(1, 4), max_new_tokens=2).shape == (1, 6)


def test_hidden_states_are_recorded_for_every_layer():
    model = swap_mixers(create_model(attn_implementation="eager"), "goose", depths=1)
    output = model(create_token_ids(1, 4), output_hidden_states=True, output_attentions=True)
    assert (len(output.hidden_states), len(output.attentions)) == (4, 2)


@pytest.mark.parametrize(
    ("mixer", "options", "message"),
    [
        (None, {}, "mixer must not be None"),
        ("gose", {}, "Did you mean 'goose'"),
        ("goose", {"input_size": (3, 8, 8)}, "only for timm"),
        ("goose", {"depths": 3}, "depths contains 3"),
        ("goose", {"head_sise": 8}, "Did you mean 'head_size'"),
        (["gla", "gla", "goose:num_heads=5"], {}, r"At model.layers.2.self_attn: .*5"),
    ],
)
def test_invalid_argument_is_refused(mixer, options, message):
    assert_refused(create_model(), message, mixer, **options)


@pytest.mark.parametrize(
    ("model_type", "overrides", "message"),
    [
        ("gpt2", {"add_cross_attention": True}, "cross-attention"),
        ("bert", {"is_decoder": True}, "is_decoder=True"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("openai-gpt", {}, "not in the table.*register_family"),
    ],
)
def test_unsupported_model_is_refused(model_type, overrides, message):
    assert_refused(create_model(model_type, **overrides), message)


def test_wrapped_model_is_refused():
    assert_refused(nn.Sequential(create_model()), "Swap its submodule '0' before wrapping it")
    model = create_model()
    assert_refused(peft.get_peft_model(model, peft.LoraConfig()), "before wrapping it")
    assert_refused(model, "it has PEFT adapters")


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [("hf_quantizer", object(), "quantized"), ("hf_device_map", {"model": "cpu", "lm_head": "disk"}, "device_map")],
)
def test_quantized_or_dispatched_model_is_refused(attribute, value, message):
    model = create_model()
    setattr(model, attribute, value)
    assert_refused(model, message)


def test_part_of_a_composite_model_is_refused():
    composite = transformers.PreTrainedModel(transformers.PreTrainedConfig())
    composite.language_model = create_model()
    assert_refused(composite.language_model, "it is part of a PreTrainedModel")


def test_registered_family_is_swapped(monkeypatch):
    monkeypatch.delitem(FAMILIES, "phi")
    model = create_model("phi")
    assert_refused(model, "not in the table")
    register_family("phi", "layers.*.attention")
    assert_refused(model, r"no module at 'model.layers.\*.attention'")
    with pytest.raises(UsageError, match="already registered"):
        register_family("phi")
    del FAMILIES["phi"]
    register_family("phi", projections=("q_proj", "k_proj", "v_proj", "dense"))
    assert list_mixer_names(swap_mixers(model, "gla")) == ["gla"] * 3
    with pytest.raises(UsageError, match="packed sequences"):
        model(create_token_ids(1, 4), position_ids=torch.tensor([[0, 1, 0, 1]]))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"sites": "self_attn"}, "one \\* for the layer index"), ({"causl": True}, "'causal'"), ({"packs": 1}, "True or")],
)
def test_invalid_family_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        register_family("new_model", **options)
    assert "new_model" not in FAMILIES
