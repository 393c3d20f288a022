"""The options of `tokenmixers groups`. This module imports without the `experiments` extra."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from tokenmixers.errors import (
    UsageError,
    create_unknown_name_error,
    require_int,
    require_non_negative,
    require_positive,
)
from tokenmixers.experiments.tasks.groups.tables import TABLES
from tokenmixers.experiments.tasks.settings import Presets, TaskSettings
from tokenmixers.utils.lists import split_list

MIN_LENGTH, MAX_LENGTH = 5, 1024

_CPU = {"mixers": "rnn,s4d,mamba,attention,goose", "max_depth": 4, "steps": 12_000, "patience": 2000}
# About 3 M parameters in each layer, and at most 1 M sequences for each model.
_PAPER = _CPU | {
    "protocol": "per-length",
    "steps": 12_800,
    "patience": 12_800,
    "dim": 512,
    "head_size": 64,
    "code_size": 0,
    "channel_mix": "mlp",
    "batch_size": 64,
    "optimizer": "adamw",
    "learning_rate": 3e-4,
    "weight_decay": 0.01,
}


@dataclass(frozen=True, kw_only=True)
class GroupsSettings(TaskSettings):
    """Find how many layers each mixer needs to multiply out a word in a finite group, as the word grows."""

    presets: ClassVar[Presets] = {"cpu": _CPU, "paper": _PAPER}

    mixers: str = "rnn,attention,goose"
    steps: int = 900
    """The maximum training steps for each model. The rate is lowered after 50% and 85% of them, at the latest."""
    batch_size: int = 96
    """Words in a step. While a curriculum's words are shorter, a step has more words and as many tokens."""
    groups: str = ",".join(TABLES)
    """Comma-separated, from Z60, A4xZ5 and A5."""
    protocol: Literal["curriculum", "per-length"] = "curriculum"
    """Train one model on words of growing length, or a model for each length from 5 up."""
    max_depth: int = 2
    """Models have 1 to this many layers. A depth is skipped once fewer layers have solved its longest words."""
    max_length: int = 20
    """The longest word."""
    patience: int = 300
    """Steps without progress on validation words after which the rate is lowered. Later rates get half as many."""
    code_size: int = 40
    """Each element has one code of this size, for input and output. 0 gives a plain embedding and head."""
    channel_mix: Literal["mlp", "swiglu"] = "swiglu"
    """The channel mixer in each block. Neither choice mixes tokens."""
    learning_rate: float = 0.02
    """The initial learning rate, for every mixer."""
    weight_decay: float = 0.15
    """On the weights of linear layers, for every mixer."""

    @property
    def group_names(self) -> list[str]:
        names_by_lowercase = {name.lower(): name for name in TABLES}
        for name in split_list(self.groups):
            if name.lower() not in names_by_lowercase:
                raise create_unknown_name_error("group", name, TABLES)
        return [names_by_lowercase[name.lower()] for name in split_list(self.groups)]

    def validate(self) -> None:
        super().validate()
        require_int(1, max_depth=self.max_depth, patience=self.patience)
        require_int(0, code_size=self.code_size)
        require_int(MIN_LENGTH, max_length=self.max_length)
        require_positive(learning_rate=self.learning_rate)
        require_non_negative(weight_decay=self.weight_decay)
        if self.max_length > MAX_LENGTH:
            raise UsageError(f"max_length must be at most {MAX_LENGTH}, got {self.max_length}.")
