"""A mixer stack between a token embedding and a classification head."""

from torch import Tensor, nn

from tokenmixers.mixers import MixerStack
from tokenmixers.ops.linear import Linear


class TokenModel(nn.Module):
    """`head(model(tokens))` gives logits. The head is separate so that it can run on the scored positions only."""

    def __init__(self, stack: MixerStack, vocabulary: int, classes: int) -> None:
        super().__init__()
        self.embedding, self.stack = nn.Embedding(vocabulary, stack.dim), stack
        self.norm, self.head = nn.LayerNorm(stack.dim), Linear(stack.dim, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        """(B, T) -> (B, T, C)."""
        return self.norm(self.stack(self.embedding(tokens)))
