"""A tiny model of every row of the table."""

from pathlib import Path

import pytest
import torch
import transformers
from transformers import CONFIG_MAPPING, DataCollatorWithFlattening
from transformers_cases import (
    assert_cache_matches_recomputation,
    assert_close,
    create_documents,
    create_model,
    create_padded_batch,
    create_token_ids,
    get_auto_class,
)

from tokenmixers import UsageError, swap_mixers
from tokenmixers.integrations.transformers import plan_swap
from tokenmixers.integrations.transformers.adapter import find_adapters
from tokenmixers.integrations.transformers.families import FAMILIES

DECODERS = [model_type for model_type, family in FAMILIES.items() if family.causal]
ENCODERS = [model_type for model_type, family in FAMILIES.items() if not family.causal]


def create_hybrid(model_type):
    model = create_model(model_type)
    for site in plan_swap(model):
        for path in site.family.projections:
            assert model.get_submodule(f"{site.path}.{path}").weight.dim() == 2
    return swap_mixers(model, ["goose", None, "gla"])


def assert_round_trip(model, inputs, directory):
    model_type = model.config.model_type
    model.save_pretrained(directory)
    loaded = get_auto_class(model_type).from_pretrained(directory)
    assert find_adapters(loaded).keys() == find_adapters(model).keys()
    assert_close(loaded(**inputs).logits, model(**inputs).logits)
    with pytest.raises(Exception, match="import tokenmixers"):
        CONFIG_MAPPING[model_type].from_pretrained(directory)
    with pytest.raises(UsageError, match="would build attention layers"):
        getattr(transformers, type(model).__name__)(loaded.config)


def assert_checkpointed_gradients(model, inputs):
    model.train().activation_checkpointing_enable()
    model(**inputs).logits.square().mean().backward()
    for adapter in find_adapters(model).values():
        assert all(parameter.grad is not None for parameter in adapter.parameters())


def test_table_has_at_least_30_decoders():
    assert len(DECODERS) >= 30


def test_coverage_page_lists_every_row():
    page = (Path(__file__).parents[3] / "docs/transformers-coverage.md").read_text(encoding="utf-8")
    assert [model_type for model_type in FAMILIES if f"\n| `{model_type}` |" not in page] == []


@pytest.mark.parametrize("model_type", DECODERS)
def test_decoder(model_type, tmp_path):
    model, batch = create_hybrid(model_type), create_padded_batch()
    with torch.no_grad():
        assert_cache_matches_recomputation(model, num_beams=2)
        padded = model.generate(**batch, max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
        assert_close(padded.logits[0][1], model(batch["input_ids"][1:, 3:]).logits[0, -1])

        packed = DataCollatorWithFlattening(return_position_ids=False, return_seq_idx=True)(create_documents())
        if FAMILIES[model_type].packs:
            expected = [model(torch.tensor([document["input_ids"]])).logits for document in create_documents()]
            assert_close(model(**packed).logits, torch.cat(expected, dim=1))
        else:
            with pytest.raises(UsageError, match="packed sequences"):
                model(**packed)
        assert_round_trip(model, batch, tmp_path)
    assert_checkpointed_gradients(model, batch)


@pytest.mark.parametrize("model_type", ENCODERS)
def test_encoder(model_type, tmp_path):
    model = create_hybrid(model_type)
    assert [adapter.mixer.causal for adapter in find_adapters(model).values()] == [False, False]
    if FAMILIES[model_type].is_vision:
        inputs = {"pixel_values": torch.randn(2, 3, 16, 16)}
        token_count = model.base_model(**inputs).last_hidden_state.shape[1]
        assert plan_swap(model)[0].max_len == token_count
    else:
        inputs = {"input_ids": create_token_ids(1, 7), "attention_mask": (torch.arange(7) < 4).long()[None]}
        assert_close(model(**inputs).logits[:, :4], model(inputs["input_ids"][:, :4]).logits)
    assert_round_trip(model, inputs, tmp_path)
    assert_checkpointed_gradients(model, inputs)
