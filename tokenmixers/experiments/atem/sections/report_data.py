"""A study's results, grouped into curves and compared with every baseline, and the formatting that sections share."""

from collections.abc import Mapping
from pathlib import Path

from tokenmixers.errors import UsageError
from tokenmixers.experiments.atem import plots
from tokenmixers.experiments.atem.curves import (
    PLANE_METRICS,
    RateComparison,
    SeedCurves,
    compare_with_codec,
    compare_with_model,
    compare_with_overlay,
)
from tokenmixers.experiments.report import Column
from tokenmixers.experiments.results import CONTROL, JsonObject, Results
from tokenmixers.utils.lists import group_by

REFERENCE = "attention"
CHANGE_FORMAT = "+z.1%"


class ReportData:
    """`runs` has the best mixer first. `comparisons` holds the rate changes by metric and baseline."""

    def __init__(self, directory: Path, results: Results) -> None:
        self.directory, self.results, runs = directory, results, results["runs"]
        self.summary: JsonObject = {}
        if len({(run["mixer"], run["seed"], run["context_frames"], run["quant_step"]) for run in runs}) < len(runs):
            raise UsageError("The results contain two runs with the same mixer, seed, context_frames and quant_step.")
        self.clips: list[JsonObject] = results.get("test", [])
        self.clip_names = [clip["name"] for clip in self.clips]
        self.frame_count = sum(clip["frames"] for clip in self.clips)
        self.color = results.get("color", "rgb")
        self.is_estimate = any(run.get("is_estimate") for run in runs)

        # Without the setting, as in `atem evaluate`, a mixer's main model is the one with the most context frames.
        by_mixer, setting = group_by(runs, lambda run: run["mixer"]), results.get("settings", {}).get("context_frames")
        main_counts = {mixer: setting or max(run["context_frames"] for run in by_mixer[mixer]) for mixer in by_mixer}
        main_runs = [run for run in runs if run["context_frames"] == main_counts[run["mixer"]]]
        self.ablation_runs = [run for run in runs if run["context_frames"] != main_counts[run["mixer"]]]
        self.runs = group_by(main_runs, lambda run: run["mixer"])
        self.steps = {run["quant_step"] for run in main_runs}
        self.is_single_rate = len(self.steps) == 1
        self.models = {mixer: SeedCurves(mixer_runs, self.steps) for mixer, mixer_runs in self.runs.items()}
        self.means = {mixer: model.mean for mixer, model in self.models.items() if model.seeds}
        self.reference = next((mixer for mixer in (REFERENCE, CONTROL, *self.means) if mixer in self.means), "")

        # The anchor of version 1 is a single point without `clips`, so it cannot be compared per clip.
        points = [point for point in results.get("anchors", []) if "clips" in point]
        points.sort(key=lambda point: (point["name"], point["bpp"]))
        self.anchors = group_by(points, lambda point: point["name"])
        self.codecs = group_by(self.anchors.values(), lambda points: points[0]["name"].split()[0])
        self.overlays = {overlay["name"]: overlay for overlay in results.get("overlays", [])}
        self.styles = plots.create_line_styles(self.runs, self.anchors, self.overlays)

        other_metrics = () if self.is_single_rate else (*(PLANE_METRICS if self.color != "rgb" else ()), "ms_ssim")
        self.comparisons = {metric: self._compare_baselines(metric) for metric in ("psnr", *other_metrics)}
        if self.means:
            self.ranking = self.comparisons["psnr"][self.reference].ranking
            self.runs = {mixer: self.runs[mixer] for mixer in (*self.ranking.scores, *self.runs)}

    @property
    def psnr_name(self) -> str:
        return "PSNR" if self.color == "rgb" else "YUV PSNR"

    @property
    def change_name(self) -> str:
        """What a rate change is called in this report, such as "estimated BD-rate"."""
        return f"{'estimated ' if self.is_estimate else ''}{'size' if self.is_single_rate else 'BD-rate'}"

    def mark_estimates(self, title: str) -> str:
        """Mark the title of a table's first column or of a plot's axis, if the mixers' rates are estimates."""
        return f"{title} (estimates)" if self.is_estimate else title

    def list_quality_columns(self) -> list[Column]:
        planes = [Column(metric, f"{metric[-1].upper()} dB", ".2f") for metric in PLANE_METRICS]
        return [Column("psnr", f"{self.psnr_name} dB", ".2f"), *planes, Column("ms_ssim", "MS-SSIM", ".5f")]

    def _compare_baselines(self, metric: str) -> dict[str, RateComparison]:
        """Compare all mixers with the reference, the control, each anchor codec and each overlay."""
        models, names = self.models, self.clip_names
        mixers = [mixer for mixer in dict.fromkeys([self.reference, CONTROL]) if mixer in self.means]
        return {
            **{mixer: compare_with_model(models, mixer, metric, names, self.color) for mixer in mixers},
            **{codec: compare_with_codec(models, variants, metric, names) for codec, variants in self.codecs.items()},
            **{name: compare_with_overlay(models, item, metric, self.clips) for name, item in self.overlays.items()},
        }


def format_change(change: JsonObject | None) -> list[str]:
    """Return the table cells for a rate change's mean, standard deviation and tie letters."""
    if change is None:
        return ["n/a", "", ""]
    deviation = "" if change["sd"] is None else f"{change['sd']:.2%}"
    return [format(change["mean"], CHANGE_FORMAT), deviation, change["ties"]]


def format_incomplete_seeds(models: Mapping[str, SeedCurves]) -> list[str]:
    seeds = [f"{name}, seed {seed}" for name, model in models.items() for seed in model.incomplete_seeds]
    return [f"Excluded because some rates are missing: {'; '.join(seeds)}."] if seeds else []
