"""The model of the word problem, which is the same around every mixer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenmixers.experiments.tasks.groups.curriculum import Curriculum
from tokenmixers.experiments.tasks.groups.tables import ORDER
from tokenmixers.experiments.tasks.model import TokenModel
from tokenmixers.mixers import MixerStack
from tokenmixers.ops.linear import Linear, linear

START = ORDER


class CodedModel(nn.Module):
    """Like `TokenModel`, with one short code for each element, shared by the input and the output.

    A product then has the form of an input, which makes multiplying it again much quicker to learn.
    """

    def __init__(self, stack: MixerStack, code_size: int) -> None:
        super().__init__()
        self.codes, self.widen = nn.Embedding(ORDER + 1, code_size), Linear(code_size, stack.dim)
        self.stack, self.norm, self.narrow = stack, nn.LayerNorm(stack.dim), Linear(stack.dim, code_size)

    def forward(self, tokens: Tensor) -> Tensor:
        """(B, T) -> (B, T, C)."""
        codes = self.codes(torch.arange(ORDER + 1, device=tokens.device))
        return self.norm(self.stack(F.embedding(tokens, self.widen(codes))))

    def head(self, features: Tensor) -> Tensor:
        return linear(self.narrow(features), self.codes(torch.arange(ORDER, device=features.device)))


class WordModel(nn.Module):
    """The curriculum is a submodule, so that checkpoints include its state."""

    def __init__(self, stack: MixerStack, code_size: int, curriculum: Curriculum) -> None:
        super().__init__()
        self.body = CodedModel(stack, code_size) if code_size else TokenModel(stack, ORDER + 1, ORDER)
        self.curriculum = curriculum

    def forward(self, words: Tensor) -> Tensor:
        """Words (B, T) -> logits for the product of each prefix, (B, T, 60)."""
        return self.body.head(self.body(F.pad(words, (1, 0), value=START))[:, 1:])
