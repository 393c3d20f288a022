"""Random words, and a model's accuracy on their prefixes."""

from enum import IntEnum

import numpy as np
import torch
from torch import Tensor, nn

from tokenmixers.experiments.tasks.groups.tables import compute_prefix_products
from tokenmixers.experiments.training import Accelerator, Diverged

WordBatch = tuple[Tensor, Tensor]
EVALUATION_BATCH_TOKENS = 4096


class WordSplit(IntEnum):
    """The values seed the words, so changing one changes the results."""

    TRAINING = 0
    VALIDATION = 1
    TEST = 3


def sample_words(table: Tensor, count: int, length: int, split: WordSplit, *key: int) -> WordBatch:
    """Uniform words (B, T) and the product of each prefix (B, T). Each split and key has its own random numbers."""
    words = torch.from_numpy(np.random.default_rng([split, *key]).integers(len(table), size=(count, length)))
    return words, compute_prefix_products(table, words)


@torch.no_grad()
def compute_prefix_accuracy(model: nn.Module, batch: WordBatch, accelerator: Accelerator) -> Tensor:
    """Return (T,): at index t, the fraction of words whose first t + 1 products are all correct."""
    words, products = batch
    was_training = model.training
    model.eval()
    with accelerator.autocast():
        parts = words.to(accelerator.device).split(max(1, EVALUATION_BATCH_TOKENS // words.shape[1]))
        predictions = torch.cat([_predict_elements(model(part)) for part in parts]).cpu()
    model.train(was_training)
    return (predictions == products).cumprod(1).double().mean(0)


def _predict_elements(logits: Tensor) -> Tensor:
    if not logits.isfinite().all():
        raise Diverged("The model's outputs are not finite.")
    return logits.argmax(-1)


def find_longest_prefix(accuracy: Tensor | list[float], threshold: float) -> int:
    """Return the longest length whose accuracy exceeds `threshold`. Prefix accuracy never rises with length."""
    return sum(bool(value > threshold) for value in accuracy)
