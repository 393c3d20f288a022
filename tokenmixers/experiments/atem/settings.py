"""The options of `tokenmixers atem`. This module imports without the `experiments` extra."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from tokenmixers.errors import UsageError, create_unknown_name_error, require_int, require_positive
from tokenmixers.experiments.atem.scoring_settings import ScoringSettings
from tokenmixers.experiments.recipe import OptimizerName
from tokenmixers.experiments.settings import StudySettings
from tokenmixers.utils.lists import split_list
from tokenmixers.utils.video import Color

SYNTHETIC_KINDS = ("shift", "blur", "fade", "pan")


@dataclass(frozen=True, kw_only=True)
class CompareSettings(ScoringSettings, StudySettings):
    """Train a video entropy model with each mixer, code held-out clips, and compare the rates."""

    mixers: str = "attention,pooling,mlp,cnn,finch,identity"
    """Comma-separated mixers, such as cnn:kernel_size=5 or one from --plugin FILE. identity is the control.
    A+B+C uses A in T_sep, B in T_joint and C in T_cur."""
    steps: int = 600
    """Training steps of the entropy model, for each mixer and seed."""
    batch_size: int = 16
    """Blocks of 4x4 tokens in a training step, over all processes."""
    train: Path | None = None
    """The training set: a video, a directory of videos or frames, or Vimeo-90k. The default is synthetic clips."""
    test: Path | None = None
    """The test set, in the same forms. Required with --train."""
    validation: Path | None = None
    """The clips that score the learning-rate search, in the same forms. They must be in neither of the other sets."""
    color: Color = "rgb"
    """yuv420 codes the sources' own planes, of 8 or 10 bits, and reports Y, U, V and 6:1:1 PSNR."""
    quant_step: float | tuple[float, ...] = 16.0
    """Quantizer steps from 1 to 255; a larger step gives a lower rate and quality. Pass several, such as 12 18 27 40,
    for rate-distortion curves and BD-rates. One model is trained for all of them."""
    match_parameters: bool = False
    """Widen each model's channel MLPs until it has the parameter count of the largest model, within 1%."""
    parameter_target: int | None = None
    """Match all models to this parameter count instead."""
    ablate: str = ""
    """The comma-separated subset of --mixers to train again with fewer context frames."""
    sweeps: bool = True
    """Also estimate each model's rate on synthetic clips that shift, blur and fade."""
    synthetic: str = "shift,blur,fade"
    """The kinds of synthetic clip to train and test on, without --train and --test: shift, blur, fade or pan."""

    preset: Literal["small", "paper"] = "small"
    """The model size and recipe, which supply the options left at None. paper is VCT's, with 145 M parameters."""
    dim: int | None = None
    """The model width (small: 64)."""
    depths: tuple[int, int, int] | None = None
    """The number of mixer blocks in T_sep, T_joint and T_cur (small: 1 1 2)."""
    heads: int | None = None
    """The head count of cross-attention and of the mixers that have heads (small: a head size of about 64)."""
    ends: Literal["grouped", "guided", "plain"] | None = None
    """The embedding and heads (small: grouped with dct, else guided). grouped conditions on a token's earlier channels.
    plain is VCT's, with which a narrow model cannot copy a frame."""
    context_frames: int = 2
    """The number of previous frames on which the model is conditioned: 0, 1 or 2."""
    conditioning: Literal["attention-free", "cross-attention"] | None = None
    """How T_cur uses the previous frames (small: attention-free). Cross-attention mixes tokens in every arm."""
    residual_prediction: bool = True
    """Predict the quantization error from the output of T_cur, for the synthesis transform only."""
    transform: str | None = None
    """dct (small), learned (paper), or the name of a CompressAI image model such as mbt2018-mean."""
    transform_weights: Path | None = None
    """The checkpoint of the CompressAI image model."""
    patch: int | None = None
    """The height and width of a token in pixels (small: 8 with dct, else 4)."""
    margin: int | None = None
    """The number of tokens of the previous frames on each side of a block (small: 1 with dct, else 2)."""
    rdoq: bool | None = None
    """Train and code with rate-distortion optimized quantization. The default is True for dct, which it requires."""
    channels: int | None = None
    """The number of latent channels of the learned transform (small: the number of samples in a patch)."""
    transform_steps: int | None = None
    """Steps of the first stage, which trains only the transform. The default is --steps for learned, and else 0."""
    joint_steps: int | None = None
    """Steps of the last stage, which trains both parts. The default is --steps / 4 for learned, and else 0."""
    learning_rate: float | tuple[float, ...] | None = None
    """The peak learning rate (small: 0.005). With several, such as 0.0025 0.005 0.01, each mixer tries all of them
    and uses the one with the lowest loss on the validation clips."""
    search_steps: int | None = None
    """Training steps for each candidate of the learning-rate search. The default is --steps."""
    optimizer: OptimizerName | None = None
    """small uses muon: Muon for matrices and AdamW for the rest. paper uses adamw. muon-linear applies Muon to linear
    layers only."""
    workers: int = 8
    """Threads in each process that decode training clips ahead of the step. The results do not depend on it."""

    @property
    def learning_rates(self) -> list[float]:
        """The values of `learning_rate`, in ascending order."""
        rates = self.learning_rate
        return sorted(rates) if isinstance(rates, tuple | list) else [] if rates is None else [rates]

    @property
    def augment(self) -> bool:
        """Whether crops are downscaled, mirrored and reversed. That would change the motion of synthetic clips."""
        return self.train is not None

    @property
    def synthetic_kinds(self) -> list[str]:
        """The entries of `synthetic`, in canonical order."""
        return [kind for kind in SYNTHETIC_KINDS if kind in split_list(self.synthetic)]

    def validate(self) -> None:
        super().validate()
        if (self.train is None) != (self.test is None):
            raise UsageError("Pass --train and --test together, or neither for synthetic clips.")
        for depth in self.depths or ():
            require_int(1, depths=depth)
        require_int(0, transform_steps=self.transform_steps or 0, joint_steps=self.joint_steps or 0)
        counts = {"workers": self.workers, "search_steps": self.search_steps, "parameter_target": self.parameter_target}
        require_int(1, **{name: count for name, count in counts.items() if count is not None})
        self._validate_search()
        if self.test is None and (self.test_frames, self.test_side) != (None, None):
            raise UsageError("--test-frames and --test-side apply only to videos: pass --train and --test too.")
        if self.train is not None and self.synthetic != CompareSettings.synthetic:
            raise UsageError("--synthetic applies only without --train and --test.")
        for kind in split_list(self.synthetic):
            if kind not in SYNTHETIC_KINDS:
                raise create_unknown_name_error("kind of synthetic clip", kind, SYNTHETIC_KINDS)
        if self.ablate and self.context_frames == 0:
            raise UsageError("--ablate requires --context-frames to be at least 1, got 0.")
        if self.transform_weights is not None and (self.patch, self.channels) != (None, None):
            raise UsageError("--transform-weights determines --patch and --channels: omit them.")

    def _validate_search(self) -> None:
        rates = self.learning_rates
        for rate in rates:
            require_positive(learning_rate=rate)
        if len(set(rates)) < len(rates):
            raise UsageError(f"--learning-rate must be distinct numbers, got {self.learning_rate}.")
        if len(rates) < 2 and (self.validation, self.search_steps) != (None, None):
            raise UsageError("--validation and --search-steps apply only to a search: pass several --learning-rate.")
        if len(rates) > 1 and (self.train is None) != (self.validation is None):
            raise UsageError(
                "A search over several --learning-rate needs both --train and --validation, or neither for synthetic "
                "clips."
            )
        if (self.search_steps or 0) > self.steps:
            raise UsageError(f"--search-steps must be at most --steps {self.steps}, got {self.search_steps}.")


