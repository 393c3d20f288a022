"""Convert half of a language model's attention layers, and measure its perplexity (docs/results/conversion.md).

    python benchmarks/convert_lm.py --wikitext wikitext-2 --out benchmarks/results/conversion/smollm2.json

The conversions read WikiText-2's validation text and Python's library reference, in equal parts. The test texts are
WikiText-2's test text, Python's tutorial, how-to guides and language reference, and a collection of quotations.
"""

import json
import math
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from tokenmixers import convert_mixers
from tokenmixers.experiments.results import describe_machine
from tokenmixers.integrations.transformers.adapter import find_adapters

MAX_CHARACTERS_PER_TOKEN = 8
TRAINING_SEQUENCES_PER_TEXT = 400


@dataclass(frozen=True, kw_only=True)
class LanguageConversionSettings:
    out: Path
    """The JSON file to write."""
    wikitext: Path
    """The directory of WikiText-2's valid.txt and test.txt."""
    python_docs: Path = Path("/usr/share/doc/python3.11/html/_sources")
    """From Debian's python3.11-doc."""
    fortunes: Path = Path("/usr/share/games/fortunes")
    """From Debian's fortunes."""
    model_directory: Path | None = None
    """If given, each converted model is saved in a subdirectory."""
    model: str = "HuggingFaceTB/SmolLM2-135M"
    mixers: str = "goose,pooling"
    """Comma-separated. The first conversion selects the layers, and the others replace the same layers."""
    layer_count: int = 15
    site_steps: int = 110
    model_steps: int = 16
    batch_size: int = 3
    sequence_length: int = 256
    test_sequences: int = 32
    """For each test text."""
    test_length: int = 512


def read_texts(directory: Path, *patterns: str) -> str:
    return "".join(path.read_text("utf-8") for pattern in patterns for path in sorted(directory.glob(pattern)))


def sample_sequences(tokenizer: Any, text: str, count: int, length: int) -> Tensor:
    """(count, length), from evenly spaced offsets of `text`. The sequences do not overlap."""
    stride = len(text) // count
    window = min(stride, length * MAX_CHARACTERS_PER_TOKEN)
    # The first token may be part of a word.
    rows = [tokenizer(text[index * stride :][:window]).input_ids[1 : length + 1] for index in range(count)]
    return torch.tensor(rows)


@torch.no_grad()
def compute_losses(model: Any, sequences: Tensor) -> Tensor:
    """The cross-entropy (count, length - 1) of each token after the first."""
    logits = (model(row[None], use_cache=False).logits[0, :-1] for row in sequences)
    return torch.stack(
        [F.cross_entropy(x, row[1:], reduction="none") for x, row in zip(logits, sequences, strict=True)]
    )


def run_conversion(
    original: Any, mixer: str, token_ids: Tensor, selection: dict[str, Any], settings: LanguageConversionSettings
) -> tuple[Any, dict[str, Any]]:
    losses: dict[str, list[float]] = {}
    start = time.process_time()

    def record_loss(stage: str, step: int, loss: float) -> None:
        losses.setdefault(stage, []).append(loss)
        print(f"{mixer} {stage} {step}: loss {loss:.4f} after {time.process_time() - start:.0f} CPU s", flush=True)

    torch.manual_seed(0)
    steps = {"site_steps": settings.site_steps, "model_steps": settings.model_steps, "batch_size": settings.batch_size}
    model = convert_mixers(original, mixer, token_ids, on_step=record_loss, **steps, **selection)
    return model, {
        "parameters": model.num_parameters(),
        "depths": [adapter.site.depth for adapter in find_adapters(model).values()],
        "cpu_seconds": time.process_time() - start,
        "loss_by_fifth": {
            stage: [fmean(part) for part in np.array_split(curve, min(5, len(curve)))]
            for stage, curve in losses.items()
        },
    }


def score_models(
    models: dict[str, Any], rows: dict[str, dict[str, Any]], tokenizer: Any, settings: LanguageConversionSettings
) -> None:
    """Add each model's scores to its row, and write the results. The first model is the original."""
    test_texts = {
        "wikitext": read_texts(settings.wikitext, "test.txt"),
        "python": read_texts(settings.python_docs, "tutorial/*.txt", "howto/*.txt", "reference/*.txt"),
        "fortunes": read_texts(settings.fortunes, "people", "politics", "science", "wisdom", "work"),
    }
    test_sets = {
        name: sample_sequences(tokenizer, text, settings.test_sequences, settings.test_length)
        for name, text in test_texts.items()
    }
    recorded = {key: value for key, value in asdict(settings).items() if not isinstance(value, Path | None)}
    results = {"settings": recorded, "machine": describe_machine(torch.device("cpu")), "models": rows}
    settings.out.parent.mkdir(parents=True, exist_ok=True)
    for text, sequences in test_sets.items():
        losses = {}
        for name, model in models.items():
            start, losses[name] = time.process_time(), compute_losses(model, sequences)
            increases = losses[name] - losses["original"]
            rows[name][text] = {
                "perplexity": losses[name].mean().exp().item(),
                "loss_increase": increases.mean().item(),
                "standard_error": increases.mean(1).std().item() / math.sqrt(len(sequences)),
                "loss_increase_by_quarter": [part.mean().item() for part in increases.tensor_split(4, dim=1)],
                "cpu_seconds": time.process_time() - start,
            }
            print(name, text, rows[name][text], flush=True)
            settings.out.write_text(json.dumps(results, indent=1) + "\n")


def main(settings: LanguageConversionSettings) -> None:
    tokenizer = AutoTokenizer.from_pretrained(settings.model)
    original = AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.float32)
    training_texts = read_texts(settings.wikitext, "valid.txt"), read_texts(settings.python_docs, "library/*.txt")
    token_ids = torch.cat(
        [sample_sequences(tokenizer, x, TRAINING_SEQUENCES_PER_TEXT, settings.sequence_length) for x in training_texts]
    )
    models, rows = {"original": original}, {"original": {}}
    selection: dict[str, Any] = {"layer_count": settings.layer_count}
    for mixer in settings.mixers.split(","):
        models[mixer], rows[mixer] = run_conversion(original, mixer, token_ids, selection, settings)
        selection = {"depths": rows[mixer]["depths"]}
        if settings.model_directory is not None:
            models[mixer].save_pretrained(settings.model_directory / mixer)
    score_models(models, rows, tokenizer, settings)


if __name__ == "__main__":
    main(tyro.cli(LanguageConversionSettings))
