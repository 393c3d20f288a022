"""The report's plots. Each `plot_*` function returns the bytes of a PNG file."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from statistics import fmean
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, PercentFormatter

from tokenmixers.experiments.atem.bd_rate import IncomparableError, interpolate_rates
from tokenmixers.experiments.atem.curves import extract_curve
from tokenmixers.experiments.atem.metrics import Metrics
from tokenmixers.experiments.report.document import escape_unprintable
from tokenmixers.experiments.report.plot import CONTROL_COLOR, draw_seeds, render_png
from tokenmixers.experiments.report.significance import Ranking
from tokenmixers.experiments.results import CONTROL, JsonObject

Styles = Mapping[str, JsonObject]
Series = Mapping[str, Sequence[Metrics]]

_ANCHOR_COLORS = {"JPEG": "#00695c", "x265": "#8e0152"}
_SWEEP_LABELS = {"shift": "x: pixels per frame", "blur": "x: sigma per frame", "fade": "x: fraction per frame"}
_MAP_COLUMNS = 5
_MARGIN_DB = 0.25  # A mixer's end points may lie slightly outside the reference's PSNR range.


class AxisLabels(NamedTuple):
    psnr: str  # such as "YUV PSNR"
    change: str  # such as "estimated BD-rate"
    is_estimate: bool

    def format_quality(self, metric: str) -> str:
        return f"{self.psnr if metric == 'psnr' else 'MS-SSIM'} (dB)"


def create_line_styles(mixers: Iterable[str], anchors: Iterable[str] = (), overlays: Iterable[str] = ()) -> Styles:
    """A mixer has the same style in every plot, and markers distinguish mixers without color."""
    palette = colormaps["tab10"]
    colors = cycle(palette(index) for index in range(palette.N) if index != 7)  # Index 7 is the control's gray.
    styles: dict[str, JsonObject] = {
        mixer: {"color": CONTROL_COLOR if mixer == CONTROL else next(colors), "marker": marker, "markersize": 4}
        for mixer, marker in zip(mixers, cycle("os^vDP<>X*"))
    }
    for name in anchors:
        color = _ANCHOR_COLORS.get(name.split()[0], "black")
        styles[name] = {"color": color, "marker": ".", "linestyle": ":" if name.endswith("4:4:4") else "--"}
    for name, color, marker in zip(overlays, cycle(colormaps["Dark2"](range(7))), cycle("x+1234")):
        styles[name] = {"color": tuple(color), "marker": marker, "linestyle": "-."}
    return {name: {"linewidth": 1.2, **style} for name, style in styles.items()}


@render_png
def plot_curves(
    mixers: Series, anchors: Series, styles: Styles, reference: str, ranking: Ranking, labels: AxisLabels
) -> Figure:
    """Above, rate-distortion curves. Below, the differences between mixers, which are too small to see there."""
    figure = Figure(figsize=(10, 8.6))
    (psnr, ms_ssim), (relative, seeds) = figure.subplots(2, 2)
    for axes, metric in ((psnr, "psnr"), (ms_ssim, "ms_ssim")):
        try:
            _draw_curves(axes, mixers, anchors, styles, metric, labels)
        except IncomparableError:
            axes.text(0.5, 0.5, f"No {labels.format_quality(metric)}", ha="center")
            axes.set_axis_off()

    # Without a minimum range, the axes of a single mixer would magnify rounding errors.
    relative.update_datalim([(0, -0.001), (0, 0.001)], updatex=False)
    seeds.update_datalim([(-0.001, 0), (0.001, 0)], updatey=False)
    for mixer, points in mixers.items():
        changes = _compute_relative_rates(points, mixers[reference])
        relative.plot([point["psnr"] for point in points], changes, **styles[mixer])
    rate_label = f"{'estimated ' if labels.is_estimate else ''}rate against {escape_unprintable(reference)}"
    relative.set(xlabel=labels.format_quality("psnr"), ylabel=rate_label)
    relative.yaxis.set_major_formatter(PercentFormatter(1))
    relative.grid()
    if ranking.scores:
        draw_seeds(
            seeds, ranking, reference, list(ranking.scores), [styles[mixer]["color"] for mixer in ranking.scores]
        )
        seeds.xaxis.set_major_formatter(PercentFormatter(1))
        seeds.set_xlabel(f"{labels.change} against {escape_unprintable(reference)}, by seed")
    else:
        seeds.set_axis_off()
    _add_legend(figure, styles, [*mixers, *anchors])
    return figure


@render_png
def plot_classes(panels: Mapping[str, tuple[Series, Series]], styles: Styles, labels: AxisLabels) -> Figure:
    """Rate-distortion curves in PSNR, with the mixers and the anchors of one panel for each title."""
    columns = 3 if len(panels) > 4 else min(len(panels), 2)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(10, 0.8 + 3.4 * rows))
    for index, (title, (mixers, anchors)) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, index, title=escape_unprintable(title))
        _draw_curves(axes, mixers, anchors, styles, "psnr", labels)
    names = {name for panel in panels.values() for series in panel for name in series}
    _add_legend(figure, styles, [name for name in styles if name in names])
    return figure


@render_png
def plot_costs(costs: Mapping[str, Mapping[str, float]], ranking: Ranking, styles: Styles, label: str) -> Figure:
    """A panel for each cost, which is keyed by its axis label and then by mixer."""
    figure = Figure(figsize=(10, 4))
    panels = figure.subplots(1, len(costs), sharey=True)
    for axes, (cost_label, by_mixer) in zip(panels, costs.items(), strict=True):
        for mixer, cost in by_mixer.items():
            seeds, style = ranking.scores[mixer], styles[mixer]
            axes.plot([cost] * 2, [min(seeds), max(seeds)], color=style["color"], linewidth=1)
            axes.plot(cost, fmean(seeds), **style | {"markersize": 7})
        # From zero, so that matched parameter counts do not look different.
        axes.set(xlabel=cost_label, xlim=(0, 1.1 * max(by_mixer.values(), default=1)))
        axes.locator_params(axis="x", nbins=5)
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if axes.get_xlim()[1] > 1e4 else "{x:g}")
        axes.grid()
    panels[0].set_ylabel(escape_unprintable(label))
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    _add_legend(figure, styles, list(ranking.scores))
    return figure


def _draw_curves(axes: Axes, mixers: Series, anchors: Series, styles: Styles, metric: str, labels: AxisLabels) -> None:
    mixer_curves = {name: extract_curve(points, metric) for name, points in mixers.items()}
    qualities = [point.quality for curve in mixer_curves.values() for point in curve]
    low, high = min(qualities) - 2, max(qualities) + 2
    anchors = {name: points for name, points in anchors.items() if all(point.get(metric) for point in points)}
    for name, curve in mixer_curves.items():
        axes.plot(*np.transpose(curve), **styles[name])
    for name, points in anchors.items():
        curve = extract_curve(points, metric)
        # Distant anchor points would stretch the x axis. One outside point at each end extends the line to the edge.
        first = sum(point.quality < low for point in curve[1:])
        last = len(curve) - sum(point.quality > high for point in curve[:-1])
        axes.plot(*np.transpose(curve[first:last] or curve), **styles[name])
        # A published curve may lie entirely outside the mixers' range, and must still be visible.
        low, high = min(low, curve[-1].quality - 0.5), max(high, curve[0].quality + 0.5)
    rate_label = "bits per pixel (estimated for the mixers)" if labels.is_estimate else "bits per pixel"
    axes.set(xscale="log", xlabel=rate_label, ylabel=labels.format_quality(metric), ylim=(low, high))
    left, right = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if right < 500 * left else (1,)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid()


def _compute_relative_rates(points: Sequence[Metrics], reference: Sequence[Metrics]) -> np.ndarray:
    """Each point's rate against the reference at its PSNR. NaN outside the reference's range."""
    rates, qualities = np.transpose(extract_curve(points, "psnr"))
    if len(points) == 1:
        return rates / reference[0]["bpp"] - 1
    try:
        return rates / interpolate_rates(extract_curve(reference, "psnr"), qualities, _MARGIN_DB) - 1
    except IncomparableError:
        return rates * np.nan


@render_png
def plot_sweeps(sweeps: Mapping[str, Series], styles: Styles, baseline: str) -> Figure:
    """A column for each sweep: bits above, and below against `baseline`."""
    figure = Figure(figsize=(1 + 3 * max(len(sweeps), 2), 6.4))
    rows = figure.subplots(2, len(sweeps), sharex="col", squeeze=False)
    for (kind, mixers), (absolute, relative) in zip(sweeps.items(), rows.T, strict=True):
        base = np.array([point["bpp"] for point in mixers[baseline]])
        for mixer, points in mixers.items():
            xs, rates = np.transpose([(point["x"], point["bpp"]) for point in points])
            absolute.plot(xs, rates, **styles[mixer])
            relative.plot(xs, rates / base - 1, **styles[mixer])
        absolute.set(title=escape_unprintable(kind), ylim=(0, None))
        relative.set_xlabel(_SWEEP_LABELS.get(kind, "x"))
        relative.yaxis.set_major_formatter(PercentFormatter(1))
        absolute.grid()
        relative.grid()
    rows[0, 0].set_ylabel("estimated bits per pixel")
    rows[1, 0].set_ylabel(f"against {escape_unprintable(baseline)}")
    _add_legend(figure, styles, list(dict.fromkeys(mixer for mixers in sweeps.values() for mixer in mixers)))
    return figure


@render_png
def plot_bit_maps(frame: np.ndarray, maps: Mapping[str, np.ndarray], token_size: int, baseline: str) -> Figure:
    """`frame` is (H, W, 3). Each map holds bits per pixel for each token, and may extend past the frame's edges."""
    height, width, _ = frame.shape
    visible = np.s_[: math.ceil(height / token_size), : math.ceil(width / token_size)]
    maps = {mixer: bits[visible] for mixer, bits in maps.items()}
    differences = {mixer: bits - maps[baseline] for mixer, bits in maps.items() if mixer != baseline}
    columns = min(_MAP_COLUMNS, len(maps) + 1)
    rows = [math.ceil(count / columns) for count in (len(maps) + 1, len(differences)) if count]
    row_height = 9 / columns * min(max(height / width, 0.3), 1.5) + 0.3
    heights = [count * row_height + 0.4 for count in rows]
    figure = Figure(figsize=(10, sum(heights)))
    parts = figure.subfigures(len(rows), 1, height_ratios=heights, squeeze=False)[:, 0]

    def draw_maps(part: SubFigure, grids: Mapping[str, np.ndarray], count: int, first: int, signed: bool) -> None:
        # A quantile, since a few outliers would compress the color range of all other tokens.
        limit = float(np.quantile(np.abs(list(grids.values())), 0.995)) or 1
        scale = Normalize(-limit if signed else 0, limit)
        for index, (mixer, bits) in enumerate(grids.items(), first):
            axes = part.add_subplot(count, columns, index)
            extent = (0, token_size * bits.shape[1], token_size * bits.shape[0], 0)
            image = axes.imshow(bits, "RdBu_r" if signed else "magma", scale, extent=extent, interpolation="nearest")
            axes.set(xlim=(0, width), ylim=(height, 0))
            axes.set_title(f"{escape_unprintable(mixer)} {bits.mean():{'+' if signed else ''}.3f}", fontsize="small")
        part.colorbar(image, ax=part.axes, extend="both" if signed else "max", shrink=0.8, aspect=15 * count)

    original = parts[0].add_subplot(rows[0], columns, 1)
    original.imshow(frame)
    original.set_title("frame", fontsize="small")
    draw_maps(parts[0], maps, rows[0], 2, signed=False)
    parts[0].suptitle("Estimated bits per pixel")
    if differences:
        draw_maps(parts[1], differences, rows[1], 1, signed=True)
        parts[1].suptitle(f"Difference from {escape_unprintable(baseline)}: blue is fewer bits")
    for axes in figure.axes:
        if axes.images:
            axes.set_axis_off()
    return figure


def _add_legend(figure: Figure, styles: Styles, names: Sequence[str]) -> None:
    labels = [escape_unprintable(name) for name in names]
    columns = max(1, int(10 * figure.get_figwidth()) // (max(map(len, labels)) + 5))
    figure.legend([Line2D([], [], **styles[name]) for name in names], labels, loc="outside upper center", ncols=columns)
