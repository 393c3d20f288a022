"""The options that every experiment has. This module imports without the `experiments` extra."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

from tokenmixers.errors import create_unknown_name_error, require_int


@dataclass(frozen=True, kw_only=True)
class ExperimentSettings:
    """The options of every experiment, including one that trains nothing."""

    out: Path
    """Output directory for results.json and the report (results.html). Running the command again resumes."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The device for training and evaluation."""

    def validate(self) -> None:
        """Check the values without reading any file. A subclass extends this and calls `super().validate()`.

        Raises:
            UsageError: If a value is out of range, or is not one of its field's `Literal` choices.
        """
        for name, hint in get_type_hints(type(self)).items():
            if get_origin(hint) is Literal and getattr(self, name) not in get_args(hint):
                raise create_unknown_name_error(name, getattr(self, name), get_args(hint))

    def to_options(self) -> dict[str, object]:
        """Return the values that results.json records. Paths are omitted, because users publish that file."""
        hints = get_type_hints(type(self))
        return {
            name: value for name, value in asdict(self).items() if Path not in (hints[name], *get_args(hints[name]))
        }


@dataclass(frozen=True, kw_only=True)
class StudySettings(ExperimentSettings):
    """The base class of an experiment's settings.

    Each field is a command-line option, and the string below it is the option's help text. A subclass adds fields,
    and may redeclare these with other defaults. Values other than paths must be JSON-serializable.
    """

    mixers: str = "attention,finch,identity"
    """Comma-separated mixers, such as attention:head_size=16:bias=False or one from --plugin FILE."""
    steps: int = 1000
    """Training steps for each model."""
    seeds: int = 3
    """Runs for each mixer, with seeds 0, 1 and so on."""
    batch_size: int = 64
    """Samples in a training step, over all processes."""
    precision: Literal["no", "bf16", "fp16"] = "no"
    """Mixed precision, for training and evaluation."""

    def validate(self) -> None:
        require_int(1, steps=self.steps, seeds=self.seeds, batch_size=self.batch_size)
        super().validate()