@dataclass(frozen=True)
class EncodeSettings:
    """Compress a video with a trained model, and print the size and the quality."""

    model: Positional[Path]
    """A model.safetensors that `atem compare` wrote."""
    video: Positional[Path]
    """A video file, raw YUV, or a directory of frames. A yuv420 model requires YUV 4:2:0 of 8 or 10 bits."""
    file: Positional[Path]
    """The bitstream to write, such as clip.atem."""
    quant_step: float | None = None
    """Any step in the range that the model was trained for. The default is the lower median of its steps."""
    intra_period: int | None = None
    """The distance between frames that are coded without previous frames. By default, or with 0, only the first is."""
    device: str = "cpu"
    """The device that runs the model, such as cuda or cuda:1. The bitstream decodes on any device."""
    overwrite: bool = False
    """Replace FILE if it exists."""


@dataclass(frozen=True)
class DecodeSettings:
    """Decode a bitstream to a video."""

    model: Positional[Path]
    """The model that encoded the bitstream."""
    file: Positional[Path]
    """The bitstream."""
    video: Positional[Path]
    """The video to write (.y4m, .mkv, .mp4 and others), or a name with no extension for a directory of PNG frames."""
    device: str = "cpu"
    """The device that runs the model, such as cuda or cuda:1."""
    overwrite: bool = False
    """Replace VIDEO if it is an existing file."""
