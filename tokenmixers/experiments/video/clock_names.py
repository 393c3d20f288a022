"""Dates and times of day in the names of frame files, such as VID_20250301_095959 or cam_23-59-58."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime, time
from decimal import Decimal
from itertools import pairwise, product, takewhile

_HOUR_SECONDS, _DAY_SECONDS = 3600, 24 * 3600
# A gap of this fraction of a clock's period means that the clock rolled over, as at midnight.
_MIN_ROLLOVER_GAP = 0.75
# Two names that could be counters are parsed as times if they are at most this far apart.
_MAX_PAIR_SECONDS = 60

_FULL_DATE = r"\d{4}[-_.]\d\d?[-_.]\d\d?|\d\d?[-_.]\d\d?[-_.]\d{4}|(?:19|20)\d{6}"
# Before a time, these are dates too: DDMMYYYY or MMDDYYYY, and any with a two-digit year.
_DATE_PREFIX = rf"(?P<date>{_FULL_DATE}|\d{{4}}(?:19|20)\d\d|\d\d[-_.]?\d\d[-_.]?\d\d(?!\d))\D{{0,4}}"
_SEPARATED_TIME = r"(?P<hour>\d\d?)[-_.:h ](?P<minute>\d\d?)[-_.:m ](?P<second>\d\d?)"
_COMPACT_TIME = r"(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)(?P<millisecond>\d{3})?"
_END = r"(?!\d)(?P<fraction>[.,]\d+)?(?:\W?(?P<meridiem>[ap]m))?(?P<suffix>.*)"
# Each pattern, and whether it is unambiguous. The others also match counters, so they need a constant step.
_PATTERNS = [
    (re.compile(pattern + _END), is_unambiguous)
    for pattern, is_unambiguous in (
        (_DATE_PREFIX + _SEPARATED_TIME, True),
        (_DATE_PREFIX + _COMPACT_TIME, True),
        (_DATE_PREFIX + r"(?P<hour>\d\d?)[-.:h](?P<minute>\d\d)", True),
        (_DATE_PREFIX + r"(?P<hour>\d\d)_?(?P<minute>\d\d)", False),
        (rf"(?P<date>{_FULL_DATE})", True),
        (r"(?P<hour>\d\d)[-.:h](?P<minute>\d\d)[-.:m](?P<second>\d\d)(?![-.:]\d\d(?!\d))", True),
        (_SEPARATED_TIME, False),
        (_COMPACT_TIME, False),
        (r"(?P<minute>\d\d?)[-_:m](?P<second>\d\d)", False),
    )
]
# Frames within one second are distinguished by a number, as in "_001", "_f12" or " (2)". "_cam2" is another sequence.
_SUBSECOND_SUFFIX = re.compile(r"(?:[\W\d_]|frame|f|ms|s|z)*")

# Whole seconds, the fraction of a second, and the numbers in the suffix.
ClockTime = tuple[int, Decimal, tuple[int, ...]]


class SequenceError(ValueError):
    """The message is a predicate, to be appended to the directory's path."""


def compute_steps(values: Iterable[int | Decimal]) -> list[int | Decimal]:
    """The differences between consecutive `values` in sorted order."""
    return [value - previous for previous, value in pairwise(sorted(values))]


def has_constant_step(values: Iterable[int | Decimal]) -> bool:
    return len(set(compute_steps(values))) == 1


def parse_clock_times(stems: Mapping[str, str]) -> dict[str, ClockTime] | None:
    """Each name's time, if the lowercase `stems` have a common prefix and then a clock that advances."""
    first_stem = next(iter(stems.values()))
    prefixes = [first_stem[: number.start()] for number in re.finditer(r"\d+", first_stem)]
    common_prefixes = [prefix for prefix in prefixes if all(stem.startswith(prefix) for stem in stems.values())]
    for (pattern, is_unambiguous), prefix in product(_PATTERNS, common_prefixes):
        matches = takewhile(bool, (pattern.match(stem, len(prefix)) for stem in stems.values()))
        fields = {name: match.groupdict("") for name, match in zip(stems, matches, strict=False) if match}
        if len(fields) == len(stems) and (times := _convert_fields(fields, is_unambiguous)):
            return times
    return None


