"""Bits per pixel (bpp), PSNR and MS-SSIM, measured identically for the video models and the anchor codecs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, Self

import torch
from torch import Tensor

from tokenmixers.errors import UsageError
from tokenmixers.experiments.atem.clips import Clip
from tokenmixers.experiments.atem.conditions import RgbConversion
from tokenmixers.experiments.atem.ms_ssim import compute_ms_ssim
from tokenmixers.experiments.results import JsonObject
from tokenmixers.experiments.video.color import convert_yuv420_to_rgb
from tokenmixers.utils.video import SAMPLE_DTYPES, Color, get_bit_depth, split_planes

PEAK = 255
# One frame without error would otherwise make the mean PSNR infinite.
MAX_PSNR = 100.0
# The cost in bits of an error of one quantizer step in one sample. CompressAI's lambda is 3 * this / step**2.
DISTORTION_WEIGHT = 5.0
_SAMPLES_PER_PIXEL = {"rgb": 3, "yuv420": 1.5}
_FRAME_MEAN_KEYS = ("psnr", "psnr_rgb", "psnr_y", "psnr_u", "psnr_v", "psnr_yuv", "ms_ssim")
_BATCH_FRAMES, _BATCH_PIXELS = 16, 2**20

Metrics = JsonObject  # `bpp`, `psnr` and related keys, of a clip, a run or an anchor's point in results.json


class QualityMeter:
    """Accumulates PSNR and MS-SSIM over the frames of a clip, in constant memory. docs/video-metrics.md defines them.

    Args:
        color: The layout of the frames.
        rgb_conversion: How "yuv420" frames are converted for `psnr_rgb`: as by DCVC if "dcvc", else as by CompressAI.
    """

    def __init__(self, color: Color = "rgb", rgb_conversion: RgbConversion = "tags") -> None:
        self._color = color
        self._convention: Literal["compressai", "dcvc"] = "dcvc" if rgb_conversion == "dcvc" else "compressai"
        self._sums: dict[str, float] = defaultdict(float)  # over frames
        self._pairs: list[Tensor] = []  # (2, H, W, 3): original and decoded, buffered until a batch is full

    @classmethod
    def from_clip(cls, clip: Clip) -> Self:
        return cls(clip.color, clip.rgb_conversion)

    def add_frame(self, original: Tensor, decoded: Tensor) -> None:
        """Add two frames (H, W, 3) of one bit depth. They are measured on the device of `decoded`."""
        dtypes = [torch.uint8] if self._color == "rgb" else list(SAMPLE_DTYPES.values())
        formats = [(frame.dtype, tuple(frame.shape)) for frame in (original, decoded)]
        if original.dtype not in dtypes or formats != [(original.dtype, (*original.shape[:2], 3))] * 2:
            names = " or ".join(f"two {str(dtype).removeprefix('torch.')}" for dtype in dtypes)
            raise UsageError(f"original and decoded must be {names} frames of one shape (H, W, 3), got {formats}.")
        pair = torch.stack([original.to(decoded.device), decoded])
        if len({(item.shape, item.dtype, item.device) for item in (pair, *self._pairs[:1])}) > 1:
            self._measure_batch()
        self._pairs.append(pair)
        if len(self._pairs) >= min(_BATCH_FRAMES, _BATCH_PIXELS // original.shape[:2].numel()):
            self._measure_batch()

    def compute_metrics(self, size_in_bytes: float) -> Metrics:
        """Return the metrics of all added frames. `ms_ssim` is None if a plane is too small for any window."""
        if self._pairs:
            self._measure_batch()
        if not (sums := self._sums):
            raise UsageError("There are no frames to measure.")
        frame_count, pixels = int(sums["frames"]), int(sums["pixels"])
        means = {key: sums[key] / frame_count for key in _FRAME_MEAN_KEYS if key in sums}
        return {
            **_create_rate_metrics(size_in_bytes, pixels),
            "frames": frame_count,
            "psnr": means.get("psnr_yuv", means["psnr_rgb"]),
            **{key: None if math.isnan(mean) else mean for key, mean in means.items()},
            "psnr_pooled": _compute_capped_psnr(sums["normalized_error"] / sums["samples"]),
            "identical_planes": int(sums["identical_planes"]),
        }

    def _measure_batch(self) -> None:
        frames, self._pairs = torch.stack(self._pairs, 1), []  # (2, N, H, W, 3)
        bit_depth, sums = get_bit_depth(frames), self._sums
        peak = 2**bit_depth - 1
        sums["frames"] += frames.shape[1]
        sums["pixels"] += frames.shape[1:4].numel()
        planes = {"rgb": frames} if self._color == "rgb" else dict(zip("yuv", split_planes(frames), strict=True))
        for name, plane in planes.items():
            errors = self._add_psnr(name, plane[0], plane[1], peak)
            sums["identical_planes"] += errors.count(0)
            sums["normalized_error"] += sum(errors) * plane.shape[2:].numel()
            sums["samples"] += plane[0].numel()
        if self._color == "rgb":
            original, decoded = frames.movedim(-1, 1).flatten(1, 2)
            sums["ms_ssim"] += float(compute_ms_ssim(original, decoded, peak).sum()) / 3
            return
        sums["psnr_yuv"] = (6 * sums["psnr_y"] + sums["psnr_u"] + sums["psnr_v"]) / 8
        for weight, (original, decoded) in ((6, planes["y"]), (1, torch.cat([planes["u"], planes["v"]], 1))):
            sums["ms_ssim"] += weight * float(compute_ms_ssim(original, decoded, peak).sum()) / 8
        original_rgb, decoded_rgb = (convert_yuv420_to_rgb(side, self._convention, bit_depth) for side in frames)
        self._add_psnr("rgb", original_rgb, decoded_rgb, peak)

    def _add_psnr(self, name: str, original: Tensor, decoded: Tensor, peak: int) -> list[float]:
        """Add the PSNR of each of N frames (N, ...) to the sum for `name`, and return each MSE divided by peak**2."""
        squared_errors = (original.float() - decoded).square_().flatten(1).sum(1, dtype=torch.float64)
        errors: list[float] = (squared_errors / (original[0].numel() * peak**2)).tolist()
        self._sums[f"psnr_{name}"] += sum(map(_compute_capped_psnr, errors))
        return errors


def pool_metrics(clips: Sequence[Metrics]) -> Metrics:
    """Combine the metrics of several clips: bpp from the totals, and each quality as the mean over all frames."""
    pixels = sum(clip["pixels"] for clip in clips)
    pooled = _create_rate_metrics(sum(clip["bytes"] for clip in clips), pixels)

    def compute_mean(key: str, weight: str) -> float | None:
        if any(clip[key] is None for clip in clips):
            return None
        return float(sum(clip[key] * clip[weight] for clip in clips) / sum(clip[weight] for clip in clips))

    def pool_squared_errors(key: str) -> float:
        return _compute_capped_psnr(sum(clip["pixels"] * 10 ** (-clip[key] / 10) for clip in clips) / pixels)

    if "psnr_rgb" not in clips[0]:  # In results.json 1 and 2, `psnr` is the PSNR of the overall MSE.
        return pooled | {"psnr": pool_squared_errors("psnr"), "ms_ssim": compute_mean("ms_ssim", "pixels")}
    return {
        **pooled,
        **{key: sum(clip[key] for clip in clips) for key in ("frames", "identical_planes")},
        **{key: compute_mean(key, "frames") for key in _FRAME_MEAN_KEYS if key in clips[0]},
        "psnr_pooled": pool_squared_errors("psnr_pooled"),
    }


def compute_psnr(squared_error: float, pixels: int) -> float:
    """The PSNR of a `squared_error` in 8-bit levels that is summed over three samples for each of `pixels`."""
    return _compute_capped_psnr(squared_error / (3 * pixels * PEAK**2))


def adjust_bpp(bpp: float, psnr: float, target_psnr: float, step: float, color: Color = "rgb") -> float:
    """Estimate the rate at `target_psnr` to first order, with the training loss's rate-distortion trade-off."""
    extra_error = PEAK**2 * (10 ** (-psnr / 10) - 10 ** (-target_psnr / 10))
    return bpp + _SAMPLES_PER_PIXEL[color] * DISTORTION_WEIGHT * extra_error / step**2


def _compute_capped_psnr(normalized_error: float) -> float:
    """`normalized_error` is the MSE divided by the squared peak."""
    return min(10 * math.log10(1 / normalized_error), MAX_PSNR) if normalized_error else MAX_PSNR


def _create_rate_metrics(size_in_bytes: float, pixels: int) -> Metrics:
    return {"bytes": size_in_bytes, "pixels": pixels, "bpp": 8 * size_in_bytes / pixels}
