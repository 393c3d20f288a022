"""The two one-layer transformers: the thinker generates a chunk's thought, and the compressor turns it into a state.

Both process one chunk at a time, so their learned position embeddings do not limit the input length.
"""

import torch
from torch import Tensor, nn

from tokenmixers.integrations.value_checks import can_read_values, needs_static_shapes
from tokenmixers.mixers import MixerBlock
from tokenmixers.mixers.attention import Attention
from tokenmixers.ops.linear import Linear
from tokenmixers.utils.modules import can_inline_call


def create_thought_mask(thoughts: Tensor, eos: int) -> Tensor:
    """bool (..., L), True up to and including each thought's first EOS."""
    is_eos = thoughts == eos
    return is_eos.cumsum(-1) == is_eos


class _ThoughtBlock(nn.Module):
    def __init__(
        self, dim: int, vocabulary: int, eos: int, chunk_size: int, max_thought: int, attention: Attention
    ) -> None:
        super().__init__()
        self.eos, self.chunk_size, self.max_thought = eos, chunk_size, max_thought
        self.embedding = nn.Embedding(vocabulary, dim)
        self.positions = nn.Parameter(torch.randn(chunk_size + max_thought, dim))
        self.block, self.norm = MixerBlock(attention), nn.LayerNorm(dim)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.positions)

    def _run_block(self, chunk: Tensor, tokens: Tensor, output_slice: slice, mask: Tensor | None = None) -> Tensor:
        """The outputs at `output_slice` of the sequence of chunk (N, c, C) followed by tokens (N, L)."""
        x = torch.cat([chunk, self.embedding(tokens)], dim=1)
        x = x + self.positions[: x.shape[1]]
        if not can_inline_call(self.block, MixerBlock):
            return self.norm(self.block(x, mask)[:, output_slice])
        return self.norm(self.block.mix_channels(self.block.mix_tokens(x, mask=mask)[:, output_slice]))


class Thinker(_ThoughtBlock):
    """A causal decoder whose prompt is a chunk's activations."""

    def __init__(
        self, dim: int, vocabulary: int, eos: int, chunk_size: int, max_thought: int, num_heads: int | None
    ) -> None:
        super().__init__(dim, vocabulary, eos, chunk_size, max_thought, Attention(dim, True, num_heads))
        self.hidden_norm, self.head = nn.LayerNorm(dim), nn.Linear(dim, vocabulary)

    def forward(self, hidden: Tensor, thoughts: Tensor) -> Tensor:
        """Logits (N, L, vocabulary) for each token of thoughts (N, L), given hidden (N, c, C) and earlier tokens."""
        shifted = nn.functional.pad(thoughts, (1, 0), value=self.eos)[:, :-1]  # EOS is also the start token.
        return self.head(self._run_block(self.hidden_norm(hidden), shifted, slice(self.chunk_size, None)))

    @torch.no_grad()
    def generate(self, hidden: Tensor, is_active: Tensor) -> Tensor:
        """Greedy thoughts (N, max_thought) for hidden (N, c, C), padded with EOS. Only active rows get one."""
        thoughts = torch.full((len(hidden), self.max_thought), self.eos, device=hidden.device)
        for index in range(self.max_thought - 1):
            # One synchronisation for each token costs less than running finished thoughts to `max_thought`.
            rows = slice(None) if needs_static_shapes(hidden) else is_active.nonzero()[:, 0]
            if not len(chunks := hidden[rows]):
                break
            tokens = self(chunks, thoughts[rows, : index + 1])[:, -1].argmax(-1)
            thoughts[rows, index] = torch.where(is_active[rows], tokens, self.eos)
            is_active = thoughts[:, index] != self.eos
        return thoughts


class Compressor(_ThoughtBlock):
    """An encoder in which a learned query for each position of a chunk attends to the thought."""

    def __init__(
        self, dim: int, vocabulary: int, eos: int, chunk_size: int, max_thought: int, num_heads: int | None
    ) -> None:
        super().__init__(dim, vocabulary, eos, chunk_size, max_thought, Attention(dim, False, num_heads))
        self.output = Linear(dim, dim, bias=False)
        self.output.set_initializer("weight", nn.init.zeros_)  # Wrapping a trained stack then preserves its outputs.

    def forward(self, thoughts: Tensor) -> Tensor:
        """Thoughts (N, L), padded with EOS -> states (N, c, C)."""
        if not can_read_values(thoughts):
            return self._encode_thoughts(thoughts)
        distinct, index = thoughts.unique(dim=0, return_inverse=True)  # Most thoughts are empty or duplicates.
        return self._encode_thoughts(distinct).index_select(0, index)

    def _encode_thoughts(self, thoughts: Tensor) -> Tensor:
        mask = nn.functional.pad(create_thought_mask(thoughts, self.eos), (self.chunk_size, 0), value=True)
        queries = self.positions.new_zeros(len(thoughts), self.chunk_size, self.positions.shape[1])
        return self.output(self._run_block(queries, thoughts, slice(self.chunk_size), mask))