def _convert_fields(fields: Mapping[str, Mapping[str, str]], is_unambiguous: bool) -> dict[str, ClockTime] | None:
    """None if the matched `fields` are not the readings of one clock."""
    first_fields = next(iter(fields.values()))
    try:
        seconds = {name: _parse_time_of_day(groups) for name, groups in fields.items()}
    except ValueError:
        return None
    if "date" in first_fields:
        days = _parse_dates({name: groups["date"] for name, groups in fields.items()})
        if days is None:
            return None
        if len(set(days.values())) > 1:
            seconds = {name: second + _DAY_SECONDS * days[name] for name, second in seconds.items()}
    else:
        seconds = _unwrap_rollover(seconds, _DAY_SECONDS if "hour" in first_fields else _HOUR_SECONDS, is_unambiguous)
    distinct_seconds = set(seconds.values())
    # Below 000100, HHMMSS and a counter agree, and only the counter reveals a missing frame.
    is_last_number = not re.search(r"\d", first_fields["fraction"] + first_fields["suffix"])
    if len(distinct_seconds) < 2 or ("millisecond" in first_fields and is_last_number and max(distinct_seconds) < 60):
        return None
    # Any two values have a constant step, so they must be close as well.
    is_testable = len(distinct_seconds) > 2 or max(distinct_seconds) - min(distinct_seconds) <= _MAX_PAIR_SECONDS
    if not is_unambiguous and not (is_testable and has_constant_step(distinct_seconds)):
        return None
    times = {name: (seconds[name], _parse_fraction(groups)) for name, groups in fields.items()}
    counters = {name: tuple(map(int, re.findall(r"\d+", groups["suffix"]))) for name, groups in fields.items()}
    if len(set(times.values())) < len(times):
        has_subsecond_suffixes = all(_SUBSECOND_SUFFIX.fullmatch(groups["suffix"]) for groups in fields.values())
        if "hour" not in first_fields or not has_subsecond_suffixes:
            return None
        if all(counters.values()) and not _is_one_recording((seconds[name], counters[name][0]) for name in fields):
            return None
    return {name: (*times[name], counters[name]) for name in fields}


def _is_one_recording(frames: Iterable[tuple[int, int]]) -> bool:
    """For (second, number within it). False for clips that are named after their start times, and for a gap."""
    pairs = list(pairwise(sorted(frames)))
    steps = {number - previous for (start, previous), (second, number) in pairs if second == start}
    has_gap = 1 in steps and max(steps) > 1
    return not has_gap and all(second - start <= 1 for (start, _), (second, _) in pairs)


def _parse_time_of_day(groups: Mapping[str, str]) -> int:
    """Seconds since midnight. Raises ValueError if a field is out of range."""
    value = time(int(groups.get("hour", 0)), int(groups.get("minute", 0)), int(groups.get("second", 0)))
    hour = value.hour % 12 + 12 * (groups["meridiem"] == "pm") if groups["meridiem"] else value.hour
    return 3600 * hour + 60 * value.minute + value.second


def _parse_fraction(groups: Mapping[str, str]) -> Decimal:
    return Decimal(f"0.{groups.get('millisecond', '')}{groups['fraction'][1:]}0")


def _parse_dates(texts: Mapping[str, str]) -> dict[str, int] | None:
    """Each name's day number, or None if no format fits all `texts`."""
    digits = {text: "".join(number.zfill(2) for number in re.findall(r"\d+", text)) for text in set(texts.values())}
    year = "%Y" if len(min(digits.values())) == 8 else "%y"
    candidates = []
    for date_format in (f"{year}%m%d", f"%d%m{year}", f"%m%d{year}"):
        with suppress(ValueError):
            dates = {text: datetime.strptime(digits[text], date_format) for text in digits}
            if all(1900 <= date.year < 2100 for date in dates.values()):
                candidates.append({text: date.toordinal() for text, date in dates.items()})
    if not candidates:
        return None
    days = min(candidates, key=lambda days: max(days.values()) - min(days.values()))
    # Two consecutive days are one recording across midnight, whatever else they could mean.
    if max(days.values()) - min(days.values()) > 1:
        for previous, text in pairwise(sorted(days, key=days.__getitem__)):
            if any(other_days[previous] > other_days[text] for other_days in candidates):
                raise SequenceError(
                    f"has an ambiguous frame order: the dates {previous} and {text} in its file names can be read in "
                    "either order. Write them as YYYY-MM-DD."
                )
    return {name: days[text] for name, text in texts.items()}


def _unwrap_rollover(seconds: dict[str, int], period: int, is_unambiguous: bool) -> dict[str, int]:
    """Adds `period` to the times that follow the clock's rollover, if there is one."""
    names = sorted(seconds, key=seconds.__getitem__)
    last_name, first_name = max(pairwise(names), key=lambda pair: seconds[pair[1]] - seconds[pair[0]])
    gap, rollover_gap = seconds[first_name] - seconds[last_name], period - seconds[names[-1]] + seconds[names[0]]
    unwrapped = {name: second + period * (second < seconds[first_name]) for name, second in seconds.items()}
    distinct_seconds = set(unwrapped.values())
    if len(distinct_seconds) > 2 and gap > rollover_gap and has_constant_step(distinct_seconds):
        return unwrapped
    # Two values that could be counters have no step to compare, so only a short interval shows a rollover.
    if not is_unambiguous and len(distinct_seconds) == 2 and _MAX_PAIR_SECONDS < rollover_gap <= period / 24:
        is_unclear = True
    elif gap >= _MIN_ROLLOVER_GAP * period:
        return unwrapped
    else:
        is_unclear = is_unambiguous and gap > 2 * rollover_gap
    if is_unclear:
        raise SequenceError(
            f"has an ambiguous frame order: the sequence starts at {names[0]}, or at {first_name} if it crosses "
            f"{'midnight' if period == _DAY_SECONDS else 'the hour'}. Add the date to the names."
        )
    return seconds
