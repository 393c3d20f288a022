"""The options of `tokenmixers coinflip`. This module imports without the `experiments` extra."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from tokenmixers.errors import (
    UsageError,
    create_unknown_name_error,
    require_int,
    require_non_negative,
    require_positive,
)
from tokenmixers.experiments.tasks.settings import Presets, TaskSettings
from tokenmixers.utils.lists import split_list

METHODS = ("direct", "chain", "thinking")
MAX_TRAINING_OPERATIONS, MAX_OPERATIONS = 10, 100
_MIN_PROMPT_LENGTH = 16

_CPU = {"mixers": "attention,goose,finch,mamba,gru,identity", "seeds": 5, "problems": 1000}
_PAPER = {
    "steps": 20_000,
    "seeds": 3,
    "dim": 256,
    "depth": 6,
    "head_size": 64,
    "batch_size": 256,
    "learning_rate": 0.002,
    "chunk_size": 8,
    "problems": 2000,
}


@dataclass(frozen=True, kw_only=True)
class CoinflipSettings(TaskSettings):
    """Compare direct answers, chain of thought and Thinking States on coin flips, past the lengths trained on."""

    presets: ClassVar[Presets] = {"cpu": _CPU, "paper": _PAPER}

    mixers: str = "attention,goose"
    steps: int = 2000
    dim: int = 32
    batch_size: int = 32
    methods: str = ",".join(METHODS)
    """Comma-separated, from direct, chain (of thought) and thinking (states)."""
    depth: int = 2
    """Blocks in the backbone."""
    learning_rate: float = 0.01
    """The peak learning rate, for every method."""
    weight_decay: float = 0.1
    """On the weights of linear layers, for every method."""
    chunk_size: int = 4
    """Thinking States writes a thought after this many tokens, 1 to 16. An operation takes 3."""
    layer_in: int = 0
    """Thinking States adds its state after this many blocks."""
    layer_out: int | None = None
    """Thinking States reads its thoughts after this many blocks; by default all."""
    operations: str = "2,5,10,15,20,40,70,100"
    """Comma-separated numbers of operations to score, up to 100. Training always has 1 to 10."""
    problems: int = 500
    """Problems scored at each number of operations."""
    split: Literal["test", "validation"] = "test"
    """Which problems to score. Choose settings on validation."""

    @property
    def method_names(self) -> list[str]:
        return split_list(self.methods)

    @property
    def operation_counts(self) -> list[int]:
        parts, counts = split_list(self.operations), range(1, MAX_OPERATIONS + 1)
        if not set(parts) <= set(map(str, counts)):
            raise UsageError(f"operations must list numbers from 1 to {MAX_OPERATIONS}, got {self.operations!r}.")
        return [count for count in counts if str(count) in parts]

    def validate(self) -> None:
        super().validate()
        require_int(1, depth=self.depth, chunk_size=self.chunk_size, problems=self.problems)
        require_int(1, operations=self.operation_counts[0])
        require_positive(learning_rate=self.learning_rate)
        require_non_negative(weight_decay=self.weight_decay)
        if self.chunk_size not in range(_MIN_PROMPT_LENGTH + 1):
            raise UsageError(f"chunk_size={self.chunk_size} is longer than the shortest prompt, {_MIN_PROMPT_LENGTH}.")
        for name in self.method_names:
            if name not in METHODS:
                raise create_unknown_name_error("method", name, METHODS)
