"""The style of all plots, and the panel that shows each mixer's score for every seed."""

import io
from collections.abc import Callable, Sequence
from functools import wraps
from statistics import fmean
from typing import ParamSpec

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.typing import ColorType

from tokenmixers.experiments.report.document import escape_unprintable
from tokenmixers.experiments.report.significance import Ranking

MIXER_COLOR, CONTROL_COLOR, ANCHOR_COLOR = "#2f6db3", "#777777", "#d9a441"
_STYLE = {
    "text.parse_math": False,  # A name may contain dollar signs.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "axes.formatter.useoffset": False,
    "figure.constrained_layout.use": True,
    "grid.alpha": 0.3,
    "legend.frameon": False,
}

Arguments = ParamSpec("Arguments")


def render_png(draw: Callable[Arguments, Figure]) -> Callable[Arguments, bytes]:
    """Decorate a function that returns a figure, so that it ignores the user's matplotlibrc and returns PNG bytes."""

    @wraps(draw)
    def render_figure(*arguments: Arguments.args, **options: Arguments.kwargs) -> bytes:
        file = io.BytesIO()
        with matplotlib.style.context(["default", _STYLE]):
            draw(*arguments, **options).savefig(file, format="png", dpi=120)
        return file.getvalue()

    return render_figure


def draw_seeds(axes: Axes, ranking: Ranking, baseline: str, names: Sequence[str], colors: Sequence[ColorType]) -> None:
    """Draw a row for each of `names`, which start with the ranking's mixers: a dot for each seed, and tie letters."""
    for row, (mixer, values) in enumerate(ranking.scores.items()):
        axes.plot(values, [row] * len(values), "o-", color=colors[row], alpha=0.7, markersize=5)
        axes.text(1.02, row, ranking.get_tie_letters(mixer), transform=axes.get_yaxis_transform(), va="center")
    if baseline in ranking.scores:
        axes.axvline(fmean(ranking.scores[baseline]), color=CONTROL_COLOR, linestyle=":")
    axes.set_yticks(range(len(names)), map(escape_unprintable, names))
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.locator_params(axis="x", nbins=6)
    axes.grid(axis="y")
