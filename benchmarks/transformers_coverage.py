"""Swap every supported transformers architecture on the meta device, and write docs/transformers-coverage.md."""

from collections import defaultdict
from pathlib import Path

import torch
import transformers
import tyro
from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, AutoModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tokenmixers import UsageError, swap_mixers
from tokenmixers.integrations.transformers import plan_swap
from tokenmixers.integrations.transformers.families import FAMILIES, get_family

INTRODUCTION = """# transformers coverage

[`swap_mixers`](transformers.md) supports {decoder_count} decoder and {encoder_count} encoder architectures of \
transformers {version}.
A checkpoint is supported if its `config.model_type` is listed here: SmolLM2, for example, is a `llama`.

`python benchmarks/transformers_coverage.py` generates this page. It builds each architecture from its default config on
the meta device, and swaps every attention module. The tests build a tiny model of every row, and check padding, saving,
loading and activation checkpointing, and for decoders also cached beam search and packed batches.

| `model_type` | kind | attention modules | swapped | packed batches |
|---|---|---|---:|---|"""


def format_row(model_type: str) -> str:
    family, config = FAMILIES[model_type], CONFIG_MAPPING[model_type]()
    head_count = config.num_attention_heads
    for name, value in {"head_dim": config.hidden_size // head_count, "num_key_value_heads": head_count}.items():
        if getattr(config, name, 0) is None:  # Some default configs cannot build a model without these.
            setattr(config, name, value)
    with torch.device("meta"):
        model = swap_mixers(AutoModel.from_config(config, attn_implementation="eager"), "pooling")
    swapped_count = sum(site.holds == "pooling" for site in plan_swap(model))
    kind = "decoder" if family.causal else "image encoder" if family.is_vision else "text encoder"
    packing = "" if family.is_vision else "yes" if family.packs else "refused"
    counts = f"{swapped_count} of {model.config.num_hidden_layers} layers"
    return f"| `{model_type}` | {kind} | `{family.sites}` | {counts} | {packing} |"


def group_refused_types() -> dict[str, list[str]]:
    """The other causal language models, by the reason that `swap_mixers` gives for their default config."""
    types_by_reason = defaultdict(list)
    for model_type in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - FAMILIES.keys()):
        try:
            get_family(CONFIG_MAPPING[model_type]())
        except UsageError as error:
            types_by_reason[str(error).partition(": ")[2].partition(". ")[0].rstrip(".")].append(model_type)
        except (StrictDataclassError, ValueError):
            types_by_reason["it is not in the table of families, and has no valid default config"].append(model_type)
    return types_by_reason


def main(page: Path = Path(__file__).parents[1] / "docs/transformers-coverage.md") -> None:
    """Measure which transformers architectures can be swapped.

    Args:
        page: The Markdown file to write.
    """
    refused_types = group_refused_types()
    decoder_count = sum(family.causal for family in FAMILIES.values())
    counts = {"decoder_count": decoder_count, "encoder_count": len(FAMILIES) - decoder_count}
    lines = [INTRODUCTION.format(**counts, version=transformers.__version__)]
    lines += map(format_row, sorted(FAMILIES, key=lambda name: (not FAMILIES[name].causal, name)))
    lines += ["", "## Other causal language models", "", "| why the model is refused | `model_type` |", "|---|---|"]
    for reason, model_types in refused_types.items():
        lines.append(f"| {reason} | {', '.join(f'`{name}`' for name in model_types)} |")
    lines += ["", "If a model is only missing from the table, you can [register it](transformers.md#adding-a-family)."]
    page.write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    tyro.cli(main)
