"""The table of supported architectures: where each has its self-attention modules, and how it calls them."""

from dataclasses import dataclass, fields, replace
from typing import Any

from transformers import PreTrainedConfig

from tokenmixers.errors import UsageError, create_unknown_name_error, require_bool, require_int

_QKV_LAYOUTS = ("concatenated", "per_head")


@dataclass(frozen=True)
class TransformersFamily:
    """How one architecture calls its self-attention modules. The defaults describe Llama.

    Attributes:
        sites: The modules' path in `model.base_model`, with `*` for the layer index.
        projections: The paths in a module of its (query, key, value, output) or (fused, output) projections, from
            which a conversion initialises the mixer. Empty if there are none.
        qkv_layout: The row order of a fused projection: "concatenated" (all queries, keys, then values) or "per_head".
        causal: Whether the model is a decoder. Encoders get bidirectional mixers.
        is_vision: Whether the tokens are prefix tokens followed by the patches of `pixel_values`.
        packs: Whether the model's own layers separate packed sequences, given `position_ids`.
        passes_kwargs: Whether unknown keyword arguments of the model reach the module.
        dropout: The path in a module of the dropout on its output, which the swap keeps.
        residual_index: The index of the positional argument that a module adds to its output, if any.
        norm: The path in a module of the norm that follows this addition, which the swap keeps.
    """

    sites: str = "layers.*.self_attn"
    projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "o_proj")
    qkv_layout: str = "concatenated"
    causal: bool = True
    is_vision: bool = False
    packs: bool = True
    passes_kwargs: bool = True
    dropout: str | None = None
    residual_index: int | None = None
    norm: str | None = None


_LLAMA = TransformersFamily()
_OUT_PROJ = ("q_proj", "k_proj", "v_proj", "out_proj")
_GPT2 = TransformersFamily("h.*.attn", ("c_attn", "c_proj"), dropout="resid_dropout")
_NEOX = TransformersFamily("layers.*.attention", ("query_key_value", "dense"), "per_head")
_ENCODER = TransformersFamily(causal=False, packs=False)
_BERT = replace(
    _ENCODER,
    sites="encoder.layer.*.attention",
    projections=("self.query", "self.key", "self.value", "output.dense"),
    dropout="output.dropout",
    residual_index=0,
    norm="output.LayerNorm",
)
_VIT = replace(_ENCODER, sites="layers.*.attention", is_vision=True)

# Each key lists the values of `config.model_type` that share a row.
_ROWS = {
    "llama mistral ministral ministral3 mixtral qwen2 qwen2_moe qwen3 qwen3_moe smollm3": _LLAMA,
    "gemma gemma2 gemma3_text vaultgemma olmo olmo2 olmo3 olmoe flex_olmo phimoe gpt_oss": _LLAMA,
    "cohere cohere2 granite granitemoe glm glm4 glm4_moe starcoder2 helium arcee apertus": _LLAMA,
    "exaone4 ernie4_5 seed_oss hunyuan_v1_dense bitnet": _LLAMA,
    "stablelm nemotron": replace(_LLAMA, passes_kwargs=False),
    "deepseek_v2 deepseek_v3": replace(_LLAMA, projections=()),
    "qwen3_next qwen3_5_text": replace(_LLAMA, projections=(), packs=False),
    "lfm2": replace(_LLAMA, projections=_OUT_PROJ, packs=False),
    "phi": replace(_LLAMA, projections=("q_proj", "k_proj", "v_proj", "dense")),
    "phi3": replace(_LLAMA, projections=("qkv_proj", "o_proj")),
    "biogpt xglm": replace(_LLAMA, projections=_OUT_PROJ),
    "opt": TransformersFamily("decoder.layers.*.self_attn", _OUT_PROJ),
    "gpt2 gpt_bigcode": _GPT2,
    "gptj": replace(_GPT2, projections=_OUT_PROJ),
    "codegen": replace(_GPT2, projections=()),
    "gpt_neo": TransformersFamily("h.*.attn.attention", _OUT_PROJ, passes_kwargs=False, dropout="resid_dropout"),
    "gpt_neox": _NEOX,
    "persimmon": replace(_NEOX, sites="layers.*.self_attn"),
    "falcon": TransformersFamily("h.*.self_attention", (), passes_kwargs=False),
    "bloom": replace(_NEOX, sites="h.*.self_attention", packs=False, passes_kwargs=False, residual_index=1),
    "mpt": TransformersFamily("blocks.*.attn", ("Wqkv", "out_proj"), packs=False, passes_kwargs=False),
    "bert roberta xlm-roberta camembert electra ernie": _BERT,
    "distilbert": replace(
        _ENCODER, sites="transformer.layer.*.attention", projections=("q_lin", "k_lin", "v_lin", "out_lin")
    ),
    "modernbert": replace(_ENCODER, sites="layers.*.attn", projections=("Wqkv", "Wo"), dropout="out_drop"),
    "vit deit ijepa": _VIT,
    "dinov2 dinov2_with_registers": replace(_VIT, sites="encoder.layer.*.attention"),
}

