"""The main tables: each mixer's rate change against every baseline, in each quality metric."""

import math
from collections.abc import Mapping

import numpy as np

from tokenmixers.experiments.atem import plots
from tokenmixers.experiments.atem.curves import METRIC_NAMES, PLANE_METRICS, RateComparison, pool_overlay
from tokenmixers.experiments.atem.ms_ssim import STANDARD_WINDOW, select_ms_ssim_window
from tokenmixers.experiments.atem.sections.report_data import (
    CHANGE_FORMAT,
    ReportData,
    format_change,
    format_incomplete_seeds,
)
from tokenmixers.experiments.report import Block, Column, PngImage, Section, Table
from tokenmixers.experiments.report.significance import RULE
from tokenmixers.experiments.report_files import PLOT
from tokenmixers.experiments.results import CONTROL
from tokenmixers.utils.lists import format_truncated_list, group_by


def create_rate_sections(data: ReportData) -> list[Section]:
    data.summary.update(reference=data.reference, rates=len(data.steps), is_estimate=data.is_estimate)
    for metric, by_baseline in data.comparisons.items():
        data.summary[metric] = {
            name: {mixer: changes.summarize_model(mixer) for mixer in data.runs}
            for name, changes in by_baseline.items()
        }
    if data.color != "rgb":
        data.summary["psnr_yuv"] = data.summary["psnr"]
    data.summary["caveats"] = {metric: _format_caveats(by_baseline) for metric, by_baseline in data.comparisons.items()}

    title = data.change_name[0].upper() + data.change_name[1:]
    columns = [Column("bpp", "bpp", ".4f"), *data.list_quality_columns()] if data.is_single_rate else []
    blocks = [
        *data.results.get("introduction", []),
        _format_introduction(data),
        *_create_comparison_blocks(data, "psnr", columns),
        *_format_anchor_distances(data),
        *(f"{name}: {' '.join(overlay['notes'])}" for name, overlay in data.overlays.items() if overlay["notes"]),
        *([RULE] if len(data.ranking.tested) > 1 else []),
        *format_incomplete_seeds(data.models),
        _create_curve_plot(data),
    ]
    if data.is_single_rate:
        return [Section(f"{title} at one rate", blocks)]
    sections = [Section(f"{title} in {data.psnr_name}", blocks)]
    if data.color != "rgb":
        sections.append(Section(f"{title} in Y, U and V", _create_plane_blocks(data)))
    blocks = [*_create_comparison_blocks(data, "ms_ssim", []), *_format_window_notes(data)]
    return [*sections, Section(f"{title} in MS-SSIM", blocks)]


def _format_introduction(data: ReportData) -> str:
    clips = "the test clip" if len(data.clips) == 1 else f"each of the {len(data.clips)} test clips"
    if data.is_single_rate:
        psnr_range = np.ptp([point["psnr"] for (point,) in data.means.values()])
        sentences = [
            f"One rate gives no BD-rate. This is the change in file size on {clips}, averaged. The mixers' PSNRs are "
            f"up to {psnr_range:.2f} dB apart, which is corrected to first order; anchor codecs are interpolated to "
            "equal PSNR.",
            *_format_window_notes(data),
        ]
    else:
        sentences = [f"The change in file size at equal PSNR over {len(data.steps)} rates, on {clips}, averaged."]
    sentences.append("Negative is smaller.")
    if data.results.get("is_psnr_pooled"):
        sentences.append("PSNR is that of the mean squared error over all RGB samples.")
    else:
        definition = "in RGB" if data.color == "rgb" else "(6 Y + U + V) / 8 on the source's planes"
        sentences.append(f"PSNR is {definition}, as a mean over frames.")
    if any(len(variants) > 1 for variants in data.codecs.values()):
        sentences.append("An anchor codec uses the better of 4:2:0 and 4:4:4 at each quality.")
    return " ".join([*sentences, data.results.get("conditions", "")])


