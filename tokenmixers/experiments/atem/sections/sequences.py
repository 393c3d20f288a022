"""The results for each class and each test clip, and the points of the curves."""

from collections.abc import Sequence
from statistics import fmean

from tokenmixers.experiments.atem import plots
from tokenmixers.experiments.atem.curves import RateComparison, pool_clips, pool_overlay
from tokenmixers.experiments.atem.sections.report_data import CHANGE_FORMAT, ReportData
from tokenmixers.experiments.atem.sequence_classes import classify_clip
from tokenmixers.experiments.report import Block, Column, PngImage, Section, Table
from tokenmixers.utils.lists import group_by

CLASS_PLOT = "classes.png"
MAX_CLASS_PANELS = 12
_RATE = Column("bpp", "bpp", ".4f")

ClipGroups = dict[str, list[int]]  # the indices of test clips, by the name of a class or a clip


def create_sequence_sections(data: ReportData) -> list[Section]:
    classes = group_by(range(len(data.clips)), lambda index: classify_clip(data.clips[index]))
    clips = {data.clip_names[index]: [index] for indices in classes.values() for index in indices}
    class_tables, clip_tables = (
        _create_change_tables(data, "classes", classes),
        _create_change_tables(data, "clips", clips),
    )
    note = f"The {data.change_name} in {data.psnr_name}, as a mean over seeds"
    class_blocks: list[Block] = [f"{note} and over each class's clips.", *class_tables] if len(classes) > 1 else []
    groups = {f"class {name}": indices for name, indices in classes.items() if len(classes) > 1} | clips
    sections = [
        Section("Classes", [*class_blocks, *_create_class_plot(data, classes)]),
        Section("Clips", [f"{note}.", *clip_tables] if len(clips) > 1 else [], detail=True),
        Section("Points", _create_point_blocks(data), detail=True),
        Section("Points by class and clip", _create_group_point_blocks(data, groups) if len(clips) > 1 else [], True),
    ]
    return [section for section in sections if section.blocks]


def _create_change_tables(data: ReportData, summary_key: str, groups: ClipGroups) -> list[Table]:
    """Return a table for each baseline that has values by clip."""
    tables, data.summary[summary_key] = [], {}
    for baseline, comparison in data.comparisons["psnr"].items():
        if list(data.runs) == [baseline]:
            continue
        means = {
            name: {mixer: _average_changes(comparison, mixer, indices) for mixer in data.runs}
            for name, indices in groups.items()
        }
        if any(value is not None for row in means.values() for value in row.values()):
            rows = [
                [name, *("n/a" if value is None else format(value, CHANGE_FORMAT) for value in row.values())]
                for name, row in means.items()
            ]
            tables.append(Table([data.mark_estimates(f"vs {baseline}"), *data.runs], rows))
            data.summary[summary_key][baseline] = means
    return tables


def _average_changes(comparison: RateComparison, mixer: str, indices: Sequence[int]) -> float | None:
    """As in the main table, the mean excludes a clip only if no mixer has a value for it."""
    changes = comparison.by_clip.get(mixer, {})
    valid = [index for index in indices if any(index in values for values in comparison.by_clip.values())]
    return fmean(changes[index] for index in valid) if valid and changes.keys() >= set(valid) else None


def _create_class_plot(data: ReportData, classes: ClipGroups) -> list[PngImage]:
    groups = dict(classes) if 1 < len(classes) <= MAX_CLASS_PANELS else {}
    for name, overlay in data.overlays.items():  # An overlay that lacks some clips may fit no other panel.
        indices = [index for index, sequence in enumerate(overlay.get("sequences", [])) if sequence]
        if 0 < len(indices) < len(data.clips) and not any(set(group) <= set(indices) for group in groups.values()):
            groups[f"the clips in {name}"] = indices
    if not groups:
        return []
    panels = {}
    for title, indices in groups.items():
        mixers, anchors = (
            {name: pool_clips(points, data.clips, indices) for name, points in curves.items()}
            for curves in (data.means, data.anchors)
        )
        overlays = {name: pool_overlay(overlay, data.clips, indices) for name, overlay in data.overlays.items()}
        panels[title] = mixers, anchors | {name: points for name, points in overlays.items() if points}
    png = plots.plot_classes(panels, data.styles, plots.AxisLabels(data.psnr_name, data.change_name, data.is_estimate))
    return [PngImage(CLASS_PLOT, "Curves pool the clips of each class and are means over seeds.", png)]


def _create_point_blocks(data: ReportData) -> list[Block]:
    estimates = [] if data.is_estimate else [Column("estimated_bpp", "estimated bpp", _RATE.format)]
    columns = [_RATE, *estimates, *data.list_quality_columns()]
    mixers = {data.mark_estimates(mixer): points for mixer, points in data.means.items()}
    rows = [
        [name, f"{point['setting']:g}", *(column.format_value(point.get(column.key)) for column in columns)]
        for name, points in (mixers | data.anchors).items()
        for point in points
    ]
    note = "The points of the curves. The setting is a mixer's quantizer step, JPEG's quality or a video codec's QP."
    return [note, Table(["codec", "setting", *(column.title for column in columns)], rows).drop_empty_columns()]


def _create_group_point_blocks(data: ReportData, groups: ClipGroups) -> list[Block]:
    mixer, columns = next(mixer for mixer in data.runs if mixer in data.means), [_RATE, *data.list_quality_columns()]
    rows = [
        [name, f"{step:g}", *(column.format_value(point.get(column.key)) for column in columns)]
        for name, indices in groups.items()
        for step, point in zip(
            data.models[mixer].steps, pool_clips(data.means[mixer], data.clips, indices), strict=True
        )
    ]
    table = Table([data.mark_estimates("clip"), "step", *(column.title for column in columns)], rows)
    return [
        f"The means over seeds for {mixer}. results.json has these values for every run.",
        table.drop_empty_columns(),
    ]
