from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from tokenmixers.experiments.report.significance import Ranking


def create_scores(*means, noise=1.0):
    return {name: [mean - noise, mean, mean + noise] for name, mean in zip("ABCD", means, strict=False)}


def test_ties_are_not_transitive():
    ranking = Ranking(create_scores(0, 2, 4, 20))
    assert [ranking.get_tie_letters(mixer) for mixer in "ABCD"] == ["a", "ab", "b", "c"]
    assert ranking.format_verdict("B") == "Tied with B: A, C. Worse than B: D."


def test_higher_is_better_reverses_ranking():
    assert Ranking(create_scores(0, 9)).is_better("A", "B")
    assert Ranking(create_scores(0, 9), higher_is_better=True).format_verdict("A") == "Better than A: B."


def test_tie_letters_match_tukey_and_welch():
    rng = np.random.default_rng(0)
    scores = {f"m{index}": list(rng.normal(2 * index, 0.5 + index % 3, 3 + index % 2)) for index in range(5)}
    ranking, samples = Ranking(scores), list(scores.values())
    tukey = stats.tukey_hsd(*samples).pvalue
    outcomes = set()
    for first, second in combinations(range(5), 2):
        differ = (
            max(tukey[first, second], stats.ttest_ind(samples[first], samples[second], equal_var=False).pvalue) < 0.05
        )
        assert differ == set(ranking.get_tie_letters(f"m{first}")).isdisjoint(ranking.get_tie_letters(f"m{second}"))
        outcomes.add(bool(differ))
    assert outcomes == {True, False}


def test_high_variance_mixer_needs_welch_significance():
    scores = {"noisy": [-30.0, -20.0, -10.0]} | {str(index): [-0.1, 0.0, 0.1] for index in range(3)}
    assert stats.tukey_hsd(*scores.values()).pvalue[0, 1] < 0.05
    assert not Ranking(scores).is_better("noisy", "0")


def test_threshold_grows_with_mixer_count():
    assert Ranking(create_scores(0, 2.5)).is_better("A", "B")
    assert not Ranking(create_scores(0, 2.5, 1, 1)).is_better("A", "B")


def test_equal_constant_scores_tie_despite_rounding():
    ranking = Ranking({"A": [0.1] * 3, "B": [0.1] * 20})
    assert ranking.get_tie_letters("A") == ranking.get_tie_letters("B")


def test_zero_variance_scores_are_ranked():
    ranking = Ranking(create_scores(1, 1, 2, noise=0))
    assert [ranking.get_tie_letters(mixer) for mixer in "ABC"] == ["a", "a", "b"]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ({"a": [1.0], "identity": [200.0]}, "at least two seeds"),
        ({"a": [1.0, 1.1]}, "at least two mixers"),
        ({"a": [1.0, 1.0], "b": [2.0, 2.0]}, "against identity needs it"),
    ],
)
def test_verdict_requires_enough_seeds_and_mixers(scores, expected):
    ranking = Ranking(scores)
    assert expected in ranking.format_verdict("identity")
    assert not ranking.is_better("a", "identity")
