"""Frame rates, and the frame durations of a variable rate, from timestamps and metadata tags."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import NamedTuple

from tokenmixers.utils.video import MAX_INT32

# Metadata keys for the exact values, in formats that would round or omit them.
FRAME_RATE_TAG = "frame_rate"
SAMPLE_ASPECT_RATIO_TAG = "sample_aspect_ratio"
# Players treat a longer step in an MPEG stream's timestamps as a discontinuity.
_MAX_CONTINUOUS_SECONDS = 10


class Timing(NamedTuple):
    """`frame_rate` is the mean, and `frame_durations` is as in `Playback`."""

    frame_rate: Fraction
    frame_durations: tuple[int, ...] = ()


def parse_ratio(text: str) -> Fraction | None:
    """The positive ratio in a tag such as "30000/1001", or None if it contains none."""
    numerator, _, denominator = text.partition("/")
    terms = [int(term) for term in (numerator, denominator or "1") if term.isdecimal() and len(term) < 20]
    return Fraction(*terms) if len(terms) == 2 and all(terms) else None


def compute_durations(
    starts: Sequence[Fraction | None], default_durations: Sequence[Fraction], has_discontinuities: bool
) -> list[Fraction]:
    """Each frame's duration in seconds: until the next start time if both are known, and otherwise its default."""
    if not has_discontinuities and None not in starts:
        starts = sorted(start or Fraction() for start in starts)  # AVI stores B-frames' timestamps in decoding order.
    max_step = _MAX_CONTINUOUS_SECONDS if has_discontinuities else math.inf
    return [
        end - start if start is not None and end is not None and 0 < end - start <= max_step else default_duration
        for (start, end), default_duration in zip(pairwise([*starts, None]), default_durations, strict=True)
    ]


def is_constant_rate(durations: Sequence[Fraction], frame_rate: Fraction) -> bool:
    """Whether each frame starts within a quarter period of its time at `frame_rate`, which allows for rounding."""
    starts = accumulate(durations[:-1])
    # Some muxers give the last frame a duration of one tick, so only a longer one counts.
    return durations[-1] * frame_rate <= 1.5 and all(
        abs(start * frame_rate - index) <= 0.25 for index, start in enumerate(starts, 1)
    )


def create_timing(durations: Sequence[Fraction], nominal_frame_rate: Fraction) -> Timing:
    if is_constant_rate(durations, nominal_frame_rate):
        return Timing(nominal_frame_rate)
    mean_frame_rate = round_to_int32_ratio(len(durations) / sum(durations, Fraction()))
    if len(set(durations)) == 1:
        return Timing(mean_frame_rate)
    numerators, denominators = zip(*(duration.as_integer_ratio() for duration in durations), strict=True)
    tick = max(Fraction(math.gcd(*numerators), math.lcm(*denominators)), max(durations) / MAX_INT32)
    return Timing(mean_frame_rate, tuple(max(1, round(duration / tick)) for duration in durations))


def round_to_int32_ratio(frame_rate: Fraction) -> Fraction:
    """The nearest rate whose numerator and denominator fit int32."""
    if max(frame_rate.as_integer_ratio()) <= MAX_INT32:
        return frame_rate
    return frame_rate.limit_denominator(max(1, MAX_INT32 // (int(frame_rate) + 1)))
