"""The options of `tokenmixers lm`. This module imports without the `experiments` extra."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from tokenmixers.errors import UsageError, require_int, require_non_negative, require_positive
from tokenmixers.experiments.recipe import OptimizerName
from tokenmixers.experiments.tasks.settings import Presets, TaskSettings

MAX_WINDOW_LENGTH = 1 << 20

_CPU = {
    "mixers": "attention,cnn,finch,goose,mamba2,goose+attention,identity",
    "dim": 64,
    "depth": 4,
    "length": 256,
    "mlp_ratio": 4.0,
    "steps": 2000,
    "learning_rate": 0.01,
    "weight_decay": 0.1,
    "length_factor": 8,
}
_PAPER = _CPU | {
    "dim": 512,
    "depth": 12,
    "head_size": 64,
    "length": 2048,
    "batch_size": 32,
    "steps": 20_000,
    "learning_rate": 0.002,
    "long_windows": 1024,
}


@dataclass(frozen=True, kw_only=True)
class LMSettings(TaskSettings):
    """Compare mixers and hybrids as byte-level language models on your own text."""

    presets: ClassVar[Presets] = {"cpu": _CPU, "paper": _PAPER}

    train: tuple[Path, ...]
    """UTF-8 text files to train on, or directories of them."""
    test: tuple[Path, ...]
    """UTF-8 text files to score, or directories of them. None may also be in --train."""
    mixers: str = "attention,goose,goose+attention,identity"
    """Comma-separated causal mixers, such as finch:head_size=32. The hybrid a+b repeats a, b over the blocks."""
    seeds: int = 3
    steps: int = 400
    batch_size: int = 8
    """Windows of text in a training step, over all processes."""
    length: int = 128
    """Bytes in a window, for training and for the score."""
    dim: int = 48
    depth: int = 2
    """Blocks in the model: a multiple of the number of mixers in each hybrid."""
    mlp_ratio: float = 2.0
    """The hidden width of each block's MLP as a multiple of --dim, before parameter counts are matched."""
    match_parameters: bool = True
    """Set each model's MLP width so that all have the same parameter count, within 1%."""
    parameter_target: int | None = None
    """The parameter count to match. By default that of the largest model."""
    optimizer: OptimizerName = "muon"
    learning_rate: float = 0.03
    """The peak learning rate."""
    weight_decay: float = 0.0
    """On the weight matrices."""
    length_factor: int = 4
    """The loss past the training length is measured on windows of this many times --length."""
    long_windows: int = 256
    """The maximum number of those windows, which are spread evenly over the test text."""

    @property
    def long_length(self) -> int:
        """The length of the windows on which the loss past the training length is measured."""
        return self.length * self.length_factor

    def validate(self) -> None:
        super().validate()
        require_int(2, length=self.length)
        require_int(1, depth=self.depth, length_factor=self.length_factor, long_windows=self.long_windows)
        require_positive(mlp_ratio=self.mlp_ratio, learning_rate=self.learning_rate)
        require_non_negative(weight_decay=self.weight_decay)
        if self.long_length > MAX_WINDOW_LENGTH:
            raise UsageError(
                f"length * length_factor must be at most {MAX_WINDOW_LENGTH}, got {self.length} * {self.length_factor}."
            )
        if self.parameter_target is not None:
            require_int(1, parameter_target=self.parameter_target)
            if not self.match_parameters:
                raise UsageError(f"parameter_target={self.parameter_target} has no effect with --no-match-parameters.")
        for name, paths in {"train": self.train, "test": self.test}.items():
            if not isinstance(paths, tuple | list) or not paths:
                raise UsageError(f"{name} must list at least one file or directory, got {paths!r}.")
