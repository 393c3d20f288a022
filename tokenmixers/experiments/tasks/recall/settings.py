"""The options of `tokenmixers recall`. This module imports without the `experiments` extra."""

import math
import re
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tokenmixers.errors import UsageError, require_int, require_non_negative, require_positive
from tokenmixers.experiments.tasks.settings import Presets, TaskSettings
from tokenmixers.utils.lists import split_list

MAX_LENGTH, MAX_VOCABULARY = 1 << 16, 1 << 20


class RecallShape(NamedTuple):
    length: int
    pairs: int

    def __str__(self) -> str:
        return f"{self.length}:{self.pairs}"


class RecallStage(NamedTuple):
    name: str
    shape: RecallShape
    steps: int
    batch_size: int


PRIMER, PRIMER_BATCH_FACTOR = RecallShape(16, 4), 8
BUDGET_LENGTH = 512

_PAPER = {
    "primer_steps": 0,
    "steps": 50_000,
    "batch_size": 128,
    "optimizer": "adamw",
    "learning_rates": "0.0001,0.00046,0.0022,0.01",
    "weight_decay": 0.1,
    "embedding_std": 0.02,
    "test_sequences": 3000,
}


@dataclass(frozen=True, kw_only=True)
class RecallSettings(TaskSettings):
    """Compare mixers on multi-query associative recall, beside the published figures."""

    presets: ClassVar[Presets] = {"cpu": {"seeds": 3}, "paper": _PAPER}

    mixers: str = "attention,rwkv4,eagle,finch"
    head_size: int = 64
    shapes: str = "64:4,128:8,256:16,512:64"
    """Comma-separated LENGTH:PAIRS, each trained on and then scored. A pair needs 4 tokens."""
    steps: int = 320
    """Training steps for each learning rate, at length 512 or more. A shape k times shorter takes 1/k as many."""
    batch_size: int = 4
    """Sequences in a step, at length 512 or more. A shape k times shorter has k times as many."""
    primer_steps: int = 1000
    """Steps on the shape 16:4, at 8 times the batch size, after which one model goes through the shapes, shortest
    first. With 0, each shape starts from new weights, as published."""
    learning_rates: str = "0.005,0.02"
    """Comma-separated peak rates. Each is tried at each shape, and the best on validation sequences is kept."""
    weight_decay: float = 0.0
    """On the weights of linear layers."""
    depth: int = 2
    """Blocks in the model."""
    mlp_ratio: float = 1.0
    """The hidden width of each block's MLP, as a multiple of the model's."""
    vocabulary: int = 8192
    """An even number of tokens. Half of them are values."""
    embedding_std: float = 0.5
    """The initial standard deviation of the embeddings. Lookups are divided by it, so smaller values learn faster."""
    test_sequences: int = 1000
    """Sequences scored at each shape. Validation has a fifth as many."""

    @property
    def shape_list(self) -> list[RecallShape]:
        return sorted(set(map(_parse_shape, split_list(self.shapes))))

    @property
    def rate_list(self) -> list[float]:
        try:
            return sorted(set(map(float, split_list(str(self.learning_rates)))))
        except ValueError:
            raise UsageError(f"learning_rates must list numbers, got {self.learning_rates!r}.") from None

    @property
    def curricula(self) -> list[list[RecallShape]]:
        """For each model that starts from new weights, the shapes that it is scored on, in order."""
        return [self.shape_list] if self.primer_steps else [[shape] for shape in self.shape_list]

    @property
    def primer_stage(self) -> RecallStage:
        return RecallStage("primer", PRIMER, self.primer_steps, PRIMER_BATCH_FACTOR * self.batch_size)

    def create_stage(self, shape: RecallShape) -> RecallStage:
        """Every shape gets as many sequences. Short ones get larger batches, so that a step has enough queries."""
        factor = max(1, BUDGET_LENGTH // shape.length)
        return RecallStage(str(shape), shape, math.ceil(self.steps / factor), self.batch_size * factor)

    def validate(self) -> None:
        super().validate()
        require_int(0, primer_steps=self.primer_steps)
        require_int(1, depth=self.depth, test_sequences=self.test_sequences, vocabulary=self.vocabulary)
        require_positive(mlp_ratio=self.mlp_ratio, embedding_std=self.embedding_std)
        require_non_negative(weight_decay=self.weight_decay)
        for rate in self.rate_list:
            require_positive(learning_rates=rate)
        pairs = max(shape.pairs for shape in self.shape_list + [PRIMER] * bool(self.primer_steps))
        if self.vocabulary % 2 or not 2 * pairs + 2 <= self.vocabulary <= MAX_VOCABULARY:
            raise UsageError(
                f"For {pairs} pairs, vocabulary must be an even number from {2 * pairs + 2} to {MAX_VOCABULARY}, "
                f"got {self.vocabulary}."
            )


def _parse_shape(text: str) -> RecallShape:
    match = re.fullmatch(r"(\d{1,18}):(\d{1,18})", text)
    if match is None:
        raise UsageError(f"shapes must list LENGTH:PAIRS, as in 64:4,128:8; got {text!r}.")
    shape = RecallShape(*map(int, match.groups()))
    if shape.length % 2 or not 4 <= 4 * shape.pairs <= shape.length <= MAX_LENGTH:
        raise UsageError(
            f"A shape needs at least 1 pair, and an even length from 4 times its pairs to {MAX_LENGTH}; got {shape}."
        )
    return shape
