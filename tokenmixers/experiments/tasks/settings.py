"""The options that the tasks share. This module imports without the `experiments` extra."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from tokenmixers.errors import require_int
from tokenmixers.experiments.settings import StudySettings

Presets = Mapping[str, Mapping[str, object]]


class _PresetMeta(type):
    """Fills in the constructor's omitted arguments from the preset, before the dataclass applies its defaults."""

    presets: Presets

    def __call__(cls, **options: object) -> object:
        return super().__call__(**{**cls.presets.get(str(options.get("preset")), {}), **options})


@dataclass(frozen=True, kw_only=True)
class TaskSettings(StudySettings, metaclass=_PresetMeta):
    """The fields' defaults are the `quick` preset. `presets` holds the defaults that each other preset changes."""

    presets: ClassVar[Presets] = {}

    preset: Literal["quick", "cpu", "paper"] = "quick"
    """The defaults of the other options. Those shown are quick's. cpu runs longer, and paper needs a GPU."""
    seeds: int = 1
    """Runs for each model, with seeds 0, 1 and so on."""
    dim: int = 64
    """Width of the model."""
    head_size: int = 16
    """For the mixers whose head_size defaults to None, as that of every built-in mixer with heads does."""
    optimizer: Literal["adamw", "muon", "muon-linear"] = "muon-linear"
    """muon-linear is Muon for linear layers and AdamW for the rest. muon also covers the mixers' other matrices."""

    def validate(self) -> None:
        super().validate()
        require_int(1, dim=self.dim, head_size=self.head_size)
