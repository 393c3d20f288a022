"""The configuration of a video model, which is stored with its weights."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import geometric_mean
from typing import Any, Literal, get_args

from tokenmixers.errors import UsageError, create_unknown_name_error, require_bool, require_int, require_version
from tokenmixers.utils.video import Color

Conditioning = Literal["attention-free", "cross-attention"]
EndsType = Literal["grouped", "guided", "plain"]
DCT, LEARNED = "dct", "learned"
VERSION = 4  # of the model file
_VERSION_4_DEFAULTS = {"color": "rgb", "rdoq": False}  # the fields that version 4 adds

PRESETS: dict[str, dict[str, Any]] = {
    "small": {"depths": (1, 1, 2)},
    "paper": {
        "depths": (6, 4, 5),  # With its five cross-attention blocks, T_cur has the ten blocks of the paper.
        "dim": 768,
        "heads": 16,
        "mlp_ratio": 4.0,
        "conditioning": "cross-attention",
        "ends": "plain",
        "transform": LEARNED,
        "patch": 16,
        "channels": 192,
    },
}
# With the DCT, `small` also has these. A learned transform of that patch size takes far longer to train.
_SMALL_DCT_FIELDS = {"patch": 8, "margin": 1, "ends": "grouped"}
_MAX_VALUES = {"dim": 8192, "block": 32, "margin": 32, "patch": 64, "channels": 4096, "context_frames": 2}


@dataclass(frozen=True)
class VCTConfig:
    """The architecture of a `VideoModel`. `sep`, `joint` and `cur` have one spec for each block of their stage."""

    sep: tuple[str, ...]
    """T_sep, which mixes the window of one previous frame bidirectionally."""
    joint: tuple[str, ...]
    """T_joint, which mixes the windows of the previous frames bidirectionally."""
    cur: tuple[str, ...]
    """T_cur, which mixes the tokens of the current block causally."""
    dim: int = 64
    mlp_ratio: float = 2.0
    block: int = 4
    """The height and width of a block, in tokens."""
    margin: int = 2
    """The number of tokens by which a window extends its block on each side."""
    patch: int = 4
    """The height and width of a token, in pixels."""
    quant_step: float | tuple[float, ...] = 16.0
    """The quantizer step in 8-bit levels, or several steps for a variable-rate model."""
    context_frames: int = 2
    conditioning: Conditioning = "attention-free"
    """How T_cur uses T_joint: by adding the co-located features, or by cross-attention after each block."""
    ends: EndsType = "guided"
    """The embedding and heads. `plain` is VCT's; `guided` adds the skip connections that a narrow model needs;
    `grouped` also conditions each group of a token's channels on the preceding groups."""
    residual_prediction: bool = True
    """Whether to predict the quantization error from the output of T_cur, for the synthesis transform only."""
    heads: int | None = None
    """The head count of cross-attention and of the mixers whose spec does not set it. By default, about dim / 64."""
    dropout: float = 0.0
    transform: str = DCT
    """`dct`, `learned`, or the registered name of the CompressAI image model whose g_a and g_s are used."""
    transform_arguments: dict[str, Any] | None = None
    """The image model's constructor arguments. If None, its `from_state_dict` rebuilds it."""
    channels: int | None = None
    """The number of latent channels. The default, which the DCT requires, is the number of samples in a patch."""
    color: Color = "rgb"
    """The format of the frames. With `yuv420` the channels are Y, U and V, and chroma is constant over 2x2 pixels."""
    rdoq: bool = False
    """Whether the encoder uses rate-distortion optimized quantization (RDOQ), which requires the DCT."""

    @classmethod
    def preset(cls, name: str, mixers: str | Sequence[str], **overrides: Any) -> "VCTConfig":
        """Create the `small` or `paper` configuration, with one spec for all stages or three, one for each.

        `overrides` are fields, or `depths`, the number of blocks in each stage.
        """
        if name not in PRESETS:
            raise create_unknown_name_error("preset", name, PRESETS)
        fields = PRESETS[name] | overrides
        if name == "small" and fields.get("transform", DCT) == DCT:
            fields = _SMALL_DCT_FIELDS | fields
        names, depths = (mixers,) * 3 if isinstance(mixers, str) else mixers, fields.pop("depths")
        if len(names) != 3 or len(depths) != 3:
            raise UsageError(f"mixers and depths must have one entry for each of 3 stages, got {mixers!r}, {depths!r}.")
        sep, joint, cur = ((mixer,) * depth for mixer, depth in zip(names, depths, strict=True))
        return cls(sep, joint, cur, **fields)

    def to_json(self) -> str:
        """Serialize as the oldest version that can hold the configuration, so that a model's hash does not change."""
        fields = asdict(self)
        if self.ends == "grouped" or not _VERSION_4_DEFAULTS.items() <= fields.items():
            return json.dumps({"version": 4, "config": fields})
        fields = {name: value for name, value in fields.items() if name not in _VERSION_4_DEFAULTS}
        has_options = any(":" in mixer for mixer in (*self.sep, *self.joint, *self.cur))
        return json.dumps({"version": 3 if has_options else 2, "config": fields})

    @classmethod
    def from_json(cls, text: str) -> tuple["VCTConfig", int]:
        """Parse a stored configuration of any version. Returns it and its version."""
        stored = json.loads(text)
        version = stored["version"]
        require_version("The model", version, VERSION)
        defaults = {"residual_prediction": False} if version == 1 else {}
        return cls(**defaults | stored["config"]), version

    def __post_init__(self) -> None:
        for stage in ("sep", "joint", "cur"):
            mixers = getattr(self, stage)
            if not isinstance(mixers, tuple | list) or not mixers:
                raise UsageError(f"{stage} must name a mixer for each of its blocks, as in ('cnn',); got {mixers!r}.")
            object.__setattr__(self, stage, tuple(mixers))
        require_int(1, dim=self.dim, block=self.block, patch=self.patch, channels=self.latent_channels)
        require_int(0, margin=self.margin, context_frames=self.context_frames)
        require_bool(residual_prediction=self.residual_prediction, rdoq=self.rdoq)
        for name, limit in _MAX_VALUES.items():
            if (getattr(self, name) or 0) > limit:
                raise UsageError(f"{name} must be at most {limit}, got {getattr(self, name)}.")
        for name, choices in (("conditioning", Conditioning), ("ends", EndsType), ("color", Color)):
            if getattr(self, name) not in get_args(choices):
                raise create_unknown_name_error(name, getattr(self, name), get_args(choices))
        steps = self.quant_steps
        if not steps or len(set(steps)) < len(steps) or not all(1 <= step <= 255 for step in steps):
            raise UsageError(f"quant_step must be one or more distinct numbers from 1 to 255, got {self.quant_step}.")
        object.__setattr__(self, "quant_step", steps if len(steps) > 1 else steps[0])
        if not 0 <= self.dropout < 1:
            raise UsageError(f"dropout must be at least 0 and below 1, got {self.dropout}.")
        self._validate_transform()

    def _validate_transform(self) -> None:
        if self.color == "yuv420" and self.patch % 2:
            raise UsageError(f"color='yuv420' requires an even patch, got {self.patch}.")
        if self.color == "yuv420" and self.transform not in (DCT, LEARNED):
            raise UsageError(
                f"transform={self.transform!r} is pretrained on RGB. With color='yuv420', use {DCT!r} or {LEARNED!r}."
            )
        if self.rdoq and self.transform != DCT:
            raise UsageError(f"rdoq=True requires transform={DCT!r}, got {self.transform!r}.")
        if self.transform == DCT and self.latent_channels != self.patch_samples:
            raise UsageError(f"With patch={self.patch} the DCT has {self.patch_samples} channels, not {self.channels}.")

    @property
    def window(self) -> int:
        """The height and width of a window, in tokens."""
        return self.block + 2 * self.margin

    @property
    def block_pixels(self) -> int:
        """The height and width of a block, in pixels."""
        return self.block * self.patch

    @property
    def patch_samples(self) -> int:
        """The number of samples in a patch: 3 per pixel in RGB, and 1.5 in YUV 4:2:0."""
        return 3 * self.patch**2 // (2 if self.color == "yuv420" else 1)

    @property
    def latent_channels(self) -> int:
        return self.patch_samples if self.channels is None else self.channels

    @property
    def quant_steps(self) -> tuple[float, ...]:
        """The quantizer steps in ascending order."""
        steps = self.quant_step if isinstance(self.quant_step, tuple | list) else [self.quant_step]
        return tuple(sorted(map(float, steps)))

    @property
    def central_step(self) -> float:
        """The geometric mean of `quant_steps`, by which the step is normalized for the model."""
        steps = self.quant_steps
        return geometric_mean(steps) if len(steps) > 1 else steps[0]

    def resolve_quant_step(self, step: float | None) -> float:
        """Validate `step` against the range of `quant_steps`. None selects their lower median."""
        steps = self.quant_steps
        if step is None:
            return steps[(len(steps) - 1) // 2]
        if not steps[0] <= step <= steps[-1]:
            supported = f"steps from {steps[0]:g} to {steps[-1]:g}" if len(steps) > 1 else f"step {steps[0]:g} only"
            raise UsageError(f"The model was trained for quantizer {supported}, not for {step:g}.")
        return float(step)
