"""Test conditions: which frames are coded, how often prediction restarts, and how YUV becomes RGB."""

from dataclasses import dataclass
from typing import Literal

from tokenmixers.errors import create_unknown_name_error, require_int

ConditionsName = Literal["default", "dcvc", "compressai"]
RgbConversion = Literal["tags", "dcvc", "compressai"]

_CONVERSION_DESCRIPTIONS = {
    "dcvc": "RGB is DCVC's: full-range BT.709 with bilinear chroma.",
    "compressai": "RGB is CompressAI's: full-range BT.709 with bicubic chroma.",
}


@dataclass(frozen=True)
class Conditions:
    """The conditions under which the models and the anchors code a test set."""

    frame_count: int | None = None
    """The maximum number of frames to code from each clip, or None for all."""
    intra_period: int | None = None
    """The distance between frames that are coded without previous frames, or None if only the first one is."""
    rgb_conversion: RgbConversion = "tags"
    """How a YUV clip becomes RGB for an RGB model: by its color tags, or as a project's test scripts convert it."""

    def describe(self) -> str:
        """One or two sentences for a report."""
        frames = "All frames" if self.frame_count is None else f"Up to {self.frame_count} frames"
        intra = "one intra frame" if self.intra_period is None else f"an intra period of {self.intra_period}"
        conversion = _CONVERSION_DESCRIPTIONS.get(self.rgb_conversion, "")
        return f"{frames} of each clip are coded, with {intra}. {conversion}".rstrip()


PRESETS: dict[ConditionsName, Conditions] = {
    "default": Conditions(),
    "dcvc": Conditions(frame_count=96, intra_period=32, rgb_conversion="dcvc"),  # test_conditions.md in microsoft/DCVC
    "compressai": Conditions(rgb_conversion="compressai"),
}


def resolve_conditions(
    name: ConditionsName, frame_count: int | None = None, intra_period: int | None = None
) -> Conditions:
    """The preset `name`, overridden by the arguments that are not None. `intra_period=0` means one intra frame."""
    if name not in PRESETS:
        raise create_unknown_name_error("set of test conditions", name, PRESETS)
    preset = PRESETS[name]
    if frame_count is not None:
        require_int(1, test_frames=frame_count)
    if intra_period is not None:
        require_int(0, intra_period=intra_period)
    period = preset.intra_period if intra_period is None else intra_period or None
    return Conditions(frame_count or preset.frame_count, period, preset.rgb_conversion)
