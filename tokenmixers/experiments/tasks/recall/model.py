"""A stack between an embedding and a head that share their weights, with its loss and its score."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenmixers.experiments.tasks.recall.data import RecallBatch
from tokenmixers.experiments.training import Accelerator
from tokenmixers.mixers import MixerStack
from tokenmixers.ops.linear import linear
from tokenmixers.utils.modules import Embedding


class RecallModel(nn.Module):
    """With tied weights, copying is one map for all tokens. `TokenModel` would have to learn it for each value."""

    def __init__(self, stack: MixerStack, vocabulary: int, embedding_std: float) -> None:
        super().__init__()
        self.embedding, self.stack, self.norm = Embedding(vocabulary, stack.dim), stack, nn.LayerNorm(stack.dim)
        self.embedding_std = embedding_std
        self.embedding.set_initializer("weight", partial(nn.init.normal_, std=embedding_std))

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """tokens (B, T) and positions (B, P) -> logits over the values, (B, P, vocabulary / 2)."""
        mixed = self.stack(self.embedding(tokens) / self.embedding_std)
        scored = self.norm(mixed.take_along_dim(positions[..., None], dim=1))
        vocabulary = self.embedding.num_embeddings
        values = self.embedding(torch.arange(vocabulary // 2, vocabulary, device=tokens.device))
        return linear(scored / (self.embedding_std * self.stack.dim**0.5), values)


class Score(NamedTuple):
    accuracy: float  # the fraction of queries that are answered correctly
    loss: float


def compute_loss(model: nn.Module, batch: RecallBatch) -> Tensor:
    return F.cross_entropy(model(batch.tokens, batch.positions).flatten(0, 1), batch.answers.flatten())


@torch.no_grad()
def evaluate_model(model: nn.Module, batches: Iterable[RecallBatch], accelerator: Accelerator) -> Score:
    model.eval()
    correct_count, loss, queries = 0, 0.0, 0
    for batch in batches:
        tokens, positions, answers = (tensor.to(accelerator.device) for tensor in batch)
        with accelerator.autocast():
            logits = model(tokens, positions).flatten(0, 1).float()
        correct_count += int((logits.argmax(1) == answers.flatten()).sum())
        loss += F.cross_entropy(logits, answers.flatten(), reduction="sum").item()
        queries += answers.numel()
    return Score(correct_count / queries, loss / queries)
