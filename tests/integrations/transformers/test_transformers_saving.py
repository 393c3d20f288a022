"""`save_pretrained` and `from_pretrained`."""

import copy
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers_cases import assert_close, create_model, create_token_ids

from tokenmixers import Mixer, UsageError, register_mixer, swap_mixers
from tokenmixers.integrations.transformers import get_swapped_class
from tokenmixers.integrations.transformers.adapter import find_adapters

FIXTURE = Path(__file__).parent / "fixtures" / "llama-v1"
LOADING_SCRIPT = """
import sys, torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM

for cls in (AutoModelForCausalLM, LlamaForCausalLM):
    try:
        cls.from_pretrained(sys.argv[1])
    except Exception as error:
        assert "tokenmixers" in str(error), error
    else:
        sys.exit(f"{cls.__name__} loaded the model without tokenmixers")

import tokenmixers

model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
assert model.lm_head.weight is model.model.embed_tokens.weight
torch.save(model.state_dict(), sys.argv[2])
"""


def test_sharded_tied_bfloat16_model_loads_in_a_new_process_only_with_the_package(tmp_path):
    """The other tests import tokenmixers before transformers, and so cover the opposite order."""
    model = swap_mixers(create_model(tie_word_embeddings=True).bfloat16(), ["goose", None, "cnn:kernel_size=5"])
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1
    subprocess.run([sys.executable, "-c", LOADING_SCRIPT, tmp_path, tmp_path / "loaded.pt"], check=True)
    torch.testing.assert_close(torch.load(tmp_path / "loaded.pt"), model.state_dict(), rtol=0, atol=0)


def test_version_1_fixture_gives_its_stored_logits():
    example = load_file(FIXTURE / "example.safetensors")
    assert_close(AutoModelForCausalLM.from_pretrained(FIXTURE)(example["input_ids"]).logits, example["logits"])


def test_loaded_model_is_swapped_again_and_saved(tmp_path):
    model = swap_mixers(AutoModelForCausalLM.from_pretrained(FIXTURE), "gla", depths=[0, 1])
    assert model.name_or_path == model.config.name_or_path == ""
    model.save_pretrained(tmp_path)
    token_ids = create_token_ids(1, 5)
    for loader in (AutoModelForCausalLM, type(model), get_swapped_class(transformers.LlamaForCausalLM)):
        loaded = loader.from_pretrained(tmp_path, attn_implementation="eager")
        assert [adapter.site.mixer for adapter in find_adapters(loaded).values()] == ["gla", "gla", "attention"]
        assert_close(loaded(token_ids).logits, model(token_ids).logits)


def test_language_model_loads_under_another_head():
    model = transformers.AutoModelForSequenceClassification.from_pretrained(FIXTURE, num_labels=3)
    assert model(create_token_ids(2, 5)).logits.shape == (2, 3)
    assert_close(model.model.state_dict(), AutoModelForCausalLM.from_pretrained(FIXTURE).model.state_dict())


def test_swapping_a_backbone_updates_its_task_model(tmp_path):
    model, token_ids = create_model(), create_token_ids(1, 5)
    swap_mixers(model.model, "goose", names="layers.1")
    model.save_pretrained(tmp_path)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path)(token_ids).logits, model(token_ids).logits)


@pytest.mark.parametrize("model_type", ["llama", "stablelm"])
def test_copies_are_independent(model_type):
    model, token_ids = swap_mixers(create_model(model_type), "goose", depths=1), create_token_ids(1, 5)
    copies, expected = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))], model(token_ids).logits
    swap_mixers(model, "gla")
    for duplicate in copies:
        assert type(duplicate) is type(model)
        assert len(duplicate.config.tokenmixers["sites"]) == 1
        assert_close(duplicate(token_ids).logits, expected)


def test_config_creates_a_model_with_the_mixers_own_initialization():
    config = swap_mixers(create_model(), "goose", depths=1).config
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    weight = model.model.layers[1].self_attn.mixer.receptance.weight
    assert_close(weight @ weight.T, torch.eye(32))


