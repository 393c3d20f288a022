import math

import numpy as np
import pytest

from tokenmixers.experiments.atem.bd_rate import (
    IncomparableError,
    RatePoint,
    compute_bd_rate,
    compute_lower_envelope,
    compute_rate_change,
)

QUALITIES = (30, 33, 37, 42)


def create_curve(qualities=QUALITIES, scale=1.0, db_per_doubling=6):
    """`scale` bpp at 36 dB."""
    return [RatePoint(scale * 2 ** ((quality - 36) / db_per_doubling), quality) for quality in qualities]


@pytest.mark.parametrize(
    ("curve", "expected"),
    [
        (create_curve(), 0),
        (create_curve(scale=0.9), -0.1),
        (create_curve(scale=3)[::-1], 2),
        (create_curve((31, 41), scale=0.5), -0.5),
        ([RatePoint(bpp, quality + 1) for bpp, quality in create_curve()], 2 ** (-1 / 6) - 1),
        (create_curve(db_per_doubling=4), 0),  # It crosses at the middle.
        (create_curve((36, 38, 42), db_per_doubling=3), math.sqrt(2) - 1),  # From equal at 36 dB to double at 42.
    ],
)
def test_bd_rate_matches_closed_form(curve, expected):
    assert compute_bd_rate(create_curve(), curve) == pytest.approx(expected, abs=1e-9)


def test_nonlinear_curve_matches_integral():
    nonlinear = [RatePoint(bpp * math.exp(((quality - 36) / 12) ** 2), quality) for bpp, quality in create_curve()]
    assert compute_bd_rate(create_curve(), nonlinear) == pytest.approx(math.exp(1 / 12) - 1, abs=0.003)


def test_baseline_may_extend_beyond_curve():
    assert compute_bd_rate(create_curve(range(10, 70, 3)), create_curve((35, 36, 37), scale=0.4)) == pytest.approx(-0.6)


@pytest.mark.parametrize(
    ("baseline", "curve", "reason"),
    [
        (create_curve(), create_curve((50, 55)), "spans less than 75%"),
        (create_curve(), create_curve((39, 45)), "spans less than 75%"),
        (create_curve((35, 37)), create_curve(), "spans less than 75%"),
        (create_curve(), create_curve((36,)), "the curve has fewer than two"),
        ([], create_curve(), "the baseline has fewer than two"),
        (create_curve(), [*create_curve(), RatePoint(9, 41)], "the curve is not monotonic"),
        ([*create_curve(), RatePoint(9, 42)], create_curve(), "the baseline is not monotonic"),
        (create_curve(), [*create_curve(), RatePoint(0, 20)], "positive rate"),
        (create_curve(), [*create_curve(), RatePoint(9, math.nan)], "finite quality"),
    ],
)
def test_incomparable_curves_are_rejected(baseline, curve, reason):
    with pytest.raises(IncomparableError, match=reason):
        compute_bd_rate(baseline, curve)


def test_rate_change_interpolates_but_does_not_extrapolate():
    assert compute_rate_change(create_curve(), RatePoint(0.25, 36)) == pytest.approx(-0.75)
    with pytest.raises(IncomparableError, match="does not reach"):
        compute_rate_change(create_curve(), RatePoint(1, 42.1))


def test_envelope_follows_minimum_of_crossing_curves():
    envelope = compute_lower_envelope([create_curve(), create_curve((30, 35, 38, 42), db_per_doubling=3)])
    rates, qualities = np.transpose(envelope)
    assert rates == pytest.approx(np.minimum(2 ** ((qualities - 36) / 6), 2 ** ((qualities - 36) / 3)))
    assert compute_bd_rate(envelope, create_curve()) == pytest.approx(2**0.25 - 1, abs=1e-4)


def test_envelope_ignores_dominated_curve():
    envelope = compute_lower_envelope([create_curve((30, 36, 42)), create_curve((33, 39), scale=1.2)])
    assert compute_bd_rate(envelope, create_curve()) == pytest.approx(0, abs=1e-9)


def test_envelope_ignores_saturated_points():
    saturating = [*create_curve((30, 33, 36), scale=0.5), RatePoint(5, 35.9), RatePoint(9, 36)]
    assert compute_bd_rate(compute_lower_envelope([saturating, create_curve()]), create_curve()) == pytest.approx(
        math.sqrt(2) - 1, abs=0.005
    )
