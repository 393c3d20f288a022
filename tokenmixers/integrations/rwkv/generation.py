"""The decoding loops of `generate`: an eager one, and one that replays a CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from tokenmixers.errors import UsageError
from tokenmixers.integrations.rwkv.cuda_graph import run_and_capture
from tokenmixers.integrations.rwkv.sampling import NOT_FINITE, SamplingNoise, TokenSampler
from tokenmixers.mixers.base import State
from tokenmixers.utils.torch_private import tree_flatten, tree_leaves, tree_map

MIN_GRAPH_TOKENS = 8
"""Preparing a graph costs about as much as a few eager steps."""
TOKEN_READ_INTERVAL = 16
"""The number of graph replays between two reads of the tokens by the host."""


class DecodableModel(Protocol):
    """The members of `RWKVLanguageModel` that decoding uses."""

    @property
    def emb(self) -> nn.Embedding: ...
    @property
    def head(self) -> nn.Linear: ...
    def read(self, tokens: Tensor, state: State | None = None, mask: Tensor | None = None) -> State: ...


def select_rows(state: State, rows: list[int]) -> State:
    return tree_map(lambda x: x[rows], state)


class TokenDecoder:
    """Runs one call of `generate`. `tokens` holds each prompt's new ids. `noise` is None for greedy decoding."""

    def __init__(
        self,
        model: DecodableModel,
        batch_size: int,
        sampler: TokenSampler,
        noise: SamplingNoise | None,
        stop_ids: set[int],
        max_new_tokens: int,
        return_state: bool,
    ) -> None:
        self.model, self.sampler, self.noise, self.stop_ids = model, sampler, noise, stop_ids
        self.max_new_tokens, self.return_state, self.device = max_new_tokens, return_state, model.emb.weight.device
        self.tokens: list[list[int]] = [[] for _ in range(batch_size)]
        self.active_rows = list(range(batch_size))  # The rows that have not generated a stop token.
        self.logits_dtype = model.emb.weight.dtype

    def decode(self, state: State, cuda_graph: bool | None, is_capturable: bool) -> State:
        """Fill `tokens`. With `return_state`, the result is the state after each row's last token."""
        if cuda_graph and self.device.type != "cuda":
            raise UsageError(f"cuda_graph=True needs a model on a CUDA device, but this one is on {self.device}.")
        is_eligible = is_capturable and self.max_new_tokens >= MIN_GRAPH_TOKENS
        if self.max_new_tokens and (is_eligible if cuda_graph is None else cuda_graph):
            if (buffers := self.create_state_buffers(state)) is not None:
                return self.decode_with_graph(buffers)
            if cuda_graph:
                raise UsageError("cuda_graph=True needs a state of fixed size, but this model's grows with each token.")
        return self.decode_eagerly(state)

    def decode_eagerly(self, state: State) -> State:
        """Reads each token on the host, and removes finished rows from the batch."""
        batch_rows, finished_rows, finished_states = self.active_rows, [], []
        mask = None
        for step in range(self.max_new_tokens):
            self._draw_noise()
            tokens = self._sample_tokens(state, batch_rows)
            self._record_tokens(batch_rows, tokens.tolist())
            is_last = not self.active_rows or step == self.max_new_tokens - 1
            previous_state = state
            if self.return_state or not is_last:
                state = self.model.read(tokens[:, None], state, mask)
            if is_last:
                break
            if len(self.active_rows) == len(batch_rows):
                continue
            active_rows = set(self.active_rows)
            is_active = [row in active_rows for row in batch_rows]
            if self.return_state and _get_state_structure(state) != _get_state_structure(previous_state):
                # Caches of different lengths could not be concatenated, so finished rows stay, as padding.
                mask = torch.tensor(is_active, device=self.device)[:, None]
                continue
            if self.return_state:
                finished_rows += [row for row in batch_rows if row not in active_rows]
                finished_states.append(select_rows(state, [i for i, active in enumerate(is_active) if not active]))
            state = select_rows(state, [i for i, active in enumerate(is_active) if active])
            batch_rows, mask = self.active_rows, None
        if not finished_states:
            return state
        state = tree_map(lambda *parts: torch.cat(parts), *finished_states, state)
        return select_rows(state, torch.tensor(finished_rows + batch_rows).argsort().tolist())

    def create_state_buffers(self, state: State) -> State | None:
        """A copy of `state` that each step can overwrite, or None if a step changes the state's size."""
        next_state = self.model.read(torch.zeros(len(self.tokens), 1, dtype=torch.long, device=self.device), state)
        if _get_state_structure(next_state) != _get_state_structure(state):
            return None
        return tree_map(lambda new, old: new.new_empty(new.shape).copy_(old), next_state, state)

    def decode_with_graph(self, state: State) -> State:
        """Overwrites `state`, and reads the tokens every `TOKEN_READ_INTERVAL` steps. The batch keeps all its rows."""
        all_rows = self.active_rows
        tokens = torch.empty(len(all_rows), dtype=torch.long, device=self.device)
        step = self._create_in_place_step(state, tokens)
        # A CPU generator must not advance for finished rows, so that a seed gives the same tokens as on the CPU.
        has_cpu_generator = self.noise is not None and any(device.type == "cpu" for device in self.noise.devices)
        read_interval = 1 if has_cpu_generator and self.stop_ids else TOKEN_READ_INTERVAL
        replay, unread_tokens = None, []
        for token_count in range(1, self.max_new_tokens + 1):
            self._draw_noise()
            if replay is None:
                replay = run_and_capture(step, self.device)
            else:
                replay()
            unread_tokens.append(tokens.clone())
            if token_count % read_interval == 0 or token_count == self.max_new_tokens:
                for step_tokens in torch.stack(unread_tokens).tolist():
                    self._record_tokens(all_rows, step_tokens)
                unread_tokens.clear()
                if not self.active_rows:
                    break
        return state

    def _create_in_place_step(self, state: State, tokens: Tensor) -> Callable[[], None]:
        """A function that samples into `tokens` (B,) and advances `state`, with no host synchronisation."""
        all_rows, buffers = self.active_rows, tree_leaves(state)
        freezes_finished_rows = self.return_state and bool(self.stop_ids)
        stop_ids = torch.tensor(sorted(self.stop_ids), dtype=torch.long, device=self.device)
        is_active = torch.ones_like(tokens, dtype=torch.bool)

        def run_step() -> None:
            tokens.copy_(self._sample_tokens(state, all_rows))
            next_state = self.model.read(tokens.clamp(min=0)[:, None], state)
            # A mixer may return a view of its old state, which the copies below would overwrite before it is read.
            leaves = [x.clone() if _is_view_of_any(x, buffers) else x for x in tree_leaves(next_state)]
            for buffer, leaf in zip(buffers, leaves, strict=True):
                if freezes_finished_rows:
                    torch.where(is_active.view(-1, *[1] * (leaf.dim() - 1)), leaf, buffer, out=buffer)
                else:
                    buffer.copy_(leaf)
            if freezes_finished_rows:
                is_active.logical_and_((tokens[:, None] != stop_ids).all(1))

        return run_step

    def _draw_noise(self) -> None:
        if self.noise is not None:
            self.noise.draw(self.active_rows)

    def _sample_tokens(self, state: State, rows: list[int]) -> Tensor:
        """The next token of each row of `state`. `rows` are the indices of their prompts."""
        logits = self.model.head(state["hidden"].to(self.model.emb.weight))
        self.logits_dtype = logits.dtype
        noise = None if self.noise is None else self.noise.values
        if noise is not None and len(rows) < len(noise):
            noise = noise[rows]
        return self.sampler.select_tokens(logits, noise)

    def _record_tokens(self, rows: Sequence[int], tokens: Sequence[int]) -> None:
        """Append one step's `tokens` to those of `rows` that are active, and update `active_rows`."""
        token_by_row = dict(zip(rows, tokens, strict=True))
        for row in self.active_rows:
            if token_by_row[row] == NOT_FINITE:
                advice = " float16 overflows in deep RWKV models; use bfloat16."
                raise UsageError(f"The model's logits are not finite.{advice * (self.logits_dtype == torch.float16)}")
            self.tokens[row].append(token_by_row[row])
        self.active_rows = [row for row in self.active_rows if token_by_row[row] not in self.stop_ids]


def _get_state_structure(state: State) -> tuple[Any, list[Any]]:
    """The structure of `state`, with the shape of each tensor and the value of every other leaf."""
    leaves, structure = tree_flatten(state)
    return structure, [leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def _is_view_of_any(x: Tensor, buffers: list[Tensor]) -> bool:
    address = x.untyped_storage().data_ptr()
    return any(address == buffer.data_ptr() for buffer in buffers)
