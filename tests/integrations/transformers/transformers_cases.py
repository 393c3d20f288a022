"""Tiny transformers models, built from configs, and the inputs that the tests share."""

import dataclasses

import torch
import transformers
from transformers import CONFIG_MAPPING

from tokenmixers.integrations.transformers.families import FAMILIES

VOCABULARY_SIZE = 40
# Each value goes to the configs that have a field of that name.
SIZES = {
    "vocab_size": VOCABULARY_SIZE,
    **dict.fromkeys(("hidden_size", "embedding_size", "word_embed_proj_dim"), 32),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "hidden_dim", "moe_intermediate_size"), 16),
    **dict.fromkeys(("shared_expert_intermediate_size", "q_lora_rank", "kv_lora_rank"), 16),
    **dict.fromkeys(("head_dim", "v_head_dim", "linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "rotary_dim", "sliding_window", "window_size"), 4),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"), 2),
    **dict.fromkeys(("num_key_value_heads", "linear_num_key_heads", "linear_num_value_heads"), 2),
    **dict.fromkeys(("n_group", "topk_group", "max_window_layers", "first_k_dense_replace"), 1),
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,  # With the default, attention changes the logits too little for a test to fail.
    "use_sliding_window": True,
    "image_size": 16,
    "patch_size": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
SLIDING_LAYERS = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
LINEAR_LAYERS = {"num_hidden_layers": 4, "layer_types": ["linear_attention", *["full_attention"] * 3]}
OVERRIDES = {
    **dict.fromkeys(("gemma3_text", "olmo3", "cohere2", "exaone4"), SLIDING_LAYERS),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text"), LINEAR_LAYERS),
    **{model_type: {"num_key_value_heads": 4} for model_type in ("deepseek_v2", "deepseek_v3")},
    "deit": {"architectures": ["DeiTForImageClassification"]},
    "lfm2": {"num_hidden_layers": 4, "full_attn_idxs": [1, 2, 3]},
    "gpt_neo": {"attention_types": [[["global", "local", "local"], 1]]},
}


def create_config(model_type="llama", **overrides):
    config_class = CONFIG_MAPPING[model_type]
    field_names = {field.name for field in dataclasses.fields(config_class)}
    values = SIZES | OVERRIDES.get(model_type, {}) | overrides
    values = {config_class.attribute_map.get(name, name): value for name, value in values.items()}
    return config_class(**{name: value for name, value in values.items() if name in field_names or name in overrides})


def get_auto_class(model_type):
    family = FAMILIES.get(model_type, FAMILIES["llama"])
    if family.is_vision:
        return transformers.AutoModelForImageClassification
    return transformers.AutoModelForCausalLM if family.causal else transformers.AutoModelForMaskedLM


def create_model(model_type="llama", auto_class=None, **overrides):
    torch.manual_seed(0)
    return (auto_class or get_auto_class(model_type)).from_config(create_config(model_type, **overrides)).eval()


def create_token_ids(*shape):
    return torch.randint(2, VOCABULARY_SIZE, shape, generator=torch.Generator().manual_seed(1))


def create_padded_batch():
    """Two prompts of 7 and 4 tokens, padded on the left."""
    mask = (torch.arange(7) >= torch.tensor([[0], [3]])).long()
    return {"input_ids": create_token_ids(2, 7) * mask, "attention_mask": mask}


def create_documents():
    return [{"input_ids": ids.tolist()} for ids in create_token_ids(12).split([6, 1, 5])]


def assert_cache_matches_recomputation(model, **options):
    """The tokens and the logits of `generate` are the same with and without the cache."""
    outputs = []
    for use_cache in (True, False):
        torch.manual_seed(0)
        arguments = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
        outputs.append(model.generate(**create_padded_batch() | arguments | options, use_cache=use_cache))
    assert torch.equal(outputs[0].sequences, outputs[1].sequences)
    assert_close(outputs[0].logits, outputs[1].logits)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
