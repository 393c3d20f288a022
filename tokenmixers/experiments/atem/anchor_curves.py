"""Measures the anchor codecs at the settings that cover the models' range of quality."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from tokenmixers.experiments.atem.anchors import ANCHOR_SETTINGS, ANCHOR_VERSION, measure_anchor
from tokenmixers.experiments.atem.bd_rate import IncomparableError
from tokenmixers.experiments.atem.clips import Clip
from tokenmixers.experiments.atem.curves import METRIC_NAMES, extract_curve
from tokenmixers.experiments.atem.evaluation import NEAR_LOSSLESS_DB
from tokenmixers.experiments.atem.metrics import Metrics, pool_metrics
from tokenmixers.experiments.atem.score_cache import ScoreCache, TaskResult
from tokenmixers.experiments.results import Run

MARGIN_DB = 0.5

QualityRanges = dict[tuple[str, int], tuple[float, float]]  # the lowest and highest dB, by metric and clip index


def measure_anchor_curves(
    names: Sequence[str],
    clips: Sequence[Clip],
    runs: Sequence[Run],
    intra_period: int | None,
    cache: ScoreCache,
    on_task: Callable[[], None] = lambda: None,
) -> list[Metrics]:
    """Extend each anchor's curve from its median setting, until it covers `runs` in every metric on every clip.

    A point has `name` ("x264 4:2:0"), `setting` (JPEG's quality or a QP), the pooled metrics, and `clips`.
    """

    def score_clip(name: str, setting: int, clip: Clip) -> TaskResult:
        metrics = measure_anchor(name, clip, setting, intra_period)
        on_task()
        return TaskResult(metrics)

    def format_key(name: str, setting: int, index: int) -> str:
        return f"{name} v{ANCHOR_VERSION} setting{setting} clip{index}"

    ranges = {key: bounds for key, bounds in _compute_ranges(runs).items() if bounds[1] < NEAR_LOSSLESS_DB}
    curves: dict[str, dict[int, Metrics]] = {name: {} for name in names}
    while requests := [
        (name, setting) for name in names for setting in _list_next_settings(name, curves[name], ranges)
    ]:
        tasks = {
            format_key(name, setting, index): partial(score_clip, name, setting, clip)
            for name, setting in requests
            for index, clip in enumerate(clips)
        }
        scores = cache.run_tasks(tasks)
        for name, setting in requests:
            records = [{"name": clip.name, **scores[format_key(name, setting, i)]} for i, clip in enumerate(clips)]
            curves[name][setting] = {"name": name, "setting": setting, **pool_metrics(records), "clips": records}
    return [point for curve in curves.values() for point in sorted(curve.values(), key=lambda point: point["bpp"])]


def _compute_ranges(points: Sequence[Metrics]) -> QualityRanges:
    ranges = {}
    for metric in METRIC_NAMES:
        for index in range(len(points[0]["clips"])):
            with suppress(IncomparableError):
                qualities = [point.quality for point in extract_curve(points, metric, index)]
                ranges[metric, index] = min(qualities), max(qualities)
    return ranges


def _list_next_settings(name: str, curve: dict[int, Metrics], required: QualityRanges) -> list[int]:
    """Return the settings adjacent to those in `curve`, on each side where it does not cover `required`."""
    settings = ANCHOR_SETTINGS[name.split()[0]]
    if not curve:
        return [settings[len(settings) // 2]]
    covered, indices = _compute_ranges(list(curve.values())), [settings.index(setting) for setting in curve]
    needs_lower = any(covered[key][0] > low - MARGIN_DB for key, (low, _) in required.items())
    needs_higher = any(covered[key][1] < high + MARGIN_DB for key, (_, high) in required.items())
    candidates = ((min(indices) - 1, needs_lower), (max(indices) + 1, needs_higher))
    return [settings[index] for index, is_needed in candidates if is_needed and 0 <= index < len(settings)]
