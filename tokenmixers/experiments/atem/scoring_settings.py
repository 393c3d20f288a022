"""The options of `atem evaluate`, and those that it shares with `atem compare`. Imports without the extra."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from tokenmixers.errors import UsageError, create_unknown_name_error, require_int
from tokenmixers.experiments.atem.conditions import Conditions, ConditionsName, resolve_conditions
from tokenmixers.experiments.settings import ExperimentSettings
from tokenmixers.utils.lists import split_list

ANCHOR_CODECS = ("JPEG", "x264", "x265")


@dataclass(frozen=True, kw_only=True)
class ScoringSettings(ExperimentSettings):
    """How models are scored on the test clips."""

    test_frames: int | None = None
    """The maximum number of frames to score from each test video."""
    test_side: int | None = None
    """Downscale test videos by an integer factor until their height and width are at most this."""
    conditions: ConditionsName = "default"
    """dcvc is 96 frames, an intra period of 32 and DCVC's conversion to RGB. compressai is CompressAI's conversion."""
    intra_period: int | None = None
    """Code every N-th frame without context, in the anchors too. 0, the default, means only the first frame."""
    rate: Literal["estimate", "files"] = "estimate"
    """estimate takes the model's estimated rate, and checks it on a sample of real files. files codes every frame."""
    check_clips: int = 1
    """The number of test clips in the sample that is encoded, decoded and timed at the lowest and highest rate."""
    check_frames: int = 4
    """The number of frames of each clip in that sample."""
    anchors: str = ",".join(ANCHOR_CODECS)
    """The comma-separated standard codecs to compare with, or none. JPEG applies only to RGB."""
    overlay: tuple[Path, ...] = ()
    """JSON files of CompressAI or DCVC, whose published curves are added to the report."""

    @property
    def test_conditions(self) -> Conditions:
        """The preset `conditions`, overridden by `test_frames` and `intra_period`."""
        return resolve_conditions(self.conditions, self.test_frames, self.intra_period)

    @property
    def anchor_codecs(self) -> list[str]:
        """The entries of `anchors`, in canonical order and case."""
        return [codec for codec in ANCHOR_CODECS if codec.lower() in split_list(self.anchors.lower())]

    def validate(self) -> None:
        super().validate()
        resolve_conditions(self.conditions, self.test_frames, self.intra_period)
        require_int(1, check_clips=self.check_clips, check_frames=self.check_frames)
        for name in split_list(self.anchors) if self.anchors != "none" else ():
            if name.lower() not in map(str.lower, ANCHOR_CODECS):
                raise create_unknown_name_error("anchor", name, (*ANCHOR_CODECS, "none"))


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(ScoringSettings):
    """Score trained models on any clips and rates, without training, and write the report of `atem compare`."""

    models: Positional[tuple[Path, ...]]
    """The output directories of `atem compare`, or model files."""
    test: Path
    """The test set: a video, a directory of videos or frames, or Vimeo-90k."""
    quant_step: tuple[float, ...] = ()
    """Quantizer steps within the range that the models were trained for. The default is the steps of training."""
    mixers: str | None = None
    """Score only these comma-separated mixers."""
    seeds: int | None = None
    """Score only the seeds below this number."""
    allow_training_clips: bool = False
    """Score test clips that the models were trained on, and mark them in the report, instead of refusing them."""

    def validate(self) -> None:
        super().validate()
        if not isinstance(self.models, tuple | list) or not self.models:
            raise UsageError(f"models must be one or more study directories or model files, got {self.models!r}.")
        if self.seeds is not None:
            require_int(1, seeds=self.seeds)
        if len(set(self.quant_step)) < len(self.quant_step):
            raise UsageError(f"--quant-step must be distinct numbers, got {self.quant_step}.")
