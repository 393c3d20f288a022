"""The chronological order of frame files, derived from their names."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from itertools import pairwise
from typing import Any

from tokenmixers.experiments.video.clock_names import SequenceError, compute_steps, has_constant_step, parse_clock_times

_NUMBER = re.compile(r"\d+(?:[.,]\d+)?")
# What file managers and browsers append to a name that exists: "shot (2)", "shot copy 2", "shot - Copy", "shot_2".
_COPY_SUFFIX = re.compile(r"[ _-]+copy|(?:[ _-]+copy)?(?:[ _-]*\(|[ _-]+)([1-9]\d*)\)?")
_SPLIT_TIMESTAMP = re.compile(r"(.*?)(\d{10,})(?:[_-]| ?\()(\d+)\)?")
# Numbers from this value up are Unix timestamps, which need not be evenly spaced.
_MIN_TIMESTAMP = 10**9


def get_name_template(name: str) -> str:
    """The lowercase stem with each number replaced by "#". The frames of one sequence share it."""
    template = _NUMBER.sub("#", _get_stem(name).replace("#", "_"))
    return re.sub(r"(?<=#)(\W?)pm", r"\1am", template)


# The directories of a large dataset hold the same names, and then share one tuple.
@lru_cache(maxsize=16)
def order_frames(names: frozenset[str]) -> tuple[str, ...]:
    """All of `names` in chronological order. Raises SequenceError unless they form exactly one complete sequence."""
    stems = {name: _get_stem(name) for name in sorted(names)}
    if len(stems) < 2:
        return tuple(stems)
    if copy_indices := _parse_copy_indices(stems):
        return _sort_by_counter(copy_indices)
    templates = {name: get_name_template(name) for name in stems}
    base_name = min(templates, key=lambda name: ("#" not in templates[name], len(templates[name])))
    for name, template in templates.items():
        # A name may add an annotation to the template, as f4_edited.png does to f3.png.
        if not template.startswith(templates[base_name]) or "#" not in template:
            raise SequenceError(
                f"contains images that do not belong to one sequence ({base_name}, {name}). Rename or move one of them."
            )
    if signed_names := [name for name, stem in stems.items() if re.search(r"(?:^|_)-\d", stem)]:
        raise SequenceError(
            f"has an ambiguous frame order: the number in {signed_names[0]} may be negative. Rename the files."
        )
    if times := parse_clock_times(stems) or _parse_split_timestamps(stems):
        return _sort_by_key(times)
    return _sort_by_number_fields({name: _NUMBER.findall(stem) for name, stem in stems.items()})


def _get_stem(name: str) -> str:
    return name.rpartition(".")[0].lower()


def _parse_copy_indices(stems: Mapping[str, str]) -> dict[str, int] | None:
    """Each name's index, if the names are one original and its numbered copies."""
    original_name = min(stems, key=lambda name: len(stems[name]))
    original_stem, indices = stems[original_name], {}
    for name, stem in stems.items():
        if name != original_name:
            match = _COPY_SUFFIX.fullmatch(stem, len(original_stem)) if stem.startswith(original_stem) else None
            if match is None:
                return None
            indices[name] = int(match[1] or 1)
    # Browsers number the first copy 1, and file managers 2.
    return {original_name: 0 if 1 in indices.values() else 1} | indices


def _parse_split_timestamps(stems: Mapping[str, str]) -> dict[str, tuple[int, int]] | None:
    """Unix seconds and a second number, as in 1736332800_041234, after a common prefix."""
    matches = {name: match for name, stem in stems.items() if (match := _SPLIT_TIMESTAMP.fullmatch(stem))}
    if len(matches) < len(stems) or len({match[1] for match in matches.values()}) > 1:
        return None
    return {name: (int(match[2]), int(match[3])) for name, match in matches.items()}


def _sort_by_number_fields(numbers: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    """Sorts by the first field that identifies every frame, provided that no earlier field contradicts it."""
    fields = [dict(zip(numbers, values, strict=True)) for values in zip(*numbers.values(), strict=False)]
    errors = []
    for index in sorted(range(len(fields)), key=lambda index: -len(set(fields[index].values()))):
        try:
            names = _sort_by_field(fields[index])
            for field in fields[:index]:
                for previous, name in pairwise(names):
                    if _parse_decimal(field[previous]) > _parse_decimal(field[name]):
                        raise _create_multiple_sequences_error(previous, name)
            return names
        except SequenceError as error:
            errors.append(error)
    raise errors[0]


def _sort_by_field(field: Mapping[str, str]) -> tuple[str, ...]:
    """`field` maps each name to an integer, a decimal time, or a pair of integers such as shot.frame."""
    times = {name: _parse_decimal(number) for name, number in field.items()}
    if min(times.values()) >= _MIN_TIMESTAMP:
        return _sort_by_key(times)
    parts = {name: number.replace(",", ".").partition(".")[::2] for name, number in field.items()}
    fractions = [fraction for _, fraction in parts.values()]
    if len(widths := set(map(len, fractions))) == 1:
        counters = {name: int(integer + fraction) for name, (integer, fraction) in parts.items()}
        is_counter = widths == {0} or 1 in compute_steps(counters.values())
        return _sort_by_counter(counters) if is_counter else _sort_by_key(times)

    pairs = {name: (int(integer), int(fraction or 0)) for name, (integer, fraction) in parts.items()}
    integers = {integer for integer, _ in pairs.values()}
    # A decimal of variable width has no trailing zero, so 1.9 and 1.10 are counters.
    has_trailing_zero = any(fraction.endswith("0") and fraction != "0" for fraction in fractions)
    if len(integers) == 1 and has_trailing_zero:
        return _sort_by_counter({name: counter for name, (_, counter) in pairs.items()})
    names = _sort_by_key(times)
    is_decimal = not has_trailing_zero and (
        0 in integers
        or any(fraction.startswith("0") and len(fraction) > min(widths) for fraction in fractions)
        or (len(names) > 2 and has_constant_step(times.values()))
    )
    for previous, name in pairwise(names):
        if not is_decimal and pairs[previous] > pairs[name]:
            raise SequenceError(
                f"has an ambiguous frame order: {previous} precedes {name} as a decimal number, and follows it as a "
                "pair of integers. Pad the numbers with zeros to one width."
            )
    return names


def _parse_decimal(number: str) -> Decimal:
    return Decimal(number.replace(",", "."))


def _sort_by_key(keys: Mapping[str, Any]) -> tuple[str, ...]:
    names = tuple(sorted(keys, key=keys.__getitem__))
    for previous, name in pairwise(names):
        if keys[previous] == keys[name]:
            raise _create_multiple_sequences_error(previous, name)
    return names


def _sort_by_counter(counters: Mapping[str, int]) -> tuple[str, ...]:
    names, steps = _sort_by_key(counters), compute_steps(counters.values())
    # The margin admits rounded steps, as in the milliseconds 0, 33, 67, 100.
    max_step = 1.5 * float(min(steps))
    for step, (previous, name) in zip(steps, pairwise(names), strict=True):
        if step > max_step:
            raise SequenceError(f"is missing a frame between {previous} and {name}.")
    return names


def _create_multiple_sequences_error(first_name: str, second_name: str) -> SequenceError:
    return SequenceError(
        f"contains more than one sequence of frames ({first_name}, {second_name}). Give each its own directory."
    )
