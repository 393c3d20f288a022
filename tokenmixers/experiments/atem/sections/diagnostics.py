"""The sections that show why mixers differ: the context-frame ablation, the synthetic sweeps and the bit maps."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
from PIL import Image

from tokenmixers.experiments.atem import plots
from tokenmixers.experiments.atem.curves import SeedCurves, compare_with_model
from tokenmixers.experiments.atem.metrics import Metrics, adjust_bpp
from tokenmixers.experiments.atem.sections.report_data import ReportData, format_change, format_incomplete_seeds
from tokenmixers.experiments.report import Block, PngImage, Section, Table
from tokenmixers.experiments.report.significance import Ranking
from tokenmixers.experiments.results import CONTROL, Run
from tokenmixers.utils.lists import group_by

SWEEP_PLOT, BIT_MAP_PLOT = "sweeps.png", "bit-maps.png"


def create_ablation_sections(data: ReportData) -> list[Section]:
    """Compare each ablated mixer with itself at the fewest context frames, at the rates that the ablation has."""
    steps = data.steps & {run["quant_step"] for run in data.ablation_runs} or data.steps
    rows, notes, data.summary["context"] = [], [], {}
    for mixer, ablated in group_by(data.ablation_runs, lambda run: run["mixer"]).items():
        by_count = group_by([*ablated, *data.runs.get(mixer, [])], lambda run: run["context_frames"])
        names = {count: f"{mixer} with {count}" for count in sorted(by_count)}
        models = {name: SeedCurves(by_count[count], steps) for count, name in names.items()}
        comparison = compare_with_model(models, names[min(names)], "psnr", data.clip_names, data.color)
        changes = {str(count): comparison.summarize_model(name) for count, name in names.items()}
        data.summary["context"][mixer] = {"baseline": min(names), "changes": changes}
        for count, name in names.items():
            rows.append([mixer, str(count), str(len(models[name].seeds)), *format_change(changes[str(count)])])
        notes += [*(f"{mixer}: {caveat}." for caveat in comparison.caveats), *format_incomplete_seeds(models)]
    if not rows:
        return []
    label = "BD-rate" if len(steps) > 1 else "size"
    table = Table([data.mark_estimates("mixer"), "context frames", "seeds", label, "sd", "ties"], rows)
    note = f"The {label} at equal PSNR, against the same mixer with the fewest context frames. Ties are within a mixer."
    return [Section("Context frames", [note, table.drop_empty_columns(), *notes])]


def create_sweep_sections(data: ReportData) -> list[Section]:
    runs_by_mixer, baseline = _select_runs(data, "sweeps")
    data.summary["sweeps"] = {}
    if not runs_by_mixer:
        return []
    step, means, changes = runs_by_mixer[baseline][0]["quant_step"], {}, {}

    def compare_sweeps(sweep: Sequence[Metrics], base: Sequence[Metrics]) -> float:
        """Return the relative change in the summed rate, after adjusting each point to the baseline's PSNR."""
        psnr_by_x = {point["x"]: point["psnr"] for point in base}
        rates = (adjust_bpp(point["bpp"], point["psnr"], psnr_by_x[point["x"]], step, data.color) for point in sweep)
        return sum(rates) / sum(point["bpp"] for point in base) - 1

    for kind in runs_by_mixer[baseline][0]["sweeps"]:
        seeds = {mixer: [run["sweeps"][kind] for run in runs] for mixer, runs in runs_by_mixer.items()}
        means[kind] = {mixer: _average_sweeps(sweeps) for mixer, sweeps in seeds.items()}
        base = means[kind][baseline]
        ranking = Ranking({mixer: [compare_sweeps(sweep, base) for sweep in seeds[mixer]] for mixer in seeds})
        changes[kind] = {mixer: ranking.summarize_scores(mixer) for mixer in seeds}
    psnrs = ([[point["psnr"] for point in points] for points in sweep.values()] for sweep in means.values())
    note = (
        f"The change in estimated bits against {baseline}, summed over each sweep, at quantizer step {step:g}. "
        f"At equal x the mixers' PSNRs are at most {max(np.ptp(values, axis=0).max() for values in psnrs):.2f} dB "
        "apart, which is corrected to first order."
    )
    rows = [[mixer, *(cell for kind in means for cell in format_change(changes[kind][mixer]))] for mixer in seeds]
    table = Table(["mixer (estimates)", *(title for kind in means for title in (kind, "sd", "ties"))], rows)
    png = plots.plot_sweeps(means, data.styles, baseline)
    image = PngImage(SWEEP_PLOT, "Synthetic clips generated from still images. Means over seeds.", png)
    data.summary["sweeps"] = {"baseline": baseline, "changes": changes}
    return [Section("Synthetic sweeps", [note, table.drop_empty_columns(), image])]


def create_bit_map_sections(data: ReportData) -> list[Section]:
    runs_by_mixer, baseline = _select_runs(data, "bit_map")
    if not runs_by_mixer:
        return []

    def resolve_path(relative_path: str) -> Path:
        if Path(relative_path).is_absolute() or ".." in Path(relative_path).parts:
            raise ValueError("a stored path is outside the study's directory")
        return data.directory / relative_path

    try:
        with Image.open(resolve_path(data.results["bit_map_frame"]), formats=["PNG"]) as image:
            frame = np.array(image.convert("RGB"))
        maps = {
            mixer: np.mean([np.load(resolve_path(run["bit_map"]), allow_pickle=False) for run in runs], 0)
            for mixer, runs in runs_by_mixer.items()
        }
    except (OSError, ValueError, EOFError) as error:
        # results.json is often shared without its runs directory, which no other section needs.
        cause = (error.strerror if isinstance(error, OSError) else str(error)) or "not a PNG file"
        block: Block = f"The bit maps or their frame cannot be read: {cause.rstrip('.')}."
    else:
        run = runs_by_mixer[baseline][0]
        size = run.get("token_side") or data.results["token_side"]  # Before version 3 it is not in the runs.
        caption = (
            f"Estimated bits per pixel for each {size}x{size} token of one test frame, at quantizer step "
            f"{run['quant_step']:g}. Maps are means over seeds, and each title gives the map's mean."
        )
        block = PngImage(BIT_MAP_PLOT, caption, plots.plot_bit_maps(frame, maps, size, baseline))
    return [Section("Bit allocation", [block])]


def _select_runs(data: ReportData, key: str) -> tuple[dict[str, list[Run]], str]:
    """Return each mixer's runs that have `key` and the baseline's quantizer step and token size, and that baseline."""
    runs = [run for mixer_runs in data.runs.values() for run in mixer_runs if run.get(key)]
    if not runs:
        return {}, data.reference
    first = min(runs, key=lambda run: (run["mixer"] != CONTROL, run["mixer"] != data.reference))
    comparable = [run for run in runs if all(run.get(name) == first.get(name) for name in ("quant_step", "token_side"))]
    return group_by(comparable, lambda run: run["mixer"]), first["mixer"]


def _average_sweeps(sweeps: Sequence[Sequence[Metrics]]) -> list[Metrics]:
    points_by_x = group_by((point for sweep in sweeps for point in sweep), lambda point: point["x"])
    return [
        {"x": x, **{key: fmean(point[key] for point in points) for key in ("bpp", "psnr")}}
        for x, points in sorted(points_by_x.items())
    ]
