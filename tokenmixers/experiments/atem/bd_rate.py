"""The Bjøntegaard delta rate: the relative rate difference of two rate-distortion curves at equal quality."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import bjontegaard
import numpy as np
from scipy.interpolate import PchipInterpolator

MIN_OVERLAP = 0.75
_ENVELOPE_POINTS = 256


class RatePoint(NamedTuple):
    bpp: float
    quality: float  # in dB


Curve = Sequence[RatePoint]


class IncomparableError(Exception):
    """The curves have no meaningful rate difference. The message is a clause that the report quotes."""


def compute_bd_rate(baseline: Curve, curve: Curve) -> float:
    """The Bjøntegaard delta rate as a fraction: -0.1 if `curve` needs 10% fewer bits than `baseline`."""
    baseline, curve = _validate_curve(baseline, "the baseline"), _validate_curve(curve, "the curve")
    low, high = curve[0].quality, curve[-1].quality
    overlap = min(high, baseline[-1].quality) - max(low, baseline[0].quality)
    # An anchor may extend far beyond the curve, so the overlap is relative to the curve's range only.
    if overlap < MIN_OVERLAP * (high - low):
        raise IncomparableError(f"the baseline spans less than {MIN_OVERLAP:.0%} of the curve's range of quality")
    columns = (*np.transpose(baseline), *np.transpose(curve))
    return float(bjontegaard.bd_rate(*columns, method="pchip", require_matching_points=False, min_overlap=0)) / 100


def compute_rate_change(baseline: Curve, point: RatePoint) -> float:
    """The relative rate difference between `point` and `baseline` at the point's quality, without extrapolation."""
    rate = float(interpolate_rates(baseline, np.array(point.quality)))
    if math.isnan(rate):
        raise IncomparableError("the baseline does not reach this quality")
    return point.bpp / rate - 1


def interpolate_rates(baseline: Curve, qualities: np.ndarray, margin_db: float = 0) -> np.ndarray:
    """Interpolate as for the BD-rate. The result is NaN more than `margin_db` outside the curve's range."""
    rates, knots = np.transpose(_validate_curve(baseline, "the baseline"))
    is_in_range = (knots[0] - margin_db <= qualities) & (qualities <= knots[-1] + margin_db)
    return np.exp(PchipInterpolator(knots, np.log(rates))(np.where(is_in_range, qualities, np.nan)))


def compute_lower_envelope(curves: Sequence[Curve]) -> Curve:
    """The minimum rate over `curves` at each quality."""
    fronts = [front for front in map(_compute_pareto_front, curves) if len(front) > 1]
    if not fronts:
        return _compute_pareto_front([point for curve in curves for point in curve])
    # Interpolation is required, since a point of the worse curve can lie between two points of the better one.
    ends = [end.quality for front in fronts for end in (front[0], front[-1])]
    qualities = np.linspace(min(ends), max(ends), _ENVELOPE_POINTS)
    rates = np.fmin.reduce([interpolate_rates(front, qualities) for front in fronts])
    return _compute_pareto_front(
        [RatePoint(*pair) for pair in zip(rates, qualities, strict=True) if math.isfinite(pair[0])]
    )


def _compute_pareto_front(curve: Curve) -> Curve:
    front: list[RatePoint] = []
    for point in sorted(curve, key=lambda point: (point.bpp, -point.quality)):
        if not front or point.quality > front[-1].quality:
            front.append(point)
    return front


def _validate_curve(curve: Curve, name: str) -> Curve:
    if len(curve) < 2:
        raise IncomparableError(f"{name} has fewer than two points")
    if not all(0 < bpp < math.inf and math.isfinite(quality) for bpp, quality in curve):
        raise IncomparableError(f"{name} has a point without a positive rate and a finite quality")
    curve = sorted(curve)
    if any(first.bpp >= second.bpp or first.quality >= second.quality for first, second in pairwise(curve)):
        raise IncomparableError(f"{name} is not monotonic: its quality does not increase with its rate")
    return curve