def _create_comparison_blocks(data: ReportData, metric: str, columns: list[Column]) -> list[Block]:
    by_baseline = data.comparisons[metric]
    main, ranking = by_baseline[data.reference], by_baseline[data.reference].ranking
    others = {
        name: comparison
        for name, comparison in by_baseline.items()
        if name != data.reference and comparison.ranking.scores
    }
    rows = [
        [
            mixer,
            str(len(data.models[mixer].seeds)),
            *(column.format_value(column.compute_mean(data.models[mixer].mean)) for column in columns),
            *format_change(main.summarize_model(mixer)),
            *(format_change(other.summarize_model(mixer))[0] for other in others.values()),
        ]
        for mixer in dict.fromkeys([*ranking.scores, *data.models])
    ]
    header = [data.mark_estimates("mixer"), "seeds", *(column.title for column in columns)]
    header += [f"vs {data.reference}", "sd", "ties", *(f"vs {name}" for name in others)]
    has_values = any(comparison.ranking.scores for comparison in by_baseline.values())
    tables = [Table(header, rows).drop_empty_columns()] if has_values else []
    verdicts = (ranking.format_verdict(name) for name in (data.reference, CONTROL) if name in ranking.scores)
    return [*tables, *dict.fromkeys(verdicts), *_format_caveats(by_baseline)]


def _format_anchor_distances(data: ReportData) -> list[str]:
    """State how far the best mixer is from each anchor codec, on average and on its best and worst clip."""
    mixer, distances = next(iter(data.runs)), []
    for codec in data.codecs:
        comparison = data.comparisons["psnr"][codec]
        if change := comparison.summarize_model(mixer):
            changes = comparison.by_clip[mixer].values()
            text = f"{abs(change['mean']):.1%} {'more' if change['mean'] > 0 else 'fewer'} bits than {codec}"
            spread = f" ({min(changes):{CHANGE_FORMAT}} to {max(changes):{CHANGE_FORMAT}} by clip)"
            distances.append(text + spread if len(changes) > 1 else text)
    verb = "needs an estimated" if data.is_estimate else "needs"
    return [f"Distance to the anchors: at equal PSNR, {mixer} {verb} {'; '.join(distances)}."] if distances else []


def _create_curve_plot(data: ReportData) -> PngImage:
    indices = range(len(data.clips))
    overlays = {
        name: points for name, item in data.overlays.items() if (points := pool_overlay(item, data.clips, indices))
    }
    labels = plots.AxisLabels(data.psnr_name, data.change_name, data.is_estimate)
    png = plots.plot_curves(data.means, data.anchors | overlays, data.styles, data.reference, data.ranking, labels)
    caption = "Curves pool all test clips and are means over seeds. MS-SSIM in dB is -10 log10(1 - MS-SSIM)."
    return PngImage(PLOT, caption, png)


def _create_plane_blocks(data: ReportData) -> list[Block]:
    columns = [(name, metric) for name in (data.reference, *data.codecs, *data.overlays) for metric in PLANE_METRICS]
    rows = [
        [mixer, *(format_change(data.summary[metric][name][mixer])[0] for name, metric in columns)]
        for mixer in data.runs
    ]
    header = [data.mark_estimates("mixer"), *(f"{metric[-1].upper()} vs {name}" for name, metric in columns)]
    caveats = [
        f"{METRIC_NAMES[metric]}. {text}" for metric in PLANE_METRICS for text in data.summary["caveats"][metric]
    ]
    return ["The change in the size of the whole file at equal PSNR of one plane.", Table(header, rows), *caveats]


def _format_window_notes(data: ReportData) -> list[str]:
    subject, divisor = ("frames", 1) if data.color == "rgb" else ("chroma planes", 2)
    windows = group_by(
        data.clips, lambda clip: select_ms_ssim_window(*(math.ceil(clip[key] / divisor) for key in ("height", "width")))
    )
    windows.pop(STANDARD_WINDOW, None)
    notes = []
    for window, clips in windows.items():
        note = f"The {subject} of {format_truncated_list(clip['name'] for clip in clips)} are too small for MS-SSIM"
        if window is not None:
            note += f"'s usual window of {STANDARD_WINDOW} pixels. It is {window} here, so the values are not "
            note += "comparable with published ones"
        notes.append(f"{note}.")
    return notes


def _format_caveats(by_baseline: Mapping[str, RateComparison]) -> list[str]:
    """Return one sentence for each distinct caveat, which names the baselines that it affects."""
    baselines: dict[str, list[str]] = {}
    for name, comparison in by_baseline.items():
        for caveat in comparison.caveats:
            baselines.setdefault(caveat, []).append(name)
    return [f"Against {', '.join(names)}: {caveat}." for caveat, names in baselines.items()]
