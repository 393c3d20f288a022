"""The three answering methods, around one backbone. `generate_replies` receives only the prompts."""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenmixers.experiments.tasks.coinflip.problems import EOS, HEADS, SO, TAILS, Problem
from tokenmixers.experiments.tasks.model import TokenModel
from tokenmixers.integrations.thinking import ThinkingStates
from tokenmixers.integrations.thinking.replay import can_stream, replay
from tokenmixers.utils.torch_private import tree_map_only

_IGNORE_INDEX = -100

ProblemBatch = dict[str, Tensor]


class Reply(NamedTuple):
    answer: int | None  # None unless the model names a side
    reasoning: list[int]  # a chain, or each chunk's thought, or nothing


def _parse_answer(token: int) -> int | None:
    return token if token in (HEADS, TAILS) else None


def _pad_rows(rows: Sequence[Sequence[int]], pad_token: int) -> Tensor:
    length = max(map(len, rows))
    return torch.tensor([[*row, *[pad_token] * (length - len(row))] for row in rows])


class Direct(nn.Module):
    """The answer is the token after the prompt. Calling a method gives its loss on a batch."""

    def __init__(self, backbone: TokenModel) -> None:
        super().__init__()
        self.backbone = backbone

    def get_continuation(self, problem: Problem) -> list[int]:
        return [problem.answer]

    def get_reasoning(self, problem: Problem) -> list[int]:
        return []

    def create_batch(self, problems: Sequence[Problem]) -> ProblemBatch:
        """Padded on the right, where a causal model needs no mask."""
        pairs = [(problem.prompt, self.get_continuation(problem)) for problem in problems]
        return {
            "tokens": _pad_rows([prompt + rest[:-1] for prompt, rest in pairs], EOS),
            "targets": _pad_rows([[_IGNORE_INDEX] * (len(prompt) - 1) + rest for prompt, rest in pairs], _IGNORE_INDEX),
        }

    def forward(self, batch: ProblemBatch) -> Tensor:
        return self._compute_loss(self.backbone.stack(self.backbone.embedding(batch["tokens"])), batch["targets"])

    def generate_replies(self, prompts: Sequence[Sequence[int]]) -> list[Reply]:
        x, mask = self._embed_prompts(prompts)
        return [
            Reply(_parse_answer(token), [])
            for token in self._predict_next_tokens(self.backbone.stack(x), mask).tolist()
        ]

    def _compute_logits(self, y: Tensor) -> Tensor:
        return self.backbone.head(self.backbone.norm(y))

    def _compute_loss(self, y: Tensor, targets: Tensor) -> Tensor:
        """The mean over each sample's targets, then over samples."""
        # Every position is scored, because selecting the targets by a mask would synchronize the host.
        losses = F.cross_entropy(
            self._compute_logits(y).flatten(0, 1), targets.flatten(), ignore_index=_IGNORE_INDEX, reduction="none"
        )
        return (losses.view_as(targets).sum(1) / (targets != _IGNORE_INDEX).sum(1)).mean()

    def _embed_prompts(self, prompts: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        tokens = _pad_rows(prompts, EOS).to(self.backbone.embedding.weight.device)
        return self.backbone.embedding(tokens), tokens != EOS

    def _predict_next_tokens(self, y: Tensor, mask: Tensor) -> Tensor:
        return self._decode_greedily(y[torch.arange(len(y), device=y.device), mask.sum(1) - 1])

    def _decode_greedily(self, y: Tensor) -> Tensor:
        """EOS for a state that has overflowed, whose argmax would be "heads" and so correct half the time."""
        logits = self._compute_logits(y)
        return torch.where(logits.isfinite().all(-1), logits.argmax(-1), EOS)


class Chain(Direct):
    """Chain of thought: after the prompt it writes out the steps, and the answer is the token after its first "so".

    It may write as many tokens as the prompt has, which is more than it needs.
    """

    def get_continuation(self, problem: Problem) -> list[int]:
        return problem.chain

    def get_reasoning(self, problem: Problem) -> list[int]:
        return problem.chain

    def generate_replies(self, prompts: Sequence[Sequence[int]]) -> list[Reply]:
        stack = self.backbone.stack
        stream = stack.stream if can_stream(stack) else partial(replay, stack)
        x, mask = self._embed_prompts(prompts)
        y, state = stream(x, None, mask)
        tokens = self._predict_next_tokens(y, mask)
        chains: list[list[int]] = [[] for _ in prompts]
        active = [(chain, len(prompt)) for chain, prompt in zip(chains, prompts, strict=True)]
        while True:
            for (chain, _), token in zip(active, tokens.tolist(), strict=True):
                chain.append(token)
            rows = [row for row, (chain, limit) in enumerate(active) if chain[-2:-1] != [SO] and len(chain) < limit]
            if not rows:
                return [Reply(_parse_answer(chain[-1]) if chain[-2] == SO else None, chain) for chain in chains]
            if len(rows) < len(active):
                active = [active[row] for row in rows]
                tokens, state = tree_map_only(Tensor, itemgetter(rows), (tokens, state))
            y, state = stream(self.backbone.embedding(tokens[:, None]), state)
            tokens = self._decode_greedily(y[:, 0])


class Thinking(Direct):
    """Thinking States: it writes the side that is up after every chunk, and answers directly."""

    def __init__(
        self, backbone: TokenModel, chunk_size: int, layer_in: int, layer_out: int | None, num_heads: int
    ) -> None:
        super().__init__(backbone)
        self.thinking = ThinkingStates(backbone.stack, EOS + 1, EOS, chunk_size, layer_in, layer_out, 2, num_heads)

    def get_reasoning(self, problem: Problem) -> list[int]:
        return problem.compute_thoughts(self.thinking.chunk_size)

    def create_batch(self, problems: Sequence[Problem]) -> ProblemBatch:
        sides = _pad_rows([self.get_reasoning(problem) for problem in problems], EOS)
        return super().create_batch(problems) | {"thoughts": F.pad(sides[..., None], (0, 1), value=EOS)}

    def forward(self, batch: ProblemBatch) -> Tensor:
        tokens = batch["tokens"]
        output = self.thinking(self.backbone.embedding(tokens), batch["thoughts"], tokens != EOS)
        return self._compute_loss(output.y, batch["targets"]) + output.thought_loss

    def generate_replies(self, prompts: Sequence[Sequence[int]]) -> list[Reply]:
        x, mask = self._embed_prompts(prompts)
        output = self.thinking.stream(x, mask=mask)
        answers, sides = self._predict_next_tokens(output.y, mask).tolist(), output.thoughts[..., 0].tolist()
        rows = zip(answers, sides, output.counts.tolist(), strict=True)
        return [Reply(_parse_answer(answer), thoughts[:count]) for answer, thoughts, count in rows]
