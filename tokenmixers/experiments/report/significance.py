"""Tests which mixers differ by more than seed noise."""

import functools
from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import fmean, stdev, variance
from string import ascii_letters

from scipy import stats

from tokenmixers.experiments.results import JsonObject

LEVEL = 0.05
RULE = (
    "Mixers that share a letter tie: their difference is within seed noise. Two mixers differ only if both Tukey's "
    f"test over all pairs and Welch's test on that pair say so at the {LEVEL:.0%} level. sd is the standard deviation "
    "over seeds."
)


class Ranking:
    """Orders mixers from the best mean score to the worst. A mixer with a single seed is not tested."""

    def __init__(self, scores: Mapping[str, Sequence[float]], higher_is_better: bool = False) -> None:
        """`scores` holds each mixer's value for every seed."""
        self.scores = dict(sorted(scores.items(), key=lambda item: fmean(item[1]), reverse=higher_is_better))
        self.tested = [mixer for mixer, values in self.scores.items() if len(values) > 1]
        self._differing_pairs = _find_differing_pairs({mixer: self.scores[mixer] for mixer in self.tested})
        self._groups = _find_tied_groups(self.tested, self._differing_pairs)

    def is_better(self, mixer: str, other: str) -> bool:
        """Whether `mixer` is significantly better than `other`."""
        return (mixer, other) in self._differing_pairs

    def get_tie_letters(self, mixer: str) -> str:
        """Two mixers share a letter exactly if they tie."""
        count = len(ascii_letters)
        return "".join(
            ascii_letters[index % count] + "'" * (index // count)
            for index, group in enumerate(self._groups)
            if mixer in group
        )

    def summarize_scores(self, mixer: str) -> JsonObject:
        values = self.scores[mixer]
        deviation = stdev(values) if len(values) > 1 else None
        return {"mean": fmean(values), "sd": deviation, "seeds": list(values), "ties": self.get_tie_letters(mixer)}

    def format_verdict(self, baseline: str) -> str:
        """State which mixers are better than, tied with and worse than `baseline`."""
        if len(self.scores) < 2:
            return "A ranking needs at least two mixers."
        if len(self.tested) < 2:
            return "A ranking needs at least two seeds: with one, any difference may be noise."
        if baseline not in self.tested:
            return f"A verdict against {baseline} needs it, with at least two seeds."
        others = [mixer for mixer in self.tested if mixer != baseline]
        better = [mixer for mixer in others if self.is_better(mixer, baseline)]
        worse = [mixer for mixer in others if self.is_better(baseline, mixer)]
        outcomes = {
            f"Better than {baseline}": better,
            f"Tied with {baseline}": [mixer for mixer in others if mixer not in better + worse],
            f"Worse than {baseline}": worse,
            "Not ranked, with one seed": [mixer for mixer in self.scores if mixer not in self.tested],
        }
        return " ".join(f"{outcome}: {', '.join(mixers)}." for outcome, mixers in outcomes.items() if mixers)


def _find_differing_pairs(scores: Mapping[str, Sequence[float]]) -> list[tuple[str, str]]:
    """Tukey's test corrects for the number of pairs. It pools the variances, so Welch's guards against unequal ones."""
    if len(scores) < 2:
        return []
    degrees_of_freedom = sum(len(values) - 1 for values in scores.values())
    pooled_variance = sum((len(values) - 1) * variance(values) for values in scores.values()) / degrees_of_freedom
    critical_range = _get_critical_range(len(scores), degrees_of_freedom)

    def is_significant(first: Sequence[float], second: Sequence[float]) -> bool:
        threshold = critical_range * (pooled_variance * (1 / len(first) + 1 / len(second)) / 2) ** 0.5
        return abs(fmean(first) - fmean(second)) > threshold and _is_welch_significant(first, second)

    return [pair for pair in combinations(scores, 2) if is_significant(scores[pair[0]], scores[pair[1]])]


@functools.cache
def _get_critical_range(mixer_count: int, degrees_of_freedom: int) -> float:
    """`stats.tukey_hsd` integrates this distribution for every pair, which takes 20 s for a report on nine mixers."""
    return float(stats.studentized_range.isf(LEVEL, mixer_count, degrees_of_freedom))


def _is_welch_significant(first: Sequence[float], second: Sequence[float]) -> bool:
    if stdev(first) == stdev(second) == 0:
        return first[0] != second[0]
    moments = [moment for values in (first, second) for moment in (fmean(values), stdev(values), len(values))]
    return stats.ttest_ind_from_stats(*moments, equal_var=False).pvalue < LEVEL


def _find_tied_groups(ranked: Sequence[str], differing: Sequence[tuple[str, str]]) -> list[frozenset[str]]:
    """Return the maximal sets in which no two mixers differ. They may overlap, because ties are not transitive."""
    groups = {frozenset(ranked)}
    for pair in differing:
        split = {group - {mixer} if group.issuperset(pair) else group for group in groups for mixer in pair}
        groups = {group for group in split if not any(group < other for other in split)}
    return sorted(groups, key=lambda group: sorted(map(ranked.index, group)))
