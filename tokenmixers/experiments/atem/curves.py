"""Groups runs into rate-distortion curves, and compares the curves for each clip and seed."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean

from tokenmixers.experiments.atem import bd_rate
from tokenmixers.experiments.atem.bd_rate import Curve, IncomparableError, RatePoint
from tokenmixers.experiments.atem.metrics import Metrics, adjust_bpp
from tokenmixers.experiments.report.significance import Ranking
from tokenmixers.experiments.results import JsonObject, Run
from tokenmixers.utils.lists import format_truncated_list, group_by
from tokenmixers.utils.video import Color

PLANE_METRICS = ("psnr_y", "psnr_u", "psnr_v")
METRIC_NAMES = {"psnr": "PSNR", "psnr_y": "Y PSNR", "psnr_u": "U PSNR", "psnr_v": "V PSNR", "ms_ssim": "MS-SSIM"}
_AVERAGED_KEYS = ("bpp", "estimated_bpp", *METRIC_NAMES, "psnr_rgb", "encode_seconds", "decode_seconds")

ClipNames = Mapping[int | None, str]  # by clip index; None stands for the mean over all clips
_ALL_CLIPS: ClipNames = {None: "the mean over clips"}


def extract_curve(points: Sequence[Metrics], metric: str, clip: int | None = None) -> Curve:
    """Return the curve of the clip with index `clip`, or of all clips pooled. MS-SSIM is converted to dB."""
    points = [point if clip is None else point["clips"][clip] for point in points]
    if any(point.get(metric) is None for point in points):
        raise IncomparableError(f"there is no {METRIC_NAMES[metric]}")
    if metric != "ms_ssim":
        return [RatePoint(point["bpp"], point[metric]) for point in points]
    return [RatePoint(point["bpp"], -10 * math.log10(max(1 - point[metric], 1e-10))) for point in points]


class SeedCurves:
    """One model's runs for each seed, and their `mean` over seeds, in order of increasing rate.

    A seed that lacks one of the quantizer `steps` covers a different quality range, so it is excluded.
    """

    def __init__(self, runs: Sequence[Run], steps: Iterable[float]) -> None:
        self.steps = sorted(set(steps), reverse=True)
        self.seeds: dict[int, list[Run]] = {}
        self.incomplete_seeds: list[int] = []
        for seed, seed_runs in sorted(group_by(runs, lambda run: run["seed"]).items()):
            by_step = {run["quant_step"]: run for run in seed_runs}
            if by_step.keys() >= set(self.steps):
                self.seeds[seed] = [by_step[step] for step in self.steps]
            else:
                self.incomplete_seeds.append(seed)
        self.mean: list[Metrics] = []
        for step_runs in zip(*self.seeds.values(), strict=True):
            clips = [_average_metrics(clip) for clip in zip(*(run["clips"] for run in step_runs), strict=True)]
            self.mean.append({**_average_metrics(step_runs), "setting": step_runs[0]["quant_step"], "clips": clips})


def _average_metrics(points: Sequence[Metrics]) -> Metrics:
    keys = (key for key in _AVERAGED_KEYS if all(point.get(key) is not None for point in points))
    return {key: fmean(point[key] for point in points) for key in keys}


def average_clips(point: Metrics) -> Metrics:
    """Return a point's rate and qualities as CompressAI aggregates a test set: with equal weights for all clips."""
    return _average_metrics(point["clips"])


def pool_clips(points: Sequence[Metrics], clips: Sequence[JsonObject], indices: Sequence[int]) -> list[Metrics]:
    """Return the curve of the test clips at `indices`: their total bpp, and each quality's mean over their frames."""
    frames = [clips[index]["frames"] for index in indices]
    pixels = [clips[index]["frames"] * clips[index]["width"] * clips[index]["height"] for index in indices]
    pooled = []
    for point in points:
        records = [point["clips"][index] for index in indices]
        keys = (key for key in ("bpp", *METRIC_NAMES) if all(record.get(key) is not None for record in records))
        pooled.append({key: fmean([item[key] for item in records], pixels if key == "bpp" else frames) for key in keys})
    return pooled


def pool_overlay(overlay: JsonObject, clips: Sequence[JsonObject], indices: Sequence[int]) -> list[Metrics]:
    """Return the overlay's curve for the test clips at `indices`, which is empty if it does not cover exactly those."""
    if "sequences" not in overlay:
        return overlay["points"] if len(indices) == len(clips) else []
    curves = {index: (overlay["sequences"][index] or {}).get("points", []) for index in indices}
    if len({len(points) for points in curves.values()}) > 1:
        return []
    points = [{"clips": dict(zip(curves, records, strict=True))} for records in zip(*curves.values(), strict=True)]
    return pool_clips(points, clips, indices)


@dataclass
class RateComparison:
    """Rate changes against one baseline, as fractions. Every model's mean is over the same clips."""

    ranking: Ranking
    by_clip: dict[str, dict[int | None, float]]  # each model's mean over seeds, by clip index, where it is defined
    caveats: list[str]

    def summarize_model(self, name: str) -> JsonObject | None:
        return self.ranking.summarize_scores(name) if name in self.ranking.scores else None


