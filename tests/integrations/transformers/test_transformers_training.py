"""The Trainer, activation checkpointing, PEFT, packed batches and task heads."""

import copy

import peft
import pytest
import torch
import transformers
from transformers import DataCollatorWithFlattening, Trainer, TrainingArguments
from transformers_cases import assert_close, create_documents, create_model, create_padded_batch, create_token_ids

from tokenmixers import UsageError, list_mixers, swap_mixers

COLLATOR_OPTIONS = {
    "position_ids": {},
    "both": {"return_seq_idx": True, "return_flash_attn_kwargs": True},
    "seq_idx": {"return_position_ids": False, "return_seq_idx": True},
    "cu_seq_lens": {"return_position_ids": False, "return_flash_attn_kwargs": True},
}


def compute_gradients(model, batch):
    model.zero_grad()
    model(**batch).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


def create_trainer(model, output_directory):
    arguments = TrainingArguments(
        output_directory, max_steps=4, save_steps=2, learning_rate=1e-2, use_cpu=True, disable_tqdm=True
    )
    return Trainer(model, arguments, DataCollatorWithFlattening(), train_dataset=create_documents())


@pytest.mark.parametrize("depths", [None, [0, 2]])
@pytest.mark.parametrize("collator", COLLATOR_OPTIONS)
@torch.no_grad()
def test_packed_documents_equal_separate_ones(collator, depths):
    model, documents = swap_mixers(create_model(), ["goose", "mlp"], depths=depths), create_documents()
    expected = torch.cat([model(torch.tensor([document["input_ids"]])).logits for document in documents], dim=1)
    batch = DataCollatorWithFlattening(**COLLATOR_OPTIONS[collator])(documents)
    assert_close(model(**batch).logits, expected)
    assert_close(model(**batch, attention_mask=torch.ones(1, 12)).logits, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"position_ids": torch.arange(12)[None]}, "must restart exactly"),
        ({"attention_mask": (torch.arange(12) < 10)[None]}, "must have no zeros"),
        ({"attention_mask": torch.ones(1, 1, 12, 12)}, r"shape \(B, T\)"),
        ({"attention_mask": torch.ones(1, 11)}, "has 11 columns"),
        ({"cache": transformers.DynamicCache()}, "cannot use a cache"),
        ({"seq_idx": torch.zeros(12)}, "seq_idx must be an integer tensor"),
        ({"is_causal": False}, "is_causal=False"),
    ],
)
def test_inconsistent_batch_is_refused(arguments, message):
    batch = DataCollatorWithFlattening(return_seq_idx=True)(create_documents())
    with pytest.raises(UsageError, match=message):
        swap_mixers(create_model(), "goose", depths=1)(**batch | arguments)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "stablelm"])
def test_checkpointing_replays_the_inputs_of_each_forward_pass(model_type, use_reentrant):
    model = swap_mixers(create_model(model_type), "goose", depths=[0, 2]).train()
    padded = create_padded_batch()
    batches = [padded | {"labels": padded["input_ids"]}, DataCollatorWithFlattening()(create_documents())]
    checkpointed = copy.deepcopy(model)
    checkpointed.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    for network in (model, checkpointed):
        sum(network(**batch).loss for batch in batches).backward()
    assert_close([p.grad for p in checkpointed.parameters()], [p.grad for p in model.parameters()])


def test_trainer_trains_saves_and_resumes(tmp_path):
    model, resumed = (swap_mixers(create_model(), "goose", depths=[0, 2]) for _ in range(2))
    batch = DataCollatorWithFlattening()(create_documents())
    initial_loss, initial_weight = model(**batch).loss.item(), model.model.layers[0].self_attn.mixer.key.weight.clone()
    create_trainer(model, tmp_path).train()
    assert model(**batch).loss < 0.8 * initial_loss
    assert not torch.equal(model.model.layers[0].self_attn.mixer.key.weight, initial_weight)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    assert_close(loaded.state_dict(), model.state_dict())
    create_trainer(resumed, tmp_path).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_close(resumed.state_dict(), model.state_dict())


@pytest.mark.parametrize("mixer", list_mixers())
def test_lora_trains_and_merges(mixer):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=2, init_lora_weights=False)
    model = peft.get_peft_model(swap_mixers(create_model(num_hidden_layers=1), mixer), config)
    token_ids = create_token_ids(2, 6)
    gradients = compute_gradients(model, {"input_ids": token_ids, "labels": token_ids})
    mixer_has_linear_layers = any(".mixer." in name and "base_layer" in name for name in model.state_dict())
    assert any(".mixer." in name for name in gradients) == mixer_has_linear_layers
    assert [name for name, gradient in gradients.items() if gradient is None or not gradient.any()] == []
    with torch.no_grad():
        expected = model(token_ids).logits
        assert_close(model.merge_and_unload()(token_ids).logits, expected)


def test_peft_adapter_with_whole_mixers_round_trips(tmp_path):
    swap_mixers(create_model(), "goose", depths=[0, 2]).save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=["mixer"])  # Llama's default target modules.
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), config)
    options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True} | create_padded_batch()
    create_trainer(model, tmp_path).train()
    expected = model.eval().generate(**options, use_cache=False).logits
    assert_close(model.generate(**options).logits, expected)
    for auto_class in (peft.AutoPeftModelForCausalLM, transformers.AutoModelForCausalLM):
        assert_close(auto_class.from_pretrained(tmp_path / "checkpoint-4").generate(**options).logits, expected)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_close(merged.generate(**options).logits, expected)


@pytest.mark.parametrize("task", ["SequenceClassification", "TokenClassification", "QuestionAnswering"])
@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_task_head_ignores_padding_and_round_trips(model_type, task, tmp_path):
    auto_class = getattr(transformers, f"AutoModelFor{task}")
    model, token_ids = swap_mixers(create_model(model_type, auto_class), "goose"), create_token_ids(1, 4)
    padded_ids = torch.nn.functional.pad(token_ids, (0, 3))
    model.save_pretrained(tmp_path)
    output = auto_class.from_pretrained(tmp_path)(padded_ids, attention_mask=padded_ids != 0)[0]
    assert_close(output[:, :4], model(token_ids)[0])