FAMILIES = {model_type: family for model_types, family in _ROWS.items() for model_type in model_types.split()}
"""The table, by `config.model_type`."""


def register_family(model_type: str, sites: str = _LLAMA.sites, **options: Any) -> None:
    """Let `swap_mixers` accept the models whose `config.model_type` is `model_type`.

    `sites` and `options` are the fields of `TransformersFamily`. The default of `packs` is False here, because
    packed sequences would silently attend to each other in a model that ignores their boundaries.
    """
    if not isinstance(model_type, str) or not model_type:
        raise UsageError(f"model_type must be a config's model_type, such as 'llama', got {model_type!r}.")
    if not isinstance(sites, str) or sites.count("*") != 1 or ".*." not in sites:
        raise UsageError(f"sites must have one * for the layer index, as in {_LLAMA.sites!r}, got {sites!r}.")
    defaults = {field.name: field.default for field in fields(TransformersFamily)}
    for name, value in options.items():
        if name not in defaults:
            raise create_unknown_name_error("family option", name, defaults)
        if isinstance(defaults[name], bool):
            require_bool(**{name: value})
    family = TransformersFamily(sites, **{"packs": False} | options)  # type: ignore[arg-type]
    require_int(0, residual_index=family.residual_index or 0)
    if family.qkv_layout not in _QKV_LAYOUTS:
        raise create_unknown_name_error("qkv_layout", family.qkv_layout, _QKV_LAYOUTS)
    if FAMILIES.setdefault(model_type, family) != family:
        raise UsageError(f"model_type={model_type!r} is already registered, as {FAMILIES[model_type]}.")


def get_family(config: PreTrainedConfig) -> TransformersFamily:
    """The row for `config`. Raises UsageError with the reason if its model cannot be swapped."""
    family = FAMILIES.get(config.model_type)
    if reason := _get_unsupported_reason(config, family):
        raise UsageError(f"Cannot swap a {config.model_type!r} model: {reason}.")
    assert family is not None
    return family


def _get_unsupported_reason(config: PreTrainedConfig, family: TransformersFamily | None) -> str | None:
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        return "it has cross-attention, and a mixer takes only one sequence"
    if "reuse" in (getattr(config, "kv_sharing_modes", None) or ()):
        return "its layers share keys and values, which a mixer does not compute"
    if family is None and config.get_text_config() is not config:
        return "it is a composite of several models. Load its text model alone, and swap that"
    if family is None:
        return (
            "its model_type is not in the table of families. If it has self-attention layers, "
            "see tokenmixers.integrations.transformers.register_family"
        )
    flags = {"is_causal": False, "use_bidirectional_attention": True} if family.causal else {"is_decoder": True}
    for name, value in flags.items():
        if getattr(config, name, None) is value:
            return f"its config has {name}={value}, but its family has causal={family.causal}"
    return None