def test_init_weights_initializes_mixers_that_were_created_on_the_meta_device():
    config = swap_mixers(create_model(), "goose", depths=1).config
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().fill_(torch.nan)
    model.init_weights()
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    weight = model.model.layers[1].self_attn.mixer.receptance.weight
    assert_close(weight @ weight.T, torch.eye(32))


def test_resizing_and_init_weights_keep_the_mixers_weights():
    for model in (swap_mixers(create_model(), "goose"), AutoModelForCausalLM.from_pretrained(FIXTURE)):
        expected = copy.deepcopy(model.model.layers.state_dict())
        model.resize_token_embeddings(50, mean_resizing=False)
        model.init_weights()
        assert_close(model.model.layers.state_dict(), expected)


def test_unswapped_class_refuses_a_swapped_config():
    config = transformers.AutoConfig.from_pretrained(FIXTURE)
    with pytest.raises(UsageError, match="LlamaModel would build attention layers"):
        transformers.LlamaForCausalLM.from_pretrained(FIXTURE, config=config)
    with pytest.raises(UsageError, match="LlamaModel would build attention layers"):
        AutoModelForCausalLM.from_config(transformers.LlamaConfig.from_dict(config.to_dict()))
    del config.tokenmixers
    assert find_adapters(transformers.LlamaForCausalLM(config)) == {}


def test_backbone_must_match_the_config_of_its_task_model():
    original, model = create_model(), swap_mixers(create_model(), "goose", depths=1)
    for target, source in ((original, model), (model, original)):
        with pytest.raises(UsageError, match="other mixers than the model's config"):
            target.model = source.model
    transformers.AutoModelForSequenceClassification.from_config(model.config).model = model.model


def test_non_persistent_buffer_is_restored(isolated_registry, tmp_path):
    @register_mixer("scaled_sum")
    class ScaledSum(Mixer):
        def __init__(self, dim, causal):
            super().__init__(dim, causal)
            self.register_buffer("scale", torch.linspace(1, 2, dim), persistent=False)

    swap_mixers(create_model(), "scaled_sum", depths=0).save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(loaded.model.layers[0].self_attn.mixer.scale, torch.linspace(1, 2, 32))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "upgrade tokenmixers"),
        ({"base": "unknown"}, "not a model_type that transformers knows"),
        ({"num_layers": "3"}, "num_layers must be an integer"),
        ({"num_layers": 10**9}, "num_layers must be an integer from 1 to 4096"),
        ({"sites": []}, "malformed"),
        ({"sites": [{"layer": 0, "mixer": "goose", "options": {}}] * 2}, "listed twice"),
        ({"sites": [{"layer": 0, "mixer": "goose", "options": {"dim": 10**5}}]}, "record has dim=100000"),
        ({"sites": [{"layer": 0, "mixer": "mlp", "options": {"max_len": 10**7}}]}, "mixer weights are missing"),
        ({"sites": [{"layer": 0, "mixer": "mamba2", "options": {"expansion": 10**30}}]}, "Cannot create the mixers"),
        ({"sites": [{"layer": 7, "mixer": "goose", "options": {}}]}, "mixer in layer 7"),
        ({"sites": [{"layer": 0, "mixer": "absent", "options": {}}]}, "Unknown mixer 'absent'"),
        ({"sites": [{"layer": 1, "mixer": "goose", "options": {}}]}, "mixer weights are missing"),
        ({"sites": [{"layer": 2, "mixer": "attention", "options": {}}]}, "mixer weights are unexpected"),
    ],
)
def test_invalid_record_is_refused(changes, message, tmp_path):
    directory = shutil.copytree(FIXTURE, tmp_path / "model")
    config = json.loads((directory / "config.json").read_text())
    config["tokenmixers"] |= changes
    (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match=message):
        AutoModelForCausalLM.from_pretrained(directory)
