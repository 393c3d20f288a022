"""The version and sizes of a language model."""

from dataclasses import dataclass, fields
from typing import Any, Self

import torch

from tokenmixers.errors import UsageError, create_unknown_name_error, require_int, require_positive
from tokenmixers.mixers.base import Mixer
from tokenmixers.mixers.rwkv.eagle import Eagle
from tokenmixers.mixers.rwkv.finch import Finch
from tokenmixers.mixers.rwkv.goose import Goose
from tokenmixers.mixers.rwkv.rwkv4 import RWKV4
from tokenmixers.mixers.spec import MixerSpec
from tokenmixers.mixers.stack import RWKV_VERSIONS

TIME_MIXES: dict[int, type[Mixer]] = {4: RWKV4, 5: Eagle, 6: Finch, 7: Goose}
DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
OFFICIAL_NORM_EPS = 1e-5
MIXER_SIZES = {
    4: (),
    5: ("head_size",),
    6: ("head_size", "mix_rank", "decay_rank"),
    7: ("head_size", "decay_rank", "rate_rank", "value_rank", "gate_rank"),
}
"""The options of each version's time mix."""
LAYER_SETTINGS = ("eps", "dim", "causal", "num_heads", "num_groups", "version", "value_residual", "double_removal")
"""The attributes, besides weights, on which a module's result depends."""


def validate_dtype(dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise UsageError(f"dtype must be one of {', '.join(map(str, DTYPES))}; got {dtype!r}.")


@dataclass(frozen=True)
class RWKVConfig:
    """The version and sizes of a model. A size of None is the official default, or does not apply to the version.

    `head_size` and the ranks are the options of `Eagle`, `Finch` and `Goose`.
    """

    version: int
    """4, 5 (that is, 5.2), 6 or 7."""
    vocab_size: int = 65536
    dim: int = 768
    depth: int = 12
    hidden: int | None = None
    """The channel mix's hidden width."""
    head_size: int | None = None
    mix_rank: int | None = None
    decay_rank: int | None = None
    rate_rank: int | None = None
    value_rank: int | None = None
    gate_rank: int | None = None
    norm_eps: float = OFFICIAL_NORM_EPS
    """The eps of every LayerNorm but the last, like transformers' `layer_norm_epsilon`."""

    @classmethod
    def from_arguments(cls, version: int | float | str, sizes: dict[str, Any]) -> Self:
        """Resolve the arguments of `create_rwkv`. `version` is a number, or a spec such as "goose:head_size=32"."""
        versions = RWKV_VERSIONS | {"4": 4, "5": 5, "5.2": 5, "6": 6, "7": 7}
        name = str(version)
        if ":" in name:
            spec = MixerSpec.from_text(name)
            name, sizes = spec.name, sizes | spec.merge_options(spec.select_options(sizes)).options
        if name not in versions:
            raise create_unknown_name_error("RWKV version", version, versions)
        field_names = {field.name for field in fields(cls)}
        for size_name in sizes.keys() - field_names:
            raise create_unknown_name_error("size", size_name, field_names)
        return cls(versions[name], **sizes)

    def __post_init__(self) -> None:
        if not isinstance(self.version, int) or self.version not in MIXER_SIZES:
            raise UsageError(f"version must be 4, 5, 6 or 7, got {self.version!r}.")
        require_int(1, vocab_size=self.vocab_size, dim=self.dim, depth=self.depth, **self.get_mixer_options())
        if self.hidden is not None:
            require_int(1, hidden=self.hidden)
        for name in self.get_mixer_options():
            if name not in MIXER_SIZES[self.version]:
                raise UsageError(f"RWKV-{self.version} has no {name}, got {name}={getattr(self, name)}.")
        require_positive(norm_eps=self.norm_eps)

    def get_mixer_options(self) -> dict[str, Any]:
        sizes = {name: getattr(self, name) for names in MIXER_SIZES.values() for name in names}
        return {name: size for name, size in sizes.items() if size is not None}