def compare_with_model(
    models: Mapping[str, SeedCurves], baseline: str, metric: str, clips: Sequence[str], color: Color = "rgb"
) -> RateComparison:
    """Compute BD-rates against the mean curve of `models[baseline]`, or at one rate the size change at its PSNR."""

    def compute_change(clip: int | None, curve: Curve) -> float:
        mean = extract_curve(models[baseline].mean, metric, clip)
        if len(curve) > 1:
            return bd_rate.compute_bd_rate(mean, curve)
        (point,), (base,) = curve, mean
        return adjust_bpp(point.bpp, point.quality, base.quality, models[baseline].steps[0], color) / base.bpp - 1

    return _compare_curves(models, compute_change, metric, dict(enumerate(clips)))


def compare_with_codec(
    models: Mapping[str, SeedCurves], variants: Sequence[Sequence[Metrics]], metric: str, clips: Sequence[str]
) -> RateComparison:
    """Compute BD-rates against the lower envelope of `variants`, or at one rate the size change at equal quality."""

    @cache
    def compute_envelope(clip: int | None) -> Curve:
        return bd_rate.compute_lower_envelope([extract_curve(points, metric, clip) for points in variants])

    return _compare_with_curves(models, compute_envelope, metric, dict(enumerate(clips)))


def compare_with_overlay(
    models: Mapping[str, SeedCurves], overlay: JsonObject, metric: str, clips: Sequence[JsonObject]
) -> RateComparison:
    """Compare on each clip, or the means over clips if the overlay has only the mean over a test set."""

    def get_published_curve(clip: int | None) -> Curve:
        if clip is None:
            return extract_curve(overlay["points"], metric)
        if (sequence := overlay["sequences"][clip]) is None:
            raise IncomparableError("the overlay has no sequence of that name and frame size")
        if sequence["frames"] != clips[clip]["frames"]:
            raise IncomparableError(f"the overlay covers {sequence['frames']} frames, not {clips[clip]['frames']}")
        return extract_curve(sequence["points"], metric)

    names: ClipNames = {index: clip["name"] for index, clip in enumerate(clips)}
    return _compare_with_curves(models, get_published_curve, metric, names if "sequences" in overlay else _ALL_CLIPS)


def _compare_with_curves(
    models: Mapping[str, SeedCurves], get_baseline: Callable[[int | None], Curve], metric: str, clips: ClipNames
) -> RateComparison:
    def compute_change(clip: int | None, curve: Curve) -> float:
        if len(curve) > 1:
            return bd_rate.compute_bd_rate(get_baseline(clip), curve)
        return bd_rate.compute_rate_change(get_baseline(clip), curve[0])

    return _compare_curves(models, compute_change, metric, clips)


def _compare_curves(
    models: Mapping[str, SeedCurves],
    compute_change: Callable[[int | None, Curve], float],
    metric: str,
    clips: ClipNames,
) -> RateComparison:
    """Compute each seed's rate change on each clip, and average it over clips."""

    def extract_seed_curve(runs: Sequence[Run], clip: int | None) -> Curve:
        return extract_curve(list(map(average_clips, runs)) if clip is None else runs, metric, clip)

    changes: dict[str, dict[int | None, list[float]]] = {name: {} for name, model in models.items() if model.seeds}
    errors: dict[tuple[str, int | None], str] = {}
    for name, by_clip in changes.items():
        for clip in clips:
            try:
                curves = [extract_seed_curve(runs, clip) for runs in models[name].seeds.values()]
                by_clip[clip] = [compute_change(clip, curve) for curve in curves]
            except IncomparableError as error:
                errors[name, clip] = str(error)

    # A clip that fails for all models, such as a black one, is excluded. A model that fails on another gets no mean.
    valid_clips = {clip for by_clip in changes.values() for clip in by_clip}
    scores = {
        name: [fmean(seed) for seed in zip(*by_clip.values(), strict=True)]
        for name, by_clip in changes.items()
        if by_clip and by_clip.keys() == valid_clips
    }
    means = {name: {clip: fmean(seeds) for clip, seeds in by_clip.items()} for name, by_clip in changes.items()}
    return RateComparison(Ranking(scores), means, _format_errors(errors, valid_clips, clips))


def _format_errors(
    errors: Mapping[tuple[str, int | None], str], valid_clips: set[int | None], clips: ClipNames
) -> list[str]:
    if not valid_clips:
        return [f"no value, as {error}" for error in dict.fromkeys(errors.values())]
    affected: dict[tuple[str, str], dict[str, None]] = {}
    for (name, clip), error in errors.items():
        outcome = f"no value for {name}, because of" if clip in valid_clips else "the mean excludes"
        affected.setdefault((outcome, error), {})[clips[clip]] = None
    return [f"{outcome} {format_truncated_list(names)}, where {error}" for (outcome, error), names in affected.items()]
