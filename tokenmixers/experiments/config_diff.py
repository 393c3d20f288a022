"""Describes the differences between stored settings and requested ones."""

import json
from collections.abc import Iterator
from typing import TypeVar

from tokenmixers.errors import UsageError

MAX_VALUE_LENGTH = 200
_UNSET = object()

T = TypeVar("T")


def normalize_json(value: T) -> T:
    """Return `value` after a round trip through JSON, which turns tuples into lists."""
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise UsageError(f"Settings and results must be JSON-serializable: {error}.") from error


def describe_changes(old: object, new: object) -> str:
    """Return text such as "recipe.steps was 100 and is now 200", or "" if nothing differs."""
    return "; ".join(_list_changes("", normalize_json(old), normalize_json(new)))


def _list_changes(name: str, old: object, new: object) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _list_changes(f"{name}.{key}" if name else key, old.get(key, _UNSET), new.get(key, _UNSET))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _list_changes(f"{name}[{index}]", *pair)
    elif old != new:
        yield f"{name} was {_format_value(old)} and is now {_format_value(new)}"


def _format_value(value: object) -> str:
    text = "unset" if value is _UNSET else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= MAX_VALUE_LENGTH else text[:MAX_VALUE_LENGTH] + "..."
