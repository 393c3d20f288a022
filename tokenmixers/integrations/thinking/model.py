"""A causal stack that generates a thought after each chunk, and conditions the next chunk on it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenmixers.errors import UsageError, require_int
from tokenmixers.integrations.thinking.blocks import Compressor, Thinker, create_thought_mask
from tokenmixers.integrations.thinking.replay import can_stream, replay
from tokenmixers.integrations.thinking.schedule import PassSchedule
from tokenmixers.integrations.value_checks import assert_on_device, can_read_values
from tokenmixers.mixers import MixerStack
from tokenmixers.mixers.base import State, StreamCall, check_tokens, zero_masked
from tokenmixers.mixers.layers.padding import Packing
from tokenmixers.ops.validation import describe_value


class TeacherForcedOutput(NamedTuple):
    """The result of `ThinkingStates.forward`."""

    y: Tensor  # (B, T, C)
    thought_loss: Tensor  # cross-entropy: the mean over each sample's thought tokens, then over samples
    thought_logits: Tensor  # (B, N, L, vocabulary), and 0 for chunks that a sample does not complete


class ThinkingCache(NamedTuple):
    """The streaming state. The open chunk is the last one, which the input so far has not completed."""

    blocks: State | None  # the stack's streaming state
    state: Tensor  # (B, c, C), the compressed last thought, which is added to the open chunk
    hidden: Tensor  # (B, c, C), the open chunk's activations at layer_out
    filled: Tensor  # (B,), the open chunk's token count


class StreamOutput(NamedTuple):
    """The result of `ThinkingStates.stream` and `prefill`."""

    y: Tensor  # (B, T, C)
    thoughts: Tensor  # (B, N, max_thought), padded with EOS
    counts: Tensor  # (B,), the number of chunks that each sample completed in this call
    cache: ThinkingCache


class ThinkingStates(nn.Module):
    """Thinking States around a causal stack: (B, T, C) -> (B, T, C), with a thought after every chunk.

    From Amos et al., "Latent Reasoning with Supervised Thinking States", arXiv 2602.08332.

    Args:
        stack: Any causal stack. It becomes a submodule, and is not modified.
        vocabulary: The size of the thoughts' vocabulary.
        eos: The token that ends a thought. On its own, it is the empty thought.
        chunk_size: c, the number of unpadded tokens between two thoughts.
        layer_in: The state is added after this many blocks.
        layer_out: Thoughts are generated from the activations after this many blocks. The default is all of them.
        max_thought: The maximum length of a thought, including its EOS.
        num_heads: The head count of the thinker and the compressor. The default is that of `attention`.
    """

    def __init__(
        self,
        stack: MixerStack,
        vocabulary: int,
        eos: int,
        chunk_size: int = 8,
        layer_in: int = 0,
        layer_out: int | None = None,
        max_thought: int = 8,
        num_heads: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(stack, MixerStack):
            raise UsageError(f"stack must be a MixerStack, as create_stack returns, got {type(stack).__name__}.")
        if not stack.causal:
            raise UsageError("ThinkingStates needs a causal stack. Create it with causal=True.")
        depth = len(stack.blocks)
        layer_out = depth if layer_out is None else layer_out
        require_int(0, eos=eos, layer_in=layer_in, layer_out=layer_out)
        require_int(1, chunk_size=chunk_size)
        require_int(2, vocabulary=vocabulary, max_thought=max_thought)
        if eos >= vocabulary:
            raise UsageError(f"eos={eos} is not in a vocabulary of {vocabulary} tokens.")
        if not layer_in < layer_out <= depth:
            raise UsageError(f"Expected layer_in < layer_out <= {depth} (the depth), got {layer_in=}, {layer_out=}.")
        self.stack, self.dim, self.layer_in, self.layer_out = stack, stack.dim, layer_in, layer_out
        self.vocabulary, self.eos, self.chunk_size, self.max_thought = vocabulary, eos, chunk_size, max_thought
        sizes, parameter = (stack.dim, vocabulary, eos, chunk_size, max_thought, num_heads), next(stack.parameters())
        self.thinker, self.compressor = Thinker(*sizes).to(parameter), Compressor(*sizes).to(parameter)

    def forward(self, x: Tensor, thoughts: Tensor, mask: Tensor | None = None) -> TeacherForcedOutput:
        """Run all chunks in one pass with teacher forcing: each receives the given thought on the previous chunk.

        Args:
            x: (B, T, C).
            thoughts: Integers (B, T // chunk_size, L). Tokens after a thought's first EOS are ignored, and so are
                the thoughts on chunks that a sample does not complete.
            mask: bool (B, T), False on padding.
        """
        check_tokens(x, self.dim, mask)
        size, packing = self.chunk_size, Packing(mask)
        completed = torch.arange(x.shape[1] // size, device=x.device) < _count_valid_tokens(x, mask)[:, None] // size
        thoughts = self._validate_thoughts(thoughts, completed)
        # The first chunk's state is zero. Shifting by a chunk applies each thought to the following chunk.
        states = F.pad(self._compress_thoughts(thoughts).flatten(1, 2), (0, 0, size, 0))[:, : x.shape[1]]
        y, hidden, _ = self._run_stack(packing.pack(x), states, packing.packed_mask, None)

        chunks = hidden[:, : completed.shape[1] * size].unflatten(1, (completed.shape[1], size))
        logits = self._compute_thought_logits(chunks, thoughts, completed, y.dtype)
        is_scored = create_thought_mask(thoughts, self.eos) & completed[..., None]
        log_probs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        losses = -log_probs.gather(3, thoughts[..., None])[..., 0] * is_scored
        return TeacherForcedOutput(
            packing.unpack(y), (losses.sum((1, 2)) / is_scored.sum((1, 2)).clamp(min=1)).mean(), logits
        )

    def stream(self, x: Tensor, cache: ThinkingCache | None = None, mask: Tensor | None = None) -> StreamOutput:
        """Process x (B, T, C) chunk by chunk, generating each thought before the next chunk runs.

        T may be any length: the next call completes an open chunk. `cache` is not modified; None starts a sequence.
        """
        return self._run_passes(x, cache, mask, speculate=False)

    def prefill(self, x: Tensor, cache: ThinkingCache | None = None, mask: Tensor | None = None) -> StreamOutput:
        """Return the result of `stream` in fewer passes, by speculating that the thoughts ahead are empty."""
        return self._run_passes(x, cache, mask, speculate=True)

    def _compute_thought_logits(
        self, chunks: Tensor, thoughts: Tensor, completed: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """(B, N, L, vocabulary) from chunks (B, N, c, C) and thoughts (B, N, L), and 0 where not `completed` (B, N)."""
        if completed.numel() and not can_read_values(completed):
            chunks = torch.where(completed[..., None, None], chunks, 0.0)
            logits = self.thinker(chunks.flatten(0, 1), thoughts.flatten(0, 1)).unflatten(0, completed.shape)
            return torch.where(completed[..., None, None], logits.to(dtype), 0.0)
        logits = chunks.new_zeros(*thoughts.shape, self.vocabulary, dtype=dtype)
        if completed.numel() and completed.any():
            logits[completed] = self.thinker(chunks[completed], thoughts[completed]).to(dtype)
        return logits

    def _run_passes(self, x: Tensor, cache: ThinkingCache | None, mask: Tensor | None, speculate: bool) -> StreamOutput:
        check_tokens(x, self.dim, mask)
        starts_sequence, cache = cache is None, self._resolve_cache(cache, x)
        packing, length = Packing(mask), x.shape[1]
        x, mask, token_counts = packing.pack(x), packing.packed_mask, _count_valid_tokens(x, mask)
        schedule = PassSchedule(cache.filled, token_counts, length, self.chunk_size, starts_sequence)
        speculate, max_chunks = speculate and not schedule.is_static, schedule.count_chunks(0, length)
        # The extra slot takes the empty thoughts past the end.
        thoughts = self._create_empty_thoughts(len(x), max_chunks + 1)
        counts, outputs = torch.zeros_like(token_counts), []
        start, speculation_length = 0, length if speculate else 0
        while start < length:
            safe_length = schedule.get_safe_length(start)
            stop = min(length, start + max(speculation_length, safe_length))
            while True:
                pass_mask = None if mask is None else mask[:, start:stop]
                result, valid_lengths = self._run_pass(
                    x[:, start:stop], pass_mask, cache, schedule.count_chunks(start, stop)
                )
                valid_stop = stop if stop - start <= safe_length else start + int(valid_lengths.min())
                if valid_stop == stop:
                    break
                stop = valid_stop  # A recurrent state cannot be rewound, so the valid part runs again.
            slots = (counts[:, None] + torch.arange(result.thoughts.shape[1], device=x.device)).clamp(max=max_chunks)
            thoughts.scatter_(1, slots[..., None].expand_as(result.thoughts), result.thoughts)
            outputs.append(result.y)
            if speculate:  # Twice the last run of empty thoughts. Speculating to the end would take quadratic time.
                speculation_length = 2 * (stop - start - self.chunk_size * bool((result.thoughts != self.eos).any()))
            start, counts, cache = stop, counts + result.counts, result.cache
        return StreamOutput(packing.unpack(torch.cat(outputs, dim=1)), thoughts[:, :-1].contiguous(), counts, cache)

    def _run_pass(
        self, x: Tensor, mask: Tensor | None, cache: ThinkingCache, max_chunks: int
    ) -> tuple[StreamOutput, Tensor]:
        """One pass over packed x, assuming that its thoughts are empty. Each sample completes at most `max_chunks`.

        The second result (B, max_chunks) is the end of each chunk whose thought violates that assumption, or else T.
        """
        size, length, token_counts = self.chunk_size, x.shape[1], _count_valid_tokens(x, mask)
        positions = (cache.filled[:, None] + torch.arange(length, device=x.device))[..., None].expand_as(x)
        empty_state = self._compress_thoughts(self._create_empty_thoughts(1, min(max_chunks, 1))).flatten(1, 2)
        states = torch.cat([cache.state, empty_state.repeat(len(x), max_chunks, 1)], dim=1).gather(1, positions)
        y, hidden, blocks = self._stream_stack(x, states, mask, cache.blocks)

        cached_hidden = F.pad(cache.hidden.to(hidden.dtype), (0, 0, 0, max_chunks * size))
        chunks = cached_hidden.scatter(1, positions, zero_masked(hidden, mask)).unflatten(1, (max_chunks + 1, size))
        counts, rows = (cache.filled + token_counts) // size, torch.arange(len(x), device=x.device)
        ends = size * torch.arange(1, max_chunks + 1, device=x.device) - cache.filled[:, None]
        thoughts, state = self._create_empty_thoughts(len(x), 0), cache.state
        if max_chunks:
            completed = ends <= token_counts[:, None]
            thoughts = self.thinker.generate(chunks[:, :-1].flatten(0, 1), completed.flatten()).unflatten(0, ends.shape)
            last_state = self.compressor(thoughts[rows, (counts - 1).clamp(min=0)])
            state = torch.where(counts[:, None, None] > 0, last_state, state)
        is_misspeculated = (thoughts[..., 0] != self.eos) & (ends < token_counts[:, None])
        cache = ThinkingCache(blocks, state, chunks[rows, counts], (cache.filled + token_counts) % size)
        return StreamOutput(y, thoughts, counts, cache), torch.where(is_misspeculated, ends, length)

    def _stream_stack(
        self, x: Tensor, states: Tensor, mask: Tensor | None, block_states: State | None
    ) -> tuple[Tensor, Tensor, State]:
        if can_stream(self.stack):
            return self._run_stack(x, states, mask, block_states or [None] * len(self.stack.blocks))

        def run_joined(joined: Tensor, mask: Tensor | None) -> Tensor:
            return torch.cat(self._run_stack(joined[..., : self.dim], joined[..., self.dim :], mask, None)[:2], dim=2)

        joined, next_states = replay(run_joined, torch.cat([x, states.to(x.dtype)], dim=2), block_states, mask)
        return joined[..., : self.dim], joined[..., self.dim :], next_states

    def _run_stack(
        self, x: Tensor, states: Tensor, mask: Tensor | None, block_states: State | None
    ) -> tuple[Tensor, Tensor, State]:
        """The output, the activations at layer_out and, if `block_states` is given, the blocks' next states."""
        hidden = x

        def map_hidden(block_count: int, activations: Tensor) -> Tensor:
            nonlocal hidden
            if block_count == self.layer_out:
                hidden = activations
            return activations + states.to(activations.dtype) if block_count == self.layer_in else activations

        if block_states is None:
            y, next_states = self.stack(x, mask, map_hidden=map_hidden), None
        else:
            y, next_states = StreamCall(block_states).run(self.stack, x, mask=mask, map_hidden=map_hidden)
        return y, hidden, next_states

    def _compress_thoughts(self, thoughts: Tensor) -> Tensor:
        """(B, N, L) -> (B, N, c, C), where N may be 0."""
        if not thoughts.numel():
            return self.compressor.positions.new_zeros(*thoughts.shape[:2], self.chunk_size, self.dim)
        return self.compressor(thoughts.flatten(0, 1)).unflatten(0, thoughts.shape[:2])

    def _create_empty_thoughts(self, batch_size: int, chunk_count: int) -> Tensor:
        return torch.full((batch_size, chunk_count, self.max_thought), self.eos, device=self.thinker.positions.device)

    def _validate_thoughts(self, thoughts: Tensor, completed: Tensor) -> Tensor:
        """Returns `thoughts` with EOS at every ignored position."""
        batch_size, chunk_count = completed.shape
        if (
            not isinstance(thoughts, Tensor)
            or thoughts.dtype not in (torch.int64, torch.int32)
            or thoughts.dim() != 3
            or thoughts.shape[:2] != completed.shape
            or not 1 <= thoughts.shape[2] <= self.max_thought
        ):
            raise UsageError(
                f"thoughts must be integers of shape ({batch_size}, {chunk_count}, L), one for each whole chunk of "
                f"{self.chunk_size} tokens, with L from 1 to max_thought={self.max_thought}; "
                f"got {describe_value(thoughts)}. To generate thoughts, call stream or prefill."
            )
        thoughts = torch.where(
            create_thought_mask(thoughts, self.eos) & completed[..., None], thoughts.long(), self.eos
        )
        ends_in_eos, is_in_range = thoughts[..., -1] == self.eos, (thoughts >= 0) & (thoughts < self.vocabulary)
        if not can_read_values(thoughts):
            assert_on_device(
                ends_in_eos[..., None] & is_in_range, "A thought lacks EOS or has a token id out of range."
            )
        elif not ends_in_eos.all():
            raise UsageError(f"Every thought must end in eos={self.eos}.")
        elif not is_in_range.all():
            token = int(thoughts[~is_in_range][0])
            raise UsageError(f"A thought has the token {token}, outside a vocabulary of {self.vocabulary}.")
        return thoughts

    def _resolve_cache(self, cache: ThinkingCache | None, x: Tensor) -> ThinkingCache:
        shape, depth = (len(x), self.chunk_size, self.dim), len(self.stack.blocks)
        if cache is None:
            return ThinkingCache(None, x.new_zeros(shape), x.new_zeros(shape), x.new_zeros(len(x), dtype=torch.long))
        if not isinstance(cache, ThinkingCache):
            raise UsageError(
                f"cache must be the .cache of an earlier stream or prefill, got {type(cache).__name__}. "
                "Pass a mask as mask=."
            )
        if cache.state.shape != shape:
            raise UsageError(
                f"The cache is for (batch, chunk_size, dim) = {tuple(cache.state.shape)}, but this call has {shape}."
            )
        if isinstance(cache.blocks, list) and len(cache.blocks) != depth:
            raise UsageError(f"The cache is for {len(cache.blocks)} blocks, but the stack has {depth}.")
        return cache

    def extra_repr(self) -> str:
        return f"chunk_size={self.chunk_size}, layer_in={self.layer_in}, layer_out={self.layer_out}"


def _count_valid_tokens(x: Tensor, mask: Tensor | None) -> Tensor:
    """(B,): each sample's number of unpadded tokens."""
    return torch.full((len(x),), x.shape[1], device=x.device) if mask is None else mask.sum(1)
